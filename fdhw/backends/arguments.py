"""Check what a caller passes to a model, and put it in the form that backends are promised."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from fdhw import casting
from fdhw.arrays import DeviceArray, as_writable_array
from fdhw.device import Device
from fdhw.dtypes import as_dtype
from fdhw.errors import InputError, ModelError
from fdhw.host import HostArray, cleaned
from fdhw.info import TensorInfo
from fdhw.shapes import Shape, fits

Array = HostArray | DeviceArray


class Tensors:
    """A model's inputs or its outputs, and the rules for arrays that stand for them."""

    def __init__(self, role: str, infos: Sequence[TensorInfo], device: Device) -> None:
        self.role = role
        self.infos = tuple(infos)
        self.names = [info.name for info in infos]
        self.dtypes = [info.dtype for info in infos]
        self.labels = [f"{role} {name!r}" for name in self.names]
        self.device = device
        # A CPU's device arrays are not passed as they are, but as numpy views.
        self._array_type = None if device.kind == "cpu" else device._array_type

    def in_order(self, given: Any, *, partial: bool = False) -> list[Any]:
        """Return one value per tensor. With ``partial``, ``None`` stands for one left out."""
        names, kind = self.names, type(given)
        if kind is dict and len(given) == len(names):
            try:
                return [given[names[0]]] if len(names) == 1 else [given[name] for name in names]
            except KeyError:
                pass
        if kind is ndarray:
            values = [given]
        elif kind is list or isinstance(given, (list, tuple)):
            values = [*given]
        elif isinstance(given, Mapping):
            self._check_names(given, partial)
            return [given.get(name) for name in names]
        else:
            values = [given]
        if len(values) != len(names):
            raise InputError(f"got {len(values)} {self.role} arrays, but {self._expected()}")
        return values

    def by_name(self, values: Sequence[Any]) -> dict[str, Any]:
        """Return one value per tensor as a dict."""
        names = self.names
        if len(values) != len(names):
            raise ModelError(f"the backend gave {len(values)} arrays, but {self._expected()}")
        return {names[0]: values[0]} if len(names) == 1 else dict(zip(names, values))  # noqa: B905

    def is_ready(self, place: int, value: Any) -> bool:
        """Tell, quickly, whether ``value`` can go to a backend as it is, given the right shape."""
        if type(value) is ndarray:
            return value.dtype is self.dtypes[place] and value.flags.carray
        return (
            type(value) is self._array_type
            and value._dtype is self.dtypes[place]
            and value._device is self.device
        )

    def adopt_input(self, place: int, value: Any, cast: bool) -> Array:
        """Return an input, uncopied, once its dtype is known to be usable."""
        what, wanted = self.labels[place], self.dtypes[place]
        if cast and isinstance(value, list | tuple | int | float):
            try:
                value = np.array(value)
            except ValueError as error:
                raise InputError(f"{what} is not an array: {error}") from None
        array = self.device._adopt(value, what)
        if wanted is None:
            try:
                as_dtype(array.dtype)
            except InputError as error:
                raise InputError(f"{what}: {error}") from None
        elif not _same_numbers(array.dtype, wanted):
            if not cast:
                raise InputError(
                    f"{what} has dtype {array.dtype}, but the model takes {wanted}; "
                    + self._dtype_advice(place)
                )
            casting.check_castable(array.dtype, self.infos[place], what)
        return array

    def conform_input(self, place: int, array: Array) -> Array:
        """Return an adopted input with the model's dtype and, on the host, a clean layout."""
        wanted = self.dtypes[place]
        if wanted is None:
            wanted = as_dtype(array.dtype)
        if isinstance(array, DeviceArray):
            if array.dtype == wanted:
                return array
            array = array.numpy()
        if _same_numbers(array.dtype, wanted):
            return cleaned(array, wanted)
        return casting.cast(array, wanted, self.labels[place])

    def check_input_shapes(self, shapes: Sequence[Shape]) -> None:
        """Refuse a shape that the model's declaration, or the device, rules out."""
        for what, info, shape in zip(self.labels, self.infos, shapes, strict=True):
            if not fits(shape, info.shape):
                raise InputError(
                    f"{what} has shape {shape}, but the model takes {info.shape}"
                    + _shape_advice(shape, info.shape)
                )

    def adopt_output(self, place: int, value: Any, shape: Shape | None) -> Array:
        """Return a view through which an ``out=`` array is filled. ``shape`` is the result's."""
        what, info = self.labels[place], self.infos[place]
        array = None
        if type(value) is not ndarray:
            array = self.device._adopt_device_array(value, what, writable=True)
        if array is None:
            array = as_writable_array(value, f"the array for {what}")
        self.check_output(place, array, info.shape if shape is None else shape, info.dtype)
        return array

    def check_output(
        self, place: int, array: Array, shape: Shape | None, dtype: np.dtype[Any] | None
    ) -> None:
        """Refuse an ``out=`` array that cannot hold a result of ``shape`` and ``dtype``."""
        if not fits(array.shape, shape) or (
            dtype is not None and not _same_numbers(array.dtype, dtype)
        ):
            raise InputError(
                f"the array for {self.labels[place]} is {array.dtype} of shape {array.shape}, "
                f"but the result is {dtype} of shape {shape}"
            )

    def _check_names(self, given: Mapping[Any, Any], partial: bool) -> None:
        for name in given:
            if name not in self.names:
                raise InputError(f"there is no {self.role} {name!r}; {self._expected()}")
        for name in () if partial else self.names:
            if name not in given:
                raise InputError(f"{self.role} {name!r} is missing; {self._expected()}")

    def _expected(self) -> str:
        listed = ", ".join(map(repr, self.names)) or "none"
        return (
            f"the model has {len(self.names)} {self.role}{'s' * (len(self.names) != 1)}: {listed}"
        )

    def _dtype_advice(self, place: int) -> str:
        if self.infos[place].quantization is not None:
            return "it is quantised, so pass its integers or load with float_io=True"
        return "convert it, or load with cast=True"


def _same_numbers(dtype: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    return dtype == wanted or (not dtype.isnative and dtype.newbyteorder() == wanted)


def _shape_advice(shape: Shape, declared: Shape | None) -> str:
    if len(shape) == 4 and fits((shape[0], shape[3], shape[1], shape[2]), declared):
        return "; it looks like NHWC, which transpose(0, 3, 1, 2) turns into NCHW"
    if fits((1, *shape), declared):
        return "; it seems to lack the batch axis"
    return " (-1 marks a size that may vary)" if declared and -1 in declared else ""
