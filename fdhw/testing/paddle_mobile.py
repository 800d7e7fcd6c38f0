"""The stub of ``libpaddle-mobile.so``."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fdhw import libraries
from fdhw.host import HostArray
from fdhw.info import TensorInfo
from fdhw.options import flag
from fdhw.paddle_mobile.library import KIND, Library, open_library
from fdhw.testing import compute
from fdhw.testing.stub import Stub, _Overlay

_RETURNS_FALSE, _THROWS, _NO_MEMORY = 1, 2, 3  # the shim's statuses


def stub_paddle_mobile(
    *, opencl: bool = False, memory: int = 8 << 30, log: bool = True
) -> PaddleMobileStub:
    """Stand in for paddle-mobile in a ``with`` block. The stub loads real Fluid models.

    It is a CPU build unless ``opencl`` is set. ``memory`` is the room for weights and results.
    """
    options = {"opencl": flag("opencl", opencl)}
    return PaddleMobileStub(
        "libfdhw_stub_paddle_mobile.so", memory=memory, log=log, options=options
    )


class PaddleMobileStub(Stub):
    """What ``stub_paddle_mobile`` gives. Calls have the names of ``wrap::Net``'s members."""

    _kind = KIND
    _failures: ClassVar = {
        **dict.fromkeys(["Load", "LoadCombinedMemory", "Feed", "Fetch"], _THROWS),
        **dict.fromkeys(["SetThreadNum", "SetCLPath"], _THROWS),
        "Net": _NO_MEMORY,
        "Predict": _RETURNS_FALSE,
    }
    _other_functions = ("~Net",)
    _calls_back = ("pm_infer", "pm_predict", "pm_predict_tensor", "pm_predict_vector")

    def _open(self, path: Path) -> Library:
        self._ffi = libraries.declarations("stub_paddle_mobile")
        library = open_library(path, "the stub")
        raising = {name: self._raising(getattr(library.lib, name)) for name in self._calls_back}
        return replace(library, lib=_Overlay(library.lib, raising))

    def _on_event(self, event: int, data: Any) -> None:
        prediction = self._ffi.cast("stub_paddle_prediction_t *", data)
        count = prediction.input_count
        tensors = list(map(self._view, prediction.tensors[0 : count + prediction.output_count]))
        inputs = {name: array.copy() for name, array in tensors[:count]}
        wanted = [TensorInfo(name, array.shape, array.dtype) for name, array in tensors[count:]]
        results = compute.results(self.compute, "main", inputs, wanted)
        for (_, array), result in zip(tensors[count:], results, strict=True):
            if result is not None:
                array[...] = result

    def _view(self, tensor: Any) -> tuple[str, HostArray]:
        shape = tuple(tensor.dims[0 : tensor.rank])
        data = self._ffi.buffer(tensor.data, 4 * math.prod(shape))
        return self._ffi.string(tensor.name).decode(), np.ndarray(shape, np.float32, data)
