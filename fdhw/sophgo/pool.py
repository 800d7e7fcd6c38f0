"""Recycle the device memory of results, so that a loop of launches allocates nothing."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from fdhw.errors import OutOfMemoryError
from fdhw.shapes import Shape
from fdhw.sophgo.arrays import Block, DeviceArray
from fdhw.sophgo.device import Device
from fdhw.sophgo.link import Descriptor


class BlockPool:
    """Up to ``limit`` idle blocks. A launch may still be using one, so only launches may too."""

    def __init__(self, device: Device, limit: int) -> None:
        self._device = device
        self._limit = limit
        self._idle: deque[Descriptor] = deque()  # atomic, as blocks come back from any thread

    def array(self, shape: Shape, dtype: np.dtype[Any], capacity: int) -> DeviceArray:
        """Return an array at the start of a block of ``capacity`` bytes."""
        block = Block(self._device, self._take(capacity), self._keep)
        return DeviceArray(self._device, block, shape, dtype)

    def allocate(self, nbytes: int) -> Descriptor:
        """Allocate a block, giving up the idle ones if the device is full."""
        try:
            return self._device._link.allocate(nbytes)
        except OutOfMemoryError:
            if not self._idle:
                raise
        self._trim(0)
        return self._device._link.allocate(nbytes)

    def close(self) -> None:
        """Free the idle blocks, and from now on each one that comes back."""
        self._limit = 0
        self._trim(0)

    def _take(self, nbytes: int) -> Descriptor:
        with suppress(IndexError):
            for _ in range(len(self._idle)):
                descriptor = self._idle.pop()
                if descriptor.size == nbytes:
                    return descriptor
                self._idle.appendleft(descriptor)
        return self.allocate(nbytes)

    def _keep(self, descriptor: Descriptor) -> None:
        self._idle.append(descriptor)
        if len(self._idle) > self._limit:
            self._trim(self._limit)

    def _trim(self, count: int) -> None:
        with suppress(IndexError):
            while len(self._idle) > count:
                self._device._link.free(self._idle.popleft())
