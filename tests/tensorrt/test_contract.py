import numpy as np
import pytest

import fdhw
from fdhw import testing
from fdhw.testing import BackendContract, Subject
from tests.support import digits_test_set
from tests.tensorrt.models import (
    DIGITS_ONNX,
    DIGITS_SHAPES,
    DOUBLE,
    NONZERO,
    PAIR,
    RESHAPE,
    batches,
    doubles,
    rows,
)


class TestDigits(BackendContract):
    @pytest.fixture
    def subject(self, trt):
        digits = digits_test_set()
        return Subject(
            lambda **options: fdhw.load(DIGITS_ONNX, shapes=DIGITS_SHAPES, **options),
            [
                ({"image": digits["image"][part]}, {"probs": digits["probs"][part]})
                for part in (slice(0, 3), slice(3, 6), slice(6, 7))
            ],
            atol=1e-5,
            stub=trt,
            script=f"""
import fdhw, numpy as np
fdhw.testing.stub_tensorrt().__enter__()
model = fdhw.load({str(DIGITS_ONNX)!r})
kept = [model.enqueue(np.zeros((1, 1, 8, 8), "f")) for _ in range(3)]
""",
        )


class TestPrebuiltEngine(BackendContract):
    @pytest.fixture
    def subject(self, trt):
        def compute(inputs):
            return {"total": inputs["ids"] + inputs["x"].sum(1).astype(np.int64), "y": -inputs["x"]}

        plan = testing.engine(
            {"x": ((2, 3), "float32"), "ids": ((2,), "int64")},
            {"total": ((2,), "int64"), "y": ((2, 3), "float32")},
            compute=compute,
        )
        inputs = [{"x": rows(2) * n, "ids": np.array([n, 2**40])} for n in (1, 2)]
        samples = [(each, compute(each)) for each in inputs]
        return Subject(lambda **options: fdhw.load(plan, **options), samples, stub=trt)


def grow_and_clone():
    with fdhw.load(DOUBLE, cache=False) as model, model.clone() as twin:
        assert all(doubles(model, count) for count in (1, 1, 1, 2))
        assert doubles(twin, 1)


def stay_on_the_device():
    shapes = dict.fromkeys("ab", batches(2, 2, 2, 3))
    with fdhw.load(PAIR, shapes=shapes, cache=False) as model:
        b = model.device.upload(rows(2))
        for _ in range(3):
            assert not model.infer([rows(2), b])["difference"].any()
        assert not model.enqueue([rows(2), b])["difference"].numpy().any()


def find_and_reshape():
    with fdhw.load(NONZERO, cache=False) as model:
        assert model.infer(np.float32([0, 5]))["where"].tolist() == [[1]]
    with fdhw.load(RESHAPE, cache=False) as model:
        assert model.infer([np.zeros(12, "f"), np.int64([3, 4])])["y"].shape == (3, 4)


def switch_profile_and_device():
    tensors = {"x": ((-1, 3), "float32")}, {"y": ((-1, 3), "float32")}
    profiles = [{"x": batches(n, n, n, 3)} for n in (1, 2)]
    plan = testing.engine(*tensors, profiles=profiles, compute=lambda inputs: 2 * inputs["x"])
    with fdhw.load(plan) as model, model.clone(device=1) as twin:
        assert doubles(twin, 2)


@pytest.mark.parametrize(
    ("action", "options", "expected"),
    [
        (grow_and_clone, {"flavor": "rtx"}, "build_serialized_network cudaGraphLaunch parse"),
        (stay_on_the_device, {}, "execute_async_v3 cudaStreamEndCapture set_tensor_address"),
        (find_and_reshape, {}, "set_output_allocator infer_shapes cudaMalloc"),
        (switch_profile_and_device, {"devices": 2}, "set_optimization_profile_async serialize"),
    ],
)
def test_every_call_can_fail(action, options, expected):
    faults = testing.fault_sweep(testing.stub_tensorrt(**options), action)
    assert set(expected.split()) <= {fault.function for fault in faults}
