"""Convert numbers between dtypes without ever changing one silently, beyond float rounding."""

from __future__ import annotations

from typing import Any

import numpy as np

from fdhw.dtypes import is_extended, is_float
from fdhw.errors import InputError
from fdhw.host import HostArray, cleaned
from fdhw.info import TensorInfo


def check_castable(source: np.dtype[Any], tensor: TensorInfo, what: str) -> None:
    """Refuse a ``source`` dtype whose meaning for ``tensor`` would be a guess."""
    target = tensor.dtype
    if target is None:
        return
    problem = None
    if not (source.kind in "biu" or is_float(source) or source.kind == target.kind == "c"):
        problem = "there is no such conversion"
    elif tensor.quantization is not None and is_float(source):
        problem = "the tensor is quantised; pass its integers, or load with float_io=True"
    elif source.kind == "u" and source.itemsize == target.itemsize == 2 and is_float(target):
        problem = f"say which you mean: .view('{target}') for bits, .astype('{target}') for numbers"
    if problem:
        raise InputError(f"{what} has dtype {source}, which is not cast to {target}: {problem}")


def cast(array: HostArray, dtype: np.dtype[Any], what: str) -> HostArray:
    """Return a clean array of ``dtype`` with the values of ``array``, which must all fit."""
    array = cleaned(
        array, array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
    )
    if array.dtype == dtype:
        return array
    if is_extended(array.dtype):
        array = array.astype(np.float32)  # exact, and numpy can compute with it
    with np.errstate(all="ignore"):
        if dtype.kind in "biu":
            _check_integers(array, dtype, what)
            return array.astype(dtype)
        return _round(array, dtype, what)


def _check_integers(array: HostArray, dtype: np.dtype[Any], what: str) -> None:
    if array.size == 0:
        return
    if array.dtype.kind == "f":
        whole = np.isfinite(array) & (array == np.floor(array))
        if not whole.all():
            raise InputError(f"{what} holds {array[~whole][0]}, but {dtype} needs whole numbers")
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for extreme in (int(array.min()), int(array.max())):  # Python's ints compare exactly
        if not low <= extreme <= high:
            raise InputError(f"{what} holds {extreme}, which does not fit {dtype}")


def _round(array: HostArray, dtype: np.dtype[Any], what: str) -> HostArray:
    result = array.astype(dtype)
    wide = result.astype(np.float32) if is_extended(dtype) else result
    if not np.isfinite(wide).all():
        lost = _overflowed(array.real, wide.real)
        if dtype.kind == "c":
            lost = lost | _overflowed(array.imag, wide.imag)
        if lost.any():
            raise InputError(f"{what} holds {array[lost][0]}, which does not fit {dtype}")
    return result


def _overflowed(before: HostArray, after: HostArray) -> HostArray:
    # An overflow gives inf, or NaN in a type that has no inf.
    lost: HostArray = ~np.isfinite(after) & (after != before) & ~np.isnan(before)
    return lost
