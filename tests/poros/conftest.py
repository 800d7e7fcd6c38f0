import pytest

from tests.poros.models import Digits, scripted
from tests.support import digits_test_set


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FDHW_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def digits_script():
    return scripted(Digits(), **{"classes.txt": "0123456789"})


@pytest.fixture(scope="session")
def digits():
    return digits_test_set()
