import importlib.util

import pytest

from fdhw import testing
from tests.support import missing


@pytest.fixture(autouse=True)
def engine_cache(tmp_path, monkeypatch):
    """The folder of this test's own engine cache."""
    monkeypatch.setenv("FDHW_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tensorrt"


@pytest.fixture
def rtx(monkeypatch):
    """The real TensorRT-RTX, chosen even where TensorRT is installed too."""
    if importlib.util.find_spec("tensorrt_rtx") is None:
        missing("tensorrt-rtx is not installed")
    monkeypatch.setenv("FDHW_TENSORRT", "tensorrt_rtx")
    return importlib.import_module("tensorrt_rtx")


@pytest.fixture
def trt():
    """An open TensorRT stub."""
    with testing.stub_tensorrt() as stub:
        yield stub
