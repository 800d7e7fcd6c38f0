"""fdhw's contract suite, run on this backend. Install the package, then run ``pytest``."""

from functools import partial

import numpy as np
import pytest

import fdhw
from fdhw.testing import BackendContract, Subject

# The first layer gives x and -x, so the second adds up absolute values.
SPLIT = np.hstack([np.eye(3), -np.eye(3)])
LAYERS = {"dense_0": SPLIT, "bias_0": np.zeros(6), "dense_1": np.ones((6, 2)), "bias_1": [0, 1]}


def sample(rows):
    x = np.random.default_rng(rows).standard_normal((rows, 3), np.float32)
    return {"features": x}, {"logits": np.abs(x).sum(1, keepdims=True) + np.float32([0, 1])}


class TestDense(BackendContract):
    @pytest.fixture
    def subject(self, tmp_path):
        path = tmp_path / "model.npz"
        np.savez(path, **LAYERS)
        return Subject(
            partial(fdhw.load, path),
            [sample(2), sample(5)],
            atol=1e-5,
            script=f"import fdhw; model = fdhw.load({str(path)!r})",
        )
