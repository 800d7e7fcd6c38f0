"""Streams, events and graphs. On the stub, a missing wait fails the test as a race."""

import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fdhw
from fdhw import cuda
from tests.cuda.raw import POISON, Raw, count, relaxed

ACTIONS = st.sampled_from(["fill", "copy", "upload", "read", "replace", "wait", "reopen", "replay"])


@given(st.lists(st.tuples(ACTIONS, *[st.integers(0, 2)] * 3), max_size=25))
def test_any_program_on_any_streams_keeps_its_order(device, program):
    streams = [device.stream, cuda.Stream(device), cuda.Stream(device)]
    arrays, model = [device.upload(np.zeros(300, np.int32)) for _ in range(3)], [0, 0, 0]
    for value, (action, where, a, b) in enumerate(program, 1):
        with streams[where].current():
            if action == "copy":
                arrays[a].copy_from(arrays[b])
                model[a] = model[b]
            elif action == "read":
                assert set(arrays[a].numpy()) == {model[a]}
            elif action == "wait":
                streams[a].synchronize()
            elif action == "reopen":
                streams[1 + a % 2] = cuda.Stream(device)
            elif action == "upload":
                arrays[a].copy_from(np.full(300, value, np.int32))
                model[a] = value
            elif action == "replay":
                with streams[where].capture() as graph:
                    arrays[a].copy_from(arrays[b])
                graph.launch(streams[b])
                model[a] = model[b]
            else:
                if action == "replace":
                    arrays[a].close()
                    arrays[a] = device.empty(300, "int32")
                arrays[a].fill(value)
                model[a] = value
    assert [set(array.numpy()) for array in arrays] == [{value} for value in model]


def test_threads_write_parts_of_one_array_on_their_own_streams(device):
    array, streams = device.empty((2, 64), "uint8"), [cuda.Stream(device) for _ in range(2)]
    raw = Raw(device.library)
    with streams[0].using(writes=[array[0]]):  # the other starts and ends in the middle of this
        with streams[1].current():
            array[1].fill(2)
        raw.MemsetAsync(raw.at(array.ptr), 1, 64, raw.at(streams[0].handle, "cudaStream_t"))
    assert array.numpy()[:, 0].tolist() == [1, 2]


def test_readers_do_not_wait_for_each_other(stub_cuda, stub_device):
    source = stub_device.upload(np.ones(8))
    stub_device.stream.synchronize()
    streams = [cuda.Stream(stub_device) for _ in range(2)]
    targets = [stream.empty(8, "float64") for stream in streams]
    for stream, target in zip(streams, targets, strict=True):
        stream.copy(target, source)
    assert (count(stub_cuda, "cudaStreamWaitEvent"), stub_cuda.pending) == (0, 2)


def test_pinned_copies_do_not_wait_and_keep_their_arrays(stub_cuda, stub_device):
    stream, array = cuda.Stream(stub_device), stub_device.empty(8, "uint8")
    source, result = stub_device.pinned(8, "uint8"), stub_device.pinned(8, "uint8")
    source[:], reference = 3, weakref.ref(source)
    stream.copy(array, source)
    stream.copy(result, array)
    del source
    assert reference() is not None and result[0] == POISON and not stream.query()
    stream.synchronize()
    assert reference() is None and set(result) == {3} and stream.query()


def test_copy_takes_any_host_array(device):
    stream, array, data = cuda.Stream(device), device.empty((2, 3), "int32"), np.arange(6)
    stream.copy(array, data.astype(">i4").reshape(3, 2).T)
    for target in np.zeros((2, 3), np.int32), np.zeros((3, 2), np.int32).T:
        stream.copy(target, array)
        stream.synchronize()
        np.testing.assert_array_equal(target, data.reshape(3, 2).T)
    with pytest.raises(fdhw.InputError, match="must be on the device"):
        stream.copy(data, data)


def test_events_order_and_time_raw_work(device):
    raw, first, second = Raw(device.library), cuda.Stream(device), cuda.Stream(device)
    array, start, end = device.empty(64, "uint8"), *(cuda.Event(device, timing=True) for _ in "ab")
    pointer, handles = (
        raw.at(array.ptr),
        [raw.at(s.handle, "cudaStream_t") for s in (first, second)],
    )
    start.record(first)
    raw.MemsetAsync(pointer, 1, 64, handles[0])
    second.wait(first.record())
    raw.MemsetAsync(pointer, 2, 32, handles[1])
    first.wait(second)
    raw.MemsetAsync(pointer, 3, 16, handles[0])
    assert first.record(end).seconds_since(start) > 0 and end.query() and end.handle
    assert array.numpy()[::16].tolist() == [3, 2, 1, 1]
    with pytest.raises(fdhw.InputError, match="timing=True"):
        first.record().seconds_since(start)


@pytest.mark.parametrize(
    "lend",
    [
        lambda handle: handle,
        lambda handle: SimpleNamespace(cuda_stream=handle),
        lambda handle: SimpleNamespace(ptr=handle),
        lambda handle: SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
    ],
    ids=["raw", "torch", "cupy", "cuda.core"],
)
def test_a_borrowed_stream_is_used_and_never_destroyed(device, lend):
    with Raw(device.library) as raw:
        native, array = raw.stream(), device.empty(4, "int8")
        with cuda.Stream(device, lend(raw.number(native))) as stream, stream.current():
            assert stream.__cuda_stream__() == (0, raw.number(native))
            array.fill(6)
        assert raw.StreamQuery(native) == 0
    assert set(array.numpy()) == {6}


def test_a_borrowed_stream_outlives_its_lender(device):
    with cuda.Stream(device) as lender:
        stream = cuda.Stream(device, lender)
    for each in stream, cuda.Stream(device, 0):
        with each.current():
            assert device.upload(np.ones(2)).numpy().sum() == 2


@pytest.mark.parametrize("wrong", [2, 8, 12345, 2**63, -1, 2**64, True, 1.0, "0", object()])
def test_what_cannot_be_a_stream_is_refused(device, wrong):
    with pytest.raises(fdhw.InputError, match="stream"):
        cuda.Stream(device, wrong)


def test_wrong_arguments_are_refused(device):
    stream, event = cuda.Stream(device), cuda.Event(device)
    with stream.capture() as graph:
        device.empty(1, "int8").fill(0)
    for wrong in (
        lambda: cuda.Stream(0),
        lambda: cuda.Event(stream.handle),
        lambda: cuda.Event(device, timing="yes"),
        lambda: stream.wait(0),
        lambda: stream.record(stream),
        lambda: event.record(0),
        lambda: graph.launch(event),
        lambda: stream.using(reads=[np.zeros(1)]).__enter__(),
    ):
        with pytest.raises(fdhw.InputError):
            wrong()


def test_a_graph_replays_on_new_data(device):
    stream = cuda.Stream(device)
    source, result = device.pinned(5, "float32"), device.pinned(10, "float32")
    with stream.capture() as graph:
        both = device.empty(10, "float32")
        both[:5].copy_from(source)
        both[5:].fill(1.5)
        stream.copy(result, both)
    both.close()
    decoy = device.upload(np.zeros(10, np.float32))
    for value, where in (1, None), (2, device.stream):
        source[:] = value
        graph.run(where)
        assert result.tolist() == [value] * 5 + [1.5] * 5
    assert not decoy.numpy().any()


def test_a_capture_takes_in_the_arrays_of_another_device_object(device):
    with cuda.Device() as other:
        array = other.upload(np.zeros(4, np.int8))
        with cuda.Stream(device).capture() as graph:
            array.fill(1)
        assert not array.numpy().any()
        graph.launch()
        assert array.numpy().all()


def test_a_run_is_one_launch_and_one_wait(stub_cuda, stub_device):
    array = stub_device.empty(4, "int8")
    with cuda.Stream(stub_device).capture() as graph:
        array.fill(1)
    assert stub_cuda.pending == 0
    stub_cuda.calls.clear()
    graph.run()
    assert [call.name for call in stub_cuda.calls] == [
        "cudaGraphLaunch",
        *relaxed("cudaStreamSynchronize"),
    ]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda device, stream, array: array.numpy(),
        lambda device, stream, array: array.copy_from(np.zeros(4, np.int8)),
        lambda device, stream, array: stream.copy(np.zeros(4, np.int8), array),
        lambda device, stream, array: stream.synchronize(),
        lambda device, stream, array: device.synchronize(),
        lambda device, stream, array: device.empty_cache(),
        lambda device, stream, array: stream.capture().__enter__(),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(device, mistake):
    stream, array = cuda.Stream(device), device.upload(np.ones(4, np.int8))
    with pytest.raises(fdhw.InputError, match="graph"), stream.capture() as graph:
        array.fill(0)
        mistake(device, stream, array)
    with stream.current():
        assert graph.closed and array.numpy().all()


def test_a_capture_that_cuda_refuses_leaves_the_stream_usable(device):
    stream, raw = cuda.Stream(device), Raw(device.library)
    with pytest.raises(fdhw.DriverError, match="CaptureInvalidated"), stream.capture():
        raw.StreamSynchronize(raw.at(stream.handle, "cudaStream_t"))
    stream.synchronize()
    with pytest.raises(fdhw.InputError, match="default stream"), cuda.Stream(device, 0).capture():
        pass


def test_garbage_and_other_threads_do_not_spoil_a_capture(runtime):
    with cuda.Device(cache_limit=0) as device, cuda.Stream(device) as stream:
        array, seen = device.empty(4, "int8"), []
        with stream.current():
            array.fill(1)
        garbage = [cuda.Stream(device), device.upload(np.ones(9)), cuda.Device()]
        reader = threading.Thread(target=lambda: seen.append(array.numpy()[0]))
        waiter = threading.Thread(target=device.synchronize)
        with stream.capture() as graph:
            del garbage
            waiter.start(), reader.start(), reader.join()
            array.fill(2)
        waiter.join()
        graph.launch()
        assert (seen, array.numpy()[0]) == ([1], 2)
