"""Numpy-to-numpy latency of the Poros backend, beside torch's own ways to run the same model.

The GPU races run where there is a GPU. There, torch.compile takes minutes: --no-compile skips it.
"""

from __future__ import annotations

import argparse
import copy
import io
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import harness
import numpy as np
import torch
import torchvision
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


def called_directly(module: Any, x: np.ndarray, device: str) -> Step:
    """Call a module as its user would. The races run in inference mode, at no cost per call."""
    if device == "cpu":
        return lambda: module(torch.from_numpy(x)).numpy()
    return lambda: module(torch.from_numpy(x).to(device)).cpu().numpy()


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
                "torch.jit.load": called_directly(direct, x, "cpu"),
                "fdhw": through_fdhw(model, x),
            }
            check(contenders, 1e-4)
            seconds = harness.race(contenders, calls=calls)
        harness.show(f"CPU, {title}, {kind}, batch 1", seconds)
        ratio = seconds["fdhw"] / seconds["torch.jit.load"]
        met &= harness.judge("fdhw / torch.jit.load", ratio, at_most=1)
    return met


def graph_alone(module: nn.Module, x: np.ndarray) -> Step:
    """Return a bare launch and wait of the frozen, channels-last module, on resident data."""
    last = torch.channels_last
    frozen = torch.jit.freeze(torch.jit.script(copy.deepcopy(module).to(memory_format=last)))
    resident = torch.from_numpy(x).cuda().contiguous(memory_format=last)
    for _ in range(5):
        frozen(resident)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = frozen(resident)

    def step() -> object:
        graph.replay()
        torch.cuda.synchronize()
        return frozen, resident, result  # the graph has their addresses

    return step


def on_gpu(batch: int, speedup: float, with_compile: bool) -> bool:
    """Race ResNet-50 with float16 weights and float16 input, the same for everyone."""
    module = torchvision.models.resnet50().eval().half().cuda().requires_grad_(False)
    x = np.random.default_rng(0).random((batch, 3, 224, 224)).astype(np.float16)
    data = torch.jit.script(module).save_to_buffer()
    with torch.inference_mode():
        contenders = {
            "eager": called_directly(module, x, "cuda"),
            "TorchScript": called_directly(torch.jit.load(io.BytesIO(data)), x, "cuda"),
        }
        if with_compile:
            compiled = torch.compile(module, mode="reduce-overhead", dynamic=False)
            contenders["torch.compile, reduce-overhead"] = called_directly(compiled, x, "cuda")
        for _ in range(5):
            check(contenders, 5e-2)
    floor = graph_alone(module, x)
    ours: dict[str, Step] = {}
    engines: list[Any] = [None, "torch"]
    with ExitStack() as models:
        for engine in engines:  # the second only if the default plan is TensorRT
            if "fdhw on torch" not in ours:
                model = models.enter_context(
                    fdhw.PorosBackend(data, prewarm=[(x,)], device=0, engine=engine)
                )
                print(model.plan)
                ours[f"fdhw on {model.plan.engine}"] = through_fdhw(model, x)
        with torch.inference_mode():
            check(contenders | ours, 5e-2)
            seconds = harness.race({**contenders, **ours, "the graph alone": floor}, calls=10)
    harness.show(f"GPU, ResNet-50, fp16, batch {batch}", seconds)
    met = [
        harness.judge(f"{peer} / {name}", seconds[peer] / seconds[name], at_least=speedup)
        for name in ours
        for peer in ("eager", "TorchScript")
    ]
    for name in ours if batch == 1 else ():
        overhead = seconds[name] / seconds["the graph alone"]
        met.append(harness.judge(f"{name} / the graph alone", overhead, at_most=1.15))
    return all(met)


def main() -> int:
    """Run every race that this machine can, and return 1 if a target is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    with_compile = not parser.parse_args().no_compile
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
    if fdhw.cuda.devices() and torch.cuda.is_available():
        print(f"\n{torch.cuda.get_device_name(0)}")
        met += [on_gpu(1, 8, with_compile), on_gpu(32, 2.5, with_compile)]
    else:
        print("\nGPU: not measured, since there is none")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
