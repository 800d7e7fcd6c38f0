"""Follow a recipe for a device: on it, if its driver can, and otherwise on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from fdhw.arrays import DeviceArray
from fdhw.device import Device
from fdhw.preprocess.frames import Frame
from fdhw.preprocess.pixels import Painter
from fdhw.preprocess.recipe import Recipe


class DevicePainter(Protocol):
    def paint(self, frames: Sequence[Frame], out: DeviceArray | None) -> DeviceArray:
        """Fill and return ``out``, which fits the frames, or a new array."""


@runtime_checkable
class PaintsPictures(Protocol):
    """A device with an image engine."""

    def new_painter(self, recipe: Recipe) -> DevicePainter: ...


def painter_for(device: Device, recipe: Recipe, on_host: Painter) -> DevicePainter:
    device.check_open()
    if isinstance(device, PaintsPictures):
        return device.new_painter(recipe)
    return _Uploader(device, recipe, on_host)


class _Uploader:
    def __init__(self, device: Device, recipe: Recipe, painter: Painter) -> None:
        self._device, self._recipe, self._painter = device, recipe, painter

    def paint(self, frames: Sequence[Frame], out: DeviceArray | None) -> DeviceArray:
        tensor = np.empty(self._recipe.shape(len(frames)), self._recipe.dtype)
        self._painter.paint_all(frames, tensor)
        if out is None:
            return self._device.take(tensor)
        out.copy_from(tensor)
        return out
