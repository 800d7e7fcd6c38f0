"""What the OpenCL kernels cannot do, according to their source."""

from __future__ import annotations

from fdhw.paddle_mobile.allow_list.steps import Step, differ
from fdhw.shapes import Shape

_MISSING = {"prelu", "sum", "norm", "log", "flatten", "bilinear_interp"}


def check(step: Step, results: list[Shape]) -> None:
    """Refuse an operator that is right on the CPU, but cannot be on OpenCL."""
    if step.operator.type in _MISSING:
        step.refuse('the library has no OpenCL kernel for it; use device="cpu"')
    if any(len(shape) > 4 for shape in results):
        step.refuse(f"its result has shape {results[0]}, and OpenCL holds up to 4 dimensions")
    if step.operator.type == "elementwise_add":
        x, y = step.shape("X"), step.shape("Y")
        is_bias = len(y) == 1 and step["axis"] in (len(x) - 1, len(x) - 3)
        if not is_bias and (len(y) != 4 or differ(x, y)):
            step.refuse(f"OpenCL adds only a bias or two equal images, not {y} to {x}")


def input_problem(shape: Shape) -> str | None:
    """Say why OpenCL cannot take an input, if it cannot."""
    if len(shape) != 4:
        return "OpenCL takes only images, of 4 dimensions"
    return "OpenCL runs only batch 1" if shape[0] > 1 else None
