"""Time repeated calls."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class BenchmarkResult:
    """Latencies in seconds. Each sample ends when the device has finished."""

    samples: tuple[float, ...] = field(repr=False)
    mean: float
    median: float
    p90: float
    p99: float
    min: float


def measure(step: Callable[[], object], warmup: int, repeats: int) -> BenchmarkResult:
    """Call ``step`` ``warmup`` times, then time ``repeats`` more calls."""
    for _ in range(warmup):
        step()
    samples = []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        samples.append(time.perf_counter() - start)
    median, p90, p99 = np.percentile(samples, [50, 90, 99]).tolist()
    return BenchmarkResult(tuple(samples), sum(samples) / repeats, median, p90, p99, min(samples))
