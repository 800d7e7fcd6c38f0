"""Decide whether paddle-mobile computes a program correctly, and for which input shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fdhw.errors import InputError, ModelError
from fdhw.formats import fluid
from fdhw.info import TensorInfo
from fdhw.paddle_mobile.fusion import check_fusions
from fdhw.paddle_mobile.operators import IGNORED, RULES
from fdhw.paddle_mobile.options import LoadOptions
from fdhw.paddle_mobile.rules import MAX_ELEMENTS, MAX_RANK, UNKNOWN, Refusal, Rule, Step
from fdhw.shapes import Shape, fits

_LISTS = {"feed": fluid.FEED_LIST, "fetch": fluid.FETCH_LIST}


@dataclass(frozen=True)
class Run:
    """What follows from a prediction's input shapes. ``Step`` explains the faults."""

    output_shapes: tuple[Shape, ...] = ()
    uses_scratch: bool = False
    keeps_nan: str | None = None  # the type of the first operator that does


class CheckedProgram:
    """A program that passed the allow-list. ``run`` checks the rest, for given inputs."""

    def __init__(self, program: fluid.Program, options: LoadOptions, label: str) -> None:
        self._program = program
        self.options = options
        self._operators = [each for each in program.operators if each.type not in _LISTS]
        try:
            _check_ends(program)
            _check_variables(program)
            _check_operators(program)
            self.inputs = tuple(map(self._input, program.inputs))
            given = [info.shape or () for info in self.inputs]
            _, shapes = self._infer([tuple(UNKNOWN if n < 0 else n for n in s) for s in given])
        except Refusal as refusal:
            raise ModelError(f"paddle-mobile cannot run {label} correctly: {refusal}") from None
        self.outputs = tuple(map(_output, program.outputs, shapes))
        self.run = lru_cache(maxsize=64)(self._run)

    def check_input(self, place: int, shape: Shape) -> None:
        """Refuse a shape that is wrong for one input, whatever the others are."""
        info, declared = self.inputs[place], self._program.inputs[place].shape
        if not fits(shape, declared):
            problem = f"the model takes {declared}"
        elif not fits(shape, info.shape):
            problem = (
                f"lod_mode=False and batch_size={self.options.batch_size} fix it at {info.shape}; "
                "load with lod_mode=True for a batch that varies"
            )
        elif 0 in shape:
            problem = "paddle-mobile cannot run on an empty array"
        else:
            return
        raise InputError(f"input {info.name!r} has shape {shape}, but {problem}")

    def _run(self, shapes: tuple[Shape, ...]) -> Run:
        for place, shape in enumerate(shapes):
            self.check_input(place, shape)
        try:
            steps, results = self._infer(shapes)
            for info, shape in zip(self.outputs, results, strict=True):
                if not fits(shape, info.shape):
                    raise Refusal(f"output {info.name!r} would be {shape}, not {info.shape}")
        except Refusal as refusal:
            given = " and ".join(
                f"input {info.name!r} of shape {shape}"
                for info, shape in zip(self.inputs, shapes, strict=True)
            )
            batches = {shape[0] for shape in shapes}
            hint = " (their batch sizes differ)" if len(batches) > 1 else ""
            raise InputError(f"paddle-mobile cannot run {given}{hint}: {refusal}") from None
        return Run(
            tuple(results),
            any(step.uses_scratch for step in steps),
            next((step.operator.type for step in steps if step.keeps_nan), None),
        )

    def _input(self, info: TensorInfo) -> TensorInfo:
        """Without ``lod_mode`` the library works out every shape once, at load."""
        if self.options.lod_mode or not info.shape:  # a scalar is refused with the other shapes
            return info
        (batch, *rest), wanted = info.shape, self.options.batch_size
        if -1 in rest or batch not in (-1, wanted):
            raise Refusal(
                f"lod_mode=False and batch_size={wanted} would fix input {info.name!r} of shape "
                f"{info.shape} at {(wanted, *map(abs, rest))}; load with lod_mode=True"
            )
        return TensorInfo(info.name, (wanted, *rest), info.dtype)

    def _infer(self, given: Sequence[Shape]) -> tuple[list[Step], list[Shape]]:
        program = self._program
        shapes = {each.name: each.shape for each in program.parameters}
        for info, shape in zip(program.inputs, given, strict=True):
            shapes[info.name] = _checked(info.name, shape)
        steps = [
            Step(program, operator, shapes, self.options.lod_mode) for operator in self._operators
        ]
        for step in steps:
            rule = RULES[step.operator.type]
            results = rule.infer(step)
            names = step.operator.outputs[rule.output]
            results = results if isinstance(results, list) else [results]
            for name, shape in zip(names, results, strict=True):
                shapes[name] = _checked(name, shape)
        _check_nan_shows(steps)
        if self.options.optimize and steps:
            check_fusions(steps)
        return steps, [shapes[info.name] for info in program.outputs]


def _checked(name: str, shape: Shape) -> Shape:
    if not 0 < len(shape) <= MAX_RANK or any(size < 1 for size in shape):
        raise Refusal(f"{name!r} has shape {shape}, not 1 to {MAX_RANK} sizes above 0")
    if math.prod(shape) > MAX_ELEMENTS:
        raise Refusal(f"{name!r} of shape {shape} is over the limit of {MAX_ELEMENTS:,} values")
    return shape


def _check_nan_shows(steps: Sequence[Step]) -> None:
    """A stray NaN is caught in the results, unless a maximum turns it into a wrong number first."""
    culprits: dict[str, str] = {}
    for step in steps:
        operator = step.operator
        found = [culprits[n] for names in operator.inputs.values() for n in names if n in culprits]
        if found and operator.type == "pool2d" and step["pooling_type"] == "max":
            step.refuse(
                f"it would hide a NaN that the library's {found[0]} of one column, before it, can "
                "pick up from old memory"
            )
        if found or step.keeps_nan:
            culprit = found[0] if found else operator.type
            culprits.update(dict.fromkeys(operator.outputs[RULES[operator.type].output], culprit))


def _output(info: TensorInfo, shape: Shape) -> TensorInfo:
    """Prefer what was worked out to what the file says, which may be stale."""
    declared = info.shape if info.shape and len(info.shape) == len(shape) else (-1,) * len(shape)
    sizes = [said if size is UNKNOWN else size for size, said in zip(shape, declared, strict=True)]
    return TensorInfo(info.name, sizes, info.dtype)


def _check_ends(program: fluid.Program) -> None:
    for role, infos in (("input", program.inputs), ("output", program.outputs)):
        for info in infos:
            if info.dtype is None or info.dtype != np.float32:
                raise Refusal(f"{role} {info.name!r} is {info.dtype}, but its API has only float32")
            if program.variables[info.name].lod_level:
                raise Refusal(f"{role} {info.name!r} has lod_level above 0, but its API has no LoD")
    names = [info.name for info in (*program.inputs, *program.outputs)]
    for name in names:
        if names.count(name) > 1 or program.variables[name].persistable:
            raise Refusal(f"{name!r} is more than one of an input, an output and a parameter")
    # The library reuses a result's memory as soon as its fetch operator has run.
    types = [operator.type for operator in program.operators]
    first, last = types[: len(program.inputs)], types[-len(program.outputs) :]
    if {*first} != {"feed"} or {*last} != {"fetch"}:
        raise Refusal("its feed operators are not first, or its fetch operators are not last")
    if unknown := sorted({*types} - {*RULES, *_LISTS}):
        raise Refusal(
            f"it uses the operator{'s' * (len(unknown) > 1)} {', '.join(unknown[:20])}, which the "
            "library lacks or is not known to compute correctly"
        )


def _check_variables(program: fluid.Program) -> None:
    if program.block_count > 1:
        raise Refusal(f"it has {program.block_count} blocks, and control flow is not supported")
    for name, kind in _LISTS.items():
        found = program.variables.get(name)
        if found is None or found.kind != kind or not found.persistable:
            raise Refusal(f"it lacks the {name} list")
    for name, variable in program.variables.items():
        if name in _LISTS:
            continue
        if variable.shape is None:
            raise Refusal(f"the variable {name!r} is of kind {variable.kind}, not a tensor")
        # The library allocates what is declared, taking -1 for 1.
        if len(variable.shape) > MAX_RANK + 1 or abs(math.prod(variable.shape)) > MAX_ELEMENTS:
            raise Refusal(f"{name!r} is declared with shape {variable.shape}, which is too large")
    for parameter in program.parameters:
        if parameter.dtype != np.float32:
            raise Refusal(f"the parameter {parameter.name!r} is {parameter.dtype}, not float32")
        _checked(parameter.name, parameter.shape)


def _check_operators(program: fluid.Program) -> None:
    parameters = {each.name for each in program.parameters}
    given = parameters | {info.name for info in program.inputs}
    readable, taken = set(given), {*given, *_LISTS}
    for operator in program.operators:
        step = Step(program, operator, {})
        if operator.type in _LISTS:
            _check_end_operator(step, readable)
            continue
        rule = RULES[operator.type]
        _check_slots(step, rule)
        _check_attributes(step, rule)
        for names in operator.inputs.values():
            for name in {*names} - readable:
                step.refuse(f"it reads {name!r}, which nothing has computed")
        for slot, names in operator.outputs.items():
            for name in names:
                if slot in ("MeanOut", "VarianceOut") and name in parameters:
                    continue  # batch_norm's running statistics, which only training updates
                in_place = rule.in_place and names == operator.inputs["X"] and name not in given
                if name not in program.variables or (name in taken and not in_place):
                    step.refuse(f"it writes {name!r}, which is undeclared or already has a value")
                taken.add(name)
        for name in operator.outputs[rule.output]:
            if program.variables[name].dtype != np.float32:
                step.refuse(f"its result is {program.variables[name].dtype}, not float32")
            readable.add(name)


def _check_end_operator(step: Step, readable: set[str]) -> None:
    operator = step.operator
    if operator.inputs.keys() != {"X"} or operator.outputs.keys() != {"Out"}:
        step.refuse("its slots are not X and Out")
    listed = operator.inputs["X"] if operator.type == "feed" else operator.outputs["Out"]
    if listed != (operator.type,):
        step.refuse(f"it does not use the {operator.type} list")
    if operator.type == "fetch" and operator.inputs["X"][0] not in readable:
        step.refuse(f"it reads {operator.inputs['X'][0]!r}, which the library does not compute")
    _check_attributes(step, Rule(Step.shape, reads={"col": "i"}))


def _check_slots(step: Step, rule: Rule) -> None:
    inputs, outputs = step.operator.inputs, step.operator.outputs
    for slots, wanted in ((inputs, rule.inputs), (outputs, (rule.output, *rule.scratch))):
        for slot in wanted:
            count = len(slots.get(slot, ()))
            if count == 0 or (count > 1 and slot != rule.several):
                step.refuse(f"its {slot} has {count} variables")
    for slot in rule.empty:
        if slot not in inputs:
            step.refuse(f"it lacks the slot {slot}, which the library needs")
    for slot, names in inputs.items():
        if names and slot not in rule.inputs:
            step.refuse(f"it has the input {slot}, which the library ignores or misreads")


def _check_attributes(step: Step, rule: Rule) -> None:
    attributes = step.operator.attributes
    for name in rule.reads:
        if name not in attributes:
            step.refuse(f"it lacks the attribute {name}, which the library needs")
    kinds, ignored = {**rule.may_read, **rule.reads}, {**IGNORED, **rule.ignores}
    for name, (kind, value) in attributes.items():
        if kind is None or kind != kinds.get(name, kind):
            step.refuse(f"its attribute {name} is of a type that the library misreads")
        if name in kinds:
            continue
        harmless = ignored.get(name, ())
        if harmless is not None and value not in harmless:
            step.refuse_value(name, "ignores that")
