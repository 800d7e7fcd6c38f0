"""The vocabulary in which the allow-list says what paddle-mobile computes correctly."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from fdhw.formats.fluid import Operator, Program
from fdhw.shapes import Shape

MAX_RANK = 6  # transpose2 keeps its strides in an array of this length
MAX_ELEMENTS = 2**29 - 1  # the library counts bytes in an int


class Refusal(Exception):
    """The library would not compute this correctly. The message names the cause."""


class _Unknown(int):
    """A size that is not known at load. Like NaN it spreads, and no comparison with it holds.

    So a rule that says ``if wrong: refuse`` refuses at load only what is wrong for every input.
    """

    def _spread(self, other: object) -> _Unknown:
        return self

    def _never(self, other: object) -> bool:
        return False

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _spread
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _spread
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _never
    __hash__ = int.__hash__


UNKNOWN: int = _Unknown(-1)


def differ(first: Sequence[int], second: Sequence[int]) -> bool:
    """Tell whether two shapes are certain to differ."""
    return len(first) != len(second) or any(a != b for a, b in zip(first, second, strict=True))


class Step:
    """One operator, with the shapes of everything computed before it."""

    def __init__(
        self,
        program: Program,
        operator: Operator,
        shapes: Mapping[str, Shape],
        lod_mode: bool = True,
    ) -> None:
        self.program = program
        self.operator = operator
        self.lod_mode = lod_mode
        self._shapes = shapes
        # Faults that need no refusal. A rule notes them, and the predictor works around them.
        self.uses_scratch = False  # one buffer that belongs to the process, not to the net
        self.keeps_nan = False  # it adds 0 times its buffer's old content to its result

    def __getitem__(self, attribute: str) -> Any:
        return self.operator.attributes[attribute].value

    def get(self, attribute: str, default: Any) -> Any:
        return self[attribute] if attribute in self.operator.attributes else default

    def shapes(self, slot: str) -> list[Shape]:
        return [self._shapes[name] for name in self.operator.inputs[slot]]

    def shape(self, slot: str = "X", *, rank: int | None = None) -> Shape:
        (shape,) = self.shapes(slot)
        if rank is not None and len(shape) != rank:
            self.refuse(f"its {slot} has shape {shape}, but the library takes {rank} dimensions")
        return shape

    def declared(self, slot: str) -> Shape:
        """Return the shape that the file gives a slot, from which the library picks kernels."""
        names = self.operator.inputs.get(slot) or self.operator.outputs[slot]
        return self.program.variables[names[0]].shape or ()

    def is_parameter(self, slot: str) -> bool:
        return self.program.variables[self.operator.inputs[slot][0]].persistable

    def sizes(self, attribute: str, count: int, least: int) -> tuple[int, ...]:
        """Return an attribute that must hold ``count`` sizes, none below ``least``."""
        values: tuple[int, ...] = self[attribute]
        if len(values) != count or not all(least <= value < 2**15 for value in values):
            self.refuse_value(attribute, f"takes {count} values from {least} to {2**15 - 1}")
        return values

    def refuse_value(self, attribute: str, what_it_does: str) -> NoReturn:
        value = self[attribute]
        shown = list(value) if isinstance(value, tuple) else value
        self.refuse(f"it has {attribute}={shown!r:.200}, but the library {what_it_does}")

    def refuse(self, reason: str) -> NoReturn:
        outputs = self.operator.outputs
        result = outputs.get("Out") or outputs.get("Output") or outputs.get("Y")
        place = f" that computes {result[0]!r}" if result else ""
        raise Refusal(f"the operator {self.operator.type}{place}: {reason}")


@dataclass(frozen=True)
class Rule:
    """One allowed operator. A slot or an attribute that is not named here is refused."""

    # Returns the shape of each variable in ``output``, or refuses.
    infer: Callable[[Step], Shape | list[Shape]]
    inputs: tuple[str, ...] = ("X",)
    output: str = "Out"
    # The slot, if any, that may hold several variables.
    several: str = ""
    # Inputs that the library looks up, but that must be empty since it cannot be trusted with them.
    empty: tuple[str, ...] = ()
    # Outputs that the library writes its own notes to, which nothing may read.
    scratch: tuple[str, ...] = ()
    # Attributes that the library reads, by the field that it reads them from, unchecked.
    reads: Mapping[str, str] = field(default_factory=dict)
    may_read: Mapping[str, str] = field(default_factory=dict)
    # Attributes that it ignores: the values for which that is right, or None for any value.
    ignores: Mapping[str, tuple[object, ...] | None] = field(default_factory=dict)
    in_place: bool = False
