"""Time several contenders side by side, and judge ratios against targets.

``FDHW_BENCH_JSON`` names a file that gets the figures as they come. ``FDHW_BENCH_REHEARSAL=1`` only
checks a benchmark's code: its races are as short as they can be, and no target is missed.
"""

from __future__ import annotations

import json
import os
import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

REHEARSAL = os.environ.get("FDHW_BENCH_REHEARSAL") == "1"

_races: list[dict[str, Any]] = []
_notes: list[str] = []
_setup: list[str] = []
_answers: dict[str, object] = {}


def race(
    contenders: Mapping[str, Callable[[], object]], *, calls: int, rounds: int = 31, rest: float = 0
) -> dict[str, float]:
    """Return each contender's median seconds per call.

    They take turns, so that drift in the machine's speed reaches all alike, and in shuffled order,
    so that none always follows the same one. The first round is a warm-up. A ``rest`` before each
    turn, in seconds, lets the last contender's threads stop spinning.
    """
    if REHEARSAL:
        calls = rounds = 1
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    chance = random.Random(0)
    for _ in range(rounds + 1):
        for name in chance.sample(names, len(names)):
            step = contenders[name]
            if rest:
                time.sleep(rest)
            start = time.perf_counter()
            for _ in range(calls):
                step()
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def show(title: str, seconds: Mapping[str, float]) -> None:
    """Print one race's times in microseconds."""
    print(f"\n{title}")
    for name, time_taken in seconds.items():
        print(f"  {name:<46}{time_taken * 1e6:>12,.2f} us")
    _races.append({"title": title, "seconds": dict(seconds), "targets": []})
    _save()


def note(text: str) -> None:
    """Print something that a reader of the figures must know, such as a peer that is missing."""
    print(f"Note: {text}")
    _notes.append(text)
    _save()


def judge(
    what: str, value: float, *, at_most: float | None = None, at_least: float | None = None
) -> bool:
    """Print a figure beside its target, and return whether it is met."""
    met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
    target = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    print(f"  {what}: {value:.2f} (target {target}): {'met' if met else 'MISSED'}")
    if _races:
        _races[-1]["targets"].append(
            {"what": what, "value": float(value), "target": target, "met": bool(met)}
        )
        _save()
    return met or REHEARSAL


def machine() -> str:
    """Describe the host, for the head of a report."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu = names[0] if names else platform.machine()
    return f"{cpu}, {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}"


def describe(*setup: str) -> None:
    """Print the host, and the devices and libraries that are raced on it."""
    print(machine(), *setup, sep="; ")
    _setup.extend(setup)


def record(title: str, answer: object) -> None:
    """Keep something that was observed, and that is not a time."""
    _answers[title] = answer
    _save()


def _save() -> None:
    if path := os.environ.get("FDHW_BENCH_JSON"):
        report = {"machine": machine(), "setup": _setup, "rehearsal": REHEARSAL, "notes": _notes}
        Path(path).write_text(json.dumps(report | {"races": _races, "answers": _answers}, indent=1))
