"""Numpy-to-numpy latency of the Poros backend on a CPU, beside ``torch.jit.load``."""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import numpy as np
import torch
from torch import nn

import fdhw

DIGITS = Path(__file__).resolve().parent.parent / "examples" / "digits"

Step = Callable[[], Any]


def digits_module() -> nn.Module:
    """Rebuild the digits classifier from its weights."""
    with np.load(DIGITS / "weights.npz") as arrays:
        weights = {name: torch.from_numpy(array) for name, array in arrays.items()}
    layers: list[nn.Module] = []
    for name in ("c1", "c2"):
        outputs, inputs = weights[f"{name}_w"].shape[:2]
        conv = nn.Conv2d(inputs, outputs, 3, padding=1)
        conv.load_state_dict({"weight": weights[f"{name}_w"], "bias": weights[f"{name}_b"]})
        layers += [conv, nn.ReLU(), nn.MaxPool2d(2)]
    dense = nn.Linear(64, 10)
    dense.load_state_dict({"weight": weights["fc_w"].T, "bias": weights["fc_b"]})
    return nn.Sequential(*layers, nn.Flatten(), dense, nn.Softmax(1)).eval()


def called_directly(module: Any, x: np.ndarray) -> Step:
    """Call a module as its user would. The races run in inference mode, at no cost per call."""
    return lambda: module(torch.from_numpy(x)).numpy()


def through_fdhw(model: fdhw.Backend, x: np.ndarray) -> Step:
    """Call a loaded model as its user would."""
    return lambda: model.infer(x)["output"]


def check(contenders: dict[str, Step], tolerance: float) -> None:
    """Stop unless every contender gives what the first one does."""
    right = next(iter(contenders.values()))().astype(np.float32)
    for name, step in contenders.items():
        if not np.allclose(step(), right, rtol=0, atol=tolerance * np.abs(right).max()):
            raise SystemExit(f"{name} gives other results")


def on_cpu(title: str, module: nn.Module, x: np.ndarray, calls: int) -> bool:
    """Race against ``torch.jit.load`` on a scripted and on a traced file."""
    met = True
    files = {
        "scripted": torch.jit.script(module),
        "traced": torch.jit.trace(module, torch.from_numpy(x)),
    }
    for kind, script in files.items():
        data = script.save_to_buffer()
        direct = torch.jit.load(io.BytesIO(data))
        with fdhw.load(data, prewarm=[(x,)], device="cpu") as model, torch.inference_mode():
            contenders = {
                "torch.jit.load": called_directly(direct, x),
                "fdhw": through_fdhw(model, x),
            }
            check(contenders, 1e-4)
            seconds = harness.race(contenders, calls=calls)
        harness.show(f"CPU, {title}, {kind}, batch 1", seconds)
        ratio = seconds["fdhw"] / seconds["torch.jit.load"]
        met &= harness.judge("fdhw / torch.jit.load", ratio, at_most=1)
    return met


def main() -> int:
    """Run every race, and return 1 if a target is missed."""
    import torchvision

    warnings.filterwarnings("ignore", message=".*torch.jit.*deprecated")
    torch.manual_seed(0)
    print(f"{harness.machine()}, torch {torch.__version__} on {torch.get_num_threads()} threads")
    with np.load(DIGITS / "test_set.npz") as arrays:
        digit = arrays["image"][:1]
    image = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    met = [
        on_cpu("digits", digits_module(), digit, calls=200),
        on_cpu("ResNet-18", torchvision.models.resnet18().eval(), image, calls=1),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
