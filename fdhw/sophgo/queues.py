"""Keep track of launches that the chip may not have finished.

bmlib's copies and frees do not wait for launches, and its usual wait covers only the calling
thread's. Launches on the same cores run in order, so two counters say what is outstanding.
"""

from __future__ import annotations

import threading
from typing import Any

from fdhw.sophgo.status import check, failure


class Queue:
    """The launches of one handle on one set of cores. ``None`` is the library's default core."""

    def __init__(self, lib: Any, handle: Any, cores: tuple[int, ...] | None) -> None:
        self.cores = cores
        self.started = 0
        self.finished = 0
        # The last launch that was left running, and the thread that made it.
        self.latest: tuple[int, threading.Thread | None] = (0, None)
        self._lib = lib
        self._thread_sync = lib.bm_thread_sync
        self._handle = handle

    def wait(self) -> None:
        """Wait for every launch so far, from any thread."""
        ticket, thread = self.latest
        if ticket != self.started:
            ticket, thread = self.started, None
        if ticket > self.finished:
            if thread is threading.current_thread():
                self.finish(ticket)
            else:
                self._sync("bm_handle_sync")
                self.finished = max(self.finished, ticket)

    def finish(self, ticket: int) -> None:
        """Wait for launch number ``ticket``, which this thread made."""
        if self.cores is not None:
            self._sync("bm_thread_sync")
        elif status := self._thread_sync(self._handle):
            raise failure("bm_thread_sync", status)
        if ticket > self.finished:  # losing a race here costs one needless wait
            self.finished = ticket

    def _sync(self, function: str) -> None:
        if self.cores is None:
            check(function, getattr(self._lib, function)(self._handle))
        for core in self.cores or ():
            on_core = f"{function}_from_core"
            check(on_core, getattr(self._lib, on_core)(self._handle, core))
