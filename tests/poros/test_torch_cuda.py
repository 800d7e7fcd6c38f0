"""The calls into ``torch.cuda``, against mocks that hold them to torch's real signatures."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fdhw import cuda, testing
from fdhw.backends.poros.programs.base import NotPossibleError
from fdhw.backends.poros.runners.torch_cuda import TorchCuda


@pytest.fixture
def fake(monkeypatch):
    with testing.stub_cuda(), cuda.Device(0) as device, ExitStack() as stack:
        pool = [stack.enter_context(cuda.Stream(device)).handle for _ in range(3)]
        dealt = []

        def stream(device, priority=0):
            dealt.append(priority)  # there are two streams of high priority, and one other
            return mock.Mock(cuda_stream=pool[len(dealt) % 2 if priority else 2])

        graph = mock.create_autospec(torch.cuda.CUDAGraph, instance=True)
        monkeypatch.setattr(torch.cuda, "Stream", stream)
        monkeypatch.setattr(torch.cuda, "stream", lambda _: ExitStack())
        for name in ("current_stream", "set_stream"):
            monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
        monkeypatch.setattr(torch, "zeros", mock.Mock())
        yield SimpleNamespace(device=device, graph=graph)


def test_a_capture_is_local_to_its_thread_and_shares_a_pool(fake):
    gpu = TorchCuda(fake.device)
    with gpu.current():
        assert gpu.capture(lambda: "results", fake.graph) == (fake.graph, "results")
    torch.cuda.set_stream.assert_called_with(torch.cuda.current_stream.return_value)
    pool = fake.graph.pool.return_value
    fake.graph.capture_begin.assert_called_once_with(pool=pool, capture_error_mode="thread_local")
    fake.graph.capture_end.assert_called_once_with()
    gpu.close()


def test_a_broken_capture_is_ended_and_followed_by_a_clean_one(fake):
    gpu = TorchCuda(fake.device)
    with pytest.raises(ZeroDivisionError):
        gpu.capture(lambda: 1 / 0, None)
    assert [call[0] for call in fake.graph.method_calls] == ["capture_begin", "capture_end"] * 2
    gpu.close()


def test_open_models_never_share_a_capture_stream(fake):
    first, second, third = (TorchCuda(fake.device) for _ in range(3))
    for gpu in (first, second, first):
        gpu.capture(list, None)
    with pytest.raises(NotPossibleError, match="other models"):
        third.capture(list, None)
    first.close()
    third.capture(list, None)
    second.close()
    third.close()
