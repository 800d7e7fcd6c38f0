"""``float_io`` and ``cast``, through the stub, against plain references."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fdhw
from fdhw import InputError, Quantization
from fdhw.dtypes import as_dtype, is_float
from fdhw.testing import strategies
from tests.core.references import awkward_arrays, cast_numbers, numbers
from tests.fuzz.models import load_echo

QUANTISED = st.sampled_from(["int8", "uint8", "int16", "uint16"]).map(np.dtype)
SCALES = st.sampled_from([0.5, 0.25, 2.0]) | st.floats(2**-10, 0.75, width=32)
SOURCES = strategies.dtypes().filter(lambda dtype: dtype.kind != "c" and "e8m0" not in dtype.name)


def quantise(x, scale, zero_point, dtype):
    """The vendor's rule: multiply in float32, round halves away from zero, and saturate."""
    with np.errstate(over="ignore"):
        scaled = (x * np.float32(1 / scale) + np.float32(zero_point)).astype(np.float64)
    rounded = np.sign(scaled) * np.floor(np.abs(scaled) + 0.5)
    return np.clip(rounded, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@given(QUANTISED, SCALES, st.integers(0, 127), st.data())
def test_quantisation_agrees_with_numpy(tpu, dtype, scale, offset, data):
    zero_point = offset - 64 * (dtype.kind == "i")
    halves = st.integers(-600, 600).map(lambda n: n * scale / 2)
    values = data.draw(st.lists(halves | st.floats(width=32, allow_nan=False), min_size=1))
    x, seen = np.array(values, np.float32), []
    with load_echo(tpu, x.shape, dtype, Quantization(scale, zero_point), float_io=True) as model:
        tpu.compute = lambda inputs: seen.append(inputs["x"]) or {"y": inputs["x"]}
        y = model.infer(data.draw(strategies.layouts(x)))["y"]
        with pytest.raises(InputError, match="NaN"):
            model.infer(x * np.float32("nan"))
    q = quantise(x, scale, zero_point, dtype)
    assert [(array.dtype, array.tolist()) for array in seen] == [(dtype, q.tolist())]
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, (q.astype(np.float64) - zero_point) * scale, rtol=2**-23)


def check_echo(model, x, expected):
    if expected is None:
        with pytest.raises(InputError, match="input 'x'"):
            model.infer(x)
    else:
        y = model.infer(x)["y"]
        assert y.dtype == model.outputs[0].dtype
        assert np.array_equal(numbers(y), expected, equal_nan=True)


@given(st.sampled_from(["float16", "bfloat16"]), awkward_arrays(np.dtype(np.float32)))
def test_half_precision_rounds_to_nearest_and_never_overflows(tpu, name, x):
    with load_echo(tpu, x.shape, name, float_io=True) as model:
        assert model.inputs[0].dtype == model.outputs[0].dtype == np.float32
        check_echo(model, x, cast_numbers(x, as_dtype(name)))


@given(SOURCES, strategies.dtypes(fdhw.dtypes.SOPHGO), st.booleans(), st.data())
def test_cast_agrees_with_exact_arithmetic(tpu, source, target, quantised, data):
    x = data.draw(awkward_arrays(source).flatmap(strategies.layouts))
    quantised &= target.kind in "iu" and target.itemsize <= 2
    guess = (quantised and is_float(source)) or (
        source == np.uint16 and target.name in ("float16", "bfloat16")
    )
    with load_echo(tpu, x.shape, target, Quantization(0.5) if quantised else None, cast=True) as m:
        check_echo(m, x, None if guess else cast_numbers(x, target))


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_float_io_converts_straight_into_out_and_allocates_nothing_large(tpu, dtype):
    quantization = Quantization(0.5) if dtype == "int8" else None
    x = np.resize(np.float32([1, -2.5, 3]), (4, 100_000))
    with load_echo(tpu, x.shape, dtype, quantization, float_io=True) as model:
        first, out = model.infer(x)["y"], np.empty_like(x)
        assert model.infer(-x, out=out)["y"] is out
        assert np.array_equal(first, x) and np.array_equal(out, -x)

        tpu.compute = None  # which allocates
        tracemalloc.start()
        try:
            model.infer(x, out=out)
            assert tracemalloc.get_traced_memory()[1] < x.size / 4
        finally:
            tracemalloc.stop()
