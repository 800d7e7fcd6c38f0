"""Launch one network.

This is the tuned path. Structs and buffers are made once, and loops count by hand because
``enumerate`` and ``zip`` cost as much as a native call.
"""

# ruff: noqa: SIM113

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations, starmap
from threading import current_thread
from typing import Any

from numpy import empty, may_share_memory, ndarray

from fdhw.errors import DriverError, InputError
from fdhw.formats.bmodel import IO_ALONE, Network, Stage
from fdhw.shapes import Shape
from fdhw.sophgo.arrays import DeviceArray
from fdhw.sophgo.link import Descriptor
from fdhw.sophgo.pool import BlockPool
from fdhw.sophgo.ports import MAX_IN_FLIGHT, Port, make_ports
from fdhw.sophgo.runtime import Runtime
from fdhw.sophgo.status import failure

# In a file of many networks, a large tensor is usually state that never visits the host.
_EAGER_BYTES = 2**20


class Launcher:
    """A network on given cores, for one caller at a time.

    ``run`` and ``enqueue`` take checked arguments: clean host arrays or held device arrays, of
    the shapes last given to ``select``. An output may overlap an input only if ``may_alias``.
    """

    def __init__(self, runtime: Runtime, network: Network, cores: tuple[int, ...] | None) -> None:
        link, ffi = runtime.link, runtime.link.ffi
        self.network, self.device, self.queue = network, runtime.device, link.queue(cores)
        # In these modes the chip works on private copies of the tensors. In the others, their
        # addresses go into base registers, and one that is not aligned is fatal.
        self.may_alias = network.addr_mode in (0, IO_ALONE)
        self.alignment = 1 if self.may_alias else 8
        self._link, self._card = link, link.card
        self._handle, self._address_of = link.handle, ffi.from_buffer
        self._s2d, self._d2s = link.lib.bm_memcpy_s2d_partial, link.lib.bm_memcpy_d2s_partial
        self._shares_scratch = runtime.has_one_scratch
        self._tickets = [0] * MAX_IN_FLIGHT  # the last launch that used each set of staging
        self._is_staged = False  # whether every port is bound to its first staging
        input_structs, self._inputs = make_ports(ffi, [stage.inputs for stage in network.stages])
        output_structs, self._outputs = make_ports(ffi, [stage.outputs for stage in network.stages])
        self._ports = self._inputs + self._outputs
        self._must_not_overlap = [
            (output, other)
            for place, output in enumerate(self._outputs)
            for other in self._outputs[:place] + ([] if self.may_alias else self._inputs)
        ]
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
            for port in self._ports:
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
        self._is_staged = False
        on_device = self._bind_inputs(inputs, 0)
        results = [*out]
        place = 0
        for port in self._outputs:
            if type(results[place]) is DeviceArray:
                results[place] = self._bind_output(port, results[place])
                on_device = True
            elif port.staged is None:
                self._stage(port, 0)
            place += 1
        self._is_staged = not on_device
        with self._card.lock:
            ticket = self._start(0, on_device)
        queue.finish(ticket)
        place = 0
        for port in self._outputs:
            if port.raw_shape[:] != port.seen:
                port.read_shape(self._function)
            result = results[place]
            if type(result) is DeviceArray:
                results[place] = self._true_shaped(port, result, out[place])
            else:
                if result is None or result.shape != port.shape:
                    result = results[place] = empty(port.shape, port.dtype)
                if port.nbytes and (
                    status := self._d2s(
                        self._handle, self._address_of(result), port.staged, port.nbytes
                    )
                ):
                    raise failure("bm_memcpy_d2s_partial", status)
            place += 1
        return results

    def enqueue(self, inputs: Sequence[Any], out: Sequence[Any]) -> list[DeviceArray]:
        """Launch, and return the results on the device without waiting for them."""
        slot = self._free_slot() if ndarray in map(type, inputs) else None
        self._is_staged = False
        self._bind_inputs(inputs, slot)
        results = list(map(self._bind_output, self._outputs, out))
        with self._card.lock:
            self.queue.latest = (self._start(slot, True), current_thread())
        for port in self._outputs:
            if port.raw_shape[:] != port.seen:
                port.read_shape(self._function)
        return list(map(self._true_shaped, self._outputs, results, out))

    # The two below are short cuts for a loop whose arguments never change their form. They take
    # unchecked arguments, and decline unless each plainly has its port's dtype and shape. The
    # network must have fixed outputs.

    def run_again(self, inputs: list[Any], out: list[Any] | None) -> list[Any] | None:
        """Do as ``run`` on arrays that are all on the host, or return ``None``."""
        queue, handle, address_of = self.queue, self._handle, self._address_of
        if not self._is_staged or self._tickets[0] > queue.finished:
            return None
        place = 0
        for array in inputs if out is None else inputs + out:
            port = self._ports[place]
            place += 1
            if not (
                type(array) is ndarray
                and array.dtype is port.dtype
                and array.shape == port.shape
                and array.flags.carray
            ):
                return None
        if (
            out is not None
            and len(out) > 1
            and any(starmap(may_share_memory, combinations(out, 2)))
        ):
            return None
        place = 0
        for port in self._inputs:
            if status := self._s2d(handle, port.staged, address_of(inputs[place]), port.nbytes):
                raise failure("bm_memcpy_s2d_partial", status)
            place += 1
        with self._card.lock:
            ticket = self._start(0, False)
        queue.finish(ticket)
        results: list[Any] = []
        for port in self._outputs:
            if port.raw_shape[:] != port.seen:
                port.read_shape(self._function)
            result = empty(port.shape, port.dtype) if out is None else out[len(results)]
            if out is not None and result.shape != port.shape:
                raise self._wrong_shape(port)
            results.append(result)
            if status := self._d2s(handle, address_of(result), port.staged, port.nbytes):
                raise failure("bm_memcpy_d2s_partial", status)
        return results

    def enqueue_again(self, inputs: list[Any], out: list[Any]) -> bool:
        """Do as ``enqueue`` on arrays that are all on this device, or return ``False``."""
        if len(inputs) != len(self._inputs) or len(out) != len(self._outputs):
            return False
        device, ports = self.device, self._ports
        self._is_staged = False
        with self._card.lock:  # a free takes it too, so what is open now outlasts the launch
            place = 0
            for array in inputs + out:
                port = ports[place]
                place += 1
                if type(array) is not DeviceArray:
                    return False
                memory = array.memory
                if (
                    array._shape != port.shape
                    or array._dtype is not port.dtype
                    or array._device is not device
                    or memory.closed
                ):
                    return False
                address = memory.ptr + array.offset
                if port.fitted != address:
                    if port.fitted is None:
                        port.bind(address, port.nbytes)
                    port.memory.address = port.address = port.fitted = address
            for first, second in self._must_not_overlap:
                if -first.size < first.address - second.address < second.size:
                    return False
            self.queue.latest = (self._start(None, True), current_thread())
        return True

    def close(self) -> None:
        with self._card.idle():
            for port in self._ports:
                blocks, port.staging = port.staging, []
                for block in blocks:
                    if block is not None:
                        self._link.free(block)
            self.pool.close()

    def _free_slot(self) -> int:
        """Return a set of staging that no launch is reading."""
        for slot, ticket in enumerate(self._tickets):
            if ticket <= self.queue.finished:
                return slot
        self.queue.wait()
        return 0

    def _stage(self, port: Port, slot: int) -> Descriptor:
        block = port.staging[slot]
        if block is None:
            block = port.staging[slot] = self.pool.allocate(port.capacity)
        port.bind(block.address, port.capacity)
        port.staged = block
        return block

    def _bind_inputs(self, inputs: Sequence[Any], slot: Any) -> bool:
        """Upload or bind each input, and tell whether any was on the device."""
        on_device = False
        place = 0
        for port in self._inputs:
            array = inputs[place]
            place += 1
            if type(array) is DeviceArray:
                port.bind(array.memory.ptr + array.offset, array._nbytes)
                on_device = True
            else:
                block = port.staged
                if block is None or block is not port.staging[slot]:
                    block = self._stage(port, slot)
                if status := self._s2d(self._handle, block, self._address_of(array), port.nbytes):
                    raise failure("bm_memcpy_s2d_partial", status)
        return on_device

    def _bind_output(self, port: Port, target: DeviceArray | None) -> DeviceArray:
        """Bind ``target`` if the result is sure to fit, and else a block from the pool."""
        if target is None or not self.network.fixed_outputs:
            target = self.pool.array(port.shape, port.dtype, port.capacity)
            port.bind(target.memory.ptr, port.capacity)
        else:
            port.bind(target.memory.ptr + target.offset, target._nbytes)
        return target

    def _true_shaped(self, port: Port, result: DeviceArray, target: Any) -> DeviceArray:
        if result._shape == port.shape:
            return result
        if result is target:
            raise self._wrong_shape(port)
        return DeviceArray(self.device, result.memory, port.shape, port.dtype)

    def _wrong_shape(self, port: Port) -> DriverError:
        return DriverError(self._function, detail=f"{port.name!r} came out as {port.shape}")

    def _start(self, slot: int | None, on_device: bool) -> int:
        """Launch, with the card's lock held, and return the launch's number in its queue."""
        card, queue = self._card, self.queue
        if on_device and (card.mapped or self.alignment > 1):
            for port in self._ports:
                card.check_unmapped(port.address, port.size)
                if port.address % self.alignment:
                    raise InputError(
                        f"the array for {port.name!r} starts at {port.address:#x}, but network "
                        f"{self.network.name!r} needs it aligned to {self.alignment} bytes"
                    )
        if (on_device or self._shares_scratch) and len(card.queues) > 1:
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
