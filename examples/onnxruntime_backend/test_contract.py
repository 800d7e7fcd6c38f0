"""fdhw's contract suite, run on this backend. Install the package, then run ``pytest``."""

from functools import partial

import numpy as np
import onnx
import pytest

import fdhw
from fdhw.testing import BackendContract, Subject

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
add_and_multiply (float[N, 3] a, float[N, 3] b) => (float[N, 3] total, float[N, 3] product) {
    total = Add(a, b)
    product = Mul(a, b)
}
"""


def sample(rows):
    a, b = np.random.default_rng(rows).random((2, rows, 3), np.float32)
    return {"a": a, "b": b}, {"total": a + b, "product": a * b}


class TestOnnxRuntime(BackendContract):
    @pytest.fixture
    def subject(self, tmp_path):
        path = tmp_path / "model.onnx"
        onnx.save(onnx.parser.parse_model(MODEL), path)
        return Subject(
            partial(fdhw.load, path, backend="onnxruntime"),
            [sample(2), sample(5)],
            script=f"import fdhw; model = fdhw.load({str(path)!r}, backend='onnxruntime')",
        )
