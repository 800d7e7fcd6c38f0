"""What the base class does for a subclass. The caller's side is in the contract suite."""

import numpy as np
import pytest

import fdhw
from fdhw import ClosedError, InputError, TensorInfo
from tests.core.fakes import Arithmetic, FakeArithmetic, arithmetic_sample

X = np.arange(4, dtype=np.float32)


class Mirror(fdhw.Backend):
    """Writes ``x`` backwards and negated, one element at a time, straight into ``out``."""

    def __init__(self, shape=(-1,), dtype="float32", **options):
        self.prepared, self.seen, self.during = [], [], lambda: None
        outputs = [TensorInfo(name, shape, dtype) for name in ("backwards", "negated")]
        super().__init__(inputs=[TensorInfo("x", shape, dtype)], outputs=outputs, **options)

    def on_shapes(self, shapes):
        self.prepared += shapes
        if shapes == [(13,)]:
            raise InputError("unlucky")
        return [shapes[0]] * 2

    def on_infer(self, inputs, out):
        [x] = self.seen = inputs
        self.during()
        results = [np.empty(x.shape, x.dtype) if array is None else array for array in out]
        for i in range(len(x)):
            store(results[0], i, np.asarray(x)[-1 - i])
            store(results[1], i, -np.asarray(x)[i])
        return results


def store(array, index, value):
    if isinstance(array, np.ndarray):
        array[index] = value
    else:
        array[index].fill(value)


def test_clean_arrays_reach_the_backend_uncopied(fake):
    with Mirror(device=fake) as model:
        for x in (X, np.frombuffer(X.tobytes(), X.dtype), fake.upload(X)):
            model(x)
            assert model.seen[0] is x


def test_a_backend_prepares_only_when_shapes_change():
    with Mirror() as model:
        for size in (2, 2, 3, 3):
            model(X[:size])
        for _ in range(2):
            with pytest.raises(InputError, match="unlucky"):
                model(np.zeros(13, np.float32))
        model(X[:3])
    assert model.prepared == [(2,), (3,), (13,), (13,), (3,)]


def test_a_foretold_shape_refuses_out_before_the_run():
    with Mirror() as model, pytest.raises(InputError, match=r"'negated'.*\(3,\).*\(4,\)"):
        model(X, out={"negated": X[:3].copy()})
    assert not model.seen


@pytest.mark.parametrize(
    ("shape", "advice"), [((1, 8, 8, 3), "NHWC"), ((3, 8, 8), "lack the batch axis")]
)
def test_common_shape_mistakes_get_advice(shape, advice):
    with Mirror((1, 3, 8, 8)) as model, pytest.raises(InputError, match=advice):
        model(np.zeros(shape, np.float32))


def test_a_huge_wrong_input_is_refused_before_it_is_copied():
    with Mirror((4,), cast=True) as model, pytest.raises(InputError, match="has shape"):
        model(np.broadcast_to(1.0, 2**50))


def test_cast_takes_lists_and_device_arrays(fake):
    with Mirror(device=fake, cast=True) as model:
        for x in ([1, 2], fake.upload(np.array([1, 2]))):
            assert model({"x": x})["negated"].tolist() == [-1, -2]
        with pytest.raises(InputError, match="'x'"):
            model({"x": [1, [2]]})


def test_an_undeclared_tensor_takes_any_numbers():
    with Mirror(None, None) as model:
        assert model(np.array([1, 2], ">i2"))["negated"].dtype == np.int16
        with pytest.raises(InputError, match="'x'"):
            model(np.array(["a"]))


def test_out_may_overlap_an_input(device):
    with Mirror(device=device) as model:
        x = device.upload(X)
        results = model.enqueue(x, out={"backwards": x})
        assert x.numpy().tolist() == X[::-1].tolist()
        assert results["negated"].numpy().tolist() == (-X).tolist()


def test_out_arrays_may_not_overlap_each_other(device):
    with Mirror(device=device) as model:
        for room in (np.zeros(6, np.float32), device.empty(6, "float32")):
            with pytest.raises(InputError, match=r"'backwards'|'negated'"):
                model(X, out=[room[:4], room[2:]])
        columns = np.zeros((4, 2), np.float32)
        model(X, out=list(columns.T))
        assert columns.T.tolist() == [X[::-1].tolist(), (-X).tolist()]


def test_enqueue_refuses_a_host_array_for_out(device):
    with Mirror(device=device) as model, pytest.raises(InputError, match="enqueue needs"):
        model.enqueue(X, out={"negated": X.copy()})


def test_memory_that_is_closed_under_a_call_lasts_until_it_ends(fake):
    def interrupt():
        x.close()
        assert fake.blocks
        raise KeyboardInterrupt

    with Mirror(device=fake) as model:
        x, model.during = fake.upload(X), interrupt
        with pytest.raises(KeyboardInterrupt):
            model(x)
        assert not fake.blocks


def test_a_callers_device_and_arrays_outlive_the_model(fake):
    mine = fake.upload(X)
    with FakeArithmetic(device=fake) as model:
        model.enqueue(arithmetic_sample(1)[0])
    model.close()
    assert model.closes == 1 and not fake.closed and not mine.closed


def test_a_models_own_device_closes_with_its_last_clone():
    model = FakeArithmetic(device="fake:2")
    twin, device = model.clone(), model.device
    model.close()
    assert device.index == 2 and not device.closed
    twin.close()
    assert device.events == ["close"]


def test_results_keep_a_dropped_model_alive():
    inputs, outputs = arithmetic_sample(1)
    result = FakeArithmetic().enqueue(inputs)["sum"]
    assert result.numpy().tolist() == outputs["sum"].tolist()
    events = result.device.events
    del result
    assert events[-2:] == ["free", "close"]


@pytest.mark.parametrize("choice", ["cuda:0", "cpu:x", 1, -1, True, 0.0])
def test_a_wrong_device_is_refused(choice):
    with pytest.raises(InputError, match="device"):
        Arithmetic(device=choice)


def test_a_closed_device_is_refused(fake):
    fake.close()
    with pytest.raises(ClosedError):
        FakeArithmetic(device=fake)


def test_clone_refuses_options_that_the_backend_lacks():
    with Arithmetic() as model, pytest.raises(InputError, match="no option 'stream'"):
        model.clone(stream=1)


@pytest.mark.parametrize(("transfers", "uploads"), [(False, 1), (True, 0)])
def test_a_benchmark_runs_as_often_as_asked_and_keeps_nothing(fake, transfers, uploads):
    runs = []
    with Mirror(device=fake) as model:
        model.during = lambda: runs.append(model.seen[0])
        model.benchmark(X, warmup=2, repeats=3, include_transfers=transfers)
        assert len(runs) == 5 and not fake.blocks
        assert len({id(x) for x in runs if isinstance(x, fdhw.DeviceArray)}) == uploads
