"""Run an ONNX model on ONNX Runtime's CPU provider, as the reference of ``fdhw compare``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fdhw import Backend, InputError, ModelError, Source, UnavailableError
from fdhw.formats import onnx
from fdhw.host import HostArray

_ONLY_FATAL_LOGS = 4


class OnnxReference(Backend):
    """An ONNX file, as it is written: no operators are fused, so none is approximated."""

    name = "ONNX Runtime"

    def __init__(self, source: str, *, cast: bool = False) -> None:
        model = onnx.read(Source(source).content(), source)
        try:
            import onnxruntime
        except ImportError as error:
            raise UnavailableError(
                f"an ONNX reference runs on ONNX Runtime ({error}): run 'pip install onnxruntime'"
            ) from error
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = _ONLY_FATAL_LOGS
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = onnxruntime.InferenceSession(source, settings, ["CPUExecutionProvider"])
        except Exception as error:  # its errors have no common base
            raise ModelError(f"ONNX Runtime cannot load {source}: {error}") from error
        super().__init__(inputs=model.inputs, outputs=model.outputs, cast=cast)

    @classmethod
    def recognizes(cls, source: Source) -> bool:
        return bool(source.head()) and onnx.recognizes(source.content())

    def on_infer(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[HostArray]:
        feed = {tensor.name: array for tensor, array in zip(self.inputs, inputs, strict=True)}
        try:
            results: list[HostArray] = self._session.run(None, feed)
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot run the reference: {error}") from error
        for tensor, result in zip(self.outputs, results, strict=True):
            if not hasattr(result, "dtype"):
                raise ModelError(f"the reference's output {tensor.name!r} is not a tensor")
        return results
