"""Ordinary torch programs that use fdhw, with no wait that torch itself would not ask for."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import fdhw
from fdhw import cuda
from fdhw.cuda.memory import MOST_EXPORTED_BLOCKS
from tests.cuda.doublers import only
from tests.cuda.raw import count

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.gpu

X = np.arange(1, 7, dtype="float32").reshape(2, 3)
SHARE = {"dlpack": torch.from_dlpack, "interface": lambda x: torch.as_tensor(x, device="cuda")}
WAYS = pytest.mark.parametrize("share", SHARE.values(), ids=SHARE)


@pytest.fixture
def model(load):
    with load(X.shape) as loaded:
        yield loaded


@pytest.fixture(params=["default stream", "side stream"])
def stream(request):
    chosen = torch.cuda.Stream() if request.param == "side stream" else torch.cuda.default_stream()
    with torch.cuda.stream(chosen):
        yield chosen


def on_gpu(factor=1):
    return torch.tensor(X).cuda() * factor


def holds(array, factor):
    values = array.cpu() if isinstance(array, torch.Tensor) else array
    return np.asarray(values).tolist() == (X * factor).tolist()


@pytest.mark.parametrize("keep", [list.append, lambda *_: None], ids=["kept", "dropped"])
def test_out_is_ready_for_the_callers_next_operator(model, stream, keep):
    out, kept = torch.zeros(2, 3, device="cuda"), []
    for factor in range(1, 5):
        keep(kept, model.enqueue(X * factor, out=[out]))
        assert holds(out + 0, 2 * factor)


@WAYS
def test_a_shared_input_buffer_is_refilled_in_a_loop(model, stream, share):
    frame = model.device.empty(X.shape, X.dtype)
    view, results = share(frame), {}
    for factor in range(1, 5):
        view.copy_(on_gpu(factor))
        results[2 * factor] = only(model.enqueue(frame))
    stream.synchronize()
    assert all(holds(result, factor) for factor, result in results.items())


@WAYS
def test_a_shared_output_buffer_is_read_in_a_loop(model, stream, share):
    frame = model.device.empty(X.shape, X.dtype)
    view, copies = share(frame), {}
    for factor in range(1, 5):
        model.enqueue(X * factor, out=[frame])
        copies[2 * factor] = view + 0
    assert all(holds(copy, factor) for factor, copy in copies.items())


def test_an_input_is_overwritten_or_dropped_at_once(model, stream):
    x = on_gpu()
    results = only(model.enqueue(x)), only(model.enqueue(on_gpu()))
    x.zero_().cpu()
    on_gpu(0).cpu()
    assert all(holds(result, 2) for result in results)


@WAYS
def test_a_result_is_ready_for_the_callers_next_operator(model, stream, share):
    assert holds(share(only(model.enqueue(X))) + 0, 2)


def test_a_model_that_is_loaded_with_the_callers_stream(load, stream):
    with load(X.shape, stream=stream) as model:
        for factor in range(1, 5):
            assert holds(torch.from_dlpack(only(model.enqueue(on_gpu(factor)))) + 0, 2 * factor)


def test_a_numpy_result_goes_into_a_non_blocking_upload(stream):
    with cuda.Device() as device:
        first, second = (device.upload(np.full(1 << 16, n, "float32")) for n in (1, 50))
        copy = torch.from_numpy(first.numpy()).cuda(non_blocking=True)
        second.numpy()
        assert copy[0].item() == 1


def test_an_export_is_read_on_a_stream_that_fdhw_never_hears_of(model):
    y, side = torch.from_dlpack(only(model.enqueue(X))), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        copy = y + 0
    y.record_stream(side)
    del y
    only(model.enqueue(50 * X)).numpy()
    torch.cuda.synchronize()
    assert holds(copy, 2)


@WAYS
def test_exports_in_a_loop_seldom_wait_for_the_whole_gpu(fdhw_stub, model, stream, share):
    total, calls = on_gpu(0), 2 * MOST_EXPORTED_BLOCKS
    fdhw_stub.calls.clear()
    for _ in range(calls):
        total += share(only(model.enqueue(X)))
    assert 0 < count(fdhw_stub, "cudaDeviceSynchronize", "cudaFree") <= 3
    assert holds(total, 2 * calls)


@contextmanager
def capturing():
    """Capture in torch's default mode, which a wait or a free on any thread may break."""
    x, graph = on_gpu(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x + x
        yield
        y += x
    graph.replay()
    assert holds(y, 3)


def test_everything_is_collected_during_the_callers_capture(load):
    model = load(X.shape, device=cuda.Device(cache_limit=0))
    device, stream = model.device, cuda.Stream(model.device)
    with stream.capture() as graph:
        stream.copy(array := device.empty(8, "int8"), device.pinned(8, "int8"))
    graph.launch()
    garbage = [model, stream, stream.record(), graph, array, device.upload(np.ones(2**18))]
    garbage += [torch.from_dlpack(only(model.enqueue(on_gpu()))), device.pinned(8, "int8")]
    del model, device, stream, graph, array
    with capturing():
        garbage.clear()
        gc.collect()


def test_an_array_is_exported_during_the_callers_capture(model):
    result, graph = only(model.enqueue(X)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = torch.from_dlpack(result) + 0
    graph.replay()
    assert holds(y, 2)


def test_another_thread_uses_fdhw_during_the_callers_capture(model):
    def work():
        device = model.device
        large = device.upload(np.ones(2**18))
        with cuda.Stream(device) as stream, stream.record() as event:
            event.synchronize()
            assert event.query() and stream.query()
        device.empty_cache()
        model.synchronize()
        runs = [holds(only(run(X)), 2) for run in (model.infer, model.enqueue) for _ in range(4)]
        return all(runs) and large.numpy().all()

    with ThreadPoolExecutor(1) as thread, capturing():
        assert thread.submit(work).result()


def test_what_cannot_be_part_of_the_callers_capture_is_refused_and_spares_it(model):
    x = on_gpu()
    with capturing():
        with pytest.raises(fdhw.InputError, match="capturing a graph"):
            model.enqueue(x)
        with pytest.raises(fdhw.InputError, match="capturing a graph"):
            model.device.synchronize()


def test_a_tensor_on_another_gpu_than_torchs_current_one(load):
    if len(cuda.devices()) < 2:
        pytest.skip("needs two GPUs")
    x = torch.tensor(X, device="cuda:1")
    with load(X.shape, device=1) as model:
        assert holds(torch.from_dlpack(only(model.enqueue(x * 3))) + x, 7)
    assert torch.cuda.current_device() == 0
