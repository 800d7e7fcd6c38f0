"""What ``optimize=True`` gets wrong.

The library fuses a chain of operators by their types alone, wherever each has one reader. The
fused kernels then assume that an addition is a bias, and rewrite their weights in place.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import NoReturn

from fdhw.paddle_mobile.allow_list.checks import results
from fdhw.paddle_mobile.allow_list.steps import Step
from fdhw.paddle_mobile.allow_list.windows import CONVOLUTIONS

_FUSED = ("elementwise_add", "batch_norm", "relu")

_Readers = dict[str, list[Step | None]]


def check_fusions(steps: Sequence[Step], outputs: Sequence[str]) -> None:
    """Refuse the chains that the library would fuse into something else."""
    readers: _Readers = defaultdict(list)
    for step in steps:
        for names in step.operator.inputs.values():
            for name in names:
                readers[name].append(step)
    for output in outputs:
        readers[output].append(None)
    for step in steps:
        chain = _chain(step, readers)
        if step.operator.type in CONVOLUTIONS:
            _check_convolution(chain, readers)
        elif _types(chain)[:2] == ["mul", "elementwise_add"]:
            _check_dense(step, chain[1], readers)


def _result(step: Step) -> str:
    return results(step.operator)[0]


def _chain(step: Step, readers: _Readers) -> list[Step]:
    chain = [step]
    while len(chain) < 4 and len(found := readers[_result(chain[-1])]) == 1 and found[0]:
        chain.append(found[0])
    return chain


def _types(chain: Sequence[Step]) -> list[str]:
    return [step.operator.type for step in chain]


def _refuse(step: Step, reason: str) -> NoReturn:
    step.refuse(f"with optimize=True, {reason}; load with optimize=False")


def _check_bias(step: Step, addition: Step) -> None:
    shape, bias = addition.shape("X"), addition.shape("Y")
    along_channels = addition["axis"] == 1 or (addition["axis"] == -1 and len(shape) == 2)
    if not (addition.is_parameter("Y") and len(bias) == 1 and along_channels):
        _refuse(step, "the library takes the elementwise_add after it for a bias, which it is not")


def _check_own_weights(step: Step, slot: str, readers: _Readers) -> None:
    if not step.is_parameter(slot) or len(readers[step.operator.inputs[slot][0]]) > 1:
        _refuse(step, f"the library rewrites its {slot}, which is not a parameter of its own")


def _check_convolution(chain: Sequence[Step], readers: _Readers) -> None:
    step, following = chain[0], _types(chain[1:])
    plain = step.operator.type == "conv2d"
    if plain and {*following[:2]} == {"elementwise_add", "batch_norm"}:
        _refuse(
            step, f"the library fuses it wrongly with the {' and '.join(following[:2])} after it"
        )
    if plain and following[:1] == ["elementwise_add"]:
        _check_bias(step, chain[1])
    for later in takewhile(lambda each: each.operator.type in _FUSED, chain[1:]):
        declared = later.variables[_result(later)].shape or ()
        if len(declared) != 4 or declared[1] != step.declared("Output")[1]:
            _refuse(step, f"the library picks its kernel by the wrong declared shape {declared}")
    if following[:1] == ["batch_norm"]:
        _check_own_weights(step, "Filter", readers)
        if not all(map(chain[1].is_parameter, ("Scale", "Bias", "Mean", "Variance"))):
            _refuse(step, "the library reads the computed inputs of its batch_norm at load")


def _check_dense(step: Step, addition: Step, readers: _Readers) -> None:
    if len(addition.shape("X")) != 2 or len(step.shape("Y")) != 2:
        _refuse(step, "the library fuses it into a kernel that takes only matrices")
    _check_bias(step, addition)
    _check_own_weights(step, "Y", readers)
    # The weights are transposed at load if the batch is 1 then, and read so if it is 1 in the run.
    batch, loaded = step.shape("X")[0], abs(math.prod(step.declared("X")[:1]))
    if step.target.lod_mode and (batch > 1 if loaded == 1 else batch == 1):
        step.refuse(
            f"with optimize=True, the library lays out its weights for batch {loaded}, and "
            f"misreads them at batch {batch}; load with optimize=False, or with lod_mode=False "
            f"and batch_size={batch}"
        )
