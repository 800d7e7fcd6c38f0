"""Launch one network. This is the tuned path: structs and buffers are made once and reused."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from fdhw.dtypes import SOPHGO
from fdhw.errors import DriverError
from fdhw.formats.bmodel import IO_ALONE, MAX_RANK, Network, Stage, Tensor
from fdhw.shapes import Shape
from fdhw.sophgo.arrays import DeviceArray
from fdhw.sophgo.link import Descriptor
from fdhw.sophgo.pool import BlockPool
from fdhw.sophgo.runtime import Runtime

# How many launches with host inputs may be in flight. Each needs its own copy of them.
MAX_IN_FLIGHT = 4
# In a file of many networks, a large tensor is usually state that never visits the host.
_EAGER_BYTES = 2**20


class _Port:
    """One input or output: its ``bm_tensor_t``, and the memory that stands in for host arrays."""

    __slots__ = (
        "bound",
        "capacity",
        "dtype",
        "name",
        "nbytes",
        "raw_shape",
        "seen",
        "shape",
        "staging",
        "struct",
    )

    def __init__(self, ffi: Any, struct: Any, versions: Sequence[Tensor]) -> None:
        self.name = versions[0].name
        self.dtype = SOPHGO.to_numpy(versions[0].dtype)
        self.capacity = max(version.nbytes for version in versions)
        self.struct = struct
        self.staging: list[Descriptor] = [None] * MAX_IN_FLIGHT
        self.bound: Descriptor = None
        self.raw_shape = ffi.buffer(ffi.addressof(struct, "shape"))
        struct.dtype = versions[0].dtype
        self.set_shape(versions[0].shape)

    def set_shape(self, shape: Shape) -> None:
        self.struct.shape = (len(shape), shape)
        self._note(shape)

    def read_shape(self, function: str) -> None:
        """Take up the shape that a launch wrote."""
        rank = self.struct.shape.num_dims
        shape = tuple(self.struct.shape.dims[0:rank]) if 0 <= rank <= MAX_RANK else (-1,)
        if min(shape, default=0) < 0 or math.prod(shape) * self.dtype.itemsize > self.capacity:
            raise DriverError(
                function, detail=f"it gave {self.name!r} the impossible shape {shape}"
            )
        self._note(shape)

    def _note(self, shape: Shape) -> None:
        self.shape = shape
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self.seen = self.raw_shape[:]


class Launcher:
    """A network on given cores, for one caller at a time.

    Its arguments are checked already: clean host arrays or held device arrays, of the shapes
    last given to ``select``.
    """

    def __init__(self, runtime: Runtime, network: Network, cores: tuple[int, ...] | None) -> None:
        link, ffi = runtime.link, runtime.link.ffi
        self.network = network
        self.queue = link.queue(cores)
        self._link, self._card, self.device = link, link.card, runtime.device
        self._shares_scratch = runtime.share_memory
        # In these modes the chip works on private copies of the tensors.
        self._may_alias = network.addr_mode in (0, IO_ALONE)
        self._tickets = [0] * MAX_IN_FLIGHT  # the last launch that used each set of staging
        input_structs, self._inputs = _ports(ffi, [stage.inputs for stage in network.stages])
        output_structs, self._outputs = _ports(ffi, [stage.outputs for stage in network.stages])
        self.output_dtypes = [port.dtype for port in self._outputs]
        self.pool = BlockPool(runtime.device, limit=8 + MAX_IN_FLIGHT * len(self._outputs))
        self._function = (
            "bmrt_launch_tensor_ex" if cores is None else "bmrt_launch_tensor_multi_cores"
        )
        self._launch = getattr(link.lib, self._function)
        self._arguments = (
            runtime.pointer,
            ffi.new("char[]", network.name.encode()),
            *(input_structs, len(self._inputs), output_structs, len(self._outputs)),
            *(True, False),  # our memory; the plain store mode
            *(() if cores is None else (ffi.new("int[]", cores), len(cores))),
        )
        try:
            for port in (*self._inputs, *self._outputs):
                if len(runtime.model.networks) == 1 or port.capacity <= _EAGER_BYTES:
                    self._stage(port, 0)
        except BaseException:
            self.close()
            raise

    def select(self, shapes: Sequence[Shape], stage: Stage) -> None:
        """Set the input shapes of the next launches, which ``stage`` takes."""
        for port, shape in zip(self._inputs, shapes, strict=True):
            port.set_shape(shape)
        for port, tensor in zip(self._outputs, stage.outputs, strict=True):
            port.set_shape(tensor.shape)

    def run(self, inputs: Sequence[Any], out: Sequence[Any]) -> list[Any]:
        """Launch and wait. A result is on the device only where ``out`` is."""
        queue = self.queue
        if self._tickets[0] > queue.finished:
            queue.wait()
        on_device = self._bind_inputs(inputs, 0)
        results = list(out)
        for place, port in enumerate(self._outputs):
            if type(results[place]) is DeviceArray:
                results[place] = self._bind_output(port, results[place], inputs)
                on_device = True
            elif port.bound is not port.staging[0] or port.bound is None:
                port.struct.device_mem = port.bound = self._stage(port, 0)
        queue.finish(self._start(0, on_device))
        for place, port in enumerate(self._outputs):
            if port.raw_shape[:] != port.seen:
                port.read_shape(self._function)
            result = results[place]
            if type(result) is DeviceArray:
                results[place] = self._true_shaped(port, result, out[place])
            else:
                if result is None or result.shape != port.shape:
                    result = results[place] = np.empty(port.shape, port.dtype)
                if port.nbytes:
                    self._link.read(port.bound, result, port.nbytes)
        return results

    def enqueue(self, inputs: Sequence[Any], out: Sequence[Any]) -> list[DeviceArray]:
        """Launch, and return the results on the device without waiting for them."""
        slot = self._free_slot(inputs)
        self._bind_inputs(inputs, slot)
        results = []
        for port, target in zip(self._outputs, out, strict=True):
            results.append(self._bind_output(port, target, inputs))
        self.queue.latest = (self._start(slot, True), threading.current_thread())
        for place, port in enumerate(self._outputs):
            if port.raw_shape[:] != port.seen:
                port.read_shape(self._function)
            if results[place]._shape != port.shape:
                results[place] = self._true_shaped(port, results[place], out[place])
        return results

    def close(self) -> None:
        for port in (*self._inputs, *self._outputs):
            blocks, port.staging = port.staging, []
            for block in blocks:
                if block is not None:
                    self._link.free(block)
        self.pool.close()

    def _free_slot(self, inputs: Sequence[Any]) -> int | None:
        """Return staging that no launch is reading, or ``None`` if no input needs any."""
        if np.ndarray not in map(type, inputs):
            return None
        for slot, ticket in enumerate(self._tickets):
            if ticket <= self.queue.finished:
                return slot
        self.queue.wait()
        return 0

    def _stage(self, port: _Port, slot: Any) -> Descriptor:
        if port.staging[slot] is None:
            port.staging[slot] = self.pool.allocate(port.capacity)
        return port.staging[slot]

    def _bind_inputs(self, inputs: Sequence[Any], slot: Any) -> bool:
        """Upload or bind each input, and tell whether any was on the device."""
        on_device = False
        for place, port in enumerate(self._inputs):
            array = inputs[place]
            if type(array) is DeviceArray:
                memory = array._binding
                if memory is None:
                    memory = array._bind()
                on_device = True
            else:
                memory = port.staging[slot]
                if memory is None:
                    memory = self._stage(port, slot)
                self._link.write(memory, array, port.nbytes)
            if memory is not port.bound:
                port.struct.device_mem = port.bound = memory
        return on_device

    def _bind_output(
        self, port: _Port, target: DeviceArray | None, inputs: Sequence[Any]
    ) -> DeviceArray:
        """Bind ``target`` if the launch can safely write there, and else a block from the pool."""
        if (
            target is not None
            and self.network.fixed_outputs
            and (self._may_alias or not _overlaps(target, inputs))
        ):
            memory = target._binding
            if memory is None:
                memory = target._bind()
        else:
            target = self.pool.array(port.shape, port.dtype, port.capacity)
            memory = target._memory.descriptor  # type: ignore[attr-defined]
        if memory is not port.bound:
            port.struct.device_mem = port.bound = memory
        return target

    def _true_shaped(self, port: _Port, result: DeviceArray, target: Any) -> DeviceArray:
        if result._shape == port.shape:
            return result
        if result is target:
            raise DriverError(
                self._function, detail=f"{port.name!r} came out with shape {port.shape}"
            )
        return DeviceArray(self.device, result._memory, port.shape, port.dtype)

    def _start(self, slot: int | None, on_device: bool) -> int:
        """Launch, and return the launch's number in its queue."""
        card, queue = self._card, self.queue
        if on_device and card.mapped:
            for port in (*self._inputs, *self._outputs):
                card.check_unmapped(port.bound.address, port.bound.size)
        with card.lock:
            if len(card.queues) > 1 and (on_device or self._shares_scratch):
                card.wait(but=queue)  # other cores may be using the same memory
            try:
                accepted = self._launch(*self._arguments)
            finally:  # even a launch that failed or was interrupted may have started something
                queue.started = ticket = queue.started + 1
                if slot is not None:
                    self._tickets[slot] = ticket
        if not accepted:
            raise DriverError(self._function, detail=f"network {self.network.name!r} did not start")
        return ticket


def _ports(ffi: Any, stages: Sequence[Sequence[Tensor]]) -> tuple[Any, list[_Port]]:
    structs = ffi.new("bm_tensor_t[]", len(stages[0]))
    versions = zip(*stages, strict=True)
    return structs, [_Port(ffi, structs[place], tensors) for place, tensors in enumerate(versions)]


def _overlaps(target: DeviceArray, inputs: Sequence[Any]) -> bool:
    start = target.ptr
    return any(
        type(array) is DeviceArray and -target._nbytes < start - array.ptr < array._nbytes
        for array in inputs
    )
