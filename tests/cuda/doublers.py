"""The smallest model on each GPU backend: it takes one float32 array, and doubles it."""

from contextlib import contextmanager

import numpy as np
import pytest

import fdhw
from benchmarks import tensorrt_stand_in
from tests.tensorrt.models import model


@contextmanager
def tensorrt():
    def load(shape, **options):
        tensor = f"float[{','.join(map(str, shape))}]"
        source = model(f"double_it ({tensor} x) => ({tensor} y) {{ y = Add(x, x) }}")
        return fdhw.load(source, cache=False, **options)

    with tensorrt_stand_in.any_engine():
        yield load


@contextmanager
def poros():
    torch = pytest.importorskip("torch")

    class Twice(torch.nn.Module):
        def forward(self, x):
            return x * 2

    source = torch.jit.trace(Twice(), torch.ones(1)).save_to_buffer()

    def load(shape, device=0, **options):
        prewarm = [(np.ones(shape, np.float32),)]
        return fdhw.load(source, prewarm=prewarm, device=device, engine="torch", **options)

    yield load


def only(results):
    [result] = results.values()
    return result
