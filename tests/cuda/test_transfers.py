"""Copies between host and device, by every route."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fdhw
from fdhw.cuda import pinned, transfers
from fdhw.cuda.transfers import CHUNK_BYTES, RING_CHUNKS, STAGED_DOWNLOADS_FROM, STAGED_FROM
from fdhw.testing import strategies
from tests.cuda.raw import Raw, count, is_pinned, live

NOISE = np.random.default_rng(0).integers(0, 256, 1_000_003, np.uint8)


def noise(nbytes):
    return np.resize(NOISE, nbytes)


def same(got, wanted):
    wanted = wanted.astype(got.dtype) if not wanted.dtype.isnative else wanted
    return (got.shape, got.dtype, got.tobytes()) == (wanted.shape, wanted.dtype, wanted.tobytes())


def there_and_back(device, data):
    """Copy into the middle of a larger array, and out again in each way."""
    whole = device.empty(data.size + 2, data.dtype)
    whole.view("uint8").fill(0xA5)
    source = data.copy()
    whole[1:-1].copy_from(source)
    source.view(np.uint8)[:] = 0
    out = np.zeros(data.size + 2, data.dtype)
    whole[1:-1].numpy(out=out[1:-1])
    assert same(out[1:-1], data) and not out[[0, -1]].view(np.uint8).any()
    result = whole.numpy()
    assert same(result[1:-1], data) and set(result[[0, -1]].view(np.uint8)) == {0xA5}


@pytest.mark.parametrize(
    "nbytes",
    [
        *(edge + step for edge in (STAGED_FROM, 2 * CHUNK_BYTES) for step in (-1, 0, 1)),
        STAGED_DOWNLOADS_FROM,
        (RING_CHUNKS + 1) * CHUNK_BYTES + 1,
    ],
)
def test_the_real_edges(device, nbytes):
    there_and_back(device, noise(nbytes))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(transfers, "CHUNK_BYTES", 8192)
    monkeypatch.setattr(transfers, "STAGED_FROM", 4096)
    monkeypatch.setattr(transfers, "STAGED_DOWNLOADS_FROM", 4096)


@given(halves=st.integers(0, 6 * RING_CHUNKS), step=st.integers(-2, 2), dtype=strategies.dtypes())
def test_sizes_around_each_chunk_edge(device, small_chunks, halves, step, dtype):
    size = max(0, halves * 4096 // dtype.itemsize + step)
    there_and_back(device, noise(size * dtype.itemsize).view(dtype))


@settings(max_examples=60)
@given(data=st.data(), dtype=strategies.dtypes(), rows=st.sampled_from([0, 1, 3, 700]))
def test_any_layout_on_the_host(device, small_chunks, data, dtype, rows):
    clean = (noise(rows * 14) % 2).astype(dtype).reshape(rows, 2, 7)
    array = device.upload(data.draw(strategies.layouts(clean, protocols=True)))
    assert same(array.numpy(), clean)
    out = np.zeros((7, 4, rows), dtype).T[:, ::-2]
    assert array.numpy(out=out) is out and same(out, clean)


def test_an_array_with_no_axes(device):
    assert device.upload(np.array(2.5)).numpy()[()] == 2.5


@pytest.mark.parametrize("nbytes", [8, 2 * STAGED_FROM])
def test_a_pinned_source_may_be_reused_at_once(device, nbytes):
    source = device.pinned(nbytes, "uint8")
    source[:] = 1
    array = device.upload(source)
    source[:] = 2
    assert set(array.numpy()[::7]) == {1}


@pytest.mark.parametrize("pinned_part", [slice(0, 4096), slice(4096, 8192)])
def test_an_array_that_is_half_pinned(device, monkeypatch, pinned_part):
    raw, room = Raw(device.library), noise(3 * 4096)
    data = room[-room.ctypes.data % 4096 :][:8192]
    assert raw.HostRegister(data[pinned_part], 4096, 0) == 0
    try:
        array, wanted = device.upload(data), data.copy()
        data[:] = 0
        monkeypatch.setattr(transfers, "STAGED_DOWNLOADS_FROM", 4096)  # a small one does not ask
        assert same(array.numpy(out=data), wanted)
    finally:
        raw.HostUnregister(data[pinned_part])


def test_each_size_takes_its_route(stub_cuda, stub_device):
    def copies(source):
        stub_cuda.calls.clear()
        stub_device.upload(source)
        made = [call.arguments for call in stub_cuda.calls if call.name == "cudaMemcpyAsync"]
        return [(copy["count"], copy["src"] == source.ctypes.data) for copy in made]

    large = 3 * CHUNK_BYTES
    assert copies(noise(STAGED_FROM - 1)) == [(STAGED_FROM - 1, True)]
    assert copies(stub_device.pinned(large, "uint8")) == [(large, True)]
    assert copies(noise(large)) == [(CHUNK_BYTES, False)] * 3
    assert stub_cuda.pending == 3  # the host did not wait for the DMA


def test_the_ring_is_bounded_and_kept(stub_cuda, stub_device, small_chunks):
    array = stub_device.upload(noise(10**6))
    array.numpy(out=np.empty(10**6, np.uint8))
    assert count(stub_cuda, "cudaHostRegister") == len(live(stub_cuda, "registered memory")) == 8


@pytest.mark.parametrize("status", [2, 801])
def test_copies_go_directly_when_nothing_can_be_pinned(stub_cuda, stub_device, status):
    for nth in range(1, 5):
        stub_cuda.fail("cudaHostRegister", nth, status=status)
        stub_cuda.fail("cudaHostAlloc", nth)
    data = noise(STAGED_FROM)
    assert same(stub_device.upload(data).numpy(), data)
    assert live(stub_cuda, "registered memory") == []
    assert stub_device.library.lib.cudaPeekAtLastError() == 0


def test_a_gpu_that_cannot_register_pages_still_has_pinned_memory(stub_cuda):
    stub_cuda.fail("cudaHostRegister", status=801)
    data = noise(STAGED_FROM)
    with fdhw.cuda.Device() as device:
        kept = device.pinned(data.size, "uint8")
        assert is_pinned(device, kept) and same(device.upload(data).numpy(out=kept), data)
    assert (count(stub_cuda, "cudaHostRegister"), count(stub_cuda, "cudaHostAlloc")) == (1, 3)
    assert len(stub_cuda.allocations) == 1 and same(kept, data)
    del kept
    assert stub_cuda.allocations == []


@pytest.mark.parametrize("pooled", [False, True])
def test_results_are_ordinary_and_cost_cuda_nothing(stub_cuda, stub_device, monkeypatch, pooled):
    if pooled:
        monkeypatch.setattr(pinned, "POOLED_RESULTS_FROM", STAGED_DOWNLOADS_FROM)
    array, results = stub_device.empty(STAGED_DOWNLOADS_FROM, "uint8"), []
    for value in range(9):
        array.fill(value)
        results.append(array.numpy())
    assert [set(result) for result in results] == [{value} for value in range(9)]
    assert not any(is_pinned(stub_device, result) for result in results)
    assert count(stub_cuda, "cudaHostRegister") == 2  # the ring's
    assert results[0].flags.owndata != pooled
    if pooled:
        view, address = results[-1][1:], results.pop().ctypes.data
        assert array.numpy().ctypes.data != address
        del view
        assert array.numpy().ctypes.data == address


def test_a_download_that_waits_does_not_hold_up_another_threads_upload(stub_cuda, stub_device):
    data, streams = noise(STAGED_FROM), [fdhw.cuda.Stream(stub_device) for _ in range(2)]
    array, overtook = stub_device.upload(data), []

    def upload():
        with streams[1].current():
            stub_device.upload(data)

    def long_kernel():
        (thread := threading.Thread(target=upload)).start()
        thread.join(20)
        overtook.append(not thread.is_alive())

    stub_device.synchronize()
    stub_cuda.launch(streams[0].handle, long_kernel)
    with streams[0].current():
        assert same(array.numpy(), data)
    assert overtook == [True]


def test_a_mismatch_is_refused(device):
    array = device.empty(4, "float32")
    for wrong in np.zeros(5, np.float32), np.zeros(4, np.int32):
        for copy in array.copy_from, array.numpy, lambda host: device.stream.copy(host, array):
            with pytest.raises(fdhw.InputError, match=r"float32 of shape \(4,\)"):
                copy(wrong)
