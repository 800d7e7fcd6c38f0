"""The calls that run a loaded net. Its owner checks names and dtypes, and takes turns."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fdhw.errors import DriverError, InputError, OutOfMemoryError
from fdhw.host import HostArray
from fdhw.paddle_mobile.library import Library
from fdhw.paddle_mobile.plan import Plan, Run
from fdhw.shapes import Shape

FLOAT32 = np.dtype(np.float32)

_NO_REASON = "the library gives no reason; from v2.6.0 on, a softmax over the last axis does this"

# Two nets that convolve at once would overwrite, and even free, each other's scratch buffer.
_scratch_lock = threading.RLock()


def _forget_other_threads() -> None:
    global _scratch_lock
    _scratch_lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_other_threads)


class Session:
    """Feeds each input exactly once before each prediction, as the library silently requires.

    It works out shapes again only if the last feed differed from the one before it. So a new shape
    that is fed twice, or whose prediction fails, would leave the old shapes in force.
    """

    def __init__(self, library: Library, handle: Any, plan: Plan) -> None:
        self.plan = plan
        self._library, self._handle = library, handle
        self._lib, self._floats = library.lib, library.ffi.typeof("float[]")
        self._pointer = library.ffi.from_buffer
        self._input_names = [info.name.encode() for info in plan.inputs]
        self._output_names = [info.name.encode() for info in plan.outputs]
        # Per tensor: its name, its dims as C takes them, and its rank.
        self._feeds: list[tuple[bytes, Any, int]] = []
        self._fetches: list[tuple[bytes, Any, int]] = []
        self._input_shapes: tuple[Shape, ...] = ()
        self._run = Run()
        self._interrupted = False

    def reshape(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        """Check and take the input shapes of the predictions to come; return the outputs'."""
        if (given := tuple(shapes)) != self._input_shapes:
            run = self.plan.run(given)
            self._input_shapes = ()
            self._feeds = list(map(self._arguments, self._input_names, given))
            self._fetches = list(map(self._arguments, self._output_names, run.output_shapes))
            self._run, self._input_shapes = run, given
        return self._run.output_shapes

    def predict(self, arrays: Sequence[HostArray]) -> None:
        """Feed one clean array per input, and run."""
        self._begin(arrays)
        for (name, dims, rank), array in zip(self._feeds, arrays, strict=True):
            data = self._pointer(self._floats, array)
            if status := self._lib.pm_feed(self._handle, name, data, dims, rank):
                raise self._library.error("Feed", status)
        self._predict(self._lib.pm_predict)

    def predict_tensor(self, array: HostArray) -> None:
        self._begin([array])
        self._predict(
            self._lib.pm_predict_tensor, self._pointer(self._floats, array), *self._feeds[0][1:]
        )

    def predict_vector(self, array: HostArray) -> HostArray:
        result = _allocate((math.prod(self._run.output_shapes[0]),))
        source, target = self._pointer(self._floats, array), self._pointer(self._floats, result)
        self._begin([array])
        self._predict(self._lib.pm_predict_vector, source, *self._feeds[0][1:], target, result.size)
        if self._run.keeps_nan:
            self._check_result(result)
        return result

    def fetch(self, place: int, out: HostArray | None) -> HostArray:
        """Copy an output into ``out``, a clean array of its shape, or into a new array."""
        if out is None:
            out = _allocate(self._run.output_shapes[place])
        name, dims, rank = self._fetches[place]
        if status := self._lib.pm_fetch(
            self._handle, name, self._pointer(self._floats, out), dims, rank
        ):
            raise self._library.error("Fetch", status, "the library returned no tensor")
        if self._run.keeps_nan:
            self._check_result(out)
        return out

    def _arguments(self, name: bytes, shape: Shape) -> tuple[bytes, Any, int]:
        return name, self._library.ffi.new("int64_t[]", shape), len(shape)

    def _check_result(self, result: HostArray) -> None:
        if np.isnan(result).any():
            raise DriverError(
                "Predict",
                detail=f"a result holds NaN, which the library's {self._run.keeps_nan} of one "
                "column can pick up from old memory and then keeps; load the model again",
            )

    def _begin(self, arrays: Sequence[HostArray]) -> None:
        if self._run.keeps_nan:
            for info, array in zip(self.plan.inputs, arrays, strict=True):
                if not np.isfinite(array).all():
                    raise InputError(
                        f"input {info.name!r} holds NaN or infinity, which the library's "
                        f"{self._run.keeps_nan} of one column would spread to later results"
                    )
        if self._interrupted:
            array = arrays[0]
            # Feeding another shape first makes the library see a change, and start afresh.
            flat = (array.size,) if array.ndim > 1 else (array.size, 1)
            name, dims, rank = self._arguments(self._input_names[0], flat)
            data = self._pointer(self._floats, array)
            if status := self._lib.pm_feed(self._handle, name, data, dims, rank):
                raise self._library.error("Feed", status)
        self._interrupted = True

    def _predict(self, function: Callable[..., int], *arguments: Any) -> None:
        if self._run.uses_scratch:
            with _scratch_lock:
                status = function(self._handle, *arguments)
        else:
            status = function(self._handle, *arguments)
        if status:
            raise self._library.error("Predict", status, _NO_REASON)
        self._interrupted = False


def _allocate(shape: Shape) -> HostArray:
    try:
        return np.empty(shape, FLOAT32)
    except MemoryError:
        raise OutOfMemoryError("malloc", detail=f"no room for a result of shape {shape}") from None
