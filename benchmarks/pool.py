"""How a pool's throughput grows with devices, on the Sophgo stub with launches of 2 ms."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from harness import judge, machine, race, show

import fdhw
from fdhw import testing

MODEL = Path(__file__).parent.parent / "examples" / "digits" / "digits.bmodel"
IMAGE = np.zeros((1, 1, 8, 8), np.float32)
BATCHES = 200


def run_all(pool: fdhw.Pool) -> None:
    deque(pool.map(itertools.repeat(IMAGE, BATCHES)), maxlen=0)


def main() -> int:
    print(machine())
    with testing.stub_sophgo(devices=4, log=False) as tpu, ExitStack() as stack:
        pools = {
            f"{count} device{'s' * (count > 1)}": stack.enter_context(
                fdhw.Pool(MODEL, devices=range(count))
            )
            for count in (1, 2, 4)
        }

        def per_batch(names: list[str]) -> dict[str, float]:
            times = race({name: partial(run_all, pools[name]) for name in names}, calls=1, rounds=9)
            return {name: seconds / BATCHES for name, seconds in times.items()}

        show("Per batch, when a launch takes no time", per_batch(["1 device", "4 devices"]))
        tpu.delay("bm_thread_sync", seconds=0.002)
        seconds = per_batch(list(pools))
    show("Per batch, when a launch takes 2 ms", seconds)
    gain = seconds["1 device"] / seconds["4 devices"]
    return 0 if judge("throughput of four devices over one", gain, at_least=3.6) else 1


if __name__ == "__main__":
    sys.exit(main())
