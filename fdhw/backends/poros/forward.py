"""Call a module on flat tensors, and compare what its variants give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fdhw.backends.poros.guest import reporting, translated
from fdhw.backends.poros.prewarm import Prewarm
from fdhw.backends.poros.program import Module, Program, Variant
from fdhw.backends.poros.results import Layout
from fdhw.backends.poros.signature import Signature
from fdhw.backends.poros.tensors import Tensor, to_torch, view_in_numpy
from fdhw.errors import InputError, ModelError
from fdhw.host import HostArray

CPU = torch.device("cpu")

# As a share of a value's size plus the typical size in its tensor.
_TOLERANCE, _REDUCED_TOLERANCE = 1e-3, 5e-2
# With fewer bits, a close call between two classes may go the other way.
_REDUCED_WRONG_INTEGERS = 0.02


@dataclass(eq=False)
class Forward:
    """One instance of a module: flat tensors in, flat tensors out, and its inputs unchanged."""

    module: Module
    variant: Variant
    device: Any
    signature: Signature
    layout: Layout
    # The original's, where lower precision would otherwise change them.
    output_dtypes: Sequence[Any]

    def __post_init__(self) -> None:
        with torch.inference_mode(False):  # or its state could change only in that mode
            self.call = self.module.instantiate()
        is_plain = self.variant.precision == "full" and self.signature.is_flat
        self.is_direct = is_plain and not self.module.needs_own_inputs

    def fresh(self) -> Forward:
        """Return an instance with the same weights, in the module's initial state."""
        return replace(self)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        had_grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # what no_grad does, in a fifth of the time
        try:
            if self.is_direct:
                return self.layout.flatten(self.call(*tensors))
            return self._adapted(tensors)
        except Exception as error:
            raise _failure(error, self.signature, tensors) from error
        finally:
            torch._C._set_grad_enabled(had_grad)

    def on_host(self, arrays: Sequence[HostArray]) -> list[HostArray]:
        """Run on host arrays by the plainest route, for checking."""
        return _to_host(self([to_torch(array).to(self.device) for array in arrays]))

    def _adapted(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        precision = self.variant.precision
        args, kwargs = self.signature.bind([self._prepared(tensor) for tensor in tensors])
        if precision == "autocast":
            # Unoptimised, TorchScript leaves the casts to the same rules as eager code.
            with (
                torch.autocast(self.device.type, torch.float16, cache_enabled=False),
                torch.jit.optimized_execution(False),
            ):
                results = self.layout.flatten(self.call(*args, **kwargs))
        else:
            results = self.layout.flatten(self.call(*args, **kwargs))
        if precision == "full":
            return results
        return [
            result.to(dtype) if result.dtype == torch.float16 else result
            for result, dtype in zip(results, self.output_dtypes, strict=True)
        ]

    def _prepared(self, tensor: Tensor) -> Tensor:
        if self.variant.precision == "half" and tensor.dtype == torch.float32:
            return tensor.half()
        return tensor.clone() if self.module.needs_own_inputs else tensor


@dataclass(frozen=True)
class Reference:
    """What the original module gives for each prewarm set."""

    layout: Layout
    sets: Sequence[Sequence[HostArray]]


def reference_of(program: Program, prewarm: Prewarm, device: Any = CPU) -> Reference:
    """Run the original module on every set in turn."""
    with reporting(f"the model cannot be put on {device}"):
        call = program.build(device, Variant()).instantiate()
    layouts: list[Layout] = []
    sets = []
    for arrays in prewarm.sets:
        tensors = [to_torch(array).to(device, copy=True) for array in arrays]
        try:
            args, kwargs = prewarm.signature.bind(tensors)
            with torch.no_grad(), torch.jit.optimized_execution(False):
                result = call(*args, **kwargs)
            layouts = layouts or [Layout(result)]
            sets.append(_to_host(layouts[0].flatten(result)))
        except Exception as error:
            raise _failure(error, prewarm.signature, tensors) from error
    return Reference(layouts[0], sets)


def disagreement(
    reference: Reference, sets: Sequence[Sequence[HostArray]], *, reduced: bool
) -> str | None:
    """Say how ``sets`` differ from the reference, if by more than rounding explains."""
    for number, (expected, found) in enumerate(zip(reference.sets, sets, strict=True)):
        for name, right, given in zip(reference.layout.names, expected, found, strict=True):
            if problem := difference(right, given, reduced=reduced):
                return f"output {name!r} {problem} on prewarm set {number}"
    return None


def difference(right: HostArray, given: HostArray, *, reduced: bool) -> str | None:
    """Say how one array differs from the right one. ``reduced`` allows for fp16 and TF32."""
    if (given.shape, given.dtype) != (right.shape, right.dtype):
        return f"is {given.dtype} {given.shape} instead of {right.dtype} {right.shape}"
    if np.array_equal(given, right):
        return None
    if right.dtype.kind in "biu":
        wrong = np.count_nonzero(given != right)
        allowed = right.size * _REDUCED_WRONG_INTEGERS * reduced
        return f"has {wrong} wrong values" if wrong > allowed else None
    tolerance = _REDUCED_TOLERANCE if reduced or right.itemsize <= 2 else _TOLERANCE
    if right.itemsize <= 2:
        right, given = right.astype(np.float32), given.astype(np.float32)
    with np.errstate(all="ignore"):
        sizes = np.abs(right[np.isfinite(right)])
        # The median guards against a few huge values, such as a mask's, hiding every error.
        typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0
        floor = tolerance * max(typical, 1e-2)
        close = np.isclose(given, right, rtol=tolerance, atol=floor, equal_nan=True)
        return None if close.all() else f"is off by {np.abs(given - right)[~close].max():.3g}"


def _to_host(tensors: Sequence[Tensor]) -> list[HostArray]:
    try:
        return [view_in_numpy(tensor.cpu()).copy() for tensor in tensors]
    except InputError as error:
        raise ModelError(f"the model returns what numpy cannot hold: {error}") from None


def _failure(error: Exception, signature: Signature, tensors: Sequence[Tensor]) -> Exception:
    given = ", ".join(
        f"{name!r} ({str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)})"
        for name, tensor in zip(signature.names, tensors, strict=True)
    )
    return translated(error, f"the model failed on {given or 'no input'}")
