"""A model as it was given, and the forms in which torch can run it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fdhw.backends.poros.arguments import Parameter
from fdhw.backends.poros.prewarm import Prewarm
from fdhw.backends.poros.results import ResultStructure
from fdhw.formats.torch_archive import Archive
from fdhw.info import TensorInfo


@dataclass(frozen=True)
class Variant:
    """One way to run a program. The default is the original, changed in nothing."""

    frozen: bool = False
    # "half" converts the weights once; "autocast" leaves torch to convert at each operator.
    precision: Literal["full", "half", "autocast"] = "full"
    channels_last: bool = False
    # Convolutions name the CPU kernel for small inputs, instead of choosing one at each call.
    direct_kernels: bool = False

    def __str__(self) -> str:
        traits = {
            "frozen": self.frozen,
            "fp16": self.precision == "half",
            "fp16 by autocast": self.precision == "autocast",
            "channels-last": self.channels_last,
            "direct kernels": self.direct_kernels,
        }
        return ", ".join(name for name, present in traits.items() if present) or "unchanged"


@dataclass(frozen=True)
class Module:
    """A variant on a device. The defaults assume the worst of it."""

    # Returns ``forward`` in its initial state. What the calls return shares weights.
    instantiate: Callable[[], Callable[..., Any]]
    # It may write to an input, or keep one.
    needs_own_inputs: bool = True
    # Python code may hold on to an output, unseen by torch.
    keeps_outputs: bool = True
    # A run depends on its inputs alone, and is nothing but torch operators.
    is_pure: bool = False
    # Its one output is always memory that the run itself allocated.
    returns_new_tensor: bool = False


class NotPossibleError(Exception):
    """A program cannot take the form that was asked for. The message says why."""


class Program(ABC):
    """A model that is never run or changed itself, but makes private copies that are."""

    archive: Archive | None = None
    parameters: Sequence[Parameter]
    # What the file says of its tensors.
    inputs: Mapping[str, TensorInfo] = {}
    outputs: Sequence[TensorInfo] = ()

    @abstractmethod
    def build(self, device: torch.device, variant: Variant) -> Module:
        """Return ``variant`` on a torch device, or raise ``NotPossibleError``."""

    @abstractmethod
    def count_operators(self) -> int:
        """Return the size of the graph without its constants, or raise ``NotPossibleError``."""

    @abstractmethod
    def to_onnx(
        self,
        prewarm: Prewarm,
        structure: ResultStructure,
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> bytes:
        """Return the graph with flat inputs and outputs, named as given."""

    def variants(self, fp16: bool) -> Iterator[Variant]:
        """Yield the ways to run this, the fastest first and the surest last."""
        yield Variant(precision="half" if fp16 else "full")
        if fp16:
            yield Variant(precision="autocast")

    def specialized(self, prewarm: Prewarm) -> Program:
        """Return a better program for this model, if example data makes one possible."""
        return self
