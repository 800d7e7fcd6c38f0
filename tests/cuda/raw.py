"""libcudart's C API with less ceremony, for tests that bypass the driver."""

import numpy as np

H2D, D2H, D2D, DEFAULT = 1, 2, 3, 4
GLOBAL, THREAD_LOCAL, RELAXED = 0, 1, 2
POISON = 0xDB


class Raw:
    """``raw.Memset(...)`` is ``cudaMemset`` and gives its status. Closing frees what it made."""

    def __init__(self, library):
        self.lib, self.ffi = library.lib, library.ffi
        self._made = []

    def __getattr__(self, name):
        function = getattr(self.lib, f"cuda{name}")

        def call(*arguments):
            status = function(*map(self._pointer, arguments))
            if not status and name.endswith(("Free", "FreeHost", "Destroy", "Unregister")):
                self._made = [entry for entry in self._made if entry[1] is not arguments[0]]
            return status

        return call

    def _pointer(self, value):
        if isinstance(value, np.ndarray):
            return self.ffi.cast("void *", value.ctypes.data)
        return self.ffi.NULL if value is None else value

    def _make(self, ctype, function, destroy, *arguments):
        place = self.ffi.new(f"{ctype} *")
        assert getattr(self, function)(place, *arguments) == 0
        self._made.append((destroy, made := place[0]))
        return made

    def attempt(self, function, destroy, size):
        """Return the status of an allocation that may be refused."""
        place = self.ffi.new("void **")
        if not (status := getattr(self, function)(place, size)):
            self._made.append((destroy, place[0]))
        return status

    def register(self, array):
        if not (status := self.HostRegister(array, array.nbytes, 0)):
            self._made.append(("HostUnregister", array))
        return status

    def device(self, size=64):
        return self._make("void *", "Malloc", "Free", size)

    def pinned(self, size=64, value=0):
        pointer = self._make("void *", "MallocHost", "FreeHost", size)
        array = np.frombuffer(self.ffi.buffer(pointer, size), np.uint8)
        array[:] = value
        self._made[-1] = ("FreeHost", array)
        return array

    def stream(self, blocking=False):
        return self._make("cudaStream_t", "StreamCreateWithFlags", "StreamDestroy", not blocking)

    def event(self, flags=0):
        return self._make("cudaEvent_t", "EventCreateWithFlags", "EventDestroy", flags)

    def follow(self, follower, leader):
        event = self.event()
        assert self.EventRecord(event, leader) == self.StreamWaitEvent(follower, event, 0) == 0

    def end_capture(self, stream):
        """Return the status, and the executable graph if there is one."""
        graph = self.ffi.new("cudaGraph_t *")
        if status := self.StreamEndCapture(stream, graph):
            return status, None
        made = self._make("cudaGraphExec_t", "GraphInstantiate", "GraphExecDestroy", graph[0], 0)
        return self.GraphDestroy(graph[0]), made

    def read(self, pointer, size=64):
        data = np.empty(size, np.uint8)
        assert self.DeviceSynchronize() == self.Memcpy(data, pointer, size, D2H) == 0
        return data

    def at(self, address, ctype="void *"):
        return self.ffi.cast(ctype, address)

    def number(self, pointer):
        return int(self.ffi.cast("uintptr_t", pointer))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.DeviceSynchronize()
        for destroy, made in reversed(self._made):
            getattr(self, destroy)(made)
        self.GetLastError()


def relaxed(*names):
    """The calls around these that keep them from breaking anyone's capture."""
    return ["cudaThreadExchangeStreamCaptureMode", *names, "cudaThreadExchangeStreamCaptureMode"]


def count(stub, *names):
    return sum(call.name in names for call in stub.calls)


def live(stub, kind="device memory"):
    return [each for each in stub.allocations if each.kind == kind]


def is_pinned(device, array):
    ffi = device.library.ffi
    found = ffi.new("struct cudaPointerAttributes *")
    device.library.lib.cudaPointerGetAttributes(found, ffi.cast("void *", array.ctypes.data))
    return found.type == 1
