"""Fill the arrays that a caller passes as ``out=``."""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_
from typing import Any

import numpy as np

from fdhw.arrays import DeviceArray
from fdhw.backends.arguments import Array, Outputs
from fdhw.errors import InputError
from fdhw.forms import hold_if_alike, overlaps
from fdhw.resources import Hold


class Targets:
    """The ``out=`` of one call.

    ``given`` has, per output, the caller's own object or ``None``. ``direct`` has the array that
    a backend may write straight into, or ``None``.
    """

    __slots__ = ("_arrays", "_on_device", "_outputs", "direct", "given")

    def __init__(
        self,
        outputs: Outputs,
        out: object,
        inputs: Sequence[Array],
        on_device: bool,
        held: list[Hold],
    ) -> None:
        """Check ``out``. A backend is kept from writing over any of ``inputs``."""
        self._outputs, self._on_device = outputs, on_device
        self.given = self._arrays = self.direct = given = outputs.in_order(out, True)
        if_all_on_device = len(held) + len(given)
        if not hold_if_alike(given, outputs.forms, outputs.device, held) or (
            on_device and len(held) != if_all_on_device
        ):
            self._adopt(held)
        if inputs or len(given) > 1:
            for target, other in overlaps(self._arrays, inputs):
                if other < len(given):
                    labels = outputs.labels[target], outputs.labels[other]
                    raise InputError("the arrays for {} and {} overlap".format(*labels))
                if self.direct is given:
                    self.direct = given.copy()
                self.direct[target] = None

    def fill(self, results: Sequence[Array]) -> Sequence[Any]:
        """Copy what was not written in place, and return the results as the caller gets them."""
        if len(results) != len(self.given):
            raise self._outputs.wrong_count(results)
        if all(map(is_, results, self.given)):
            return self.given
        filled: list[Any] = list(results)
        pending = []
        for place, target in enumerate(self._arrays):
            if target is None:
                continue
            result, given = results[place], self.given[place]
            if (part := self._outputs.part_for(place, target, result.shape)) is not target:
                target = given = part
            if result is not target:  # all are checked before any is written
                self._outputs.check(place, target, result.shape, result.dtype)
                pending.append((target, result))
            foreign = self._on_device and not isinstance(given, DeviceArray)
            filled[place] = target if foreign else given
        for target, result in pending:  # neither copies a part that the backend wrote in place
            if isinstance(target, DeviceArray):
                target.copy_from(result)
            else:
                np.copyto(target, result)
        return filled

    def _adopt(self, held: list[Hold]) -> None:
        outputs = self._outputs
        self._arrays, self.direct = self.given.copy(), self.given.copy()
        for place, value in enumerate(self.given):
            if value is None:
                continue
            array = self._arrays[place] = self.direct[place] = outputs.adopt(place, value)
            if isinstance(array, DeviceArray):
                held.append(array.memory.held())
            elif self._on_device and not (
                isinstance(value, DeviceArray) and outputs.device.kind == "cpu"
            ):
                raise InputError(
                    f"enqueue needs an array on {outputs.device} for {outputs.labels[place]}"
                )
            elif not (array.flags.carray and array.dtype.isnative):
                self.direct[place] = None
