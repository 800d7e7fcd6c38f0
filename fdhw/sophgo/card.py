"""What all the handles of one physical device have in common."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from fdhw.errors import ClosedError, DriverError, InputError, UnavailableError
from fdhw.sophgo import loader
from fdhw.sophgo.loader import CData, SophgoLibrary
from fdhw.sophgo.simulated_heap import SimulatedHeap
from fdhw.sophgo.status import failure

if TYPE_CHECKING:
    from fdhw.sophgo.link import Link

logger = logging.getLogger("fdhw.sophgo")

_cards: weakref.WeakKeyDictionary[SophgoLibrary, dict[int, Card]] = weakref.WeakKeyDictionary()


class Card:
    """A device. The shim counts its launches, since bmlib's copies and frees wait for none."""

    def __init__(self, library: SophgoLibrary) -> None:
        self.shim, self.ffi = library.shim.lib, library.shim.ffi
        native = self.shim.fdhw_sophgo_card(os.fsencode(library.path))
        if not native:
            raise UnavailableError(f"{library.path} is no longer loaded")
        self.native = self.ffi.gc(native, self.shim.fdhw_sophgo_free_card)
        self.pid = os.getpid()
        # Reentrant, since the garbage collector may free something on the thread that has it.
        self.lock = threading.RLock()
        self.mapped: list[tuple[int, int]] = []  # address ranges that the host is using now
        self.heap = SimulatedHeap() if loader.is_simulator(library.path) else None
        self.pooled: set[int] = set()  # the runtimes whose memory the library manages
        self.shared_link: Callable[[], Link | None] = lambda: None

    @classmethod
    def of(cls, library: SophgoLibrary, index: int) -> Card:
        """Return the one card of a library's device."""
        cards = _cards.setdefault(library, {})
        if any(known.pid != os.getpid() for known in list(cards.values())):
            raise ClosedError(
                "Sophgo's library was in use before this process was forked, and would hang here; "
                "start workers with the 'spawn' method"
            )
        return cards.get(index) or cards.setdefault(index, cls(library))

    def failure(self, detail: str = "") -> DriverError:
        """Return the error of the shim's call that has just failed on this thread."""
        last = self.shim.fdhw_sophgo_last_failure()
        function, thrown = (
            self.ffi.string(text).decode(errors="replace") for text in (last.function, last.detail)
        )
        return failure(function, last.status or None, thrown or detail)

    def wait(self, queue: CData = None) -> None:
        """Wait for every launch so far, or for those of one queue."""
        if self.shim.fdhw_sophgo_wait(self.native, queue or self.ffi.NULL):
            raise self.failure()

    def wait_to_free(self) -> None:
        """Do as ``wait`` for a caller that must go on, and so only log a failure."""
        try:
            self.wait()
        except DriverError as error:
            # Only its text: a log record that kept the error would keep the device too.
            logger.warning("%s, while waiting to free device memory", str(error))

    def check_unmapped(self, address: int, nbytes: int) -> None:
        if any(address < end and start < address + nbytes for start, end in self.mapped):
            raise InputError("this device memory is mapped; leave its map() block before using it")
