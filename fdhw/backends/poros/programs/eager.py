"""Live modules that TorchScript cannot compile."""

from __future__ import annotations

import copy
import inspect
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch

from fdhw.backends.poros.arguments import Parameter
from fdhw.backends.poros.prewarm import Prewarm
from fdhw.backends.poros.programs.base import Module, NotPossibleError, Program, Variant
from fdhw.backends.poros.programs.reference import disagreement, reference_of
from fdhw.backends.poros.programs.script import ScriptProgram
from fdhw.backends.poros.results import ResultStructure
from fdhw.backends.poros.tensors import to_torch
from fdhw.backends.poros.torch_state import quietly, summary
from fdhw.formats import torch_archive
from fdhw.sources import Source

logger = logging.getLogger("fdhw.poros")


class EagerProgram(Program):
    """A private copy of a Python module. ``problem`` says why it is not TorchScript."""

    def __init__(self, module: torch.nn.Module, problem: str) -> None:
        self._module = module
        self.problem = problem
        self.parameters = [
            Parameter(
                each.name,
                _form(each),
                optional=each.default is not each.empty,
                keyword=each.kind is each.KEYWORD_ONLY,
                variadic=each.kind is each.VAR_POSITIONAL,
            )
            for each in inspect.signature(module.forward).parameters.values()
            if each.kind is not each.VAR_KEYWORD
        ]

    def build(self, device: torch.device, variant: Variant) -> Module:
        if variant.channels_last:
            raise NotPossibleError("Python code may depend on the memory layout")
        module = copy.deepcopy(self._module).to(device)
        if variant.precision == "half":
            halve_weights(module)
        return Module(partial(copy_sharing_weights, module))

    def count_operators(self) -> int:
        raise NotPossibleError(self.problem)

    def to_onnx(
        self,
        prewarm: Prewarm,
        structure: ResultStructure,
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> bytes:
        raise NotPossibleError(self.problem)

    def specialized(self, prewarm: Prewarm) -> Program:
        """Return a trace, unless the tracer or the prewarm data shows that it misses something."""
        try:
            return self._traced(prewarm)
        except Exception as error:  # the tracer runs the model's own code
            logger.info("the module is not traced: %s", summary(error))
            return self

    def _traced(self, prewarm: Prewarm) -> Program:
        if not prewarm.signature.is_flat:
            raise NotPossibleError("its arguments are not plain tensors")
        module = copy.deepcopy(self._module)
        example = tuple(to_torch(array.copy()) for array in prewarm.sets[0])
        with quietly() as caught, torch.no_grad():
            traced = torch.jit.trace(module, example, check_trace=False, strict=False)
        for warning in caught:
            if issubclass(warning.category, torch.jit.TracerWarning):
                raise NotPossibleError(str(warning.message))
        archive = torch_archive.read(Source(traced.save_to_buffer()))
        program = ScriptProgram(archive, prewarm.signature.arguments)
        twice = Prewarm(prewarm.signature, [*prewarm.sets, prewarm.sets[0]])  # to expose state
        expected, found = (reference_of(each, twice) for each in (self, program))
        if expected.structure.names != found.structure.names:
            raise NotPossibleError("the trace has other outputs")
        if problem := disagreement(expected, found.sets, reduced=False):
            raise NotPossibleError(problem)
        return program


def private_eval_copy(module: torch.nn.Module) -> torch.nn.Module:
    """Return a deep copy of a live module, on the CPU and in eval mode."""
    # deepcopy refuses tensors that were computed from parameters, as weight_norm's are.
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    private = copy.deepcopy(module, computed).cpu().requires_grad_(False)
    with suppress(NotImplementedError):  # an exported program's module has only one mode
        private.eval()
    return private


def halve_weights(module: torch.nn.Module) -> None:
    """Make float32 weights float16. ``module.half()`` would convert every other float too."""
    module._apply(lambda each: each.half() if each.dtype == torch.float32 else each)


def copy_sharing_weights(module: torch.nn.Module) -> torch.nn.Module:
    """Return a module with the same parameters, and its own copy of any other state."""
    return copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})


def _form(parameter: inspect.Parameter) -> str:
    for kind in (bool, int, float):
        if parameter.annotation in (kind, kind.__name__) or type(parameter.default) is kind:
            return kind.__name__
    return "tensor"
