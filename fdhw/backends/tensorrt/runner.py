"""Run an engine on one stream: the tuned path."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from numpy import ndarray

from fdhw.arrays import DeviceArray
from fdhw.backends.tensorrt import log
from fdhw.backends.tensorrt.engine import Engine
from fdhw.backends.tensorrt.lanes import Lane
from fdhw.backends.tensorrt.profiles import Request
from fdhw.backends.tensorrt.signature import Signature
from fdhw.backends.tensorrt.staging import ALIGNMENT, Layout, Staging
from fdhw.cuda import Stream
from fdhw.cuda.memory import BorrowedMemory
from fdhw.cuda.runtime import unattended
from fdhw.errors import OutOfMemoryError
from fdhw.host import HostArray
from fdhw.info import TensorInfo
from fdhw.shapes import Shape, byte_size

MOST_GRAPHS = 8


class Runner:
    """A backend's own contexts and buffers for a shared engine.

    Lanes take turns on the stream, so they share the scratch memory and the staging buffers.
    """

    def __init__(self, engine: Engine, signature: Signature, stream: Stream, graphs: bool) -> None:
        self.engine = engine
        self._signature, self._stream, self._graphs = signature, stream, graphs
        self._device, self._gpu = stream.device, stream.device.gpu
        self._arena = stream.empty(0, np.uint8)
        self._mirror: HostArray = np.empty(0, np.uint8)
        self._rooms: dict[str, DeviceArray] = {}
        self._scratch = stream.empty(max(engine.scratch_size, 1), np.uint8)
        try:
            self.lane = self._new_lane()
        except BaseException:
            self._scratch.close()
            raise
        self._spare = [self.lane]
        self._lanes: dict[tuple[Shape, ...], Lane] = {}  # the least recently used comes first

    def resume(self, key: tuple[Shape, ...]) -> bool:
        """Switch to the lane for a request's values, if there is one."""
        lane = self._lanes.pop(key, None)
        if lane is not None:
            self.lane = self._lanes[key] = lane
        return lane is not None

    def start(self, request: Request, profile: int) -> None:
        """Switch to a new lane, or to the one that has been idle for longest."""
        with self._device.current():
            if not self._spare and len(self._lanes) < (MOST_GRAPHS if self._graphs else 1):
                with suppress(OutOfMemoryError):  # another context is only for speed
                    self._spare.append(self._new_lane())
            if not self._spare:
                self._spare.append(self._lanes.pop(next(iter(self._lanes))))
            self._spare[-1].configure(request, profile)
        self.lane = self._lanes[tuple(request.values())] = self._spare.pop()

    def infer(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Any]:
        """Run and wait, as ``Backend.on_infer`` does."""
        staged = self.lane.regular
        for array in inputs:
            if type(array) is not ndarray:
                staged = False
        for array in out:
            if array is not None and type(array) is not ndarray:
                staged = False
        try:
            if staged and self._gpu.is_alone:
                return self._infer_staged(inputs, out)
            with self._gpu.current():
                return (self._infer_staged if staged else self._infer_in_place)(inputs, out)
        except BaseException:
            unattended(self._stream.synchronize)  # copies may be pending on the caller's arrays
            raise

    def enqueue(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Any]:
        """Start a run, as ``Backend.on_enqueue`` does."""
        with self._gpu.current():
            results = self._launch_in_place(inputs, out, waits_later=False)
            for target in out:
                if isinstance(target, DeviceArray) and isinstance(target.memory, BorrowedMemory):
                    # Its owner will read it on the default stream, which follows the device's.
                    self._device.home.before(target.memory.usage, False)
        return results

    def close(self) -> None:
        """Free everything. The stream must have been waited for."""
        lanes = [*self._lanes.values(), *self._spare]
        with ExitStack() as steps:
            steps.callback(vars(self).clear)  # a traceback may keep this alive
            for array in (self._arena, self._scratch, *self._rooms.values()):
                steps.callback(array.close)
            for lane in lanes:
                steps.callback(vars(lane).clear)
                steps.callback(lane.drop_graph)

    def _new_lane(self) -> Lane:
        with self._device.setting_up():
            return Lane(self.engine, self._signature, self._stream, self._scratch, self._graphs)

    # From numpy to numpy, through buffers that stay where they are.

    def _infer_staged(self, inputs: Sequence[Any], out: Sequence[Any]) -> list[Any]:
        lane, stream = self.lane, self._stream
        staging = lane.staging or self._stage(lane)
        for place, view in staging.small_inputs:
            view[...] = inputs[place]
        for place, address in staging.large_inputs:
            stream.enqueue_upload(address, inputs[place], waits_later=True)
        lane.launch(staging.addresses, staging, not staging.large_outputs)
        results = [*out]
        if staging.large_outputs:
            for place, info, address in staging.large_outputs:
                results[place] = self._host_target(out[place], info.shape, info.dtype)
                stream.enqueue_download(results[place], address)
            stream.synchronize()
        for place, view in staging.small_outputs:
            target = out[place]
            if target is not None and target.shape == view.shape:
                target[...] = view
            else:
                results[place] = view.copy()
        return results

    def _stage(self, lane: Lane) -> Staging:
        layout = Layout(lane.inputs, lane.outputs, lane.host_arrays)
        if layout.device_bytes > self._arena.nbytes or layout.mirror_bytes > self._mirror.nbytes:
            self._stream.synchronize()
            for other in self._lanes.values():
                other.staging = None
                other.drop_graph()
            if layout.mirror_bytes > self._mirror.nbytes:
                size = max(layout.mirror_bytes, 2 * self._mirror.nbytes)
                self._mirror = self._device.pinned(size, np.uint8)
            if layout.device_bytes > self._arena.nbytes:
                size = max(layout.device_bytes, self._arena.nbytes * 5 // 4)
                self._arena = self._stream.empty(0, np.uint8)  # makes room for the next
                self._arena = self._stream.empty(size, np.uint8)
        lane.staging = Staging(layout, self._arena.ptr, self._mirror)
        return lane.staging

    def _host_target(self, given: Any, shape: Any, dtype: Any) -> HostArray:
        if isinstance(given, ndarray) and given.shape == shape:
            return given
        return self._device.new_host_array(shape, dtype)

    # On the caller's device arrays, and on arrays from the device's pool.

    def _infer_in_place(self, inputs: Sequence[Any], out: Sequence[Any]) -> list[Any]:
        stream = self._stream
        found = self._launch_in_place(inputs, out, waits_later=True)
        results = list(found)
        for place, (result, target) in enumerate(zip(found, out, strict=True)):
            if isinstance(result, DeviceArray) and not isinstance(target, DeviceArray):
                results[place] = self._host_target(target, result.shape, result.dtype)
                stream.enqueue_download(results[place], result.ptr)
        stream.synchronize()
        return results

    def _launch_in_place(
        self, inputs: Sequence[Any], out: Sequence[Any], *, waits_later: bool
    ) -> list[Any]:
        lane, stream = self.lane, self._stream
        reads: list[Any] = [array for array in inputs if isinstance(array, DeviceArray)]
        writes: list[Any] = []
        addresses, spare_address = [], self._scratch.ptr  # even an empty tensor needs an address
        try:
            stream.before(reads, ())
            for info, array in zip(lane.inputs, inputs, strict=True):
                if info.name in lane.host_arrays:
                    self._fill_host_input(info.name, array)
                    addresses.append(0)
                    continue
                if not isinstance(array, DeviceArray) or array.ptr % ALIGNMENT:
                    source, array = array, self._room_for(info)
                    writes.append(array)
                    if isinstance(source, DeviceArray):
                        stream.enqueue_copy(array.ptr, source.ptr, source.nbytes)
                    else:
                        stream.enqueue_upload(array.ptr, source, waits_later=waits_later)
                addresses.append(array.ptr if array.nbytes else spare_address)
            results: dict[str, Any] = {}
            for info, shape, target in zip(lane.outputs, lane.result_shapes, out, strict=True):
                if shape is None or info.name in lane.host_arrays:
                    addresses.append(0)
                    continue
                if _can_bind(target, shape, [*reads, *writes]):
                    stream.before((), [target])
                elif waits_later and not isinstance(target, DeviceArray):  # bound for the host
                    target = self._room_for(info)
                else:
                    target = stream.empty(shape, np.dtype(info.dtype))
                writes.append(target)
                results[info.name] = target
                addresses.append(target.ptr if target.nbytes else spare_address)
            lane.launch(addresses, None, False)
        finally:
            stream.after(reads, [*writes, self._scratch])
            allocated = lane.take_allocated()
        if not lane.regular:
            results |= allocated
            self._collect_host_outputs(results)
        return [
            self._delivered(results[info.name], target)
            for info, target in zip(lane.outputs, out, strict=True)
        ]

    def _room_for(self, info: TensorInfo) -> DeviceArray:
        """Return a tensor's own place on the device. Its address is steady, which a graph needs."""
        shape, dtype = info.shape or (), np.dtype(info.dtype)
        room, nbytes = self._rooms.get(info.name), byte_size(shape, dtype.itemsize)
        if room is None or room.nbytes < nbytes:
            room = self._rooms[info.name] = self._stream.empty(nbytes, np.uint8)
        return room.reinterpret(shape, dtype)

    def _delivered(self, result: Any, target: Any) -> Any:
        """Copy a result, on this stream, to an ``out=`` device array that could not be bound."""
        if result is target or not isinstance(target, DeviceArray) or target.shape != result.shape:
            return result
        self._stream.copy(target, result)
        return target

    def _fill_host_input(self, name: str, array: Any) -> None:
        if name not in self._signature.shape_tensors:  # whose values the lane was set up with
            self._stream.synchronize()
            self.lane.host_arrays[name][...] = np.asarray(array)

    def _collect_host_outputs(self, results: dict[str, Any]) -> None:
        for info in self.lane.outputs:
            if info.name in self.lane.host_arrays:
                self._stream.synchronize()
                results[info.name] = self.lane.host_arrays[info.name].copy()
            elif info.name not in results:
                raise log.call_failed("execute_async_v3", f"no usable shape for {info.name!r}")


def _can_bind(target: Any, shape: Shape, others: Sequence[DeviceArray]) -> bool:
    """Tell whether the engine may write straight into an ``out=`` array."""
    if not isinstance(target, DeviceArray) or target.shape != shape or target.ptr % ALIGNMENT:
        return False
    start, end = target.ptr, target.ptr + target.nbytes
    return not any(start < other.ptr + other.nbytes and other.ptr < end for other in others)
