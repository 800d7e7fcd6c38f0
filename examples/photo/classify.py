"""Classify a photo with the pretrained ResNet-18, through Poros and, once compiled, as a bmodel.

It exits with 1 unless each names the class that torch names.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import resnet
import torch
from PIL import Image, ImageOps

import fdhw

HERE = Path(__file__).resolve().parent
BMODEL = HERE / "resnet18.bmodel"


def logits(model: fdhw.Backend, photo: Image.Image, **normalization: object) -> np.ndarray:
    prepare = fdhw.Preprocess(model.inputs[0], **normalization)
    (result,) = model.infer(prepare(photo)).values()
    return result[0]


def main(path: str | Path = HERE / "cat.jpg") -> int:
    photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    network, labels = resnet.classifier(), resnet.labels()

    # The reference owes nothing to fdhw: torch resizes and normalises too.
    pixels = torch.tensor(np.asarray(photo)).permute(2, 0, 1)[None].float()
    pixels = torch.nn.functional.interpolate(pixels, resnet.SHAPE[2:], mode="bilinear")
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (resnet.MEAN, resnet.STD))
    with torch.no_grad():
        results = {"torch": network((pixels - mean) / std)[0].numpy()}

    with fdhw.load(network, prewarm=[(torch.zeros(resnet.SHAPE),)]) as model:
        title = f"Poros, on {model.device}"
        results[title] = logits(model, photo, mean=resnet.MEAN, std=resnet.STD)
    if BMODEL.exists():
        with fdhw.load(BMODEL, simulator=True) as model:
            results["The int8 bmodel, on Sophgo's simulator"] = logits(model, photo)

    for title, result in results.items():
        print(title)
        chances = torch.tensor(result).softmax(0)
        for chance, index in zip(*chances.topk(5), strict=True):
            print(f"  {chance:6.1%}  {labels[index]}")
    return 0 if len({result.argmax() for result in results.values()}) == 1 else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
