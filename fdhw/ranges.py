"""The range of shapes that a compiled engine accepts for one input."""

from __future__ import annotations

import builtins
import enum
from collections.abc import Iterable, Sequence
from typing import Any

from fdhw.errors import InputError
from fdhw.options import integer
from fdhw.shapes import MAX_BYTES, Shape, ShapeLike, as_shape, fits


class ShapeFit(enum.Enum):
    """What ``ShapeRange.update`` made of a shape."""

    FITS = "fits"
    GROWN = "grown"
    ILLEGAL = "illegal"


class ShapeRange:
    """The least, the preferred and the greatest shape of an input.

    A positive size in ``declared_shape`` is static. Any other has no bounds, and shows as -1,
    until ``min`` and ``max`` are given or ``update`` sees a shape.
    """

    def __init__(
        self,
        declared_shape: Sequence[int | None],
        *,
        min: ShapeLike | None = None,
        opt: ShapeLike | None = None,
        max: ShapeLike | None = None,
    ) -> None:
        self._declared = tuple(size if size > 0 else -1 for size in _sizes(declared_shape))
        self._min = self._max = self._declared
        self._opt: Shape | None = None
        if min is None and opt is None and max is None:
            return
        if min is None or max is None:
            raise InputError("a range's bounds need both min and max")
        self._min, self._max = self._bound("min", min), self._bound("max", max)
        self._opt = None if opt is None else self._bound("opt", opt)
        if self.opt not in self:
            raise InputError(f"a range needs min <= opt <= max on every axis, unlike {self}")

    @property
    def declared(self) -> Shape:
        """The model's own shape, with -1 where it varies."""
        return self._declared

    @property
    def min(self) -> Shape:
        """The least size of each axis."""
        return self._min

    @property
    def opt(self) -> Shape:
        """The shape to optimise for. It never moves; unset, it is ``max``."""
        return self._max if self._opt is None else self._opt

    @property
    def max(self) -> Shape:
        """The greatest size of each axis."""
        return self._max

    @property
    def bounded(self) -> bool:
        """Whether every axis has bounds."""
        return -1 not in self._max

    def update(self, shape: Sequence[int]) -> ShapeFit:
        """Widen ``min`` and ``max`` to cover ``shape``. An illegal shape changes nothing."""
        sizes = _sizes(shape)
        if any(size < 0 for size in sizes) or not fits(sizes, self._declared):
            return ShapeFit.ILLEGAL
        if sizes in self:
            return ShapeFit.FITS
        if self.bounded:
            self._min = tuple(map(builtins.min, self._min, sizes))
            self._max = tuple(map(builtins.max, self._max, sizes))
        else:
            self._min = self._max = sizes
        return ShapeFit.GROWN

    def __contains__(self, shape: Sequence[int]) -> bool:
        return self.bounded and within(shape, self._min, self._max)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ShapeRange):
            return NotImplemented
        return repr(self) == repr(other)

    def __str__(self) -> str:
        return f"min={self.min}, opt={self.opt}, max={self.max}"

    def __repr__(self) -> str:
        return f"ShapeRange({self._declared}, {self})"

    def _bound(self, which: str, like: ShapeLike) -> Shape:
        shape = as_shape(like)
        if not fits(shape, self._declared):
            raise InputError(f"{which} is {shape}, which does not fit the shape {self._declared}")
        return shape


def within(sizes: Sequence[int], least: Sequence[int], greatest: Sequence[int]) -> bool:
    """Tell whether ``sizes`` has the bounds' rank and lies between them on every axis."""
    return len(sizes) == len(least) and all(
        low <= size <= high for low, size, high in zip(least, sizes, greatest, strict=True)
    )


def _sizes(shape: Any) -> Shape:
    if not isinstance(shape, Iterable) or isinstance(shape, str | bytes | set | dict):
        raise InputError(f"{shape!r} is not a shape")
    return tuple(-1 if size is None else integer("a size", size, -MAX_BYTES) for size in shape)
