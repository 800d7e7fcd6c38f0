"""What runs a compiled model, and the simplest such thing: torch on the CPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from fdhw.backends.arguments import Array
from fdhw.backends.poros.forward import Forward
from fdhw.backends.poros.tensors import to_numpy, to_torch
from fdhw.errors import InputError


class Runner(ABC):
    """The hooks of ``fdhw.Backend`` that depend on the plan."""

    @abstractmethod
    def infer(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Array]:
        """See ``Backend.on_infer``."""

    @abstractmethod
    def enqueue(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Array]:
        """See ``Backend.on_enqueue``."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for what ``enqueue`` started."""

    @abstractmethod
    def clone(self, stream: Any) -> Runner:
        """Return a runner on the same device, with the same weights."""

    @abstractmethod
    def close(self) -> None:
        """Free what this holds."""

    def serialized_engine(self) -> bytes | None:
        """Return the TensorRT engine, if there is one."""
        return None


class CpuRunner(Runner):
    """Runs a module on the caller's own arrays."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward

    def infer(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Array]:
        forward = self._forward
        results = forward([to_torch(array) for array in inputs])
        if forward.module.keeps_outputs:
            return [to_numpy(result, always_copy=True) for result in results]
        return [to_numpy(result) for result in results]

    enqueue = infer

    def synchronize(self) -> None:
        """Nothing is ever pending."""

    def clone(self, stream: Any) -> Runner:
        if stream is not None:
            raise InputError("a model on the CPU has no stream")
        return CpuRunner(self._forward.fresh())

    def close(self) -> None:
        """The weights go with the last reference to them."""
