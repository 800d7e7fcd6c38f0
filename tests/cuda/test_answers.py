"""The stub answers as the real runtime does. With a GPU, both are held to the same values."""

from contextlib import ExitStack, suppress

import numpy as np
import pytest

from fdhw import cuda, testing
from tests.cuda.raw import D2H, DEFAULT, H2D, RELAXED, THREAD_LOCAL, Raw


@pytest.fixture(params=["stub", pytest.param("real", marks=[pytest.mark.gpu, pytest.mark.silicon])])
def raw(request):
    with ExitStack() as stack:
        if request.param == "stub":  # many of these cases are misuse, which it also reports
            stack.enter_context(suppress(testing.StubViolation))
            library = stack.enter_context(testing.stub_cuda()).library
        else:
            library = stack.enter_context(cuda.Device()).library
        yield stack.enter_context(Raw(library))


@pytest.fixture
def host():
    return np.zeros(8192, np.uint8)


# Recorded on an H200 with CUDA 13.0.


def test_allocating(raw):
    place = raw.ffi.new("void **", raw.at(1))
    assert (raw.Malloc(place, 0), place[0]) == (0, raw.ffi.NULL)
    assert raw.Malloc(None, 64) == 1
    assert raw.number(raw.device(1)) % 256 == 0


def test_an_error_stays_until_it_is_fetched(raw):
    place = raw.ffi.new("void **")
    assert raw.Malloc(place, 2**50) == 2
    peeks = [raw.PeekAtLastError(), raw.PeekAtLastError()]
    assert [*peeks, raw.GetLastError(), raw.GetLastError()] == [2, 2, 2, 0]
    raw.Malloc(place, 2**50)
    assert [raw.DeviceSynchronize(), raw.GetLastError()] == [0, 2]


def test_freeing(raw, host):
    memory = raw.device()
    assert [raw.Free(None), raw.Free(memory), raw.Free(memory)] == [0, 0, 1]
    assert [raw.Free(host), raw.FreeHost(host)] == [1, 1]


def test_a_device_that_is_not_there(raw):
    assert raw.SetDevice(99) == 101


def test_copying(raw, host):
    memory = raw.device(1024)
    assert raw.Memcpy(None, None, 0, H2D) == 0
    assert raw.Memcpy(None, host, 8, H2D) == 1
    assert raw.Memcpy(memory, host, 8, 9) == 21
    assert raw.Memcpy(memory, host, 1025, H2D) == 1
    assert raw.Memcpy(raw.at(raw.number(memory) + 100), host, 924, H2D) == 0
    assert raw.Memcpy(host[4096:], host, 8, H2D) == 1
    assert raw.Memcpy(memory, host, 8, DEFAULT) == 0
    raw.Free(memory)
    assert raw.Memcpy(memory, host, 8, H2D) == 1


def test_pointer_attributes(raw, host):
    found = raw.ffi.new("struct cudaPointerAttributes *")
    pointers = [raw.device(), raw.pinned(), host]
    answers = [(raw.PointerGetAttributes(found, pointer), found.type) for pointer in pointers]
    assert answers == [(0, 2), (0, 1), (0, 0)]


def test_registering(raw, host):
    assert [raw.HostRegister(host, 8192, 0), raw.HostRegister(host, 8192, 0)] == [0, 712]
    assert [raw.HostUnregister(host), raw.HostUnregister(host)] == [0, 713]


def test_streams(raw):
    assert raw.StreamQuery(raw.stream()) == 0
    assert raw.StreamDestroy(None) == 400
    assert [raw.StreamSynchronize(raw.at(n, "cudaStream_t")) for n in range(3)] == [0, 0, 0]


def test_an_event_that_was_never_recorded(raw):
    event = raw.event()
    assert raw.EventQuery(event) == raw.EventSynchronize(event) == 0
    assert raw.StreamWaitEvent(raw.stream(), event, 0) == 0


def test_an_event_without_timing(raw):
    events = raw.event(), raw.event(2)
    assert [raw.EventRecord(event, None) + raw.EventSynchronize(event) for event in events] == [
        0,
        0,
    ]
    assert raw.EventElapsedTime(raw.ffi.new("float *"), *events) == 400


def test_pageable_copies_are_done_with_the_host_on_return(raw, host):
    memory, stream = raw.device(), raw.stream()
    host[:] = 7
    raw.MemcpyAsync(memory, host, 64, H2D, stream)
    host[:] = 9
    raw.MemcpyAsync(host, memory, 64, D2H, stream)
    assert host[0] == 7


def test_the_default_stream_cannot_be_captured(raw):
    assert raw.StreamBeginCapture(None, THREAD_LOCAL) == 900


@pytest.mark.parametrize("call", ["StreamSynchronize", "Malloc"])
def test_what_invalidates_a_capture(raw, call):
    stream = raw.stream()
    arguments = [raw.ffi.new("void **"), 64] if call == "Malloc" else [stream]
    begin = raw.StreamBeginCapture(stream, THREAD_LOCAL)
    assert [begin, getattr(raw, call)(*arguments), raw.end_capture(stream)[0]] == [0, 900, 901]
    assert raw.StreamSynchronize(stream) == 0


# From NVIDIA's documentation, and not yet confirmed on a GPU.


def test_filling(raw):
    memory = raw.device(1024)
    assert [raw.Memset(memory, 5, 1024), raw.Memset(memory, 6, 1025)] == [0, 1]
    assert [raw.Memset(None, 0, 0), raw.Memset(None, 0, 8)] == [0, 1]
    assert set(raw.read(memory, 1024)) == {5}


def test_elapsed_time(raw):
    start, end, ms = raw.event(), raw.event(), raw.ffi.new("float *", -1)
    assert raw.EventElapsedTime(ms, start, end) == 400
    raw.EventRecord(start, None), raw.EventRecord(end, None), raw.EventSynchronize(end)
    assert raw.EventElapsedTime(ms, start, end) == 0
    assert ms[0] >= 0


def test_capture_states(raw):
    stream, status = raw.stream(), raw.ffi.new("enum cudaStreamCaptureStatus *")
    assert raw.end_capture(stream)[0] == 401
    assert [raw.StreamBeginCapture(stream, RELAXED) for _ in range(2)] == [0, 401]
    assert (raw.StreamIsCapturing(stream, status), status[0]) == (0, 1)
    memory = raw.device()  # which a relaxed capture allows
    assert raw.StreamQuery(stream) == 900
    assert (raw.StreamIsCapturing(stream, status), status[0]) == (0, 2)
    assert [raw.MemsetAsync(memory, 0, 8, stream), raw.end_capture(stream)[0]] == [901, 901]


def test_the_default_stream_during_a_capture(raw):
    memory = raw.device()
    for blocking, answers in (False, [0, 0]), (True, [906, 901]):
        raw.StreamBeginCapture(stream := raw.stream(blocking), RELAXED)
        assert [raw.MemsetAsync(memory, 0, 8, None), raw.end_capture(stream)[0]] == answers


def test_a_fork_must_be_joined(raw):
    memory, stream, side = raw.device(), raw.stream(), raw.stream()
    raw.StreamBeginCapture(stream, THREAD_LOCAL)
    raw.follow(side, stream)
    raw.MemsetAsync(memory, 0, 8, side)
    assert raw.end_capture(stream)[0] == 904
