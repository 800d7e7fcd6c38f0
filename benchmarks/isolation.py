"""What ``isolate=True`` adds to a call, beside its target: 150 us plus 1.5 times its copies.

The model only copies its input. One backend writes into the array that it is given, as those for
accelerators do. The other returns arrays of its own, as torch and ONNX Runtime do, and
so needs a third copy. The half is for copies that cross from one core's cache to another's.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from harness import judge, machine, race, show

import fdhw

SIZES = {
    "256 B": (256, 300),
    "600 kB": (600_000, 50),
    "5 MB": (5_000_000, 10),
    "50 MB": (50_000_000, 1),
}


class Copy(fdhw.Backend):
    def __init__(self, source: object, *, in_place: bool) -> None:
        self._in_place = in_place
        x, y = (fdhw.TensorInfo(name, (-1,), "uint8") for name in "xy")
        super().__init__(inputs=[x], outputs=[y])

    def on_shapes(self, shapes: Sequence[Any]) -> Sequence[Any] | None:
        return shapes if self._in_place else None

    def on_infer(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Any]:
        if out[0] is None:
            return [inputs[0].copy()]
        out[0][...] = inputs[0]
        return out


def with_copies(model: fdhw.Backend, x: Any, in_place: bool) -> Callable[[], None]:
    """Make the copies that isolation must, so that as much passes through the caches."""
    before, after = np.empty_like(x), np.empty_like(x)

    def call() -> None:
        before[...] = x
        after[...] = model.infer(before)["y"]
        if not in_place:  # both processes then make a new array
            after.copy()

    return call


def main() -> int:
    print(machine())
    met = []
    for in_place, title in ((True, "written in place"), (False, "the backend's own arrays")):
        load = partial(fdhw.load, b"", backend=Copy, in_place=in_place)
        with load() as plain, load(isolate=True) as isolated:
            for label, (size, calls) in SIZES.items():
                x = np.random.default_rng(0).integers(0, 256, size, np.uint8)
                if not np.array_equal(isolated.infer(x)["y"], x):
                    raise RuntimeError("the isolated result is wrong")
                seconds = race(
                    {
                        "in this process": partial(plain.infer, x),
                        "isolated": partial(isolated.infer, x),
                        "in this process, with the copies": with_copies(plain, x, in_place),
                    },
                    calls=calls,
                )
                show(f"{label} in and out, results {title}", seconds)
                plain_us, isolated_us, copying_us = (each * 1e6 for each in seconds.values())
                allowed = round(150 + 1.5 * (copying_us - plain_us))
                met.append(judge("microseconds added", isolated_us - plain_us, at_most=allowed))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
