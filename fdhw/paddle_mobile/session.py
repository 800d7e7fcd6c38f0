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

_HINTS = {  # for the failures to which the library gives no words
    "Predict": "no reason is given; from v2.6.0 on, a softmax over the last axis does this",
    "Fetch": "the library returned no tensor",
}

# Two nets that convolve at once would overwrite, and even free, each other's scratch buffer.
_scratch_lock = threading.RLock()


def _forget_other_threads() -> None:
    global _scratch_lock
    _scratch_lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_other_threads)


class Session:
    """Feeds each input exactly once before each prediction, as the library silently requires.

    It works out shapes again only if the last feed differed from the one before it. So a new shape
    that is fed twice, or whose prediction fails, would leave the old shapes in force. And an image
    smaller than the last makes it allocate every layer at the input's height and width, and crash
    if that fails. A detour cures both: the same values are first fed under another rank.
    """

    def __init__(self, library: Library, handle: Any, plan: Plan) -> None:
        self.plan = plan
        self._library, self._handle = library, handle
        self._lib, self._floats = library.lib, library.ffi.typeof("float[]")
        self._pointer = library.ffi.from_buffer
        self._names = [
            library.ffi.new("char[]", info.name.encode()) for info in (*plan.inputs, *plan.outputs)
        ]
        self._dims: list[Any] = []
        self._tensors: Any = None  # the inputs, then the outputs: it points into the two above
        self._input_shapes: tuple[Shape, ...] = ()
        self._input_size = 0
        self._run = Run()
        self._needs_detour = False

    def reshape(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        """Check and take the input shapes of the predictions to come; return the outputs'."""
        if (given := tuple(shapes)) != self._input_shapes:
            run, new = self.plan.run(given), self._library.ffi.new
            size = math.prod(given[0])
            if len(given) == 1 and len(given[0]) == 4 and size < self._input_size:
                self._needs_detour = True
            self._input_shapes, self._input_size = (), size
            self._dims = [new("int64_t[]", shape) for shape in (*given, *run.output_shapes)]
            pairs = zip(self._names, self._dims, strict=True)
            self._tensors = new("pm_tensor[]", [(name, dims, len(dims)) for name, dims in pairs])
            self._run, self._input_shapes = run, given
        return self._run.output_shapes

    def infer(self, arrays: Sequence[HostArray], out: Sequence[Any]) -> list[HostArray]:
        """Run on one clean array per input, and copy an output for each entry of ``out``.

        An entry is a clean array to fill, or ``None`` for a new one. This is the hot path.
        """
        run, pointer, floats = self._run, self._pointer, self._floats
        if self._needs_detour or run.keeps_nan:
            self._prepare(arrays)
        data = []
        results: list[HostArray] = []
        for array in arrays:
            data.append(pointer(floats, array))
        for result in out:
            if result is None:
                result = _empty(run.output_shapes[len(results)])
            results.append(result)
            data.append(pointer(floats, result))
        arguments = (self._handle, self._tensors, data, len(arrays), len(results))
        if status := self._predict(self._lib.pm_infer, arguments):
            step = self._library.ffi.string(self._lib.pm_last_step(self._handle))
            raise self._error(step.decode(), status)
        if run.keeps_nan:
            for result in results:
                self._check_result(result)
        return results

    def predict_tensor(self, array: HostArray) -> None:
        if status := self._predict(self._lib.pm_predict_tensor, self._only_input(array)):
            raise self._error("Predict", status)

    def predict_vector(self, array: HostArray) -> HostArray:
        result = _empty((math.prod(self._run.output_shapes[0]),))
        arguments = (*self._only_input(array), self._pointer(self._floats, result), result.size)
        if status := self._predict(self._lib.pm_predict_vector, arguments):
            raise self._error("Predict", status)
        self._check_result(result)
        return result

    def fetch(self, place: int) -> HostArray:
        """Return a copy of one output."""
        result = _empty(self._run.output_shapes[place])
        tensor = self._tensors[len(self.plan.inputs) + place]
        data = self._pointer(self._floats, result)
        if status := self._lib.pm_fetch(self._handle, tensor.name, data, tensor.dims, tensor.rank):
            raise self._error("Fetch", status)
        self._check_result(result)
        return result

    def _only_input(self, array: HostArray) -> tuple[Any, ...]:
        """Return the first arguments of a prediction that feeds its own input."""
        self._prepare([array])
        return self._handle, self._pointer(self._floats, array), array.shape, array.ndim

    def _check_result(self, result: HostArray) -> None:
        if self._run.keeps_nan and np.isnan(result).any():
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
        if self._needs_detour:
            array = arrays[0]
            flat = (array.size,) if array.ndim > 1 else (array.size, 1)
            data = self._pointer(self._floats, array)
            if status := self._lib.pm_feed(self._handle, self._names[0], data, flat, len(flat)):
                raise self._error("Feed", status)

    def _predict(self, function: Callable[..., int], arguments: tuple[Any, ...]) -> int:
        self._needs_detour = True
        if self._run.uses_scratch:
            with _scratch_lock:
                status = function(*arguments)
        else:
            status = function(*arguments)
        self._needs_detour = status != 0
        return status

    def _error(self, function: str, status: int) -> DriverError:
        return self._library.error(function, status, _HINTS.get(function, ""))


def _empty(shape: Shape) -> HostArray:
    try:
        return np.empty(shape, FLOAT32)
    except MemoryError:
        raise OutOfMemoryError("malloc", detail=f"no room for a result of shape {shape}") from None
