"""The host memory that loading a TorchScript file takes, as a multiple of the file's size.

Each plan is loaded in a new process. It first loads a tiny model in the same way, so that what the
libraries themselves take is not counted.
"""

from __future__ import annotations

import gc
import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import harness
import numpy as np

import fdhw
from fdhw import testing

LAYERS, WIDTH, TINY = 16, 2048, 4  # 256 MiB
PLANS: dict[str, dict[str, Any]] = {
    "torch": {"device": "cpu", "engine": "torch"},
    "ONNX Runtime": {"device": "cpu", "engine": "onnxruntime"},
    "TensorRT's stub, whose engine is in host memory too": {"engine": "tensorrt"},
}


def status_bytes(key: str) -> int:
    """Return a figure from this process's status."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(key))


def write_model(folder: str, width: int) -> None:
    """Save a stack of dense layers."""
    import torch

    warnings.simplefilter("ignore")
    layers = torch.nn.Sequential(*[torch.nn.Linear(width, width) for _ in range(LAYERS)])
    torch.jit.script(layers.eval()).save(f"{folder}/{width}.pt")


def measure(folder: str, options: dict[str, Any]) -> tuple[float, float]:
    """Return the peak, and what is in use after the first call."""

    def load(width: int) -> fdhw.Backend:
        x = np.ones((1, width), np.float32)
        model = fdhw.load(f"{folder}/{width}.pt", prewarm=[(x,)], **options)
        model.infer(x)
        return model

    size = Path(folder, f"{WIDTH}.pt").stat().st_size
    with testing.stub_tensorrt(log=False) if options["engine"] == "tensorrt" else nullcontext():
        load(TINY).close()
        before = status_bytes("VmRSS")
        with load(WIDTH):
            gc.collect()
            return (status_bytes("VmHWM") - before) / size, (status_bytes("VmRSS") - before) / size


def in_a_new_process(function: Any, *arguments: object) -> Any:
    """Return what ``function`` gives there."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> int:
    """Print the figures, and return 1 if the torch plan misses a target."""
    print(harness.machine())
    met = []
    with tempfile.TemporaryDirectory() as folder:
        for width in (TINY, WIDTH):
            in_a_new_process(write_model, folder, width)
        for title, options in PLANS.items():
            peak, settled = in_a_new_process(measure, folder, options)
            print(f"\n{title}: peak {peak:.2f}, then {settled:.2f}")
            if title == "torch":
                met = [
                    harness.judge("peak / file", peak, at_most=2.2),
                    harness.judge("settled / file", settled, at_most=1.2),
                ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
