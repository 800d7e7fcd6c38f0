"""Lower nine public models, and report how much of each runs on engines.

Six come from the Hugging Face hub as live modules, and three from torchvision as TorchScript.
DETR and ResNet-18 need ``pip install timm``. With --rtx, TensorRT-RTX's real builder must accept
each engine, which then runs on the stub.
"""

from __future__ import annotations

import argparse
import logging
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import fdhw
from fdhw import testing

LEAST_SHARE = 0.8
TOLERANCE = 1e-3  # of an output's largest value
PRODUCTS = {
    *("aten::convolution", "aten::_convolution", "aten::linear", "aten::matmul", "aten::mm"),
    *("aten::addmm", "aten::bmm", "aten::baddbmm", "aten::scaled_dot_product_attention"),
}


@dataclass(frozen=True)
class Case:
    """A model, and a function from sizes to its arguments."""

    load: Callable[[], nn.Module]
    arguments: Callable[..., tuple[object, ...]]
    prewarmed: Sequence[tuple[int, ...]]
    unseen: Sequence[tuple[int, ...]]
    threshold: int | None = None


def from_hub(name: str, kind: str = "AutoModel", part: str = "") -> nn.Module:
    """Download a model, and return it or one of its submodules."""
    import transformers

    return getattr(transformers, kind).from_pretrained(name).get_submodule(part)


def from_torchvision(name: str, **options: object) -> nn.Module:
    """Script a model with random weights, whose batch norms have seen some data."""
    import torchvision

    model = torchvision.models.get_model(name, weights=None, weights_backbone=None, **options)
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1.0
    with torch.no_grad():
        model.backbone(torch.randn(4, 3, 160, 160))
    return torch.jit.script(model.eval())


def pictures(batch: int, height: int, width: int) -> tuple[Tensor]:
    """Return a batch of noise."""
    return (torch.rand(batch, 3, height, width),)


def picture_list(height: int, width: int) -> tuple[list[Tensor]]:
    """Return what a detector takes."""
    return ([torch.rand(3, height, width)],)


def tokens(batch: int, length: int) -> tuple[Tensor]:
    """Return a batch of random words."""
    return (torch.randint(1000, 20000, (batch, length)),)


def spectra(batch: int) -> tuple[Tensor]:
    """Return a batch of 30 seconds of noise."""
    return (torch.randn(batch, 80, 3000),)


_PICTURES = pictures, [(1, 224, 224), (2, 252, 280)], [(3, 238, 266), (1, 196, 308)]
_TOKENS = tokens, [(1, 8), (4, 32)], [(3, 17), (1, 40)]
# A detector's heads run in a loop, as pieces that the default threshold leaves in torch.
_LISTS = picture_list, [(240, 320), (320, 256)], [(250, 300), (300, 300)], 2
CASES = {
    "ResNet-18": Case(
        partial(from_hub, "timm/resnet18.a1_in1k", "AutoModelForImageClassification"), *_PICTURES
    ),
    "DistilBERT": Case(partial(from_hub, "distilbert/distilbert-base-uncased"), *_TOKENS),
    "DINOv2": Case(partial(from_hub, "facebook/dinov2-small"), *_PICTURES),
    "Whisper's encoder": Case(
        partial(from_hub, "openai/whisper-tiny", part="encoder"), spectra, [(1,), (3,)], [(2,)]
    ),
    "DETR": Case(
        partial(from_hub, "facebook/detr-resnet-50", "AutoModelForObjectDetection"), *_PICTURES
    ),
    "distilgpt2": Case(
        partial(from_hub, "distilbert/distilgpt2", "AutoModelForCausalLM"), *_TOKENS
    ),
    "SSDLite": Case(partial(from_torchvision, "ssdlite320_mobilenet_v3_large"), *_LISTS),
    "Faster R-CNN": Case(
        partial(from_torchvision, "fasterrcnn_mobilenet_v3_large_320_fpn", box_score_thresh=0.0),
        *_LISTS,
    ),
    "LR-ASPP": Case(partial(from_torchvision, "lraspp_mobilenet_v3_large"), *_PICTURES),
}


def products_in_torch(run: Callable[[], object]) -> int:
    """Count the convolutions and matrix products that torch computes during ``run``."""

    def is_outermost(event: Any) -> bool:
        parent = event.cpu_parent
        return parent is None or (parent.name not in PRODUCTS and is_outermost(parent))

    with torch.profiler.profile() as profile, torch.no_grad():
        run()
    return sum(event.name in PRODUCTS and is_outermost(event) for event in profile.events())


def worst_error(right: object, given: dict[str, np.ndarray]) -> float:
    """Return the largest error as a share of its output's range."""
    if isinstance(right, dict):  # a language model's cache is left out
        right = [value for value in right.values() if isinstance(value, Tensor)]
    errors = []
    for tensor, (name, array) in zip(pytree.tree_leaves(right), given.items(), strict=True):
        expected = tensor.numpy()
        if expected.shape != array.shape:
            return np.inf
        if name.endswith(("boxes", "labels")):  # detections that tie may come in either order
            expected, array = np.sort(expected, axis=0), np.sort(array, axis=0)
        if array.size:
            errors.append(np.abs(array - expected).max() / np.abs(expected).max())
    return float(np.max(errors))


def row(name: str, case: Case, engine: Any) -> bool:
    """Print one line of the table, and tell whether the model meets the targets."""
    torch.manual_seed(0)
    module = case.load()
    sets = [case.arguments(*sizes) for sizes in case.prewarmed]
    start = time.perf_counter()
    # With no checks, torch cannot stand in for an engine that is wrong at a new shape.
    options = {"engine": engine, "verify": False, "unconst_ops_threshold": case.threshold}
    with fdhw.load(module, prewarm=sets, **options) as model:
        seconds = time.perf_counter() - start
        errors, shares = [], []
        for sizes in case.unseen:
            arguments = case.arguments(*sizes)
            with torch.no_grad(), torch.jit.optimized_execution(False):
                errors.append(worst_error(module(*arguments), model.infer(arguments)))
                total = products_in_torch(partial(module, *arguments))
            shares.append(1 - products_in_torch(partial(model.infer, arguments)) / total)
        segments = model.plan.segments
    logging.getLogger("fdhw.poros").info("%s", "\n".join(map(str, segments)))
    engines = sum(each.engine != "torch" for each in segments)
    cells = name, engines, f"{min(shares):.0%} of {total}", f"{max(errors):.0e}", f"{seconds:.0f} s"
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return min(shares) >= LEAST_SHARE and max(errors) <= TOLERANCE


def main() -> int:
    """Print the table, and return 1 if a model misses a target."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"from: {', '.join(CASES)}")
    parser.add_argument("--rtx", action="store_true", help="use TensorRT, not ONNX Runtime")
    parser.add_argument("--verbose", action="store_true", help="explain each choice")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("fdhw.poros").setLevel("INFO" if given.verbose else "WARNING")
    engine = "tensorrt" if given.rtx else "onnxruntime"
    with testing.stub_tensorrt(log=False, real_builder=True) if given.rtx else nullcontext():
        print("| Model | Engines | Products in engines | Error at new shapes | Compiling |")
        print("|---|---|---|---|---|")
        met = [row(name, CASES[name], engine) for name in given.names or CASES]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
