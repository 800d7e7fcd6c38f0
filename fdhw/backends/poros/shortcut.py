"""A lean route through a small model on the CPU, for input shapes that it has seen before.

Such a model runs in tens of microseconds, and its code barely fits the processor's caches. So
every other piece of code that a call touches costs several times what it would alone.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from numpy import ndarray
from torch import from_numpy

from fdhw import dtypes
from fdhw.backends.poros.forward import Forward
from fdhw.backends.poros.tensors import to_numpy, to_torch
from fdhw.backends.poros.tuning import WARM_RUNS, Tuner
from fdhw.backends.poros.watching import picks_direct_kernels
from fdhw.errors import ModelError
from fdhw.host import HostArray
from fdhw.shapes import Shape

_MOST_COPIED_BYTES = 4 * 2**20  # a variant with direct kernels has weights of its own
_MOST_ROUTES = 256

_Route = tuple[Callable[..., Any], list[Shape]]

# Like inference mode it skips autograd's wrappers, but it costs almost nothing to enter.
_without_autograd = torch._C._AutoDispatchBelowADInplaceOrView


class Shortcut:
    """Runs a pure module, so it needs no lock, and giving up half way does no harm."""

    def __init__(self, forward: Forward, example: Sequence[HostArray]) -> None:
        self._forward = forward
        self._names = forward.signature.names
        self._dtypes = [array.dtype for array in example]
        self._layout = forward.layout
        is_single = len(example) == 1 and forward.layout.is_bare
        kinds = [*self._dtypes, *map(dtypes.TORCH.to_numpy, forward.output_dtypes)]
        is_extended = any(map(dtypes.is_extended, kinds))
        self._is_simple = is_single and forward.module.returns_new_tensor and not is_extended
        self._output = forward.layout.names[0]
        # By input shapes: what to call, and the shapes that it gives; None where those vary.
        self._routes: dict[tuple[Shape, ...], _Route | None] = {}

    def copy(self) -> Shortcut:
        """Return one for a clone, which goes on to see shapes of its own."""
        twin = copy.copy(self)
        twin._routes = self._routes.copy()
        return twin

    def add(
        self, arrays: Sequence[Any], results: Sequence[Any], forward: Forward | None = None
    ) -> None:
        """From now on, take inputs that are shaped like ``arrays``, which gave ``results``."""
        if len(self._routes) < _MOST_ROUTES:
            route = (forward or self._forward).call, [result.shape for result in results]
            self._routes.setdefault(tuple(array.shape for array in arrays), route)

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
            route = self._routes.get((x.shape,))
            if route is None:
                return None
            with _without_autograd():
                y = route[0](from_numpy(x)).numpy()
            if y.shape == route[1][0] and y.flags.c_contiguous:
                return {self._output: y}
            self._routes[x.shape,] = None  # or such calls would all run twice
        except Exception:
            return None
        return None

    def _run_many(self, given: Sequence[Any]) -> dict[str, HostArray] | None:
        for x, dtype in zip(given, self._dtypes, strict=True):
            if type(x) is not ndarray or x.dtype is not dtype or not x.flags.carray:
                return None
        shapes = tuple([x.shape for x in given])
        route = self._routes.get(shapes)
        if route is None:
            return None
        with _without_autograd():
            result = route[0](*map(to_torch, given))
        arrays = list(map(to_numpy, self._layout.flatten(result)))
        if [y.shape for y in arrays] == route[1]:
            return dict(zip(self._layout.names, arrays, strict=True))
        self._routes[shapes] = None
        return None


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
        shortcut.add(arrays, results, chosen)
    return shortcut
