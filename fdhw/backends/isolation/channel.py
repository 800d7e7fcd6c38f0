"""What one call travels through: a socket for its messages, and shared memory for its tensors."""

from __future__ import annotations

import errno
import math
import mmap
import os
import pickle
import socket
import struct
import time
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from fdhw.backends.isolation.repeating import LastCall
from fdhw.dtypes import as_dtype
from fdhw.errors import OutOfMemoryError
from fdhw.host import HostArray
from fdhw.shapes import Shape

# Where an array is: the child's number for a block of device memory (or None for the shared
# memory), the offset there, the shape and the dtype's name.
Place = tuple[int | None, int, Shape, str]

_LENGTH = struct.Struct("Q")
_NOTHING = _LENGTH.pack(0)  # the message None
_PROGRESS = struct.Struct("d")  # at the start of the shared memory
_ALIGNMENT = 256
_SHORT = 448  # bytes: most messages, and the most that Python allocates quickly
_SMALL = 1 << 16
_LONGEST_WAIT = 86400.0  # a socket's timeout has a limit, and a caller's has none

dtype_named = cache(as_dtype)


@cache
def name_of(dtype: np.dtype[Any]) -> str:
    """Return a name that ``dtype_named`` knows. numpy is slow to give it."""
    return as_dtype(dtype).name


class Channel:
    """One end of a channel. The two ends take turns, so its memory needs no lock.

    The memory is a file with no name, which the kernel frees with the last process that has it.
    """

    def __init__(self, link: socket.socket, memory: int) -> None:
        self.link = link
        self.memory = memory
        self.used = _ALIGNMENT
        self.last_call: LastCall | None = None  # if the next may repeat it
        self._map = mmap.mmap(memory, 0)
        self._limit_waits(None)  # whatever the program's default is

    @classmethod
    def offer(cls, control: socket.socket) -> Channel:
        """Make a channel, and send its other end to the process that listens to ``control``."""
        near, far = socket.socketpair()
        with far, near, open(_nameless_file(), "rb", buffering=0) as memory:
            _grow(memory.fileno(), _SMALL)
            descriptors = struct.pack("2i", far.fileno(), memory.fileno())
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)
            control.sendmsg([b"+"], [rights], socket.MSG_NOSIGNAL)
            return cls(near.dup(), os.dup(memory.fileno()))

    @classmethod
    def accept(cls, control: socket.socket) -> Channel | None:
        """Wait for an offer. Return ``None`` once there will be no more."""
        message, descriptors, _, _ = socket.recv_fds(control, 1, 2)
        if not message:
            return None
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        link, memory = descriptors
        return cls(socket.socket(fileno=link), memory)

    def send(self, message: object, limit: float | None = None) -> None:
        """Send ``message``, or raise ``TimeoutError`` after ``limit`` seconds."""
        if limit != self._limit:
            self._limit_waits(limit)
        if message is None:
            self.link.sendall(_NOTHING, socket.MSG_NOSIGNAL)
            return
        self.last_call = None
        data = pickle.dumps((self.used, message), pickle.HIGHEST_PROTOCOL)
        self.link.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        """Return the next message. It has as long as the last ``send`` had, from any progress."""
        start = time.monotonic()
        try:
            first = self.link.recv(_SHORT)
        except TimeoutError:
            first = self._wait_for_progress(start)
        if first == _NOTHING:
            return None
        self.last_call = None
        data: bytes | bytearray = first
        while len(data) < _LENGTH.size or len(data) < _LENGTH.size + _LENGTH.unpack_from(data)[0]:
            more = self.link.recv(_SMALL) if data else b""
            if not more:
                raise ConnectionResetError("the other process has hung up")
            if data is first:
                data = bytearray(first)
            data += more
        self.used, message = pickle.loads(memoryview(data)[_LENGTH.size :])
        return message

    def report_progress(self) -> None:
        """Restart the clock of the other end's ``receive``."""
        _PROGRESS.pack_into(self._map, 0, time.monotonic())

    def clear(self) -> None:
        """Let the next call have the whole memory."""
        self.used = _ALIGNMENT

    def reserve(self, shape: Shape, dtype: np.dtype[Any]) -> Place:
        """Set aside room for an array."""
        start = self.used
        end = start + math.prod(shape) * dtype.itemsize
        if end > len(self._map):
            if end > os.fstat(self.memory).st_size:
                _grow(self.memory, max(end, len(self._map) * 3 // 2))
            self._remap()
        self.used = end + -end % _ALIGNMENT
        return None, start, shape, name_of(dtype)

    def put(self, array: HostArray) -> Place:
        """Copy ``array`` into the shared memory."""
        place = self.reserve(array.shape, array.dtype)
        self.view(place)[...] = array
        return place

    def view(self, place: Place) -> HostArray:
        """Return an array in the shared memory, uncopied. The next call overwrites it."""
        if self.used > len(self._map):
            self._remap()
        return np.ndarray(place[2], dtype_named(place[3]), self._map, place[1])

    def close(self) -> None:
        """Let go of this end."""
        self.link.close()
        os.close(self.memory)
        self.last_call = None
        del self._map  # unmapped with its last view

    def _remap(self) -> None:
        self._map = mmap.mmap(self.memory, 0)

    def _limit_waits(self, limit: float | None) -> None:
        self._limit = limit
        self.link.settimeout(None if limit is None else min(limit, _LONGEST_WAIT))

    def _wait_for_progress(self, start: float) -> bytes:
        limit = self._limit or 0.0
        try:
            while True:
                left = max(start, *_PROGRESS.unpack_from(self._map)) + limit - time.monotonic()
                if left <= 0:
                    raise TimeoutError
                self._limit_waits(left)
                with suppress(TimeoutError):
                    return self.link.recv(_SHORT)
        finally:
            self._limit_waits(limit)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):  # not in a Python that was built on an old glibc
        return os.memfd_create("fdhw")
    import tempfile

    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        return os.dup(file.fileno())


def _grow(memory: int, size: int) -> None:
    size += -size % mmap.PAGESIZE
    try:
        if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:  # trying would starve the machine
            raise OSError(errno.ENOMEM, "more than the machine has")
        os.posix_fallocate(memory, 0, size)  # a lack of room shows here, and not as SIGBUS later
    except OSError as error:
        detail = f"no room for {size:,} bytes of shared memory ({error.strerror})"
        raise OutOfMemoryError("posix_fallocate", detail=detail) from None
