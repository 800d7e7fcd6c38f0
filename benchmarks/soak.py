"""Run each stub hard, check every result, and see that host and device memory stay level.
Then interrupt it with real signals.

python benchmarks/soak.py [--calls 100000] [--cycles 1000] [--signals 2000] [STUB ...]
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import mmap
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from harness import machine

import fdhw
from fdhw import testing

DIGITS = Path(__file__).resolve().parent.parent / "examples" / "digits"
THREADS = 8
MAX_BATCH = 12
ROUNDS = 10  # memory is read after each; the first ones let pools and caches fill
WARM_ROUNDS = 3

Array = np.ndarray[Any, Any]
Call = Callable[[Array, int], Array]  # from images and a turn number to ``scores(images)``
Opener = Callable[[int], AbstractContextManager[Sequence[Call]]]


class Level(NamedTuple):
    """The memory in use, or its growth."""

    host_bytes: int
    python_blocks: int
    device_bytes: int
    device_objects: int


# A stub keeps freed host memory a while, to catch its use, and threads that happen to meet can
# deepen a device's pool late in a run. After a close, nothing may be left on the device.
CALLS_SLACK = Level(8 << 20, 2000, 256 << 10, 4 * THREADS)
CYCLES_SLACK = Level(8 << 20, 500, 0, 0)


def scores(images: Array) -> Array:
    """What the stubs compute. It is exact, and every pixel counts."""
    pixels = images.reshape(len(images), 64)
    return pixels[:, :10] + pixels.sum(axis=1, keepdims=True)


def run_model(model: fdhw.Backend, images: Array, turn: int) -> Array:
    if turn % 3 == 0:
        [result] = model.infer(images).values()
    elif turn % 3 == 1:
        model.infer(images, out=(result := np.empty((len(images), 10), np.float32)))
    else:
        [pending] = model.enqueue(model.device.upload(images)).values()
        result = pending.numpy()
    return result


@contextmanager
def models(file: str, count: int, **options: Any) -> Iterator[Sequence[Call]]:
    """Open the digits model and its clones."""
    with ExitStack() as stack:
        first = stack.enter_context(fdhw.load(DIGITS / file, **options))
        clones = [stack.enter_context(first.clone()) for _ in range(count - 1)]
        yield [partial(run_model, model) for model in (first, *clones)]


def run_device(device: fdhw.Device, images: Array, turn: int) -> Array:
    """With no model to run, pass the images through a device's memory."""
    array = device.empty((len(images) + 1, 1, 8, 8), "float32")
    array.fill(turn % 100)
    array[1:].copy_from(device.upload(images) if turn % 2 else images)
    back = array.numpy()
    return scores(back[1:] + back[0] - turn % 100)


@contextmanager
def cuda_devices(count: int) -> Iterator[Sequence[Call]]:
    with ExitStack() as stack:
        yield [partial(run_device, stack.enter_context(fdhw.cuda.Device(0))) for _ in range(count)]


RANGE = {"image": [(batch, 1, 8, 8) for batch in (1, 4, MAX_BATCH)]}
WORKLOADS: dict[str, Opener] = {
    "sophgo": partial(models, "digits.bmodel", any_batch=True),
    "cuda": cuda_devices,
    "tensorrt": partial(models, "digits.onnx", shapes=RANGE, cache=False),
    "paddle_mobile": partial(models, "fluid"),
}


def check_calls(call: Call, count: int, seed: Sequence[int]) -> None:
    """Make ``count`` calls on fresh images. Half of them keep the last one's shape."""
    random = np.random.default_rng(seed)
    batch = 1
    for turn in range(count):
        if random.random() < 0.5:
            batch = int(random.integers(1, MAX_BATCH, endpoint=True))
        images = random.integers(0, 256, (batch, 1, 8, 8)).astype(np.float32)
        if call(images, turn).tolist() != scores(images).tolist():  # array_equal eats an alarm
            raise SystemExit(f"wrong result in call {turn} of seed {seed}, a batch of {batch}")


def survive_signals(opener: Opener, count: int) -> None:
    """Let a real alarm raise at random moments of the calls, and check the calls after each."""
    random, raised = np.random.default_rng(0), []

    def ring(number: int, frame: FrameType | None) -> None:
        modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
        if any(name.startswith("fdhw.testing") for name in modules):
            signal.setitimer(signal.ITIMER_REAL, 1e-4)  # no handler runs inside a real library
            return
        raised.append((KeyboardInterrupt, TimeoutError)[len(raised) % 2]())
        raise raised[-1]

    def ignore(unraisable: Any) -> None:  # Python drops what is raised in a finalizer
        if unraisable.exc_value is not raised[-1]:
            sys.__unraisablehook__(unraisable)

    previous, sys.unraisablehook = signal.signal(signal.SIGALRM, ring), ignore
    with opener(1) as [call]:
        for number in range(count):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-3))
                while len(raised) == number:
                    check_calls(call, 6, (number,))
            except (KeyboardInterrupt, TimeoutError) as error:
                if error is not raised[-1]:
                    raise
            raised[-1].__traceback__ = None
            check_calls(call, 3, (number, 1))
    signal.signal(signal.SIGALRM, previous)
    sys.unraisablehook = sys.__unraisablehook__


def interrupt(name: str, signals: int) -> None:
    """Signal one stub. An interrupted allocation may leak, so the stub stays open until exit."""
    stub = getattr(testing, f"stub_{name}")(log=False).__enter__()
    stub.compute = lambda inputs: scores(inputs["image"])
    survive_signals(WORKLOADS[name], signals)
    if stub.violations:
        raise SystemExit(f"{name} was misused after a signal: {stub.violations[0]}")
    left = len(stub.allocations + stub.handles)
    print(f"{name}: right results after each of {signals:,} signals; {left} objects leaked")


def level(stub: testing.Stub) -> Level:
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc keeps freed pages resident, which would hide or mimic growth
    sizes = [each.size for each in stub.allocations + stub.handles]
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return Level(resident, sys.getallocatedblocks(), sum(sizes), len(sizes))


def watch(title: str, stub: testing.Stub, work: Callable[[int], None], slack: Level) -> bool:
    """Run ``work`` once a round, print how memory grew, and return whether it stayed level."""
    start, levels = time.perf_counter(), []
    for number in range(ROUNDS):
        work(number)
        if number in (WARM_ROUNDS - 1, ROUNDS - 1):
            levels.append(level(stub))
    growth = Level(*(after - before for before, after in zip(*levels, strict=True)))
    grown = [name for name, by, most in zip(Level._fields, growth, slack, strict=True) if by > most]
    print(
        f"  {title:<30}{time.perf_counter() - start:6.1f} s  "
        f"host {growth.host_bytes / 1024:+,.0f} KiB, {growth.python_blocks:+,} Python blocks; "
        f"device {growth.device_bytes:+,} bytes, {growth.device_objects:+,} objects: "
        + (f"GREW ({', '.join(grown)})" if grown else "level"),
        flush=True,
    )
    return not grown


def soak(name: str, calls: int, cycles: int) -> bool:
    """Soak one stub. Leaving its block also raises on any misuse or leak that it saw."""
    print(f"\n{name}")
    opener = WORKLOADS[name]
    per_thread, per_round = -(-calls // (ROUNDS * THREADS)), -(-cycles // ROUNDS)
    with getattr(testing, f"stub_{name}")(log=False) as stub:
        stub.compute = lambda inputs: scores(inputs["image"])
        # Two threads to a model, so that both locking and cloning are under load.
        with opener(THREADS // 2) as targets, ThreadPoolExecutor(THREADS) as threads:

            def call_round(number: int) -> None:
                seeds = [(number, thread) for thread in range(THREADS)]
                list(threads.map(check_calls, [*targets] * 2, [per_thread] * THREADS, seeds))

            title = f"{per_thread * THREADS * ROUNDS:,} calls from {THREADS} threads"
            calls_level = watch(title, stub, call_round, CALLS_SLACK)

        def cycle_round(number: int) -> None:
            for cycle in range(per_round):
                with opener(1) as [call]:
                    check_calls(call, 3, (number, cycle))

        title = f"{per_round * ROUNDS:,} open-close cycles"
        return watch(title, stub, cycle_round, CYCLES_SLACK) and calls_level


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("stubs", nargs="*", metavar="STUB", help=", ".join(WORKLOADS))
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--cycles", type=int, default=1_000)
    parser.add_argument("--signals", type=int, default=2_000)
    options = parser.parse_args()
    if not set(options.stubs) <= set(WORKLOADS) or min(options.calls, options.cycles) < 1:
        parser.error(f"the stubs are {', '.join(WORKLOADS)}, and counts start at 1")
    print(f"{machine()}\nGrowth is from {WARM_ROUNDS / ROUNDS:.0%} of each run to its end.")
    outcomes = [soak(name, options.calls, options.cycles) for name in options.stubs or WORKLOADS]
    print()
    for name in options.stubs or WORKLOADS:
        interrupt(name, options.signals)
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
