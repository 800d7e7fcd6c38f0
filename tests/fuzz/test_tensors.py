"""Any array, sent through the real backend and the stub, comes back exact or is refused."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fdhw
from fdhw import InputError, ModelError, OutOfMemoryError, TensorInfo, testing
from fdhw.testing import strategies
from fdhw.testing.layouts import WRITABLE
from tests.core.references import FEWER
from tests.fuzz.models import BOTH_ABIS, load_echo, mix, mixer, mixer_inputs, same
from tests.support import DATA

DTYPES = strategies.dtypes(fdhw.dtypes.SOPHGO)
SHAPES = strategies.shapes(min_rank=1, max_rank=8, max_side=2) | strategies.shapes(min_rank=1)
OUT_LAYOUTS = st.sampled_from(list(WRITABLE.values()))


@BOTH_ABIS
@given(strategies.arrays(DTYPES, SHAPES, clean=True), OUT_LAYOUTS, st.data())
def test_a_matching_array_comes_back_bit_for_bit(tpu, array, out_layout, data):
    x = data.draw(strategies.layouts(array, protocols=True))
    with load_echo(tpu, array.shape, array.dtype) as model:
        out = out_layout(np.ones_like(array))
        model.infer(x, out=out)
        chained = model.enqueue(model.enqueue(x)["y"])
        for results in (model.infer(x), chained, {"y": model.device.upload(out)}):
            assert same(results, {"y": array})


@given(DTYPES, SHAPES, st.data())
def test_any_other_array_is_refused(tpu, dtype, shape, data):
    near = st.permutations(shape).map(tuple) | st.just((math.prod(shape),))
    x = data.draw(
        strategies.arrays(
            st.just(dtype) | strategies.dtypes(), near | strategies.shapes(min_side=0)
        ).filter(lambda x: (x.dtype.name, x.shape) != (dtype.name, shape))
    )
    with load_echo(tpu, shape, dtype) as model:
        for run in (model.infer, model.enqueue):
            with pytest.raises(InputError, match="input 'x' has"):
                run(x)
        ones = np.ones(shape, dtype)
        assert same(model.infer(ones), {"y": ones})


@given(strategies.arrays(shape=strategies.shapes(min_side=0), clean=True), st.data())
def test_any_array_survives_the_device(tpu, array, data):
    with fdhw.sophgo.Device() as device:
        copy = device.empty(array.shape, array.dtype)
        copy.copy_from(device.upload(data.draw(strategies.layouts(array))))
        assert same({"a": copy}, {"a": array})
        copy.fill(1)
        assert same({"a": copy}, {"a": np.ones_like(array)})


@given(strategies.extreme_shapes(), DTYPES)
def test_an_extreme_allocation_is_honoured_or_refused(tpu, shape, dtype):
    nbytes = math.prod(shape) * dtype.itemsize
    with fdhw.sophgo.Device() as device:
        try:
            array = device.empty(shape, dtype)
        except OutOfMemoryError:
            assert tpu.memory < nbytes < 2**32
        except InputError:
            assert len(shape) > 32 or min(shape) < 0 or math.prod(filter(None, shape)) >= 2**30
        else:
            assert array.numpy().shape == shape
            assert sum(block.size for block in tpu.allocations) == nbytes


@pytest.mark.parametrize("any_batch", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_extreme_input_is_refused_without_being_copied(tpu, dynamic, any_batch):
    x, y = (TensorInfo(name, (2, 2), "float32") for name in "xy")
    # The last two are 2 by 2 to whatever keeps only 32 bits.
    shapes = [(), (2, 0), (1,) * 9, (2**30, 2), (2**31, 2), (2**32 + 2, 2), (2, 2**32 + 2)]
    with fdhw.load(testing.bmodel([x], [y], dynamic=dynamic), any_batch=any_batch) as model:
        for shape in shapes:
            with pytest.raises(InputError, match="'x'"):
                model.infer(np.broadcast_to(np.float32(0), shape))


@given(strategies.extreme_shapes(), DTYPES)
def test_a_model_of_an_extreme_shape_runs_or_is_refused(tpu, shape, dtype):
    fits = len(shape) <= 8 and min(shape, default=1) > 0
    try:
        with load_echo(tpu, shape, dtype) as model:
            x = np.ones(shape, dtype)
            assert same(model.infer(x), {"y": x})
    except (InputError, ModelError, OutOfMemoryError):
        assert not (shape and fits and math.prod(shape) * dtype.itemsize < tpu.memory / 8)


@given(st.sets(st.integers(1, 6), min_size=1), st.booleans(), st.integers(1, 14), st.booleans())
def test_any_batch_is_split_into_the_fewest_launches(tpu, stages, dynamic, batch, resident):
    launches = []
    tpu.compute = lambda inputs: launches.append(inputs) or mix(inputs)
    inputs = mixer_inputs(batch)
    with fdhw.load(mixer(stages=sorted(stages), dynamic=dynamic), any_batch=True) as model:
        sent = {name: model.device.upload(x) for name, x in inputs.items()} if resident else inputs
        assert same(model.infer(sent), mix(inputs))
        assert same(model.enqueue(sent), mix(inputs))
    assert len(launches) == 2 * math.ceil(batch / max(stages))


@pytest.mark.parametrize("name", ["dynamic", "mixed_dtypes", "multi_stage"])
def test_the_strategies_fit_real_models(name):
    with testing.stub_sophgo(), fdhw.load(DATA / "sophgo" / f"{name}.bmodel") as model:

        @FEWER
        @given(strategies.valid_inputs(model), strategies.invalid_inputs(model))
        def check(valid, invalid):
            with pytest.raises(InputError):
                model.infer(invalid)
            assert list(model.infer(valid)) == [info.name for info in model.outputs]

        check()
