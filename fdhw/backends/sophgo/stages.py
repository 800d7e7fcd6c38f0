"""Match input shapes to a network's compiled stages. The runtime would misread a near miss."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fdhw.errors import InputError
from fdhw.formats.bmodel import Network, Stage
from fdhw.shapes import Shape, fits


def stage_for(network: Network, shapes: Sequence[Shape]) -> Stage:
    """Return the stage that the runtime will run for these input shapes."""
    stages: Sequence[Stage] = network.stages
    if network.dynamic:
        # The runtime looks at the first input alone, and takes the tightest stage for it.
        fitting = [stage for stage in stages if takes(network, stage.inputs[0].shape, shapes[0])]
        least = min((math.prod(stage.inputs[0].shape) for stage in fitting), default=0)
        stages = [stage for stage in fitting if math.prod(stage.inputs[0].shape) == least][:1]
    for stage in stages:
        if all(
            takes(network, t.shape, shape) for t, shape in zip(stage.inputs, shapes, strict=True)
        ):
            return stage
    rows = [shape[1:] for shape in shapes]
    splittable = any([t.shape[1:] for t in stage.inputs] == rows for stage in network.stages)
    raise mismatch(network, shapes, "; any_batch=True takes other batch sizes" * splittable)


def takes(network: Network, compiled: Shape, shape: Shape) -> bool:
    """Tell whether a tensor that was compiled with one shape can be given another."""
    if not network.dynamic:
        return shape == compiled
    return fits(shape, network.declared(compiled)) and all(
        0 < size <= most for size, most in zip(shape, compiled, strict=True)
    )


def mismatch(network: Network, shapes: Sequence[Shape], advice: str = "") -> InputError:
    """Return the error for shapes that no stage takes."""
    names = [tensor.name for tensor in network.stages[0].inputs]
    given = ", ".join(
        f"input {name!r} has shape {shape}" for name, shape in zip(names, shapes, strict=True)
    )
    options = " or ".join(
        " with ".join(str(t.shape) for t in stage.inputs) for stage in network.stages
    )
    limit = "takes sizes from 1 up to" if network.dynamic else "is compiled for"
    return InputError(f"{given}, but network {network.name!r} {limit} {options}{advice}")
