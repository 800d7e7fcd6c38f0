"""Convert a graph to half precision, for the TensorRTs whose builder no longer does."""

from __future__ import annotations

import copy
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fdhw.backends.tensorrt.onnx import OnnxSource, graphs_in, read_weights
from fdhw.errors import ModelError, UnavailableError

_SHAPE_QUERIES = ("Shape", "Size")


@contextmanager
def converted(source: OnnxSource) -> Iterator[tuple[bytes, Path | None]]:
    """Give the model in float16, with its input and output types kept, and its path if any."""
    onnx, convert = _import_converter()
    with tempfile.TemporaryDirectory(prefix="fdhw-") as folder:
        path = None
        try:
            model = onnx.load_from_string(source.data)
            if model.functions:  # the converter does not look inside them
                model = onnx.inliner.inline_local_functions(model)
            _hide_weights_from_inputs(model.graph, {info.name for info in source.file.inputs})
            _normalize_constants(onnx, model.graph)
            # Inference comes before external weights are read: it stops at protobuf's 2 GiB.
            model = onnx.shape_inference.infer_shapes(model)
            if source.path is not None:
                read_weights(model, source.path)
            exact, count = _shape_arithmetic(onnx, model.graph), len(model.graph.node)
            model = convert(
                model, keep_io_types=True, disable_shape_infer=True, node_block_list=exact
            )
            _skip_round_trips(onnx, model.graph.node[count:])
            _move_casts(model.graph, count)
            if source.file.weight_files:
                path = Path(folder) / "model.onnx"
                onnx.save(model, str(path), save_as_external_data=True)
            data = model.SerializeToString()
        except Exception as error:  # the converter has no error type of its own
            raise ModelError(f"cannot convert {source.title} to fp16: {error!r}") from error
        del model
        yield data, path


def _hide_weights_from_inputs(graph: Any, true_inputs: set[str]) -> None:
    # Old exporters list weights as inputs too, and the converter would take them for float32 I/O.
    for value in [value for value in graph.input if value.name not in true_inputs]:
        graph.input.remove(value)


def _normalize_constants(onnx: Any, main: Any) -> None:
    outputs = {value.name for value in main.output}
    for graph in list(graphs_in(main)):
        # The converter takes a weight's name to be unique across branches, and no output's.
        for place, weight in reversed(list(enumerate(graph.initializer))):
            if graph is not main or weight.name in outputs:
                constant = onnx.helper.make_node("Constant", [], [weight.name], value=weight)
                graph.node.insert(0, constant)
                del graph.initializer[place]
        # It also overlooks a Constant's value_float and value_floats.
        for node in graph.node:
            for attribute in node.attribute:
                if node.op_type == "Constant" and attribute.name.startswith("value_float"):
                    values = np.array(onnx.helper.get_attribute_value(attribute), np.float32)
                    tensor = onnx.numpy_helper.from_array(values)
                    attribute.CopyFrom(onnx.helper.make_attribute("value", tensor))


def _shape_arithmetic(onnx: Any, graph: Any) -> list[str]:
    """Name the nodes that compute sizes and scales. float16 would round 2049 to 2048."""
    from_data = {value.name for value in graph.input}
    for node in graph.node:
        reads_data = node.op_type not in _SHAPE_QUERIES and from_data.intersection(node.input)
        if reads_data or any(attribute.HasField("g") for attribute in node.attribute):
            from_data.update(filter(None, node.output))
    integers = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
    needed: set[str] = set()
    names = []
    for place, node in reversed(list(enumerate(graph.node))):
        if node.op_type in _SHAPE_QUERIES:
            continue
        if node.op_type in ("Resize", "Upsample"):
            needed.update(filter(None, node.input[1:]))
        to_integer = node.op_type == "Cast" and any(
            attribute.name == "to" and attribute.i in integers for attribute in node.attribute
        )
        if (to_integer or needed.intersection(node.output)) and from_data.isdisjoint(node.output):
            needed.update(filter(None, node.input))
            node.name += f"_float32_{place}"  # ONNX does not require names, or unique ones
            names.append(node.name)
    return names


def _skip_round_trips(onnx: Any, added: Sequence[Any]) -> None:
    # The converter puts casts around each float32 node, and so to float16 and back between two.
    casts = [(node, node.attribute[0].i) for node in added if node.op_type == "Cast"]
    unrounded = {n.output[0]: n.input[0] for n, to in casts if to == onnx.TensorProto.FLOAT16}
    for node, to in casts:
        if to == onnx.TensorProto.FLOAT:
            node.input[0] = unrounded.get(node.input[0], node.input[0])


def _move_casts(main: Any, count: int) -> None:
    # The converter appends every cast to the main graph, even one for a value inside a branch.
    readers: dict[str, dict[str, Any]] = {}
    for cast in main.node[count:]:
        readers.setdefault(cast.input[0], {})[cast.output[0]] = copy.copy(cast)
    del main.node[count:]

    def casts_of(names: Iterable[str]) -> Iterator[Any]:
        for name in names:
            for cast in readers.get(name, {}).values():
                yield cast
                yield from casts_of(cast.output)

    for graph in list(graphs_in(main)):
        given = [value.name for value in (*graph.input, *graph.initializer)]
        made = [given, *(node.output for node in graph.node)]
        for place, names in reversed(list(enumerate(made))):
            for cast in reversed(list(casts_of(names))):
                graph.node.insert(place, cast)


def _import_converter() -> tuple[Any, Any]:
    search_path = list(sys.path)
    try:
        import onnx
        import onnx.inliner
        from onnxruntime.transformers.float16 import convert_float_to_float16
    except ImportError as error:
        raise UnavailableError(
            f"fp16=True needs the onnx and onnxruntime packages with this TensorRT: {error}"
        ) from error
    finally:
        sys.path[:] = search_path  # that package appends its own folder
    return onnx, convert_float_to_float16
