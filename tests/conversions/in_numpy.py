"""The conversions in plain numpy, which the native ones must match in bits and in words."""

import numpy as np

from fdhw import InputError
from fdhw.dtypes import is_extended


def cast(array, dtype, what):
    array = array.copy(order="C")
    if array.dtype == dtype:
        return array
    if is_extended(array.dtype):
        array = array.astype(np.float32)
    with np.errstate(all="ignore"):
        if dtype.kind in "iu":
            _check_integers(array, dtype, what)
            return array.astype(dtype)
        result = array.astype(dtype)
        wide = result.astype(np.float32) if is_extended(dtype) else result
        lost = ~np.isfinite(wide) & (wide != array) & ~np.isnan(array)
    if lost.any():
        raise InputError(f"{what} holds {array[lost][0]}, which does not fit {dtype}")
    return result


def _check_integers(array, dtype, what):
    if array.dtype.kind == "f":
        whole = np.isfinite(array) & (array == np.floor(array))
        if not whole.all():
            raise InputError(f"{what} holds {array[~whole][0]}, but {dtype} needs whole numbers")
    for extreme in (int(array.min()), int(array.max())) if array.size else ():
        if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
            raise InputError(f"{what} holds {extreme}, which does not fit {dtype}")


def quantize(array, dtype, scale, zero_point, what):
    if np.isnan(array).any():
        raise InputError(f"{what} holds NaN, which {dtype} cannot stand for")
    with np.errstate(over="ignore"):
        scaled = np.array(array * np.float32(scale) + np.float32(zero_point), np.float64)
    scaled += np.copysign(0.5, scaled)
    limits = np.iinfo(dtype)
    return np.clip(scaled, limits.min, limits.max, out=scaled).astype(dtype)


def dequantize(array, scale, zero_point):
    real = array.astype(np.float32)
    real -= np.float32(zero_point)
    with np.errstate(over="ignore"):
        real *= np.float32(scale)
    return real


def normalize(planes, mean, std):
    mean, std = (np.array(each, np.float32)[:, None, None] for each in (mean, std))
    return (planes.astype(np.float32) - mean) / std
