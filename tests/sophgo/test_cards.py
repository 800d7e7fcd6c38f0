"""How cards and boards fail, which the simulator hides."""

import contextlib
import os
import resource

import numpy as np
import pytest

import fdhw
from fdhw import DriverError, InputError, OutOfMemoryError, UnavailableError, testing
from tests.sophgo.cases import called, path, tensor
from tests.support import run_python

X = np.arange(4, dtype=np.float32)
MIB = 2**20


def doubler(tpu, **options):
    tpu.compute = lambda inputs: 2 * inputs["x"]
    return testing.bmodel([tensor("x", (4,))], [tensor("y", (4,))], **options)


@contextlib.contextmanager
def room_for_descriptors(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    used = set(map(int, os.listdir("/proc/self/fd")))
    free = [number for number in range(max(used) + count + 2) if number not in used]
    resource.setrlimit(resource.RLIMIT_NOFILE, (free[count], limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("call", ["infer", "enqueue"])
@pytest.mark.parametrize(
    ("chip", "function"),
    [("BM1684X", "bmrt_launch_tensor_ex"), ("BM1688", "bmrt_launch_tensor_multi_cores")],
)
def test_an_exception_in_a_launch_is_a_driver_error(tpu, chip, function, call):
    with fdhw.load(doubler(tpu, chip=chip), cores=1 if chip == "BM1688" else None) as model:
        tpu.throw(function)
        with pytest.raises(DriverError, match="BMRuntime internal error") as caught:
            getattr(model, call)(X)
        assert caught.value.function == function
        np.testing.assert_array_equal(model.infer(X)["y"], 2 * X)


def test_an_exception_while_closing_is_logged(tpu, caplog):
    with fdhw.load(doubler(tpu)) as model:
        tpu.throw("bmrt_destroy")
    assert model.closed and "bmrt_destroy failed" in caplog.text


@pytest.mark.parametrize("chip", ["BM1684X", "BM1688"])
def test_a_model_that_does_not_fit_fails_at_load(chip):
    with testing.stub_sophgo(chip=chip, memory=64 * MIB) as tpu:
        with pytest.raises(OutOfMemoryError, match="needs about"):
            fdhw.load(doubler(tpu, chip=chip, scratch=100 * MIB))
        with fdhw.load(doubler(tpu, chip=chip, scratch=50 * MIB)) as model:
            with model.device.empty(13 * MIB, "uint8"):
                np.testing.assert_array_equal(model.infer(X)["y"], 2 * X)


def test_a_dynamic_launch_on_a_full_device():
    with testing.stub_sophgo(chip="bm1688") as tpu:
        with fdhw.load(doubler(tpu, chip="BM1688", dynamic=True)) as model:
            tpu.memory, before = 1, tpu.memory
            with pytest.raises(DriverError):
                model.infer(X)
            tpu.memory = before
            np.testing.assert_array_equal(model.infer(X)["y"], 2 * X)


def test_a_device_with_no_room_for_the_firmware():
    with testing.stub_sophgo(memory=2 * MIB, firmware=3 * MIB) as tpu:
        with pytest.raises(OutOfMemoryError, match="firmware"):
            fdhw.load(doubler(tpu))


@pytest.mark.parametrize("chip", ["bm1684x", "bm1688"])
def test_missing_firmware_is_named(chip):
    with testing.stub_sophgo(chip=chip, firmware=None), fdhw.sophgo.Device() as device:
        first, second = device.upload(X), device.upload(X)
        for work in (lambda: first.fill(0), lambda: first.copy_from(second)):
            with pytest.raises(UnavailableError, match="firmware"):
                work()
        np.testing.assert_array_equal(first.numpy(), X)


def test_the_count_of_cores_is_the_devices():
    with testing.stub_sophgo(chip="bm1688", cores=1), fdhw.sophgo.Device() as device:
        assert (device.chip, device.cores) == ("BM1688", 1)
        with pytest.raises(InputError, match="core"):
            fdhw.load(path("conv_f32_bm1688"), cores=1)
        with pytest.raises(fdhw.ModelError, match="needs 2 cores"):
            fdhw.load(path("conv_2core_bm1688"))


@pytest.mark.parametrize("looks_busy", [False, True])
def test_a_hung_tpu_is_dead_and_is_never_waited_for_again(looks_busy):
    with testing.stub_sophgo() as tpu:
        model = fdhw.load(doubler(tpu))
        model.infer(X)
        pending = model.enqueue(X + 1)["y"]
        tpu.hang(1.01 * looks_busy, looks_busy=looks_busy)  # only its length gives that wait away
        with pytest.raises(DriverError, match="stopped answering"):
            model.infer(X + 2)
        tpu.calls.clear()
        later = [
            *(lambda: model.infer(X), lambda: model.enqueue(X), pending.numpy, model.clone),
            *(model.device.synchronize, lambda: model.device.upload(X)),
            lambda: fdhw.load(doubler(tpu)),
        ]
        for call in later:
            with pytest.raises(DriverError, match="stopped answering"):
                call()
        model.close()
        assert not called(tpu, "sync", "launch", "d2s", "bmrt_destroy")


def test_exit_with_a_hung_tpu_neither_stalls_nor_aborts():
    process = run_python("""
        import atexit, numpy, fdhw
        from fdhw import testing
        from tests.sophgo.cases import path

        tpu = testing.stub_sophgo().__enter__()
        model = fdhw.load(path("conv_f32"))
        model.enqueue(numpy.zeros((1, 3, 8, 8), "f"))
        tpu.hang()
        try:
            model.synchronize()
        except fdhw.DriverError:
            tpu.hang(1000)
            print("failed")
    """)
    assert (process.stdout, process.stderr) == ("failed\n", "")


@pytest.mark.parametrize("wait", ["model", "device", "result"])
def test_a_long_healthy_queue_does_not_time_out(tpu, wait):
    with fdhw.load(doubler(tpu)) as model:
        tpu.time_out_after(3)
        x = model.device.upload(X)
        for _ in range(20):
            x = model.enqueue(x)["y"]
        {"model": model.synchronize, "device": model.device.synchronize, "result": x.numpy}[wait]()
        np.testing.assert_array_equal(x.numpy(), X * 2**20)


def test_running_out_of_descriptors_is_named_with_its_remedy(tpu):
    with fdhw.sophgo.Device() as device:
        with room_for_descriptors(5), pytest.raises(fdhw.Error, match="ulimit -n") as caught:
            _ = [device.empty(16, "uint8") for _ in range(10)]
        assert not isinstance(caught.value, OutOfMemoryError)
        np.testing.assert_array_equal(device.upload(X).numpy(), X)


def test_200_networks_and_their_state_take_few_descriptors(tpu):
    inputs = [tensor("x", (4,)), tensor("k", (512, 64)), tensor("v", (512, 64))]
    outputs = [tensor("y", (4,)), tensor("new_k", (1, 64)), tensor("new_v", (1, 64))]
    source = testing.bmodel(networks={f"block_{n}": (inputs, outputs) for n in range(200)})
    tpu.compute = lambda inputs: {"y": inputs["x"] + inputs["k"][0, 0]}
    with room_for_descriptors(100), fdhw.load(source) as first, contextlib.ExitStack() as stack:
        hidden = first.device.upload(X)
        state = [first.device.upload(np.full((512, 64), n // 2, "f")) for n in range(400)]
        for number, name in enumerate(first.networks):
            layer = stack.enter_context(first.clone(network=name))
            hidden = layer.enqueue([hidden, *state[2 * number : 2 * number + 2]])["y"]
        np.testing.assert_array_equal(hidden.numpy(), X + sum(range(200)))


def test_the_first_models_handle_lasts_as_long_as_the_weights(tpu):
    lib, handle = tpu.library.lib, tpu.library.ffi.new("bm_handle_t *")
    first = fdhw.load(path("conv_f32"))
    assert lib.bm_dev_request(handle, 0) == 0
    with fdhw.sophgo.Device.from_handle(handle[0]) as borrowed:
        with fdhw.load(path("multi_stage"), device=borrowed) as second:
            first.close()
            second.infer(np.ones((1, 8), "f"))
    lib.bm_dev_free(handle[0])
    assert not tpu.violations + tpu.handles


def test_tags_are_never_taken_for_addresses(tpu):
    with fdhw.load(path("addr_io_tag"), share_memory=True) as model:
        with pytest.raises(InputError, match="io_tag"):
            model.io_buffers()


def test_a_device_reports_its_state_and_has_heaps():
    with testing.stub_sophgo(memory=256 * MIB) as tpu, fdhw.sophgo.Device() as device:
        before = device.memory_used
        with device.empty(8 * MIB, "uint8", heap=0):
            assert device.memory_used == before + 8 * MIB
        assert called(tpu, "malloc") == ["bm_malloc_device_byte_heap"]
        assert 0 <= device.load <= 1 and 0 < device.temperature < 100
        with pytest.raises(InputError, match="heap"):
            device.empty(1, "uint8", heap=4)
