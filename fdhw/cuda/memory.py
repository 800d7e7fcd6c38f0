"""Device memory: our own, reused in stream order, and other libraries'."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from fdhw.arrays import Memory
from fdhw.blocks import BlockCache, size_class
from fdhw.cuda.queues import Queue, Usage
from fdhw.cuda.runtime import Gpu, this_thread
from fdhw.errors import DriverError, OutOfMemoryError

if TYPE_CHECKING:
    from fdhw.cuda.device import Device

_ALIGNMENT = 256


class Block:
    """One ``cudaMalloc``. The work that is pending on it passes to its next user."""

    __slots__ = ("ptr", "size", "usage")

    def __init__(self, ptr: int, size: int) -> None:
        self.ptr = ptr
        self.size = size
        self.usage = Usage()


class CudaMemory(Memory):
    """Device bytes, and the work that is pending on them."""

    usage: Usage
    read_only = False


class OwnMemory(CudaMemory):
    """A block that goes back to the cache."""

    def __init__(self, device: Device, block: Block, nbytes: int) -> None:
        self.usage = block.usage
        self._block = block
        self._cache = device._allocator.cache
        super().__init__(device, block.ptr, nbytes)

    def on_release(self) -> None:
        if self._block.size:
            self._cache.put(self._block)


class BorrowedMemory(CudaMemory):
    """Someone else's bytes. Their owner lives until our work on them has finished."""

    def __init__(self, device: Device, ptr: int, nbytes: int, owner: object) -> None:
        self.usage = Usage()
        self._device = device
        super().__init__(device, ptr, nbytes, owner)

    def on_release(self) -> None:
        device, owner = self._device, self.owner
        del self._device
        self.owner = None
        if busy := self.usage.busy_queues(only_ours=True):
            device.gpu.release(partial(_hand_back, device, busy, owner))


def _hand_back(device: Device, busy: set[Queue], owner: object) -> None:
    """Order our work before the default stream, where the memory's owner most likely goes on."""
    home = device.home
    with suppress(DriverError):  # waiting, below, is as safe
        if not device.closed and home.graph is None:
            for queue in busy:
                queue.precede(home.native)
            if owner is not None:
                home.keep(owner)
            return
    device.gpu.release(*(queue.drain for queue in busy))


class Allocator:
    """Gives out blocks of one GPU's memory."""

    def __init__(self, gpu: Gpu, cache_limit: int) -> None:
        self._gpu = gpu
        self.cache: BlockCache[Block] = BlockCache(cache_limit, partial(_free, gpu))

    def take(self, nbytes: int, queue: Queue) -> Block:
        """Return a block on which ``queue`` may start work at once."""
        if not nbytes:
            return Block(0, 0)
        size = size_class(nbytes, _ALIGNMENT)
        if this_thread.postponed is not None:  # a capture cannot wait for an earlier user
            return self._allocate(size)
        block = self.cache.take(size, queue.is_next_in_line)
        if block is None:
            return self._allocate_or_make_room(size, nbytes)
        if queue.is_next_in_line(block):
            return block
        usage = block.usage
        try:
            if usage.untracked:
                self._gpu.synchronize()
                block.usage = Usage()
            else:
                with self._gpu.current():
                    queue.before(usage, True)
                queue.after(block, True)
                usage.shared_with = None
        except BaseException:
            self.cache.put(block)
            raise
        return block

    def _allocate_or_make_room(self, size: int, nbytes: int) -> Block:
        try:
            return self._allocate(size)
        except OutOfMemoryError:
            for device in self._gpu.open_devices():
                device.home.let_go_of_all()
                device._allocator.cache.shrink()
        try:
            return self._allocate(size)
        except OutOfMemoryError:
            if size == nbytes:
                raise
        return self._allocate(nbytes)

    def _allocate(self, size: int) -> Block:
        runtime = self._gpu.runtime
        pointer = runtime.ffi.new("void **")
        block = None
        try:
            with self._gpu.allocating():
                if status := runtime.lib.cudaMalloc(pointer, size):
                    detail = f"cuda:{self._gpu.index} could not give {size:,} bytes"
                    raise runtime.error("cudaMalloc", status, detail)
                block = Block(runtime.address(pointer[0]), size)
        except BaseException:
            if block is not None:
                _free(self._gpu, [block])
            raise
        return block


def _free(gpu: Gpu, blocks: list[Block]) -> None:
    """Free blocks after our work on them. ``cudaFree`` waits for other libraries' by itself."""
    runtime = gpu.runtime
    pointers = [runtime.ffi.cast("void *", block.ptr) for block in blocks]
    busy = {queue for block in blocks for queue in block.usage.busy_queues()}
    if pointers:
        gpu.release(
            *(queue.drain for queue in busy),
            *(partial(runtime.call, "cudaFree", pointer) for pointer in pointers),
        )
