"""Another thread or a signal handler may close a view at any line of a call that uses it."""

import itertools
import sys
from contextlib import ExitStack

import numpy as np
import pytest

import fdhw
from fdhw import testing
from tests.tensorrt.models import DOUBLE

X = np.arange(6, dtype=np.float32).reshape(2, 3)
CALLS = {
    "infer": lambda model, source, target: model.infer(source, out=target),
    "enqueue": lambda model, source, target: model.enqueue(source, out=target),
    "copy": lambda model, source, target: target.copy_from(source),
    "round trip": lambda model, source, target: target.copy_from(source.numpy()),
    "fill": lambda model, source, target: target.fill(7),
}


@pytest.fixture(params=["sophgo", "tensorrt", "onnxruntime"])
def model(request, tmp_path, monkeypatch):
    monkeypatch.setenv("FDHW_CACHE_DIR", str(tmp_path))
    source, options = DOUBLE, {}
    with ExitStack() as stack:
        if request.param == "sophgo":
            tpu = stack.enter_context(testing.stub_sophgo())
            tpu.compute = lambda inputs: {"y": 2 * inputs["x"]}
            source = testing.bmodel(*([fdhw.TensorInfo(name, X.shape, X.dtype)] for name in "xy"))
        elif request.param == "tensorrt":
            stack.enter_context(testing.stub_tensorrt())
        else:
            options["device"] = "cpu"
        yield stack.enter_context(fdhw.load(source, backend=request.param, **options))


def closing_at(line, view):
    """Return a trace function that closes ``view`` before the given one of fdhw's lines."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("fdhw."):
            return None
        if event == "line" and "testing" not in frame.f_globals["__name__"] and next(lines) == line:
            view.close()
        return trace

    return trace


@pytest.mark.parametrize("closed", [0, 1], ids=["source", "target"])
@pytest.mark.parametrize("name", CALLS)
def test_the_call_is_right_or_says_that_the_view_is_closed(model, name, closed):
    before = np.stack([-X, X, 0 * X])
    with model.device.upload(before) as whole:
        CALLS[name](model, whole[1], whole[2])
        expected = whole.numpy()
        for line in itertools.count():
            whole.copy_from(before)
            views, outer = (whole[1], whole[2]), sys.gettrace()
            sys.settrace(closing_at(line, views[closed]))
            try:
                CALLS[name](model, *views)
            except fdhw.ClosedError:
                continue
            finally:
                sys.settrace(outer)
            assert whole.numpy().tolist() == expected.tolist(), line
            if not views[closed].closed:
                break
    assert line > 5
