"""Pinned host memory, which a GPU reads and writes at the full speed of its link.

The pages are our own, registered with CUDA. So when a device closes, the numpy arrays in them
become ordinary ones, and stay valid with nothing native left to free.
"""

from __future__ import annotations

import mmap
import os
import re
import threading
import weakref
from contextlib import suppress
from functools import partial

import numpy as np

from fdhw.blocks import BlockCache, size_class
from fdhw.cuda.runtime import Gpu, unattended
from fdhw.errors import DriverError, OutOfMemoryError
from fdhw.host import HostArray
from fdhw.shapes import Shape

MOST_POOLED_BYTES = 2**30

# Before Linux 5.9, a write to a private page after a fork moves it away from the one that the GPU
# has pinned. Shared pages never move, at the price that a child sees the parent's later writes.
_KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
_MAPPING = mmap.MAP_ANONYMOUS | (mmap.MAP_PRIVATE if _KERNEL >= (5, 9) else mmap.MAP_SHARED)


class Pages:
    """A mapping of whole pages."""

    def __init__(self, size: int) -> None:
        try:
            self.mapping = mmap.mmap(-1, size, flags=_MAPPING)
        except (OSError, OverflowError) as error:
            raise OutOfMemoryError("mmap", detail=f"no room for {size:,} bytes: {error}") from None
        with suppress(OSError):  # huge pages pin and copy faster, where the kernel has them
            self.mapping.madvise(mmap.MADV_HUGEPAGE)
        self.size = size
        self.ptr: int = np.frombuffer(self.mapping, np.uint8).ctypes.data


class PinnedPool:
    """Pins pages for one device, and reuses them."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._pinned: dict[Pages, None] = {}
        self._pinned_bytes = 0
        self._counting = threading.RLock()
        self._loans: dict[int, tuple[weakref.ref[HostArray], Pages]] = {}
        self._host_bytes = mmap.PAGESIZE * os.sysconf("SC_PHYS_PAGES")
        self.limit = min(MOST_POOLED_BYTES, self._host_bytes // 8)
        self.cache: BlockCache[Pages] = BlockCache(self.limit, self.unpin)

    def array(self, shape: Shape, dtype: np.dtype[np.generic], nbytes: int) -> HostArray:
        """Return a pinned array."""
        size = size_class(max(nbytes, 1), mmap.PAGESIZE)
        pages = self.cache.take(size)
        if pages is None:
            try:
                pages = self.pin(size)
            except OutOfMemoryError:
                self.cache.shrink()
                pages = self.pin(size)
        return self._lend(pages, shape, dtype)

    def result(self, shape: Shape, dtype: np.dtype[np.generic], nbytes: int) -> HostArray:
        """Return a pinned array if the pool's bound allows, and otherwise an ordinary one."""
        size = size_class(nbytes, mmap.PAGESIZE)
        pages = self.cache.take(size)
        if pages is None:
            room = self.limit - size - (self._pinned_bytes - self.cache.idle_bytes)
            if room < 0:
                return np.empty(shape, dtype)
            self.cache.shrink(room)
            try:
                pages = self.pin(size)
            except DriverError:  # pinning is only for speed
                return np.empty(shape, dtype)
        return self._lend(pages, shape, dtype)

    def pin(self, size: int) -> Pages:
        """Return new pinned pages."""
        if size > self._host_bytes:  # pinning touches each page, which would wake the OOM killer
            detail = f"{size:,} bytes are more than this machine has"
            raise OutOfMemoryError("cudaHostRegister", detail=detail)
        runtime, pages = self._gpu.runtime, Pages(size)
        with self._gpu.allocating():
            pointer = runtime.ffi.cast("void *", pages.ptr)
            runtime.call("cudaHostRegister", pointer, size, runtime.lib.cudaHostRegisterPortable)
            self._pinned[pages] = None
            with self._counting:
                self._pinned_bytes += size
        return pages

    def unpin(self, unwanted: list[Pages]) -> None:
        """Make pages ordinary again. No copy may be pending on them."""
        if unwanted:
            self._gpu.release(*(partial(self._unregister, pages) for pages in unwanted))

    def release(self) -> None:
        """Unpin everything, the arrays that are still in use too."""
        if self._loans:  # they may be in a copy on a stream that we do not know
            self._gpu.release(self._gpu.synchronize, self._unpin_all)
        else:
            self._unpin_all()

    def _unpin_all(self) -> None:
        self._loans.clear()
        try:
            self.cache.close()
        finally:
            self.unpin(list(self._pinned))

    def _unregister(self, pages: Pages) -> None:
        if self._pinned.pop(pages, False) is None:
            with self._counting:
                self._pinned_bytes -= pages.size
            runtime = self._gpu.runtime
            runtime.call("cudaHostUnregister", runtime.ffi.cast("void *", pages.ptr))

    def _lend(self, pages: Pages, shape: Shape, dtype: np.dtype[np.generic]) -> HostArray:
        # Every view of this array refers to it, so it dies only after the last of them.
        array: HostArray = np.ndarray(shape, dtype, pages.mapping)
        reference = weakref.ref(array, self._take_back)
        self._loans[id(reference)] = reference, pages
        return array

    def _take_back(self, reference: weakref.ref[HostArray]) -> None:
        if loan := self._loans.pop(id(reference), None):
            unattended(partial(self.cache.put, loan[1]))
