"""``fp16=True`` is right, or says so. The stub rounds wherever the converted graph does."""

import logging

import numpy as np
import onnx
import onnxruntime
import pytest

import fdhw
from fdhw import testing
from fdhw.backends.tensorrt.sources.fp16 import converted
from fdhw.backends.tensorrt.sources.onnx import OnnxSource
from tests.tensorrt.models import model

LAYER_NORM = """g (float[1,4] x) => (float[1,4] y) <float two = {2}, float eps = {1e-12}> {
    m = ReduceMean(x)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean(p)
    e = Add(v, eps)  s = Sqrt(e)  y = Div(d, s) }"""
THERE_AND_BACK = """g (float[1,4] x) => (float[1,4] y) <float k = {1000}>
    { [grow] big = Mul(x, k)  [shrink] y = Div(big, k) }"""
CASES = {
    "a spelled-out layer norm": (LAYER_NORM, [400, 0, 1, 2]),
    "its epsilon": (LAYER_NORM, [3, 3, 3, 3]),
    "an RMS norm": (
        "g (float[1,4] x) => (float[1,4] y) { p = Mul(x, x) v = ReduceMean(p) s = Sqrt(v)"
        " r = Reciprocal(s) y = Mul(x, r) }",
        [900, 0, 1, -2],
    ),
    "large statistics": (
        "g (float[1,4] x) => (float[1,4] y) <float[4] one = {1,1,1,1}, float[4] zero = {0,0,0,0},"
        " float[4] var = {4e6,9e6,1,1}> { y = BatchNormalization(x, one, zero, zero, var) }",
        [2000, 3000, 1, 2],
    ),
    "a large weight": (
        "g (float[1,4] x) => (float[1,1] y) <float[4,1] w = {1e6,1,1,1}> { y = MatMul(x, w) }",
        [0.001, 1, 2, 3],
    ),
    "a mask": (
        "g (float[1,4] x) => (float[1,4] y) <float[4] keep = {0,0,0,1}, float low = {-3e38}>"
        " { mask = Mul(keep, low) s = Add(x, mask) y = Softmax(s) }",
        [1, 2, 3, 4],
    ),
    "an unused weight": (
        "g (float[1,4] x) => (float[1,4] y) <float[1] spare = {1}> { y = Relu(x) }",
        [1, -1, 2, 0],
    ),
    "quantise and dequantise": (
        "g (float[1,4] x) => (float[1,2] y) <float s = {0.05}, int8 z = {0}, float t = {0.01},"
        " int8[4,2] w = {1,-2,30,4,50,6,7,-80}> { q = QuantizeLinear(x, s, z)"
        " d = DequantizeLinear(q, s, z) v = DequantizeLinear(w, t, z) m = MatMul(d, v)"
        " y = Relu(m) }",
        [1.01, -1.52, 2.33, 0.2],
    ),
}


def in_half(graph, x, **options):
    with fdhw.load(model(graph), fp16=True, **options) as loaded:
        return loaded.infer(np.float32([x]))["y"]


@pytest.mark.parametrize(("graph", "x"), CASES.values(), ids=CASES)
def test_it_matches_float32_and_really_builds(rtx, graph, x):
    [expected] = onnxruntime.InferenceSession(model(graph)).run(None, {"x": np.float32([x])})
    with testing.stub_tensorrt(real_builder=True):
        np.testing.assert_allclose(in_half(graph, x), expected, rtol=5e-3, atol=1e-3)
    with converted(OnnxSource(fdhw.Source(model(graph)))) as (data, _):
        onnx.checker.check_model(data, full_check=True)


@pytest.mark.parametrize("flavor", ["10", "11", "rtx"])
def test_an_overflow_shows_on_the_stub_with_a_warning(flavor, caplog):
    with testing.stub_tensorrt(flavor=flavor), caplog.at_level(logging.WARNING):
        assert in_half(THERE_AND_BACK, [1, 2, 3, 100]).tolist() == [[1, 2, 3, np.inf]]
    assert "keep_fp32" in caplog.text


@pytest.mark.parametrize("keep", ["grow", ["Mul"], "bi?"])
def test_layers_are_kept_by_name_operator_or_tensor(trt, keep):
    assert in_half(THERE_AND_BACK, [1, 2, 3, 100], keep_fp32=keep).tolist() == [[1, 2, 3, 100]]


def test_a_pattern_that_keeps_nothing_is_refused(trt):
    with pytest.raises(fdhw.InputError, match="'head', which matches no node"):
        in_half(THERE_AND_BACK, [1, 2, 3, 4], keep_fp32="head")
    with pytest.raises(fdhw.InputError, match="only with fp16"):
        fdhw.load(model(THERE_AND_BACK), keep_fp32="grow")
