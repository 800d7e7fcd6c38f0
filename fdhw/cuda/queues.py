"""Native streams, and the order between the work that several of them do on one memory.

Work leaves a mark on the memory that it touches. Work on another stream first follows the marks
that conflict with it. So a program that stays on one stream records no event at all.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Protocol

from fdhw.cuda.runtime import CData, Gpu, refuse_in_capture, this_thread, unattended

if TYPE_CHECKING:
    from fdhw.cuda.graphs import Graph

_FEW_READS = 16

_next_ticket = itertools.count(1).__next__


class Mark:
    """One enqueued read or write. ``followers`` are the queues that are ordered after it."""

    __slots__ = ("followers", "is_ours", "queue", "ticket")

    def __init__(self, queue: Queue, is_ours: bool = True) -> None:
        self.queue = queue
        self.is_ours = is_ours
        self.ticket = _next_ticket()
        self.followers: set[Queue] = set()


class Usage:
    """The work that may be pending on one run of device memory."""

    __slots__ = ("most_reads", "reads", "shared_with", "untracked", "writes")

    def __init__(self) -> None:
        self.reads: set[Mark] = set()
        self.writes: set[Mark] = set()
        self.most_reads = _FEW_READS
        # Another library can reach the memory: from this queue, or from streams that are unknown.
        self.shared_with: Queue | None = None
        self.untracked = False

    def arrive_on(self, queue: Queue) -> None:
        """Note that the memory's producer has ordered ``queue`` after its own work."""
        self.writes.add(Mark(queue, is_ours=False))

    def busy_queues(self, *, only_ours: bool = False) -> set[Queue]:
        """Return the queues that have not been waited for since they touched the memory."""
        return {
            mark.queue
            for mark in (*self.writes, *self.reads)
            if mark.ticket > mark.queue.done and (mark.is_ours or not only_ours)
        }

    def thin_reads(self) -> None:
        """Keep only each queue's last pending read. Done seldom, it adds little to a read."""
        marks = sorted(self.reads, key=lambda mark: mark.ticket)
        last = {mark.queue: mark for mark in marks if mark.ticket > mark.queue.done}
        self.reads.difference_update([mark for mark in marks if last.get(mark.queue) is not mark])
        self.most_reads = 2 * len(last) + _FEW_READS


class Used(Protocol):
    """Device memory, or a graph."""

    usage: Usage


class Queue:
    """A native stream. Its GPU must be current for every call."""

    def __init__(self, gpu: Gpu, handle: int | None = None, *, blocking: bool = False) -> None:
        """Borrow ``handle``, or create a stream: if ``blocking``, in order with the default one."""
        self.gpu = gpu
        self.runtime = runtime = gpu.runtime
        self.done: float = 0  # work with an earlier ticket has finished
        self.graph: Graph | None = None  # what is being captured
        # Keeps other threads' events off a stream that starts capturing or is being destroyed.
        self.lock = threading.RLock()
        self._owned = handle is None
        self._synchronize = runtime.lib.cudaStreamSynchronize
        self._kept: deque[tuple[int, CData, object]] = deque()
        self._spare_events: list[CData] = []
        self._tail = new_event(gpu)
        try:
            if handle is None:
                flags = 0 if blocking else runtime.lib.cudaStreamNonBlocking
                self.native = runtime.get("cudaStreamCreateWithFlags", "cudaStream_t", flags)
            else:
                self.native = runtime.ffi.cast("cudaStream_t", handle)
                # This fails for a stream of another GPU.
                runtime.call("cudaEventRecord", self._tail, self.native)
        except BaseException:
            unattended(lambda: runtime.call("cudaEventDestroy", self._tail))
            raise
        self.handle = runtime.address(self.native)

    def is_next_in_line(self, block: Used) -> bool:
        """Tell whether work here could overwrite a freed block without waiting for anything."""
        usage = block.usage
        for mark in (*usage.writes, *usage.reads):
            if mark.queue is not self and mark.ticket > mark.queue.done:
                return False
        return usage.shared_with is None and not usage.untracked

    def before(self, usage: Usage, write: bool) -> None:
        """Order the work that comes next after whatever conflicts with it."""
        if self.graph is not None:
            return  # each launch does it
        if usage.shared_with is not None:
            usage.shared_with.precede(self.native)
        for mark in (*usage.writes, *usage.reads) if write else tuple(usage.writes):
            queue = mark.queue
            if queue is not self and mark.ticket > queue.done and self not in mark.followers:
                refuse_in_capture("use a stream other than the captured one")
                queue.precede(self.native)
                mark.followers.add(self)

    def after(self, memory: Used, write: bool) -> None:
        """Note that work on ``memory`` has just been enqueued."""
        if self.graph is not None:
            self.graph._touch(memory, write)
            return
        usage = memory.usage
        if not write:
            usage.reads.add(Mark(self))
            if len(usage.reads) > usage.most_reads:
                usage.thin_reads()
            return
        older = (*usage.writes, *usage.reads)
        usage.writes.add(Mark(self))
        for mark in older:
            if mark.queue is self or mark.ticket < mark.queue.done or self in mark.followers:
                usage.writes.discard(mark)
                usage.reads.discard(mark)

    def precede(self, stream: CData) -> None:
        """Make a native stream wait for the work that is here now."""
        with self.lock:
            if self.done != math.inf and stream != self.native:
                self.record_tail()
                self.runtime.call("cudaStreamWaitEvent", stream, self._tail, 0)

    def record_tail(self) -> None:
        """Record where the work ends. During a capture, the record from before it still holds."""
        if self.graph is None:
            self.runtime.call("cudaEventRecord", self._tail, self.native)

    def synchronize(self) -> None:
        """Wait for the work that is here now. The caller must keep the stream from closing."""
        if this_thread.postponed is not None:
            refuse_in_capture("wait for a stream")
        ticket = _next_ticket()
        if status := self._synchronize(self.native):
            raise self.runtime.error("cudaStreamSynchronize", status)
        self.done = ticket
        if self._kept:
            self.let_go()

    def drain(self) -> None:
        """Wait for the work that is here now, although another thread may capture or close it."""
        with self.lock:
            if self.graph is not None:
                self.runtime.call("cudaEventSynchronize", self._tail)
            elif self.done != math.inf:
                ticket = _next_ticket()
                self.runtime.call("cudaStreamSynchronize", self.native)
                self.done = ticket

    def keep(self, owner: object) -> None:
        """Keep ``owner`` alive until the work that is here now has finished."""
        if self.graph is not None:
            self.graph._owners_of_memory.append(owner)
            return
        try:
            try:
                event = self._spare_events.pop()
            except IndexError:
                event = new_event(self.gpu)
            try:
                self.runtime.call("cudaEventRecord", event, self.native)
            except BaseException:
                self._spare_events.append(event)
                raise
        except BaseException:
            unattended(self.synchronize)
            raise
        self._kept.append((_next_ticket(), event, owner))
        self.let_go()

    def let_go(self) -> None:
        """Drop what ``keep`` holds for work that has finished."""
        if not self._kept or this_thread.postponed is not None:
            return
        finished = []  # their finalizers run on return, outside the lock
        with self.lock:
            while self._kept:
                ticket, event, _ = entry = self._kept[0]
                if ticket > self.done and not self.runtime.is_done("cudaEventQuery", event):
                    break
                if self._kept and self._kept[0] is entry:  # unless a finalizer got here first
                    finished.append(self._kept.popleft())
                    self._spare_events.append(event)

    def let_go_of_all(self) -> None:
        """Wait for the work that ``keep`` holds something for, and drop it all."""
        if self._kept:
            self.gpu.release(self.drain, self.let_go)

    def release(self) -> None:
        """Wait, then free the native side."""
        self.gpu.release(self.drain, self._destroy)

    def _destroy(self) -> None:
        with self.lock:
            self.done = math.inf
        self.let_go()
        call = self.runtime.call
        steps = [partial(call, "cudaEventDestroy", e) for e in (self._tail, *self._spare_events)]
        if self._owned:
            steps.append(partial(call, "cudaStreamDestroy", self.native))
        self.gpu.release(*steps)


def new_event(gpu: Gpu) -> CData:
    """Return a native event of the cheap kind, which keeps no time."""
    runtime = gpu.runtime
    flags = runtime.lib.cudaEventDisableTiming
    return runtime.get("cudaEventCreateWithFlags", "cudaEvent_t", flags)
