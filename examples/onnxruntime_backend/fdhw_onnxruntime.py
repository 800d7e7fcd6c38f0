"""ONNX Runtime on the CPU, as a backend: ``fdhw.load("model.onnx", backend="onnxruntime")``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import fdhw

_DTYPES = {"float": "float32", "double": "float64"}  # ONNX's other names are numpy's


class OnnxRuntimeBackend(fdhw.Backend):
    """Runs an ONNX model. ``threads=0`` leaves their number to ONNX Runtime."""

    name = "onnxruntime"

    def __init__(
        self, source: object, *, device: int | str = "cpu", threads: int = 0, cast: bool = False
    ) -> None:
        import onnxruntime  # not at the top: fdhw may import every backend to ask about a file

        if device not in ("cpu", 0):
            raise fdhw.InputError(f"this backend's only device is 'cpu', not {device!r}")
        if type(threads) is not int or not 0 <= threads <= 1024:
            raise fdhw.InputError(f"threads must be an integer from 0 to 1024, not {threads!r}")
        file = fdhw.Source(source)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        settings.log_severity_level = 4  # its errors are raised, and need not be printed too
        model = file.path or bytes(file.content())
        try:
            session = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
        except Exception as error:  # its exceptions have no common base
            raise fdhw.ModelError(f"ONNX Runtime cannot load {file}: {error}") from error
        self._start(session, cast)

    def _start(self, session: Any, cast: bool) -> None:
        self._session, self._casts = session, cast
        super().__init__(
            inputs=[_describe(tensor) for tensor in session.get_inputs()],
            outputs=[_describe(tensor) for tensor in session.get_outputs()],
            metadata=session.get_modelmeta().custom_metadata_map,
            cast=cast,
        )

    def on_infer(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Any]:
        feed = {info.name: array for info, array in zip(self.inputs, inputs, strict=True)}
        try:
            return list(self._session.run(None, feed))
        except Exception as error:
            raise fdhw.DriverError("InferenceSession.run", detail=str(error)) from error

    def on_clone(self) -> OnnxRuntimeBackend:
        twin = object.__new__(type(self))
        twin._start(self._session, self._casts)  # one session may run on many threads at once
        return twin

    def on_close(self) -> None:
        del self._session


def _describe(tensor: Any) -> fdhw.TensorInfo:
    element = tensor.type.removeprefix("tensor(").removesuffix(")")
    shape = [size if isinstance(size, int) else -1 for size in tensor.shape]
    try:
        # ONNX Runtime gives no axes both for a scalar and for an unknown rank.
        return fdhw.TensorInfo(tensor.name, shape or None, _DTYPES.get(element, element))
    except fdhw.InputError:
        raise fdhw.ModelError(f"{tensor.name!r} has the unsupported type {tensor.type}") from None
