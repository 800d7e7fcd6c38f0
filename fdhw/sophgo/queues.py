"""Keep track of launches that the chip may not have finished.

bmlib's copies and frees do not wait for launches, and its usual wait covers only the calling
thread's. Launches on the same cores run in order, so two counters say what is outstanding.
"""

from __future__ import annotations

import threading
from typing import Any

from fdhw.sophgo.status import failure


class Queue:
    """The launches of one handle on one set of cores. ``None`` is the library's default core."""

    def __init__(self, lib: Any, handle: Any, cores: tuple[int, ...] | None) -> None:
        self.cores = cores
        self.started = 0
        self.finished = 0
        # The last launch that was left running, and the thread that made it.
        self.latest: tuple[int, threading.Thread | None] = (0, None)
        self._lib = lib
        self._handle = handle

    def wait(self) -> None:
        """Wait for every launch so far, from any thread."""
        ticket, thread = self.latest
        if ticket != self.started:
            ticket, thread = self.started, None
        if ticket > self.finished:
            mine = thread is not None and thread is threading.current_thread()
            self.finish(ticket, "bm_thread_sync" if mine else "bm_handle_sync")

    def finish(self, ticket: int, function: str = "bm_thread_sync") -> None:
        """Wait for launch number ``ticket``; by default, one that this thread made."""
        if self.cores is None:
            if status := getattr(self._lib, function)(self._handle):
                raise failure(function, status)
        else:
            function += "_from_core"
            for core in self.cores:
                if status := getattr(self._lib, function)(self._handle, core):
                    raise failure(function, status)
        if ticket > self.finished:  # losing a race here costs one needless wait
            self.finished = ticket
