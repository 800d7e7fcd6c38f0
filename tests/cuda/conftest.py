"""The same tests run on the stub always, and on a GPU where there is one."""

from contextlib import nullcontext

import pytest

from fdhw import cuda, testing
from tests.cuda import doublers


@pytest.fixture(params=["stub", pytest.param("real", marks=pytest.mark.gpu)])
def runtime(request):
    """The stub, or ``None`` for the real runtime."""
    with testing.stub_cuda() if request.param == "stub" else nullcontext() as stub:
        yield stub


@pytest.fixture
def device(runtime):
    with cuda.Device() as opened:
        yield opened
        assert opened.library.lib.cudaPeekAtLastError() == 0


@pytest.fixture
def stub_device(stub_cuda):
    with cuda.Device() as opened:
        yield opened


@pytest.fixture(scope="module", params=["tensorrt", "poros"])
def load(request):
    """Each GPU backend's way to load a model that doubles an array of one shape."""
    if not cuda.devices():
        pytest.skip("needs an NVIDIA GPU")
    with getattr(doublers, request.param)() as load_one:
        yield load_one
