"""One ``bm_handle_t``, and the checked bmlib calls that go through it."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fdhw.errors import ClosedError, DriverError, InputError, UnavailableError
from fdhw.libraries import Library, float_mode_kept
from fdhw.sophgo import loader
from fdhw.sophgo.chips import chip_with_id
from fdhw.sophgo.queues import Queue
from fdhw.sophgo.simulated_heap import SimulatedHeap
from fdhw.sophgo.status import check, failure

logger = logging.getLogger("fdhw.sophgo")

Descriptor = Any  # a bm_device_mem_t


class Card:
    """What all the handles of one physical device have in common."""

    def __init__(self, simulated: bool) -> None:
        self.pid = os.getpid()
        # Reentrant, since the garbage collector may free something on the thread that has it.
        self.lock = threading.RLock()
        self.queues: tuple[Queue, ...] = ()
        self.mapped: list[tuple[int, int]] = []  # address ranges that the host is using now
        self.heap = SimulatedHeap() if simulated else None
        self.pooled: set[int] = set()  # the runtimes whose memory the library manages
        self.link: Link | None = None

    def wait(self, but: Queue | None = None) -> None:
        """Wait for every launch so far, except those on one queue."""
        for queue in self.queues:
            if queue.started > queue.finished and queue is not but:
                queue.wait()

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Wait for the device, and keep launches out, while something is freed.

        The block runs whatever happens to the wait. An interruption is raised after it.
        """
        interruption = None
        with self.lock:
            for _ in range(2):
                try:
                    self.wait()
                    break
                except DriverError as error:
                    # Only its text: a log record that kept the error would keep the device too.
                    logger.warning("%s, while waiting to free device memory", str(error))
                except BaseException as error:
                    interruption = error
            yield
        if interruption is not None:
            raise interruption

    def check_unmapped(self, address: int, nbytes: int) -> None:
        if any(address < end and start < address + nbytes for start, end in self.mapped):
            raise InputError("this device memory is mapped; leave its map() block before using it")


_cards: weakref.WeakKeyDictionary[Library, dict[int, Card]] = weakref.WeakKeyDictionary()


def card(library: Library, index: int) -> Card:
    """Return the shared state of a device."""
    cards = _cards.setdefault(library, {})
    if any(known.pid != os.getpid() for known in list(cards.values())):
        raise ClosedError(
            "Sophgo's library was in use before this process was forked, and would hang here; "
            "start workers with the 'spawn' method"
        )
    return cards.get(index) or cards.setdefault(index, Card(loader.is_simulator(library.path)))


def device_count(library: Library) -> int:
    """Return how many devices there are. With none, bmlib fails rather than count."""
    count = library.ffi.new("int *")
    if status := library.lib.bm_dev_getcount(count):
        reason = failure("bm_dev_getcount", status)
        raise UnavailableError(f"no Sophgo device answers ({reason}); is its driver loaded?")
    return int(count[0])


class Link:
    """A handle. Devices opened by index share one, so that their launches stay in order."""

    def __init__(self, library: Library, index: int, handle: Any, *, owned: bool) -> None:
        self.library, self.lib, self.ffi = library, library.lib, library.ffi
        self.index = index
        self.handle = handle
        self.card = card(library, index)
        self.new_layout = loader.has_new_layout(library)
        self._owned = owned
        self._users = 1
        self._queues: dict[tuple[int, ...] | None, Queue] = {}
        chip_id = self.ffi.new("unsigned int *")
        check("bm_get_chipid", self.lib.bm_get_chipid(handle, chip_id))
        self.chip = chip_with_id(chip_id[0])

    @classmethod
    def acquire(cls, library: Library, index: int) -> Link:
        """Return the link to a device, opening it for its first user."""
        shared = card(library, index)
        with shared.lock:
            if (link := shared.link) is not None:
                link._users += 1
                if shared.link is link:  # unless a finalizer closed it just now
                    return link
            if index >= (count := device_count(library)):
                raise UnavailableError(
                    f"there is no Sophgo device {index}: this machine has {count}"
                )
            handle = library.ffi.new("bm_handle_t *")
            with float_mode_kept():  # this is where bmlib loads a simulator
                check("bm_dev_request", library.lib.bm_dev_request(handle, index))
            try:
                shared.link = link = cls(library, index, handle[0], owned=True)
            except BaseException:
                library.lib.bm_dev_free(handle[0])
                raise
            return link

    def release(self) -> None:
        """Give up one user's share. The last one closes the handle, unless it is borrowed."""
        with self.card.lock:
            self._users -= 1
            if self._users:
                return
            if self._owned:
                self.card.link = None
            with self.card.idle():
                ours = self._queues.values()
                self.card.queues = tuple(queue for queue in self.card.queues if queue not in ours)
                if self._owned:
                    self.lib.bm_dev_free(self.handle)

    def queue(self, cores: tuple[int, ...] | None) -> Queue:
        """Return the queue of launches on ``cores``."""
        with self.card.lock:
            if cores not in self._queues:
                self._queues[cores] = Queue(self.lib, self.handle, cores)
                self.card.queues += (self._queues[cores],)
            return self._queues[cores]

    def query(self, function: str, struct: str) -> Any:
        """Return what an optional query fills in, or ``None`` where the library declines."""
        answer = self.ffi.new(f"{struct} *")
        if not self.library.has(function) or getattr(self.lib, function)(self.handle, answer):
            return None
        return answer[0]

    def allocate(self, nbytes: int) -> Descriptor:
        block, heap = self.ffi.new("bm_device_mem_t *"), self.card.heap
        with self.card.lock:
            if heap is not None:
                heap.check_room("bm_malloc_device_byte", nbytes)
            if status := self.lib.bm_malloc_device_byte(self.handle, block, nbytes):
                raise failure("bm_malloc_device_byte", status, f"{nbytes:,} bytes were asked for")
            if heap is not None:
                heap.add(block.address, nbytes)
        return block[0]

    def free(self, block: Descriptor) -> None:
        with self.card.idle():
            self.lib.bm_free_device(self.handle, block)
            if self.card.heap is not None:
                self.card.heap.remove(block.address)

    def describe(self, address: int, nbytes: int, like: Descriptor = None) -> Descriptor:
        """Return a new descriptor of a range, with the flags of ``like``, which holds it."""
        descriptor = self.ffi.new("bm_device_mem_t *", like)[0]
        descriptor.address, descriptor.size = address, nbytes
        return descriptor

    # Transfers. The caller has waited for any launch that uses the memory.

    def write(self, target: Descriptor, source: Any, nbytes: int) -> None:
        data = self.ffi.from_buffer(source)
        if status := self.lib.bm_memcpy_s2d_partial(self.handle, target, data, nbytes):
            raise failure("bm_memcpy_s2d_partial", status)

    def read(self, source: Descriptor, target: Any, nbytes: int) -> None:
        data = self.ffi.from_buffer(target)
        if status := self.lib.bm_memcpy_d2s_partial(self.handle, data, source, nbytes):
            raise failure("bm_memcpy_d2s_partial", status)

    def copy(self, target: Descriptor, source: Descriptor, nbytes: int) -> None:
        if self.card.heap is not None and self.chip.name == "BM1688":
            # This chip's simulator aborts on every kind of device-to-device copy.
            detour = bytearray(nbytes)
            self.read(source, detour, nbytes)
            self.write(target, detour, nbytes)
        elif status := self.lib.bm_memcpy_d2d_byte(self.handle, target, 0, source, 0, nbytes):
            raise failure("bm_memcpy_d2d_byte", status)

    def fill(self, target: Descriptor, pattern: bytes) -> None:
        """Repeat ``pattern`` over ``target``, without the host's memory taking part."""
        while len(pattern) > 4 and pattern[: len(pattern) // 2] * 2 == pattern:
            pattern = pattern[: len(pattern) // 2]
        if len(pattern) <= 4:
            value = self.ffi.from_buffer(pattern)
            status = self.lib.bm_memset_device_ext(self.handle, value, len(pattern), target)
            check("bm_memset_device_ext", status)
            return
        # bmlib repeats four bytes at most: lay one element down, then keep doubling it.
        for at in range(0, len(pattern), 4):
            self.fill(self.describe(target.address + at, 4, target), pattern[at : at + 4])
        done = len(pattern)
        while (step := min(done, target.size - done)) > 0:
            self.copy(self.describe(target.address + done, step, target), target, step)
            done += step
