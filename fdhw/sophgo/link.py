"""One ``bm_handle_t``, and the checked bmlib calls that go through it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from fdhw.errors import ClosedError, UnavailableError
from fdhw.host import HostArray
from fdhw.libraries import Library, float_mode_kept
from fdhw.resources import Resource
from fdhw.sophgo import loader
from fdhw.sophgo.card import Card
from fdhw.sophgo.chips import chip_with_id
from fdhw.sophgo.loader import CData, SophgoLibrary
from fdhw.sophgo.status import check, failure

User = TypeVar("User")


class Block:
    """Device memory that is ours to free. ``descriptor`` is bmlib's, of the allocation."""

    __slots__ = ("address", "descriptor", "size")

    def __init__(self, descriptor: CData) -> None:
        self.descriptor = descriptor
        self.address: int = descriptor.address
        self.size: int = descriptor.size


def device_count(library: Library) -> int:
    """Return how many devices there are. With none, bmlib fails rather than count."""
    count = library.ffi.new("int *")
    if status := library.lib.bm_dev_getcount(count):
        reason = failure("bm_dev_getcount", status)
        raise UnavailableError(f"no Sophgo device answers ({reason}); is its driver loaded?")
    return int(count[0])


class Link(Resource):
    """A handle. Devices opened by index share one, so that their launches stay in order.

    It knows all that was made through it, and frees whatever an interruption has left behind.
    """

    noun = "Sophgo handle"

    def __init__(self, library: SophgoLibrary, index: int, borrowed: CData = None) -> None:
        self.library, self.lib, self.ffi = library, library.lib, library.ffi
        self.index = index
        self.card = Card.of(library, index)
        self.new_layout = loader.has_new_layout(library)
        self.runtimes: set[CData] = set()  # where the shim has stored each one
        self._blocks: set[Block] = set()
        self._queues: dict[tuple[int, ...] | None, CData] = {}
        self._requested = self.ffi.new("bm_handle_t *")
        super().__init__()
        try:
            self.handle = borrowed or self._request()
            chip_id = self.ffi.new("unsigned int *")
            check("bm_get_chipid", self.lib.bm_get_chipid(self.handle, chip_id))
            self.chip = chip_with_id(chip_id[0])
        except BaseException:
            self.close()
            raise

    @classmethod
    def share(cls, library: SophgoLibrary, index: int, attach: Callable[[Link], User]) -> User:
        """Call ``attach`` with the link to a device, which is opened for its first user."""
        card = Card.of(library, index)
        with card.lock:
            if (link := card.shared_link()) is not None:
                try:
                    return attach(link)
                except ClosedError:  # its last user has gone
                    pass
            link = cls(library, index)
            card.shared_link = weakref.ref(link)
            return attach(link)

    def _request(self) -> CData:
        if self.index >= (count := device_count(self.library)):
            raise UnavailableError(
                f"there is no Sophgo device {self.index}: this machine has {count}"
            )
        with float_mode_kept():  # this is where bmlib loads a simulator
            if status := self.lib.bm_dev_request(self._requested, self.index):
                self._requested[0] = self.ffi.NULL
        check("bm_dev_request", status)
        return self._requested[0]

    def on_release(self) -> None:
        card = self.card
        with card.lock:
            try:
                for runtime in self.runtimes:
                    card.shim.fdhw_sophgo_destroy(card.native, runtime)
                self.free([*self._blocks])
                card.wait_to_free()
            finally:
                for queue in self._queues.values():
                    card.shim.fdhw_sophgo_forget_queue(queue)
                if self._requested[0]:
                    self.lib.bm_dev_free(self._requested[0])

    def queue(self, cores: tuple[int, ...] | None) -> CData:
        """Return the queue of launches on ``cores``. ``None`` is the library's default core."""
        card, listed = self.card, cores or ()
        with card.lock:
            if cores not in self._queues:
                queue = card.shim.fdhw_sophgo_queue(card.native, self.handle, listed, len(listed))
                if not queue:
                    raise MemoryError
                self._queues[cores] = queue
            return self._queues[cores]

    def query(self, function: str, struct: str) -> CData:
        """Return what an optional query fills in, or ``None`` where the library declines."""
        answer = self.ffi.new(f"{struct} *")
        if not self.library.has(function) or getattr(self.lib, function)(self.handle, answer):
            return None
        return answer[0]

    def allocate(self, nbytes: int) -> Block:
        memory, heap = self.ffi.new("bm_device_mem_t *"), self.card.heap
        with self.card.lock:
            if heap is not None:
                heap.check_room("bm_malloc_device_byte", nbytes)
            if status := self.lib.bm_malloc_device_byte(self.handle, memory, nbytes):
                raise failure("bm_malloc_device_byte", status, f"{nbytes:,} bytes were asked for")
            self._blocks.add(block := Block(memory[0]))
            if heap is not None:
                heap.add(block.address, nbytes)
        return block

    def free(self, blocks: Sequence[Block]) -> None:
        """Free blocks, once no launch can be using them."""
        card = self.card
        if blocks:
            card.wait_to_free()
        with card.lock:
            for block in filter(self._blocks.__contains__, blocks):
                if card.heap is not None:
                    card.heap.remove(block.address)
                self._blocks -= {block}
                self.lib.bm_free_device(self.handle, block.descriptor)

    def describe(self, address: int, nbytes: int, like: CData = None) -> CData:
        """Return a new descriptor of a range, with the flags of ``like``, which holds it."""
        descriptor = self.ffi.new("bm_device_mem_t *", like)[0]
        descriptor.address, descriptor.size = address, nbytes
        return descriptor

    # Transfers. The caller has waited for any launch that uses the memory.

    def write(self, target: CData, source: HostArray) -> None:
        data = self.ffi.from_buffer(source)
        if status := self.lib.bm_memcpy_s2d_partial(self.handle, target, data, target.size):
            raise failure("bm_memcpy_s2d_partial", status)

    def read(self, source: CData, target: HostArray) -> None:
        data = self.ffi.from_buffer(target)
        if status := self.lib.bm_memcpy_d2s_partial(self.handle, data, source, source.size):
            raise failure("bm_memcpy_d2s_partial", status)

    def copy(self, target: CData, source: CData) -> None:
        """Fill ``target`` from the start of ``source``."""
        card, pointer_to = self.card, self.ffi.addressof
        if card.heap is not None and self.chip.name == "BM1688":
            # This chip's simulator aborts on every kind of device-to-device copy.
            detour = np.empty(target.size, np.uint8)
            self.read(self.describe(source.address, target.size), detour)
            self.write(target, detour)
        elif card.shim.fdhw_sophgo_copy(
            card.native, self.handle, pointer_to(target), pointer_to(source), target.size
        ):
            raise card.failure()

    def fill(self, target: CData, pattern: bytes) -> None:
        """Repeat ``pattern`` over ``target``, without the host's memory taking part."""
        while len(pattern) > 4 and pattern[: len(pattern) // 2] * 2 == pattern:
            pattern = pattern[: len(pattern) // 2]
        if len(pattern) <= 4:
            card, value = self.card, self.ffi.from_buffer(pattern)
            if card.shim.fdhw_sophgo_fill(
                card.native, self.handle, self.ffi.addressof(target), value, len(pattern)
            ):
                raise card.failure()
            return
        # bmlib repeats four bytes at most: lay one element down, then keep doubling it.
        for at in range(0, len(pattern), 4):
            self.fill(self.describe(target.address + at, 4, target), pattern[at : at + 4])
        done = len(pattern)
        while (step := min(done, target.size - done)) > 0:
            self.copy(self.describe(target.address + done, step, target), target)
            done += step
