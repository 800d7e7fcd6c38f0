"""Plant each kind of misuse, and see it reported with the call and the allocation."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fdhw
from fdhw import testing
from tests.stubs.raw import Raw, model_file, tiny_model

ONES = np.ones((1, 4), "f4")
PLANTED = {}


def plants(report):
    def register(mistake):
        PLANTED[mistake.__name__] = mistake, report
        return mistake

    return register


def pending(raw, **options):
    runtime = raw.runtime(tiny_model(**options))
    source, target = raw.upload(ONES), raw.malloc(16)
    assert raw.start(runtime, source, target)
    return source, target


@plants(r"double free: bm_free_device was given device memory #2 \(64 bytes on device 0, from bm_m")
def double_free(raw):
    raw.free(raw.malloc(64))


@plants("double free: bm_dev_free was given device handle #1")
def double_free_of_a_handle(raw):
    raw.lib.bm_dev_free(raw.handle)


@plants("double free: bmrt_destroy was given runtime #2")
def double_free_of_a_runtime(raw):
    raw.lib.bmrt_destroy(raw.runtime())


@plants("invalid handle: bm_free_device .* it was freed")
def double_free_long_after(raw):
    first = raw.try_malloc(8)[1]
    raw.free(first)
    for _ in range(1100):
        raw.free(raw.try_malloc(8)[1])
    raw.free(first)


@plants("use after free: bm_memcpy_s2d_partial .* #2 .* freed by bm_free_device")
def use_after_free(raw):
    stale = raw.try_malloc(16)[1]
    raw.free(stale)
    raw.malloc(16)
    assert raw.write(stale, ONES) == 4


@plants("use after free: bmrt_launch_tensor_ex was given runtime")
def launch_on_a_destroyed_runtime(raw):
    runtime = raw.lib.bmrt_create(raw.handle)
    raw.lib.bmrt_destroy(runtime)
    assert not raw.start(runtime, raw.upload(ONES), raw.malloc(16))


@plants("overrun: bm_memcpy_s2d_partial was given 16 bytes .* descriptor of 15 bytes")
def copy_past_a_descriptor(raw):
    assert raw.write(raw.malloc(15), ONES) == 4


@plants("overrun: bm_memcpy_d2s_partial was given 9 bytes at offset 8 of device memory #2")
def descriptor_past_an_allocation(raw):
    raw.read(raw.part(raw.malloc(16), 8, 9))


@plants("overrun: bm_memcpy_d2d_byte")
def offset_that_wraps_around(raw):
    raw.lib.bm_memcpy_d2d_byte(raw.handle, raw.malloc(16), 2**64 - 4, raw.malloc(16), 0, 8)


@plants("overrun: bmrt_launch_tensor_ex was given 16 bytes")
def small_output(raw):
    assert not raw.start(raw.runtime(tiny_model()), raw.upload(ONES), raw.malloc(12))


@plants("overrun: bmrt_launch_tensor_ex has 12 bytes for the 16 of output 'y'")
def small_dynamic_output(raw):
    runtime = raw.runtime(tiny_model((2, 4), dynamic=True))
    assert not raw.start(runtime, raw.upload(ONES), raw.malloc(12))


@plants("invalid handle: bm_free_device was given an address 8 bytes into device memory #2")
def free_of_a_slice(raw):
    raw.free(raw.part(raw.malloc(16), 8, 8))


@plants("invalid handle: bm_free_device was given runtime's own memory")
def free_of_the_runtimes_memory(raw):
    info = raw.lib.bmrt_get_network_info(raw.runtime(tiny_model(io_alone=True)), b"main")
    raw.free(raw.stages(info)[0].input_mems[0])


@plants("invalid address: bm_memcpy_s2d_partial .* no live allocation")
def io_memory_that_the_runtime_has_not_allocated(raw):
    info = raw.lib.bmrt_get_network_info(raw.runtime(tiny_model()), b"main")
    raw.write(raw.stages(info)[0].input_mems[0], ONES)


@plants("invalid handle: bm_thread_sync was given 0, which is no live device handle")
def null_handle(raw):
    assert raw.lib.bm_thread_sync(raw.ffi.NULL) == 4


@plants("invalid argument: bm_memcpy_d2s_partial was given NULL")
def null_host_pointer(raw):
    raw.lib.bm_memcpy_d2s_partial(raw.handle, raw.ffi.NULL, raw.malloc(4), 4)


@plants("invalid address: bm_memcpy_s2d_partial .* as host memory")
def device_address_as_host_pointer(raw):
    mem = raw.malloc(4)
    raw.lib.bm_memcpy_s2d_partial(raw.handle, mem, raw.ffi.cast("void *", mem.address), 4)


@plants(r"wrong device: bm_memcpy_s2d_partial on device 0 .* \(16 bytes on device 1")
def memory_of_another_device(raw):
    with Raw(raw.library, 1) as other:
        assert raw.write(other.malloc(16), ONES) == 4


@plants("wrong teardown order: bm_dev_free freed device handle #2 .* before runtime #3")
def device_freed_before_its_runtime(raw):
    with Raw(raw.library) as other:
        runtime = raw.lib.bmrt_create(other.handle)
    raw.lib.bmrt_destroy(runtime)


@plants("race: bm_memcpy_d2s_partial .* output 'y' .* no bm_thread_sync")
def missing_sync(raw):
    assert set(raw.read(pending(raw)[1])) == {0xDB}
    raw.sync()


@plants("race: bm_memcpy_d2s_partial .* output 'y'")
def missing_sync_of_a_dynamic_network(raw):
    raw.read(pending(raw, dynamic=True)[1])
    raw.sync()


@plants("wrong thread: bm_thread_sync")
def sync_on_a_thread_that_never_launched(raw):
    pending(raw)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(raw.sync).result()
    raw.sync()


@plants("race: bm_memcpy_d2s_partial")
def sync_on_a_thread_that_launched_earlier(raw):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pending, raw).result()
        target = pending(raw)[1]
        pool.submit(raw.sync).result()
    raw.read(target)
    raw.sync()


@plants("race: bm_memcpy_d2s_partial .* on core 1")
def sync_of_one_core_of_two(raw):
    target = pending(raw, cores=2, chip="BM1688")[1]
    raw.sync()
    raw.read(target)
    raw.lib.bm_thread_sync_from_core(raw.handle, 1)


@plants("race: bm_memcpy_s2d_partial .* input 'x'")
def input_changed_under_a_launch(raw):
    raw.write(pending(raw)[0], ONES)
    raw.sync()


@plants("race: bm_free_device .* output 'y'")
def output_freed_under_a_launch(raw):
    target = raw.try_malloc(16)[1]
    raw.start(raw.runtime(tiny_model()), raw.upload(ONES), target)
    raw.free(target)
    raw.sync()


@plants("race: bmrt_destroy destroyed runtime")
def runtime_destroyed_under_a_launch(raw):
    source, target = raw.upload(ONES), raw.malloc(16)
    raw.start(raw.runtime(tiny_model()), source, target)


@plants("race: bm_memcpy_d2d_byte was given ranges that overlap")
def overlapping_copy(raw):
    mem = raw.malloc(16)
    raw.lib.bm_memcpy_d2d_byte(raw.handle, mem, 0, mem, 4, 8)


@plants("wrong shape: bmrt_launch_tensor_ex .* network 'conv'")
def channels_last(raw):
    runtime = raw.runtime(model_file("conv_f32"))
    raw.start(runtime, raw.malloc(768), raw.malloc(1024), (1, 8, 8, 3), network="conv")
    raw.sync()


@plants("wrong shape: bmrt_launch_tensor_ex")
def too_few_channels(raw):
    runtime = raw.runtime(model_file("dynamic"))
    raw.start(runtime, raw.malloc(512), raw.malloc(16384), (1, 2, 8, 8), network="conv")
    raw.sync()


@plants("invalid argument: bmrt_launch_tensor_multi_cores was given core 1 of 1")
def bad_core(raw):
    assert not raw.start(raw.runtime(tiny_model()), raw.upload(ONES), raw.malloc(16), cores=[1])


@plants("bad model: bmrt_load_bmodel_data .* cut short")
def truncated_model(raw):
    assert not raw.lib.bmrt_load_bmodel_data(raw.runtime(), model_file("conv_f32"), 500)


@plants("wrong order: bmrt_set_flags")
def flags_after_loading(raw):
    raw.lib.bmrt_set_flags(raw.runtime(tiny_model()), 1)


@plants("missing flush: bmrt_launch_tensor_ex .* device memory")
def missing_flush_before_a_launch(raw):
    runtime, source = raw.runtime(tiny_model()), raw.malloc(16)
    with raw.mapped(source) as view:
        view[:] = 1
        raw.start(runtime, source, raw.malloc(16))
        raw.sync()
        view[:] = 0xDB  # as it was, so that unmapping has nothing to report


@plants("missing flush: bm_mem_unmap_device_mem")
def missing_flush_before_unmapping(raw):
    with raw.mapped(raw.malloc(16)) as view:
        view[3] = 1


@plants("missing invalidate: bm_mem_unmap_device_mem")
def missing_invalidate(raw):
    with raw.mapped(raw.upload(ONES)) as view:
        assert set(view) == {0xDB}


@plants("wrong teardown order: bm_free_device .* still mapped")
def mapping_left_behind(raw):
    raw.map(raw.malloc(16))


@plants("use after free: the final check found a host write to mapping")
def write_after_unmapping(raw):
    with raw.mapped(raw.malloc(16)) as view:
        pass
    view[0] = 1


@plants("overrun: bm_mem_unmap_device_mem found a host write past the end of mapping")
def write_past_a_mapping(raw):
    with raw.mapped(raw.malloc(16)) as view:
        raw.ffi.cast("char *", view.ctypes.data)[16] = b"x"


@plants(r"leak: device memory #2 \(48 bytes on device 0, from bm_malloc_device_byte\)")
def leaked_memory(raw):
    raw.try_malloc(48)


@plants("leak: device handle #2 .* from bm_dev_request")
def leaked_handle(raw):
    Raw(raw.library)


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_mistake_is_reported(name):
    mistake, report = PLANTED[name]
    with (
        pytest.raises(testing.StubViolation, match=report) as raised,
        testing.stub_sophgo(devices=2, soc=True) as tpu,
        Raw(tpu.library) as raw,
    ):
        mistake(raw)
    assert raised.value.__context__ is None, "the mistake's own assertions failed"
    assert len({r.split(":")[0] for r in tpu.violations}) <= 1


@pytest.mark.parametrize(
    "opens",
    [lambda: fdhw.sophgo.Device(0), lambda: fdhw.load(tiny_model())],
    ids=["device", "model"],
)
def test_what_is_left_open_is_a_leak(opens):
    with (
        pytest.raises(testing.StubViolation, match=r"leak: <.* was left open"),
        testing.stub_sophgo(),
    ):
        kept = opens()
    kept.close()


def test_memory_that_a_driver_forgets_is_a_leak_even_beside_memory_that_is_owned():
    with pytest.raises(testing.StubViolation) as raised, testing.stub_sophgo() as tpu:
        device = fdhw.sophgo.Device(0)
        owned = device.empty(100, "uint8")
        mem = tpu.library.ffi.new("bm_device_mem_t *")
        tpu.library.lib.bm_malloc_device_byte(device.handle, mem, 77)
    assert "(77 bytes" in str(raised.value)
    assert f"({owned.nbytes} bytes" not in str(raised.value)
    assert "device handle" not in str(raised.value)
    tpu.library.lib.bm_free_device(device.handle, mem[0])
    device.close()


def test_garbage_is_collected_before_it_is_called_a_leak():
    with testing.stub_sophgo() as tpu:
        cycle = [fdhw.load(tiny_model())]
        cycle.append(cycle)
        del cycle
    assert tpu.handles == []


def test_a_view_that_keeps_memory_past_the_block_is_no_leak():
    with (
        testing.stub_sophgo(soc=True) as tpu,
        fdhw.sophgo.Device(0) as device,
        device.upload(ONES).map() as view,
    ):
        pass
    assert tpu.allocations
    np.testing.assert_array_equal(view, ONES)
    del view
    assert (tpu.allocations, tpu.handles, tpu.violations) == ([], [], [])


def test_a_failing_test_is_not_buried_under_the_leaks_that_it_causes():
    with pytest.raises(KeyError), testing.stub_sophgo():
        device = fdhw.sophgo.Device(0)
        raise KeyError
    device.close()


def test_misuse_is_reported_over_the_error_that_it_causes():
    with (
        pytest.raises(testing.StubViolation, match="invalid address") as raised,
        testing.stub_sophgo(),
        fdhw.sophgo.Device(0) as device,
    ):
        device.wrap(4096, 4, "uint8").numpy()
    assert isinstance(raised.value.__context__, fdhw.DriverError)


def test_a_mistake_in_a_loop_gives_a_report_of_bounded_length():
    with pytest.raises(testing.StubViolation) as raised, testing.stub_sophgo() as tpu:
        for _ in range(1000):
            tpu.library.lib.bm_thread_sync(tpu.library.ffi.NULL)
    assert len(str(raised.value).splitlines()) == 100
