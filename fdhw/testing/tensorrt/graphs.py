"""See an ONNX model as TensorRT's parser would, and compute it on the CPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fdhw import dtypes
from fdhw.backends.tensorrt.onnx import read_weights
from fdhw.backends.tensorrt.profiles import EngineSignature
from fdhw.errors import InputError, UnavailableError
from fdhw.formats import onnx as onnx_format
from fdhw.host import HostArray
from fdhw.info import TensorInfo
from fdhw.shapes import Shape

_MAX_RANK = 8
_DATA_DEPENDENT = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
# For each operator, the first of the inputs whose values decide its output's shape.
_FIRST_SHAPE_INPUT = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys(
    ("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK"), 1
)


class Unsupported(Exception):
    """The parser refuses the model, because of ``node`` if there is one."""

    def __init__(self, reason: str, node: Any = None) -> None:
        super().__init__(reason)
        self.node = node


def load(data: bytes, path: str | None) -> bytes:
    """Return the model with its external weights read in and its shapes inferred."""
    onnx = _import_onnx()
    try:
        model = onnx.load_from_string(data)
        if path:
            read_weights(model, Path(path))
    except Exception as error:  # protobuf's or the checker's
        raise Unsupported(f"Failed to parse the ONNX model: {error}") from None
    functions = {(function.domain, function.name) for function in model.functions}
    for node in model.graph.node:
        known = onnx.defs.has(node.op_type, "" if node.domain == "ai.onnx" else node.domain)
        if not known and (node.domain, node.op_type) not in functions:
            raise Unsupported("Plugin not found", node)
    try:
        return bytes(onnx.shape_inference.infer_shapes(model).SerializeToString())
    except Exception as error:
        raise Unsupported(str(error)) from None


class Graph:
    """A loaded model. ``data_dependent`` lists the outputs whose shapes only a run can tell."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._file = onnx_format.read(memoryview(data), "the model")
        graph = _import_onnx().load_from_string(data).graph
        shape_values = _shape_values(graph)
        inputs = tuple(map(_as_parsed, self._file.inputs))
        axes = {value.name: value.type.tensor_type.shape.dim for value in graph.input}
        self.signature = EngineSignature(
            inputs,
            tuple(map(_as_parsed, self._file.outputs)),
            tuple(info.name for info in inputs if info.name in shape_values and _is_sizes(info)),
            {info.name: tuple(axis.dim_param for axis in axes[info.name]) for info in inputs},
        )
        from_data = {info.name for info in inputs} - set(self.signature.shape_tensors)
        varying = _varying(graph, from_data)
        self.data_dependent = [
            info.name
            for info in self.signature.outputs
            if info.name in varying and (info.shape is None or -1 in info.shape)
        ]
        self._evaluate = self._evaluator()

    def run(self, inputs: Mapping[str, HostArray]) -> list[HostArray]:
        """Compute the outputs."""
        feeds = {i.name: inputs[i.name].astype(i.dtype, copy=False) for i in self._file.inputs}
        with np.errstate(all="ignore"):
            results = self._evaluate(None, feeds)
        return [
            np.asarray(result, info.dtype, order="C")
            for result, info in zip(results, self.signature.outputs, strict=True)
        ]

    def output_shapes(
        self, shapes: Mapping[str, Shape], values: Mapping[str, HostArray]
    ) -> list[Shape]:
        """Find the outputs' shapes by a trial run, given the shape tensors' ``values``."""

        def trial(fill: int) -> list[Shape]:
            inputs = {i.name: np.full(shapes[i.name], fill, i.dtype) for i in self.signature.inputs}
            return [result.shape for result in self.run({**inputs, **values})]

        try:
            return trial(1)  # a safe divisor
        except Exception:
            return trial(0)  # a safe index

    def _evaluator(self) -> Callable[..., Any]:
        types = [info.dtype for info in (*self._file.inputs, *self._file.outputs)]
        try:
            if not any(dtype is not None and dtypes.is_extended(dtype) for dtype in types):
                import onnxruntime

                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads, options.log_severity_level = 1, 4
                # Its fusions have crashed the process on a valid float16 graph.
                options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(0)
                session = onnxruntime.InferenceSession(self.data, options, ["CPUExecutionProvider"])
                return session.run  # type: ignore[no-any-return]
        except Exception:  # it is missing, or lacks a kernel: the slower evaluator has them all
            pass
        from onnx.reference import ReferenceEvaluator

        try:
            return ReferenceEvaluator(self.data).run  # type: ignore[no-any-return]
        except Exception as error:
            raise Unsupported(str(error)) from None


@functools.lru_cache(maxsize=4)
def graph_of(data: bytes) -> Graph:
    """Return a model's ``Graph``. Building and loading an engine ask for the same one."""
    return Graph(data)


def _import_onnx() -> Any:
    try:
        import onnx
    except ImportError as error:
        raise UnavailableError(
            "stub_tensorrt needs onnx to run a model: install fdhw's 'testing' extra"
        ) from error
    return onnx


def _as_parsed(info: TensorInfo) -> TensorInfo:
    dtype = np.dtype("float32") if info.dtype is None or info.dtype == "float64" else info.dtype
    try:
        dtypes.TENSORRT.from_numpy(dtype)
    except InputError as error:
        raise Unsupported(f"{info.name}: {error}") from None
    if len(info.shape or ()) > _MAX_RANK:
        raise Unsupported(f"{info.name}: a tensor has at most {_MAX_RANK} dimensions")
    return TensorInfo(info.name, info.shape, dtype)


def _is_sizes(info: TensorInfo) -> bool:
    shape = info.shape or ()
    return str(info.dtype) in ("int32", "int64") and -1 not in shape and math.prod(shape) <= 64


def _shape_inputs(node: Any) -> list[str]:
    return list(filter(None, node.input[_FIRST_SHAPE_INPUT.get(node.op_type, len(node.input)) :]))


def _shape_values(graph: Any) -> set[str]:
    """Return the tensors whose values some shape is computed from."""
    names: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type not in ("Shape", "Size") and names.intersection(node.output):
            names.update(filter(None, node.input))
        names.update(_shape_inputs(node))
    return names


def _varying(graph: Any, inputs: set[str]) -> set[str]:
    """Return the tensors whose shapes depend on the values of ``inputs``."""
    values, shapes = set(inputs), set[str]()
    for node in graph.node:
        outputs = list(filter(None, node.output))
        if (
            node.op_type in _DATA_DEPENDENT
            or shapes.intersection(node.input)
            or values.intersection(_shape_inputs(node))
        ):
            shapes.update(outputs)
        if (shapes if node.op_type in ("Shape", "Size") else values).intersection(node.input):
            values.update(outputs)
    return shapes
