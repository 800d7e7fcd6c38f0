"""Fill the arrays that a caller passes as ``out=``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fdhw.arrays import DeviceArray, Memory
from fdhw.backends.arguments import Array, Tensors
from fdhw.errors import InputError
from fdhw.shapes import Shape


class Targets:
    """The ``out=`` of one call.

    ``direct`` has, per output, the array that a backend may write straight into, or ``None``.
    """

    __slots__ = ("_arrays", "_given", "_on_device", "_outputs", "direct")

    def __init__(
        self,
        outputs: Tensors,
        out: Any,
        shapes: Sequence[Shape | None],
        on_device: bool,
        held: list[Memory],
    ) -> None:
        self._outputs, self._on_device = outputs, on_device
        self._given = outputs.in_order(out, partial=True)
        self._arrays: list[Any] = self._given.copy()
        self.direct: list[Any] = self._given.copy()
        for place, value in enumerate(self._given):
            if value is None:
                continue
            array = value
            if not (outputs.is_ready(place, value) and value.shape == shapes[place]):
                array = self._arrays[place] = outputs.adopt_output(place, value, shapes[place])
                clean = isinstance(array, DeviceArray) or (
                    array.flags.carray and array.dtype.isnative
                )
                self.direct[place] = array if clean else None
            if isinstance(array, DeviceArray):
                array._memory._hold()
                held.append(array._memory)
            elif on_device and not (
                isinstance(value, DeviceArray) and outputs.device.kind == "cpu"
            ):
                raise InputError(
                    f"enqueue needs an array on {outputs.device} for {outputs.labels[place]}"
                )
            for earlier in range(place):
                if overlap(self._arrays[earlier], array):
                    labels = outputs.labels[earlier], outputs.labels[place]
                    raise InputError("the arrays for {} and {} overlap".format(*labels))

    def spare(self, inputs: Sequence[Array]) -> None:
        """Keep a backend from writing over an input that it may still be reading."""
        for place, target in enumerate(self.direct):
            for array in inputs:
                if overlap(target, array):
                    self.direct[place] = None

    def fill(self, results: Sequence[Array]) -> list[Any]:
        """Copy what was not written in place, and return the results as the caller gets them."""
        filled: list[Any] = list(results)
        pending = []
        for place, target in enumerate(self._arrays):
            if target is None:
                continue
            result, given = results[place], self._given[place]
            if result is not target:  # all are checked before any is written
                self._outputs.check_output(place, target, result.shape, result.dtype)
                pending.append((target, result))
            foreign = self._on_device and not isinstance(given, DeviceArray)
            filled[place] = target if foreign else given
        for target, result in pending:
            if isinstance(target, DeviceArray):
                target.copy_from(result)
            else:
                np.copyto(target, result)
        return filled

    def covers(self, place: int) -> bool:
        """Tell whether the caller gave an array for this output."""
        return self._given[place] is not None


def overlap(first: Any, second: Any) -> bool:
    """Tell whether two arrays have any byte in common. ``None`` has none."""
    if isinstance(first, DeviceArray) and isinstance(second, DeviceArray):
        return -first._nbytes < first.ptr - second.ptr < second._nbytes
    return type(first) is np.ndarray is type(second) and np.shares_memory(first, second)
