"""What the stub costs a torch program: time against CPU torch, and memory over a long run.

Run it as ``fdhw-stub cuda -- python benchmarks/torch_on_stub.py``.
"""

from __future__ import annotations

import copy
import sys

import psutil
import torch
import torchvision
from harness import judge, machine, race, show
from torch import nn

from fdhw.testing import process

STEPS, WARM_UP = 1000, 200  # the stub's queue of 4,096 pieces of work is full by then


def inference() -> bool:
    """Race ResNet-18 at batch 1, from a CPU tensor to a CPU tensor."""
    model, x = torchvision.models.resnet18().eval(), torch.rand(1, 3, 224, 224)
    twin = copy.deepcopy(model).cuda()
    with torch.inference_mode():
        torch.testing.assert_close(twin(x.cuda()).cpu(), model(x))
        contenders = {"CPU torch": lambda: model(x), "on the stub": lambda: twin(x.cuda()).cpu()}
        seconds = race(contenders, calls=2, rounds=15)
    show(f"ResNet-18, batch 1, {torch.get_num_threads()} threads", seconds)
    return judge("stub / CPU", seconds["on the stub"] / seconds["CPU torch"], at_most=3)


def training() -> bool:
    """Train with fresh batches and no wait, which leaves the most work pending."""
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(8 * 14 * 14, 4)).cuda()
    optimiser, resident = torch.optim.Adam(model.parameters()), []
    for _ in range(WARM_UP + STEPS):
        labels = torch.randint(4, (32,))
        images = (torch.rand(32, 1, 16, 16) + labels.view(-1, 1, 1, 1)).pin_memory()
        optimiser.zero_grad()
        scores = model(images.cuda(non_blocking=True))
        loss = nn.functional.cross_entropy(scores, labels.pin_memory().cuda(non_blocking=True))
        loss.backward()
        optimiser.step()
        resident.append(psutil.Process().memory_info().rss / 2**20)
    print(f"\n{STEPS:,} steps of Adam, from {resident[WARM_UP - 1]:.0f} MiB resident")
    learnt = judge("the last loss", loss.item(), at_most=0.1)
    return judge("growth in MiB", resident[-1] - resident[WARM_UP - 1], at_most=5) and learnt


if __name__ == "__main__":
    if process.kind() != "cuda":
        sys.exit(__doc__)
    print(f"{machine()}, torch {torch.__version__}")
    torch.manual_seed(0)
    sys.exit(0 if all([inference(), training()]) else 1)
