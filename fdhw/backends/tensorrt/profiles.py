"""Optimisation profiles: the inputs that an engine accepts, and how that range grows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fdhw.backends.tensorrt.signature import Signature
from fdhw.errors import InputError
from fdhw.options import integer
from fdhw.ranges import ShapeRange, within
from fdhw.shapes import MAX_BYTES, Shape


class Bounds(NamedTuple):
    """The range of an input's shape or, for a shape tensor, of its values."""

    min: Shape
    opt: Shape
    max: Shape

    def __str__(self) -> str:
        return f"min={self.min}, opt={self.opt}, max={self.max}"


# Both go by input name. A request has each input's shape, or a shape tensor's values.
Profile = dict[str, Bounds]
Request = Mapping[str, Shape]


def parse(option: Any) -> Profile:
    """Check the form of the ``shapes`` option."""
    if option is None:
        return {}
    if not isinstance(option, Mapping):
        raise InputError(f"shapes must map input names to (min, opt, max), not {option!r}")
    profile = {}
    for name, value in option.items():
        if not isinstance(name, str):
            raise InputError(f"shapes must map input names to (min, opt, max), not {option!r}")
        if isinstance(value, ShapeRange):
            value = (value.min, value.opt, value.max)
        try:
            least, best, most = (None if shape is None else tuple(shape) for shape in value)
            if least is None or most is None:
                raise ValueError
        except (TypeError, ValueError):
            raise InputError(
                f"shapes[{name!r}] must be three shapes, (min, opt, max), not {value!r}"
            ) from None
        what = f"each size in shapes[{name!r}]"
        bounds = profile[name] = Bounds._make(
            tuple(integer(what, size, -MAX_BYTES, MAX_BYTES) for size in shape)
            for shape in (least, most if best is None else best, most)
        )
        if len(least) != len(most) or not within(bounds.opt, bounds.min, bounds.max):
            raise InputError(
                f"shapes[{name!r}] needs one rank and min <= opt <= max, but has {bounds}"
            )
    return profile


def initial(signature: Signature, given: Profile) -> Profile:
    """Return the bounds that are known before any input: those given, and static shapes."""
    infos = {info.name: info for info in signature.inputs}
    for name in given.keys() - infos.keys():
        raise InputError(f"shapes names {name!r}, but the inputs are {', '.join(map(repr, infos))}")
    profile = {}
    for name, info in infos.items():
        declared, bounds = info.shape or (), given.get(name)
        if name in signature.shape_tensors:
            count = math.prod(declared)
            if bounds and len(bounds.min) != count:
                raise InputError(f"shapes[{name!r}] must bound the shape tensor's {count} values")
        elif bounds:
            try:
                ShapeRange(declared, min=bounds.min, opt=bounds.opt, max=bounds.max)
            except InputError as error:
                raise InputError(f"shapes[{name!r}]: {error}") from None
        elif -1 not in declared:
            bounds = Bounds(declared, declared, declared)
        if bounds:
            profile[name] = bounds
    return profile


def unbounded(signature: Signature, profile: Profile) -> list[str]:
    """Return the inputs that have no bounds yet."""
    return [info.name for info in signature.inputs if info.name not in profile]


def misfit(profile: Profile, request: Request) -> str | None:
    """Return the first input that is out of range, if there is one."""
    for name, sizes in request.items():
        if name not in profile or not within(sizes, profile[name].min, profile[name].max):
            return name
    return None


def choose(candidates: Sequence[Profile], request: Request) -> int | None:
    """Return the index of the fitting profile that was tuned for the nearest shapes."""

    def distance(index: int) -> int:
        return sum(
            abs(size - best)
            for name, sizes in request.items()
            for size, best in zip(sizes, candidates[index][name].opt, strict=True)
        )

    fitting = [index for index, each in enumerate(candidates) if misfit(each, request) is None]
    return min(fitting, key=distance, default=None)


def explain(signature: Signature, candidates: Sequence[Profile], request: Request) -> str:
    """Say which bounds ``request`` breaks. Having no bounds yet is not breaking them."""
    problems = []
    for index, profile in enumerate(candidates):
        name = misfit(profile, {name: request[name] for name in profile})
        if name is not None:
            what = "values" if name in signature.shape_tensors else "shape"
            where = "the engine" if len(candidates) == 1 else f"profile {index}"
            problems.append(
                f"input {name!r} has {what} {request[name]}, but {where} takes {profile[name]}"
            )
    return "; ".join(problems)


def union(first: Profile, second: Profile) -> Profile:
    """Return ``first``, which bounds every input, widened to cover ``second``."""
    return {
        name: Bounds(
            tuple(map(min, bounds.min, second.get(name, bounds).min)),
            bounds.opt,
            tuple(map(max, bounds.max, second.get(name, bounds).max)),
        )
        for name, bounds in first.items()
    }


def grown(signature: Signature, profile: Profile, request: Request, *, headroom: bool) -> Profile:
    """Return ``profile`` widened to cover ``request``.

    With ``headroom``, a bound that has to move at least doubles or halves, so the number of
    builds is logarithmic in the final range.
    """
    named = {
        label: axis
        for name, labels in signature.axis_names.items()
        if name in profile and name not in signature.shape_tensors
        for label, axis in zip(labels, zip(*profile[name], strict=True), strict=True)
        if label
    }
    result = {}
    for info in signature.inputs:
        name, sizes = info.name, request[info.name]
        if name in profile:
            axes = list(zip(*profile[name], strict=True))
        elif name in signature.shape_tensors:
            axes = [(value, value, value) for value in sizes]
        else:  # an empty first input is no shape to tune for
            labels = signature.axis_names[name]
            axes = [
                named.get(label, (size, size or -declared, size or -declared))
                for label, size, declared in zip(labels, sizes, info.shape or (), strict=True)
            ]
        axes = [_widened(*axis, size, headroom) for axis, size in zip(axes, sizes, strict=True)]
        result[name] = Bounds._make(tuple(axis[which] for axis in axes) for which in range(3))
    return result


def _widened(low: int, best: int, high: int, size: int, headroom: bool) -> tuple[int, int, int]:
    if headroom and size > high:
        high *= 2
    if headroom and size < low:
        low //= 2
    return min(low, size), best, max(high, size)


def as_ranges(signature: Signature, profile: Profile) -> dict[str, ShapeRange]:
    """Return a profile as users see it."""
    ranges = {}
    for info in signature.inputs:
        bounds = profile.get(info.name)
        if info.name in signature.shape_tensors:
            shown = ranges[info.name] = ShapeRange((-1,) * math.prod(info.shape or ()))
        else:
            shown = ranges[info.name] = ShapeRange(info.shape or ())
        if bounds is not None:  # past the constructor's checks, since values may be negative
            shown._min, shown._opt, shown._max = bounds
    return ranges
