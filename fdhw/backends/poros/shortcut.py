"""A lean route through a small model on the CPU, for the shapes that it was prewarmed with.

Such a model runs in tens of microseconds, and its code barely fits the processor's caches. So
every other piece of code that a call touches costs several times what it would alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from numpy import ndarray
from torch import from_numpy

from fdhw.backends.poros.forward import Forward
from fdhw.backends.poros.tensors import to_numpy, to_torch
from fdhw.backends.poros.tuning import WARM_RUNS, Tuner
from fdhw.backends.poros.watching import picks_direct_kernels
from fdhw.errors import ModelError
from fdhw.host import HostArray
from fdhw.shapes import Shape

_MOST_COPIED_BYTES = 4 * 2**20  # a variant with direct kernels has weights of its own

# Like inference mode it skips autograd's wrappers, but it costs almost nothing to enter.
_without_autograd = torch._C._AutoDispatchBelowADInplaceOrView


class Shortcut:
    """Runs a pure module, so it needs no lock, and giving up half way does no harm."""

    def __init__(self, forward: Forward, example: Sequence[HostArray]) -> None:
        self._names = forward.signature.names
        self._dtypes = [array.dtype for array in example]
        self._layout = forward.layout
        is_single = len(example) == 1 and forward.layout.is_bare
        self._is_simple = is_single and forward.module.returns_new_tensor
        self._output = forward.layout.names[0]
        # By input shapes: what to call, and the shapes that it gave.
        self._routes: dict[tuple[Shape, ...], tuple[Callable[..., Any], list[Shape]]] = {}

    def add(
        self, forward: Forward, arrays: Sequence[HostArray], results: Sequence[HostArray]
    ) -> None:
        """Send inputs that are shaped like ``arrays`` to ``forward``, which gives ``results``."""
        shapes = [result.shape for result in results]
        self._routes[tuple(array.shape for array in arrays)] = forward.call, shapes

    def run(self, given: Any) -> dict[str, HostArray] | None:
        """Return the outputs, or ``None`` if anything is unusual. The full route then explains."""
        try:
            if type(given) is ndarray:
                given = (given,)
            elif type(given) is dict and len(given) == len(self._names):
                given = [given[name] for name in self._names]
            elif type(given) is not list and type(given) is not tuple:
                return None
            if not self._is_simple:
                return self._run_many(given)
            (x,) = given
            if type(x) is not ndarray or x.dtype is not self._dtypes[0] or not x.flags.carray:
                return None
            call, shapes = self._routes[x.shape,]
            with _without_autograd():
                y = call(from_numpy(x)).numpy()
            return {self._output: y} if y.shape == shapes[0] and y.flags.c_contiguous else None
        except Exception:
            return None

    def _run_many(self, given: Sequence[Any]) -> dict[str, HostArray] | None:
        for x, dtype in zip(given, self._dtypes, strict=True):
            if type(x) is not ndarray or x.dtype is not dtype or not x.flags.carray:
                return None
        call, shapes = self._routes[tuple([x.shape for x in given])]
        with _without_autograd():
            result = call(*map(from_numpy, given))
        arrays = list(map(to_numpy, self._layout.flatten(result)))
        if [y.shape for y in arrays] != shapes:
            return None
        return dict(zip(self._layout.names, arrays, strict=True))


def _picks_direct_kernels(forward: Forward, arrays: Sequence[HostArray]) -> bool:
    try:
        return picks_direct_kernels(partial(forward, [to_torch(array) for array in arrays]))
    except ModelError:  # not every operator can be watched, as those of quantised models cannot
        return False


def find_shortcut(tuner: Tuner, forward: Forward) -> Shortcut | None:
    """Return a shortcut for the prewarm sets, if ``forward`` allows one."""
    module, sets, archive = forward.module, tuner.prewarm.sets, tuner.program.archive
    if not (forward.is_direct and module.is_pure) or module.keeps_outputs or archive is None:
        return None
    shortcut = Shortcut(forward, sets[0])
    is_small = len(archive.data) <= _MOST_COPIED_BYTES
    lean = None
    for arrays, results in zip(sets, tuner.reference.sets, strict=True):
        chosen = forward
        if is_small and _picks_direct_kernels(forward, arrays):
            lean = lean or tuner.checked(replace(forward.variant, direct_kernels=True))
            chosen = lean or forward
            for _ in range(WARM_RUNS):
                chosen.on_host(arrays)
        shortcut.add(chosen, arrays, results)
    return shortcut
