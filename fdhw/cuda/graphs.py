"""Capture a stream's work once, and launch it many times."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from fdhw.cuda.memory import CudaMemory
from fdhw.cuda.queues import Queue, Usage, Used
from fdhw.cuda.runtime import LEGACY_STREAM, this_thread, unattended
from fdhw.errors import InputError
from fdhw.resources import Resource

if TYPE_CHECKING:
    from fdhw.cuda.streams import Stream


class Graph(Resource):
    """Recorded work, from ``Stream.capture``. It keeps alive the arrays that it uses."""

    noun = "graph"

    def __init__(self, stream: Stream) -> None:
        self.device = stream.device
        self._stream = stream
        self._gpu = stream.device.gpu
        self._native: Any = None
        self._touched: dict[CudaMemory, bool] = {}  # whether each is written
        self._owners_of_memory: list[object] = []
        self.usage = Usage()  # launches that may be pending
        super().__init__(stream.device)

    def launch(self, stream: Stream | None = None) -> None:
        """Enqueue the work on ``stream``, by default the one that it was captured from."""
        self._launch(stream, False)

    def run(self, stream: Stream | None = None) -> None:
        """Launch, and wait for the stream."""
        self._launch(stream, True)

    def _launch(self, stream: Stream | None, wait: bool) -> None:
        if stream is None:
            stream = self._stream
        elif getattr(stream, "device", None) is not self.device or stream.noun != "stream":
            self.device._checked_stream(stream)
        with self.held():
            stream.hold()
            try:
                if self._gpu.is_alone:
                    self.enqueue(stream.queue, wait)
                else:
                    with self._gpu.current():
                        self.enqueue(stream.queue, wait)
            finally:
                stream.drop()

    def enqueue(self, queue: Queue, wait: bool) -> None:
        """Do as ``launch`` or ``run``, for a caller who holds both and has made the GPU current."""
        if self._native is None or this_thread.postponed is not None:
            raise InputError("cannot launch a graph while capturing one")
        touched = self._touched
        for memory in touched:
            queue.before(memory.usage, touched[memory])
        if status := queue.runtime.lib.cudaGraphLaunch(self._native, queue.native):
            raise queue.runtime.error("cudaGraphLaunch", status)
        try:
            if wait:
                queue.synchronize()
                return
        except BaseException:
            self._mark(queue)
            raise
        self._mark(queue)

    def _mark(self, queue: Queue) -> None:
        queue.after(self, False)
        for memory, write in self._touched.items():
            queue.after(memory, write)

    def _touch(self, used: Used, write: bool) -> None:
        memory = cast(CudaMemory, used)
        if memory not in self._touched:
            memory.holds.append(None)  # the caller has a hold, so this is safe even if closed
        self._touched[memory] = write or self._touched.get(memory, False)

    @contextmanager
    def _capturing(self) -> Iterator[None]:
        queue = self._stream.queue
        self.hold()
        try:
            if queue.handle <= LEGACY_STREAM:
                raise InputError("the default stream cannot be captured; use a new Stream")
            with self._gpu.capturing(), self._recording(queue):
                yield
        except BaseException:
            self.close()
            raise
        finally:
            unattended(self.drop)

    @contextmanager
    def _recording(self, queue: Queue) -> Iterator[None]:
        runtime = queue.runtime
        graph = runtime.ffi.new("cudaGraph_t *")
        with queue.lock:
            queue.record_tail()
            # Thread-local mode leaves other threads free to allocate and to wait meanwhile.
            mode = runtime.lib.cudaStreamCaptureModeThreadLocal
            runtime.call("cudaStreamBeginCapture", queue.native, mode)
            queue.graph = self
        try:
            try:
                yield
            finally:
                status = runtime.lib.cudaStreamEndCapture(queue.native, graph)
                queue.graph = None
                failure = runtime.error("cudaStreamEndCapture", status) if status else None
            if failure is not None:
                raise failure
            self.check_open()
            instantiate = "cudaGraphInstantiateWithFlags"
            self._native = runtime.get(instantiate, "cudaGraphExec_t", graph[0], 0)
        finally:
            if graph[0]:
                runtime.call("cudaGraphDestroy", graph[0])

    def on_release(self) -> None:
        steps: list[Any] = [queue.drain for queue in self.usage.busy_queues()]
        if self._native is not None:
            steps.append(partial(self._gpu.runtime.call, "cudaGraphExecDestroy", self._native))
        steps += [memory.drop for memory in self._touched]
        self._touched = {}
        self._gpu.release(*steps, self._owners_of_memory.clear)

    def __repr__(self) -> str:
        return f"<Graph on {self.device}{', closed' * self.closed}>"
