"""Arrays in a Sophgo device's memory."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from fdhw import arrays
from fdhw.host import HostArray
from fdhw.sophgo.link import Descriptor, Link
from fdhw.sophgo.mapping import mapped

if TYPE_CHECKING:
    from collections.abc import Callable

    from fdhw.sophgo.device import Device


class Block(arrays.Memory):
    """Memory that bmlib allocated. ``give_back`` frees it, or returns it to a pool."""

    def __init__(
        self, device: Device, descriptor: Descriptor, give_back: Callable[[Descriptor], None]
    ) -> None:
        self.descriptor = descriptor
        self._give_back = give_back
        super().__init__(device, descriptor.address, descriptor.size)

    def on_release(self) -> None:
        self._give_back(self.descriptor)


class DeviceArray(arrays.DeviceArray):
    """An array on a Sophgo device."""

    __slots__ = ()

    _device: Device

    @property
    def descriptor(self) -> Descriptor:
        """A ``bm_device_mem_t`` of exactly these bytes, for raw calls. Do not free it."""
        self.memory.check_open()
        return self._describe()

    def map(self) -> AbstractContextManager[HostArray]:
        """On a SoC board, give a numpy view of this memory for a ``with`` block.

        Entering waits for the device and invalidates the CPU's cache; leaving flushes it. In
        between, the device refuses to use these bytes.
        """
        self.memory.check_open()
        self._device._check_soc()
        return mapped(self._link, self)

    @property
    def _link(self) -> Link:
        return self._device._link

    def _describe(self) -> Descriptor:
        memory = self.memory
        block = memory.descriptor if isinstance(memory, Block) else None
        return self._link.describe(memory.ptr + self.offset, self._nbytes, block)
