"""``fdhw.Preprocess``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fdhw.arrays import as_writable_array
from fdhw.errors import InputError
from fdhw.host import HostArray
from fdhw.info import TensorInfo
from fdhw.preprocess.frames import as_frame, as_frames
from fdhw.preprocess.pixels import Painter
from fdhw.preprocess.placement import Placement, place
from fdhw.preprocess.recipe import make_recipe


class Preprocess:
    """Turns uint8 frames and PIL images into the input that ``tensor`` describes.

    ``source`` is the frames' format and ``order`` the model's: ``"rgb"``, ``"bgr"``, ``"gray"`` or
    ``"nv12"``. ``fit`` is ``"stretch"``, ``"letterbox"`` or ``"crop"``. A value is
    ``(pixel - mean) / std``, and a letterbox's margins are pixels of level ``pad``; each of the
    three is one number, or one for each of the model's channels. ``size``, as (height, width), and
    ``layout``, ``"nchw"`` or ``"nhwc"``, settle what ``tensor`` leaves open.

    It can be pickled, and threads can share it.
    """

    def __init__(
        self,
        tensor: TensorInfo,
        *,
        source: str = "rgb",
        order: str = "rgb",
        fit: str = "stretch",
        mean: float | Sequence[float] | HostArray = 0,
        std: float | Sequence[float] | HostArray = 1,
        pad: int | Sequence[int] = 114,
        size: int | Sequence[int] | None = None,
        layout: str | None = None,
    ) -> None:
        self._recipe = make_recipe(
            tensor,
            source=source,
            order=order,
            fit=fit,
            mean=mean,
            std=std,
            pad=pad,
            size=size,
            layout=layout,
        )
        self._painter = Painter(self._recipe)

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the picture that the model sees."""
        return self._recipe.size

    def __call__(self, frames: object, *, out: Any = None) -> Any:
        """Return the tensor for a frame, or for a list of them: ``out``, or a new array."""
        recipe = self._recipe
        batch = as_frames(frames, recipe.source)
        shape = recipe.shape(len(batch))
        if out is None:
            # An unpickled dtype is a copy, and a model's fast path compares dtypes by identity.
            out = tensor = np.empty(shape, recipe.dtype.type)
        else:
            tensor = as_writable_array(out, "out")
            if (tensor.shape, tensor.dtype) != (shape, recipe.dtype):
                raise InputError(
                    f"out is {tensor.dtype} of shape {tensor.shape}, "
                    f"but the result is {recipe.dtype} of shape {shape}"
                )
            if any(np.shares_memory(tensor, frame.pixels) for frame in batch):
                raise InputError("out overlaps a frame")
        for frame, image in zip(batch, [tensor] if recipe.batch is None else tensor, strict=True):
            self._painter.paint(frame, image)
        return out

    def placement(self, frame: object) -> Placement:
        """Return where ``frame`` lands in the tensor, which can take boxes back to the frame."""
        recipe = self._recipe
        return place(as_frame(frame, recipe.source).size, recipe.size, recipe.fit)

    def __repr__(self) -> str:
        recipe = self._recipe
        height, width = recipe.size
        return (
            f"<Preprocess {recipe.source} -> {recipe.name!r}: {recipe.fit} to {height}x{width} "
            f"{recipe.order}, {recipe.layout} {recipe.dtype}>"
        )
