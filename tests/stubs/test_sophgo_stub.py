"""What the Sophgo stub does for a correct program."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fdhw
from fdhw import TensorInfo, testing
from tests.stubs.raw import Raw, model_file, shape_of, tiny_model
from tests.support import DIGITS, ROOT

ONES = np.ones((1, 4), "f4")


@pytest.fixture
def tpu():
    with testing.stub_sophgo(soc=True) as tpu:
        yield tpu


@pytest.fixture
def raw(tpu):
    with Raw(tpu.library) as raw:
        yield raw


@pytest.mark.parametrize("abi", ["0.5.0", "0.5.1"])
def test_it_exports_the_symbols_of_its_abi(abi):
    header = (ROOT / "drivers" / "sophgo.h").read_text().partition("/* Only in some releases")[0]
    newer = header.partition("with the newer layout. */")[2].partition("/*")[0]
    every, only_newer = (set(re.findall(r"\b(bm\w+)\(", text)) for text in (header, newer))
    with testing.stub_sophgo(abi=abi) as tpu:
        absent = {name for name in every if not tpu.library.has(name)}
    assert only_newer
    assert absent == (only_newer if abi == "0.5.0" else set())


@pytest.mark.parametrize("abi", ["0.5.0", "0.5.1"])
def test_the_backend_runs_each_stage_of_a_real_model(abi):
    with testing.stub_sophgo(abi=abi), fdhw.load(DIGITS / "digits.bmodel") as model:
        for batch in (1, 10):
            probs = model(np.ones((batch, 1, 8, 8), "f4"))["probs_Softmax"]
            np.testing.assert_array_equal(probs, np.zeros((batch, 10), "f4"), strict=True)


@pytest.mark.parametrize("name", ["conv_f32", "conv_f32_bm1684", "conv_2core_bm1688"])
def test_with_no_chip_it_takes_any_model(tpu, name):
    with fdhw.load(model_file(name)) as model:
        assert not model(np.ones(model.inputs[0].shape, "f4"))["y_Relu"].any()


def test_with_a_chip_the_backend_refuses_anothers_model():
    with testing.stub_sophgo(chip="BM1688"), pytest.raises(fdhw.ModelError, match="BM1684X"):
        fdhw.load(model_file("conv_f32"))


def test_with_no_devices_there_are_none():
    with testing.stub_sophgo(devices=0):
        assert fdhw.sophgo.devices() == []


def test_launches_run_in_order_at_the_sync_and_may_work_in_place(tpu, raw):
    seen = []
    tpu.compute = lambda inputs: seen.append(inputs["x"][0, 0]) or {"y": inputs["x"] * 2}
    runtime, mem = raw.runtime(tiny_model()), raw.upload(np.tile(ONES, 3))
    middle = raw.part(mem, 16, 16)
    for _ in range(3):
        raw.start(runtime, middle, middle)
    assert seen == []
    assert raw.read(raw.part(mem, 0, 16), "f4").tolist() == [1] * 4
    raw.sync()
    assert seen == [1, 2, 4]
    assert raw.read(mem, "f4").tolist() == [1] * 4 + [8] * 4 + [1] * 4


@pytest.mark.parametrize(
    "wait",
    [
        lambda raw, runtime, spare: raw.lib.bm_handle_sync(raw.handle),
        lambda raw, runtime, spare: (raw.start(runtime, spare, spare), raw.sync()),
        lambda raw, runtime, spare: raw.lib.bm_memset_device_ext(raw.handle, b"x", 1, spare),
        lambda raw, runtime, spare: raw.lib.bm_memcpy_d2d_byte(raw.handle, spare, 0, spare, 8, 8),
    ],
    ids=["handle sync", "a later launch", "fill", "device copy"],
)
def test_another_threads_launch_is_completed_by(raw, wait):
    runtime, target = raw.runtime(tiny_model()), raw.malloc(16)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(raw.start, runtime, raw.upload(ONES), target).result()
    wait(raw, runtime, raw.malloc(16))
    assert not raw.read(target).any()


def test_devices_compute_at_the_same_time():
    barrier = threading.Barrier(4, timeout=60)

    def infer(index):
        with fdhw.load(tiny_model(), device=index) as model:
            return model(ONES)["y"][0, 0]

    with testing.stub_sophgo(devices=4) as tpu, ThreadPoolExecutor(4) as pool:
        tpu.compute = lambda inputs: barrier.wait()
        assert sorted(pool.map(infer, range(4))) == [0, 1, 2, 3]


def test_compute_can_differ_by_network(tpu):
    tpu.compute = {"dense": lambda inputs: {"y_Gemm": inputs["x"][:, :4] + 1}}
    with fdhw.load(model_file("two_nets"), network="dense") as dense:
        assert dense(np.ones((1, 8), "f4"))["y_Gemm"].tolist() == [[2] * 4]
        with dense.clone(network="conv") as conv:
            assert not conv(np.ones((1, 3, 8, 8), "f4"))["y_Relu"].any()


def test_a_mistyped_network_in_compute_is_reported(tpu):
    tpu.compute = {"mian": lambda inputs: 1}
    with fdhw.load(tiny_model()) as model, pytest.raises(testing.StubViolation, match="mian"):
        model(ONES)


def test_an_exception_in_compute_comes_out_of_the_call(tpu):
    with fdhw.load(tiny_model()) as model:
        tpu.compute = lambda inputs: 1 / 0
        with pytest.raises(ZeroDivisionError):
            model(ONES)
        tpu.compute = lambda inputs: inputs["x"]
        assert model(ONES)["y"].all()


def test_an_exception_in_compute_reaches_a_test_that_keeps_no_log():
    with (
        pytest.raises(ZeroDivisionError),
        testing.stub_sophgo(log=False) as tpu,
        fdhw.load(tiny_model()) as model,
    ):
        tpu.compute = lambda inputs: 1 / 0
        model(ONES)


def test_an_exception_in_compute_is_not_buried_under_the_cleanup_that_it_cuts_short():
    with pytest.raises(ZeroDivisionError), testing.stub_sophgo() as tpu, Raw(tpu.library) as raw:
        tpu.compute = lambda inputs: 1 / 0
        raw.start(raw.runtime(tiny_model()), raw.upload(ONES), raw.try_malloc(16)[1])
        raw.sync()


def test_an_exception_that_no_call_could_raise_comes_out_of_the_block():
    with pytest.raises(ZeroDivisionError), testing.stub_sophgo() as tpu, Raw(tpu.library) as raw:
        tpu.compute = lambda inputs: 1 / 0
        raw.start(raw.runtime(tiny_model()), raw.upload(ONES), raw.malloc(16))
        unwrapped = raw.ffi.dlopen(str(tpu.library.path))
        assert unwrapped.bm_thread_sync(raw.handle) == 2
        raw.lib = unwrapped


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "must return a dict"),
        ({"z": ONES}, r"\['z'\], but the outputs are \['y'\]"),
        ({"y": np.ones((4, 1))}, r"shape \(4, 1\) for 'y', which is \(1, 4\)"),
        ({"y": ONES * 300}, "do not fit its int8"),
        ({"y": ONES / 2}, "do not fit its int8"),
    ],
)
def test_a_wrong_result_is_never_misread(tpu, result, message):
    model = testing.bmodel([TensorInfo("x", (1, 4), "f4")], [TensorInfo("y", (1, 4), "int8")])
    tpu.compute = lambda inputs: result
    with fdhw.load(model) as loaded, pytest.raises(testing.StubViolation, match=message):
        loaded(ONES)


def test_compute_gives_a_dynamic_networks_output_shape(tpu, raw):
    runtime = raw.runtime(tiny_model((8, 4), dynamic=True))
    source, target = raw.upload(np.ones((3, 4), "f4")), raw.malloc(128)
    assert shape_of(raw.start(runtime, source, target, (3, 4))[0].shape) == (3, 4)
    for rows in (0, 5):
        tpu.compute = lambda inputs, rows=rows: np.full((rows, 2), 9)
        assert shape_of(raw.start(runtime, source, target, (3, 4))[0].shape) == (rows, 2)
    raw.sync()
    assert raw.read(target, "f4", 40).tolist() == [9] * 10
    tpu.compute = lambda inputs: np.ones((9, 4))
    with pytest.raises(testing.StubViolation, match=r"at most \(8, 4\)"):
        raw.start(runtime, source, target, (3, 4))


def test_the_runtime_allocates_outputs_on_request(tpu, raw):
    runtime, ffi = raw.runtime(tiny_model()), raw.ffi
    given = ffi.new("bm_tensor_t[]", [(0, (2, (1, 4)), raw.upload(ONES), 0)])
    result = ffi.new("bm_tensor_t *")
    assert raw.lib.bmrt_launch_tensor_ex(runtime, b"main", given, 1, result, 1, False, False)
    raw.sync()
    assert raw.read(result.device_mem, "f4").tolist() == [0] * 4
    raw.free(result.device_mem)


@pytest.mark.parametrize(("flags", "io_alone"), [(1, False), (0, True)])
def test_the_runtimes_own_memory_can_be_launched_on(tpu, raw, flags, io_alone):
    tpu.compute = lambda inputs: inputs["x"] + 1
    runtime = raw.runtime(tiny_model((-1, 4), stages=[1, 2], io_alone=io_alone), flags)
    small, large = raw.stages(raw.lib.bmrt_get_network_info(runtime, b"main"))
    assert (small.input_mems.size, large.input_mems.size) == (16, 32)
    raw.write(small.input_mems[0], ONES)
    raw.start(runtime, small.input_mems[0], small.output_mems[0])
    raw.sync()
    assert raw.read(small.output_mems[0], "f4").tolist() == [2] * 4
    assert tpu.allocations == []


def test_mapped_memory_is_coherent_only_after_a_flush_or_an_invalidate(raw):
    mem = raw.malloc(200)
    with raw.mapped(mem) as view:
        view[:] = np.arange(200)
        raw.maintain("flush", mem)
        assert raw.read(mem).tolist() == list(range(200))
        raw.write(raw.part(mem, 100, 2), np.zeros(2, "u1"))
        assert view[99:103].tolist() == [99, 0xDB, 0xDB, 102]
        raw.maintain("invalidate", mem)
        assert view[99:103].tolist() == [99, 0, 0, 102]


def test_two_mappings_of_one_allocation_agree(raw):
    mem = raw.malloc(8192)
    with raw.mapped(mem) as whole, raw.mapped(raw.part(mem, 4096, 10)) as part:
        part[0] = 5
        assert whole[4096] == 5
        raw.maintain("flush", mem)


def test_mapping_needs_a_board_and_the_start_of_a_page(raw):
    assert raw.map(raw.part(raw.malloc(64), 8, 8))[0] == 4
    with testing.stub_sophgo() as card, Raw(card.library) as pcie:
        mem = pcie.malloc(64)
        assert [pcie.map(mem)[0], pcie.maintain("flush", mem)] == [2, 2]
