"""The pretrained ResNet-18, from the Hugging Face hub, and what it expects of a picture."""

from __future__ import annotations

import timm
import torch

SHAPE = (1, 3, 224, 224)
MEAN = (123.675, 116.28, 103.53)  # ImageNet's, in pixel units
STD = (58.395, 57.12, 57.375)


def classifier() -> torch.nn.Module:
    """Return the model, which gives logits. The first call downloads 47 MB."""
    return timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()


def labels() -> list[str]:
    """Return the name of each of its 1,000 classes."""
    return list(timm.data.ImageNetInfo().label_descriptions())
