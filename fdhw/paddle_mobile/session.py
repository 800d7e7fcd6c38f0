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
from fdhw.info import TensorInfo
from fdhw.paddle_mobile.library import Library
from fdhw.paddle_mobile.plan import Plan, Run
from fdhw.shapes import Shape

FLOAT32 = np.dtype(np.float32)

# Its place, its name, its shape, and that shape as C takes it: the dims and the rank.
_Tensor = tuple[int, bytes, Shape, Any, int]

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
        self._feed, self._fetch = library.lib.pm_feed, library.lib.pm_fetch
        self._feeds: list[_Tensor] = []
        self._fetches: list[_Tensor] = []
        self._input_shapes: tuple[Shape, ...] = ()
        self._run = Run()
        self._interrupted = False

    def reshape(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        """Check and take the input shapes of the predictions to come; return the outputs'."""
        if (given := tuple(shapes)) != self._input_shapes:
            run = self.plan.run(given)
            self._input_shapes = ()
            self._feeds = self._tensors(self.plan.inputs, given)
            self._fetches = self._tensors(self.plan.outputs, run.output_shapes)
            self._run, self._input_shapes = run, given
        return self._run.output_shapes

    def predict(self, arrays: Sequence[HostArray]) -> None:
        """Feed one clean array per input, and run."""
        if self._interrupted or self._run.keeps_nan:
            self._prepare(arrays)
        self._interrupted = True
        for place, name, _, dims, rank in self._feeds:
            data = self._pointer(self._floats, arrays[place])
            if status := self._feed(self._handle, name, data, dims, rank):
                raise self._library.error("Feed", status)
        self._predict(self._lib.pm_predict, (self._handle,))

    def predict_tensor(self, array: HostArray) -> None:
        self._predict(self._lib.pm_predict_tensor, self._only_input(array))

    def predict_vector(self, array: HostArray) -> HostArray:
        shape = (math.prod(self._run.output_shapes[0]),)
        try:
            result = np.empty(shape, FLOAT32)
        except MemoryError:
            raise _no_room(shape) from None
        target = self._pointer(self._floats, result)
        self._predict(self._lib.pm_predict_vector, (*self._only_input(array), target, result.size))
        if self._run.keeps_nan:
            self._check_result(result)
        return result

    def fetch(self, place: int) -> HostArray:
        """Return a copy of one output."""
        return self.fetch_into({place: None}, self._fetches[place : place + 1])[0]

    def fetch_into(self, out: Any, tensors: Sequence[_Tensor] = ()) -> list[HostArray]:
        """Copy each output to its place in ``out``: a clean array, or ``None`` for a new one."""
        results = []
        for place, name, shape, dims, rank in tensors or self._fetches:
            result = out[place]
            if result is None:
                try:
                    result = np.empty(shape, FLOAT32)
                except MemoryError:
                    raise _no_room(shape) from None
            data = self._pointer(self._floats, result)
            if status := self._fetch(self._handle, name, data, dims, rank):
                raise self._library.error("Fetch", status, "the library returned no tensor")
            if self._run.keeps_nan:
                self._check_result(result)
            results.append(result)
        return results

    def _tensors(self, infos: Sequence[TensorInfo], shapes: Sequence[Shape]) -> list[_Tensor]:
        new = self._library.ffi.new
        return [
            (place, infos[place].name.encode(), shape, new("int64_t[]", shape), len(shape))
            for place, shape in enumerate(shapes)
        ]

    def _only_input(self, array: HostArray) -> tuple[Any, ...]:
        """Return the first arguments of a prediction that feeds its own input."""
        self._prepare([array])
        self._interrupted = True
        *_, dims, rank = self._feeds[0]
        return self._handle, self._pointer(self._floats, array), dims, rank

    def _check_result(self, result: HostArray) -> None:
        if np.isnan(result).any():
            raise DriverError(
                "Predict",
                detail=f"a result holds NaN, which the library's {self._run.keeps_nan} of one "
                "column can pick up from old memory and then keeps; load the model again",
            )

    def _prepare(self, arrays: Sequence[HostArray]) -> None:
        if self._run.keeps_nan:
            for info, array in zip(self.plan.inputs, arrays, strict=True):
                if not np.isfinite(array).all():
                    raise InputError(
                        f"input {info.name!r} holds NaN or infinity, which the library's "
                        f"{self._run.keeps_nan} of one column would spread to later results"
                    )
        if self._interrupted:
            # Feeding another shape first makes the library see a change, and start afresh.
            array, name = arrays[0], self.plan.inputs[0].name.encode()
            flat = (array.size,) if array.ndim > 1 else (array.size, 1)
            data = self._pointer(self._floats, array)
            if status := self._feed(self._handle, name, data, flat, len(flat)):
                raise self._library.error("Feed", status)

    def _predict(self, function: Callable[..., int], arguments: tuple[Any, ...]) -> None:
        if self._run.uses_scratch:
            with _scratch_lock:
                status = function(*arguments)
        else:
            status = function(*arguments)
        if status:
            raise self._library.error("Predict", status, _NO_REASON)
        self._interrupted = False


def _no_room(shape: Shape) -> OutOfMemoryError:
    return OutOfMemoryError("malloc", detail=f"no room for a result of shape {shape}")
