"""Stub-only models whose results are known."""

import numpy as np
import pytest

import fdhw
from fdhw import Quantization, TensorInfo, testing

BOTH_ABIS = pytest.mark.parametrize("tpu", ["0.5.0", "0.5.1"], indirect=True)


def load_echo(tpu, shape, dtype, quantization=None, **options):
    """Load a model whose output ``y`` is its input ``x``."""
    tpu.compute = lambda inputs: {"y": inputs["x"]}
    x, y = (TensorInfo(name, shape, dtype, quantization) for name in "xy")
    return fdhw.load(testing.bmodel([x], [y]), **options)


def mixer(**options):
    """Return a model of two inputs and two outputs, for batches of 1 and 4."""
    quantised = TensorInfo("q", (-1, 2), "int8", Quantization(1.0, 1))
    return testing.bmodel(
        [TensorInfo("x", (-1, 3), "float32"), quantised],
        [TensorInfo("y", (-1, 3), "float32"), TensorInfo("total", (-1,), "int32")],
        **{"stages": [1, 4], **options},
    )


def mix(inputs):
    """The ``compute`` of ``mixer``."""
    return {"y": inputs["x"] + 1, "total": inputs["q"].sum(axis=1, dtype=np.int32)}


def mixer_inputs(batch, seed=0):
    random = np.random.default_rng(seed)
    return {
        "x": random.random((batch, 3), np.float32),
        "q": random.integers(-9, 9, (batch, 2), "i1"),
    }


def same(results, expected):
    """Tell whether two dicts of host or device arrays hold the same bits."""

    def bits(arrays):
        arrays = {name: np.asarray(array) for name, array in arrays.items()}
        return {name: (a.dtype, a.shape, a.tobytes()) for name, a in arrays.items()}

    return bits(results) == bits(expected)
