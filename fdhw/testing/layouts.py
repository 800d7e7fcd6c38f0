"""The same values in every form that a model must accept."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fdhw.dtypes import is_extended
from fdhw.host import HostArray


def _filled(target: HostArray, array: HostArray) -> HostArray:
    target[...] = array
    return target


def _strided(array: HostArray) -> HostArray:
    return _filled(np.ones((*array.shape, 3), array.dtype)[..., 1], array)


def _reversed(array: HostArray) -> HostArray:
    backwards: Any = (..., *[slice(None, None, -1)] * array.ndim)
    return _filled(np.empty(array.shape, array.dtype)[backwards], array)


def _misaligned(array: HostArray) -> HostArray:
    storage = np.empty(array.nbytes + 1, np.uint8)
    return _filled(np.ndarray(array.shape, array.dtype, storage.data, offset=1), array)


def _swapped(array: HostArray) -> HostArray:
    if is_extended(array.dtype):  # ml_dtypes has one byte order
        return array.copy()
    return array.byteswap().view(array.dtype.newbyteorder())


def _read_only(array: HostArray) -> HostArray:
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


class _Subclass(np.ndarray[Any, Any]):
    pass


class _Foreign:
    """Another library's array, which offers only the named attributes."""

    def __init__(self, array: HostArray, *attributes: str) -> None:
        self._array = array.copy()
        self._attributes = attributes
        if is_extended(array.dtype):  # which the other protocols cannot name
            self._attributes = ("__array__",)

    def __getattr__(self, name: str) -> Any:
        if name not in self._attributes:
            raise AttributeError(name)
        return getattr(self._array, name)

    def __repr__(self) -> str:
        return f"<{self._attributes[0]} of {self._array!r}>"


# Each gives a new numpy array that can be written to.
WRITABLE: dict[str, Callable[[HostArray], HostArray]] = {
    "clean": lambda array: array.copy(),
    "fortran": lambda array: array.copy(order="F"),
    "strided": _strided,
    "reversed": _reversed,
    "misaligned": _misaligned,
    "byte-swapped": _swapped,
    "byte-swapped and reversed": lambda array: _reversed(_swapped(array)),
    "subclass": lambda array: array.copy().view(_Subclass),
}
LAYOUTS = {**WRITABLE, "read-only": _read_only}
PROTOCOLS: dict[str, Callable[[HostArray], object]] = {
    "DLPack": lambda array: _Foreign(array, "__dlpack__", "__dlpack_device__"),
    "array interface": lambda array: _Foreign(array, "__array_interface__"),
    "__array__": lambda array: _Foreign(array, "__array__"),
}
