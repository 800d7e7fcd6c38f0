"""What the fuzz tests share: awkward values, and casts worked out one number at a time."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from fdhw.dtypes import is_float

FEWER = settings(max_examples=settings.default.max_examples // 3)  # where examples are dear

EDGES = [sign * 2**bits + step for bits in (0, 7, 8, 15, 16, 24, 31, 32, 53, 63, 64)
         for sign in (1, -1) for step in (-1, 0, 1)]  # fmt: skip
FRACTIONS = [0.5, -0.0, 1e-8, 1 / 3, 448, 465, 65504, 65520, 3.4e38, 3.5e38, math.inf, math.nan]


def awkward_arrays(dtype):
    """Short arrays of the values at which conversions go wrong."""
    if is_float(dtype):
        numbers = st.sampled_from(EDGES + FRACTIONS).map(float) | st.floats()
    elif dtype.kind == "b":
        numbers = st.booleans()
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        numbers = st.sampled_from([n for n in EDGES if low <= n <= high]) | st.integers(low, high)

    def build(values):
        with np.errstate(all="ignore"):
            return np.array(values, float if is_float(dtype) else dtype).astype(dtype)

    return st.lists(numbers | st.integers(0, 1), min_size=1, max_size=3).map(build)


def numbers(array):
    with np.errstate(invalid="ignore"):
        return (array.astype(np.float64) if is_float(array.dtype) else array).ravel().tolist()


def cast_numbers(array, dtype):
    """Return ``array``'s values as ``dtype`` would hold them, or ``None`` if one does not fit."""
    values = [_cast(value, dtype) for value in numbers(array)]
    return None if None in values else values


def _cast(value, dtype):
    if not is_float(dtype):
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        whole = math.isfinite(value) and value == int(value)
        return int(value) if whole and low <= int(value) <= high else None
    if math.isnan(value) or value == 0:
        return float(value)
    if math.isinf(value):
        return None if "fn" in dtype.name else value  # "fn" types are finite
    limits = ml_dtypes.finfo(dtype)
    exponent = max(math.frexp(value)[1] - 1, limits.minexp)
    spacing = Fraction(2) ** (exponent - limits.nmant)
    nearest = round(Fraction(value) / spacing) * spacing  # ties go to even
    return float(nearest) if abs(nearest) <= float(limits.max) else None
