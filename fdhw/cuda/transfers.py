"""Copies between host and device, each by the fastest route for its size and its memory."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from functools import cache, partial

from fdhw import libraries
from fdhw.cuda.pinned import Pages, PinnedPool
from fdhw.cuda.queues import Queue, new_event
from fdhw.cuda.runtime import CData, Gpu, refuse_in_capture, unattended
from fdhw.errors import DriverError, InputError, OutOfMemoryError
from fdhw.host import HostArray

# docs/cuda.md gives the reason for each figure.
STAGED_FROM = 2**20
PINNED_RESULTS_FROM = 64 * 2**10
CHUNK_BYTES = 4 * 2**20
RING_CHUNKS = 8
MOST_THREADS = 12

_TO_DEVICE, _TO_HOST, _ON_DEVICE = 1, 2, 3  # cudaMemcpyKind
_FILL_SEED_BYTES = 16 * 2**10


class _Slot:
    """A pinned chunk, and the event after its last DMA."""

    def __init__(self, pages: Pages, event: CData) -> None:
        self.pages = pages
        self.event = event


class Transfers:
    """One device's copies. Its GPU must be current; host arrays are contiguous and not empty."""

    def __init__(self, gpu: Gpu, pool: PinnedPool) -> None:
        self._gpu = gpu
        self._runtime = runtime = gpu.runtime
        self._pool = pool
        self._memcpy = runtime.lib.cudaMemcpyAsync
        self._pointer = partial(runtime.ffi.cast, runtime.ffi.typeof("void *"))
        self._bytes_of = partial(runtime.ffi.from_buffer, runtime.ffi.typeof("char[]"))
        self._lock = threading.Lock()
        self._ring: deque[_Slot] = deque()  # the least recently used comes first
        self._copier: CData = None

    def upload(self, queue: Queue, ptr: int, source: HostArray, waits_later: bool) -> bool:
        """Enqueue a copy to the device. Returns whether ``source`` may yet be read.

        With ``waits_later`` the caller leaves it alone either way, which saves asking CUDA.
        """
        nbytes, host = source.nbytes, self._host_pointer(source)
        is_small = nbytes < STAGED_FROM and queue.graph is None
        if is_small and (waits_later or not self._runtime.locate(host).type):
            pinned = waits_later
        else:
            pinned, staged = self._route(queue, host, nbytes)
            if staged and self._staged(self._upload_chunks, queue, ptr, host, nbytes):
                return False
        if status := self._memcpy(self._pointer(ptr), host, nbytes, _TO_DEVICE, queue.native):
            raise self._runtime.error("cudaMemcpyAsync", status)
        return pinned

    def download(self, queue: Queue, target: HostArray, ptr: int) -> None:
        """Enqueue a copy to the host. ``target`` is complete once the queue has been waited for."""
        nbytes, host = target.nbytes, self._host_pointer(target)
        if nbytes >= STAGED_FROM or queue.graph is not None:
            _, staged = self._route(queue, host, nbytes)
            if staged and self._staged(self._download_chunks, queue, ptr, host, nbytes):
                return
        if status := self._memcpy(host, self._pointer(ptr), nbytes, _TO_HOST, queue.native):
            raise self._runtime.error("cudaMemcpyAsync", status)

    def copy(
        self, queue: Queue, target: int, source: int, nbytes: int, kind: int = _ON_DEVICE
    ) -> None:
        """Enqueue a copy between addresses, by default both on the device."""
        pointer = self._pointer
        if status := self._memcpy(pointer(target), pointer(source), nbytes, kind, queue.native):
            raise self._runtime.error("cudaMemcpyAsync", status)

    def fill(self, queue: Queue, ptr: int, nbytes: int, pattern: bytes) -> None:
        """Enqueue a fill. CUDA's runtime sets only bytes, so a wider pattern grows by doubling."""
        call = self._runtime.call
        if len(set(pattern)) == 1:
            call("cudaMemsetAsync", self._pointer(ptr), pattern[0], nbytes, queue.native)
            return
        if queue.graph is None:
            seed = pattern * (min(nbytes, _FILL_SEED_BYTES) // len(pattern))
            call("cudaMemcpyAsync", self._pointer(ptr), seed, len(seed), _TO_DEVICE, queue.native)
        else:  # a graph cannot read pageable memory
            seed = pattern
            for offset, byte in enumerate(pattern):
                call("cudaMemsetAsync", self._pointer(ptr + offset), byte, 1, queue.native)
        done = len(seed)
        while done < nbytes:
            self.copy(queue, ptr + done, ptr, min(done, nbytes - done))
            done *= 2

    def shrink(self) -> None:
        """Free the ring and stop its threads. The next large copy starts them again."""
        with self._lock:
            slots, copier = list(self._ring), self._copier
            self._ring.clear()
            self._copier = None
        if copier is not None:
            _copier_library().fdhw_copier_destroy(copier)
        call = self._runtime.call
        if slots:
            self._gpu.release(
                *(partial(call, "cudaEventSynchronize", slot.event) for slot in slots),
                *(partial(call, "cudaEventDestroy", slot.event) for slot in slots),
                partial(self._pool.unpin, [slot.pages for slot in slots]),
            )

    def _host_pointer(self, array: HostArray) -> CData:
        try:
            return self._bytes_of(array)
        except ValueError:  # the buffer protocol has no code for bfloat16 or fp8
            return self._bytes_of(array.reshape(-1).view("u1"))

    def _route(self, queue: Queue, host: CData, nbytes: int) -> tuple[bool, bool]:
        """Return whether host memory starts pinned, and whether it should go through the ring."""
        locate = self._runtime.locate
        pinned = bool(locate(host).type)
        if pinned and locate(host + (nbytes - 1)).type:
            return True, False
        if queue.graph is not None:
            raise InputError("a graph can copy only pinned host memory; use device.pinned()")
        return pinned, pinned or nbytes >= STAGED_FROM  # CUDA refuses a range that is half pinned

    def _staged(
        self,
        move: Callable[[Queue, int, int, int], None],
        queue: Queue,
        ptr: int,
        host: CData,
        nbytes: int,
    ) -> bool:
        """Move through the ring. Returns false, having done nothing, if nothing can be pinned."""
        refuse_in_capture("copy pageable memory")
        with self._lock:
            try:
                self._grow(min(RING_CHUNKS, max(2, -(-nbytes // CHUNK_BYTES))))
            except DriverError:  # the ring is only for speed
                if not self._ring:
                    return False
            try:
                move(queue, ptr, self._runtime.address(host), nbytes)
            except BaseException:
                unattended(queue.synchronize)  # a slot's event may not cover its last DMA
                raise
        return True

    def _grow(self, chunks: int) -> None:
        if self._copier is None:
            cores = len(os.sched_getaffinity(0))
            threads = min(MOST_THREADS, cores - cores // 4)
            self._copier = _copier_library().fdhw_copier_create(threads - 1) or None
            if self._copier is None:
                raise OutOfMemoryError("calloc")
        while len(self._ring) < chunks:
            pages = self._pool.pin(CHUNK_BYTES)
            try:
                self._ring.appendleft(_Slot(pages, new_event(self._gpu)))
            except BaseException:
                self._pool.unpin([pages])
                raise

    def _next_slot(self) -> _Slot:
        slot = self._ring[0]
        self._ring.rotate(-1)
        self._runtime.call("cudaEventSynchronize", slot.event)
        return slot

    def _upload_chunks(self, queue: Queue, ptr: int, host: int, nbytes: int) -> None:
        copy = _copier_library().fdhw_copier_copy
        for offset, size in _chunks(nbytes):
            slot = self._next_slot()
            copy(self._copier, slot.pages.ptr, host + offset, size)
            self.copy(queue, ptr + offset, slot.pages.ptr, size, _TO_DEVICE)
            self._runtime.call("cudaEventRecord", slot.event, queue.native)

    def _download_chunks(self, queue: Queue, ptr: int, host: int, nbytes: int) -> None:
        copy = _copier_library().fdhw_copier_copy
        chunks = deque(_chunks(nbytes))
        in_flight: deque[tuple[_Slot, int, int]] = deque()
        while chunks or in_flight:
            while chunks and len(in_flight) < len(self._ring):
                slot, (offset, size) = self._next_slot(), chunks.popleft()
                self.copy(queue, slot.pages.ptr, ptr + offset, size, _TO_HOST)
                self._runtime.call("cudaEventRecord", slot.event, queue.native)
                in_flight.append((slot, offset, size))
            slot, offset, size = in_flight.popleft()
            self._runtime.call("cudaEventSynchronize", slot.event)
            copy(self._copier, host + offset, slot.pages.ptr, size)


def _chunks(nbytes: int) -> list[tuple[int, int]]:
    """Return offsets and sizes. There are two at least, so that the DMA overlaps the memcpy."""
    step = min(CHUNK_BYTES, -(-nbytes // 8192) * 4096)
    return [(offset, min(step, nbytes - offset)) for offset in range(0, nbytes, step)]


@cache
def _copier_library() -> CData:
    path = libraries.NATIVE_DIR / "libfdhw_copier_shim.so"
    return libraries.open_library(libraries.declarations("copier"), path).lib
