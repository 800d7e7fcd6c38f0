"""Close a device or a model while other threads are inside its native calls."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import fdhw
from tests.fuzz.models import mix, mixer, mixer_inputs, same

MODEL = mixer()
INPUTS = mixer_inputs(6)
SLOW = ["bm_malloc_device_byte", "bm_memcpy_s2d_partial", "bm_thread_sync", "bmrt_create"]


def infer(model):
    assert same(model.infer(INPUTS), mix(INPUTS))


def enqueue(model):
    resident = {name: model.device.upload(array) for name, array in INPUTS.items()}
    assert same(model.enqueue(resident), mix(INPUTS))


def clone(model):
    with model.clone() as twin:
        infer(twin)


def load(model):
    with fdhw.load(MODEL, device=model.device, any_batch=True) as neighbour:
        infer(neighbour)


def resize(model):
    with model.device.buffer("int32", 1) as buffer:
        buffer.resize(2)
        buffer.view().fill(1)


@pytest.mark.parametrize("closing", ["model", "device"])
@pytest.mark.parametrize("slow", SLOW)
def test_each_use_is_right_or_refused_and_nothing_leaks(tpu, slow, closing):
    uses = [infer, enqueue, clone, load, resize]
    tpu.compute = mix

    def work(use, model, start):
        start.wait(30)
        with contextlib.suppress(fdhw.ClosedError):
            while not model.closed:
                use(model)

    with ThreadPoolExecutor(len(uses)) as threads:
        for pause in (0, 0.001, 0.003, 0.01):
            tpu.delay(slow, 0)
            model = fdhw.load(MODEL, any_batch=True)
            tpu.delay(slow, 0.001)
            start = threading.Barrier(len(uses) + 1)
            running = [threads.submit(work, use, model, start) for use in uses]
            start.wait(30)
            time.sleep(pause)
            (model if closing == "model" else model.device).close()
            for thread in running:
                thread.result()
            assert not tpu.allocations + tpu.handles + tpu.violations
