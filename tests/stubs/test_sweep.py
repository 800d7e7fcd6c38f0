import numpy as np
import pytest

import fdhw
from fdhw import testing
from tests.stubs.raw import Raw, tiny_model

MODEL = tiny_model()
ONES = np.ones((1, 4), "f4")


def lifecycle():
    with fdhw.load(MODEL) as model, model.clone() as twin:
        model(ONES)
        twin(ONES)


def test_each_call_that_can_fail_is_failed_in_turn(stub_sophgo):
    lifecycle()
    infallible = {"bm_dev_free", "bm_free_device", "bmrt_destroy", "bm_get_devid"}
    infallible |= {"bmrt_get_network_names", "bmrt_get_network_number"}
    called = [call.name for call in stub_sophgo.calls if call.name not in infallible]
    faults = testing.fault_sweep(stub_sophgo, lifecycle)
    assert [fault.function for fault in faults] == called
    errors = {fault.function: fault.error for fault in faults}
    assert isinstance(errors["bm_malloc_device_byte"], fdhw.OutOfMemoryError)
    assert errors["bm_thread_sync"].code == 2


@pytest.mark.parametrize("stub", [testing.stub_sophgo, testing.stub_sophgo(abi="0.5.0", log=False)])
def test_it_opens_a_stub_that_is_not_open(stub):
    assert len(testing.fault_sweep(stub, lifecycle)) > 10


def test_what_was_open_before_is_no_leak(stub_sophgo):
    with fdhw.load(MODEL) as model:
        faults = testing.fault_sweep(stub_sophgo, lambda: model(ONES))
    assert len(faults) == 4


def test_an_action_that_leaves_its_model_to_the_collector_passes(stub_sophgo):
    def careless():
        model = fdhw.load(MODEL)
        model(ONES)
        model.close()

    assert testing.fault_sweep(stub_sophgo, careless)


def test_a_recovery_has_no_error(stub_sophgo):
    with Raw(stub_sophgo.library) as raw:
        faults = testing.fault_sweep(stub_sophgo, lambda: raw.sync() and raw.sync())
    assert faults == [testing.Fault("bm_thread_sync", 2, None)]


def leaks_on_the_error_path(raw):
    status, mem = raw.try_malloc(16)
    if status or raw.write(mem, ONES):
        raise fdhw.DriverError("a call")
    raw.free(mem)


def frees_twice_on_the_error_path(raw):
    status, mem = raw.try_malloc(16)
    if not status:
        if raw.sync():
            raw.free(mem)
        raw.free(mem)


def raises_something_else(raw):
    if raw.sync():
        raise RuntimeError


def stays_broken(raw):
    raw.broken = getattr(raw, "broken", False) or raw.sync()
    if raw.broken:
        raise fdhw.DriverError("bm_thread_sync")


@pytest.mark.parametrize(
    ("action", "report"),
    [
        (leaks_on_the_error_path, r"after bm_memcpy_s2d_partial failed .*\nleak: device memory"),
        (frees_twice_on_the_error_path, r"after bm_thread_sync failed .*\ndouble free"),
        (raises_something_else, r"raised RuntimeError\(\), not an fdhw.Error"),
        (stays_broken, "the next attempt raised"),
    ],
)
def test_a_bug_on_an_error_path_is_found(action, report):
    with (
        pytest.raises(testing.StubViolation) as raised,
        testing.stub_sophgo() as tpu,
        Raw(tpu.library) as raw,
    ):
        testing.fault_sweep(tpu, lambda: action(raw))
    assert raised.match(report)


def test_a_model_that_the_action_keeps_open_is_a_leak(stub_sophgo):
    kept = []
    with pytest.raises(testing.StubViolation, match="left open"):
        testing.fault_sweep(stub_sophgo, lambda: kept.append(fdhw.load(MODEL)))
    kept.clear()


def test_an_action_that_fails_by_itself_raises_its_own_error(stub_sophgo):
    with pytest.raises(fdhw.ModelError):
        testing.fault_sweep(stub_sophgo, lambda stub: fdhw.load(b"garbage"))
