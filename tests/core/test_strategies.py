import math

import numpy as np
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

import fdhw
from fdhw import InputError, NetworkInfo, TensorInfo
from fdhw.testing import strategies
from tests.core.fakes import Arithmetic
from tests.core.references import FEWER

FIRST_FOUND = settings(max_examples=2000, phases=["generate"])


@pytest.fixture(params=[False, True], ids=["strict", "casting"])
def model(request):
    with Arithmetic(cast=request.param) as model:
        yield model


@FEWER
@given(st.data())
def test_a_model_takes_the_valid_and_refuses_the_invalid(model, data):
    inputs = data.draw(strategies.valid_inputs(model, protocols=True))
    assert model(inputs)["sum"].shape[1:] == (3,)
    with pytest.raises(InputError):
        model(data.draw(strategies.invalid_inputs(model)))


@FEWER
@given(st.data())
def test_shapes_follow_the_stages_or_share_the_batch(data):
    infos = (TensorInfo("a", (-1, 2), "int32"), TensorInfo("b", (-1,), "float16"))
    free = data.draw(strategies.valid_inputs(infos, values=(3, 4)))
    assert len(free["a"]) == len(free["b"])
    assert all(3 <= array.min() <= array.max() <= 4 for array in free.values())
    stages = ({"a": (7, 2), "b": (8,)}, {"a": (9, 2), "b": (9,)})
    described = fdhw.ModelInfo("test", {"net": NetworkInfo(infos, (), stages)})
    staged = data.draw(strategies.valid_inputs(described))
    assert {name: array.shape for name, array in staged.items()} in stages


@settings(max_examples=1)
@given(st.data())
def test_an_undeclared_shape_must_be_given(data):
    infos = [TensorInfo("x")]
    assert data.draw(strategies.valid_inputs(infos, shapes={"x": (2, 3)}))["x"].shape == (2, 3)
    with pytest.raises(InputError, match="pass shapes="):
        data.draw(strategies.valid_inputs(infos))


@given(strategies.dtypes(fdhw.dtypes.SOPHGO), strategies.shapes((-1, 7), max_side=2))
def test_dtypes_and_shapes_keep_to_what_is_asked(dtype, shape):
    assert fdhw.dtypes.SOPHGO.from_numpy(dtype) in range(9)
    assert shape in [(1, 7), (2, 7)]


AWKWARD = {
    "fortran": lambda a: a.flags.f_contiguous and not a.flags.c_contiguous,
    "read-only": lambda a: not a.flags.writeable,
    "all at once": lambda a: min(a.strides) < 0 and not a.flags.aligned and not a.dtype.isnative,
    "nan": lambda a: np.isnan(a).any(),
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_arrays_reach_the_awkward_cases(kind):
    assert find(strategies.arrays("float16", (4, 5)), AWKWARD[kind], settings=FIRST_FOUND).size


@pytest.mark.parametrize(
    "extreme",
    [
        lambda shape: not shape,
        lambda shape: len(shape) > 32,
        lambda shape: 0 in shape,
        lambda shape: min(shape, default=0) < 0,
        lambda shape: 2**31 <= math.prod(shape) < 2**32,
        lambda shape: math.prod(shape) > 2**32,
    ],
)
def test_extreme_shapes_reach_the_limits(extreme):
    assert extreme(find(strategies.extreme_shapes(), extreme, settings=FIRST_FOUND))
