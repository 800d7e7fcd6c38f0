"""These run under ``fdhw-stub cuda --devices 2 -- pytest -m gpu``, and are skipped elsewhere."""

import pytest

from fdhw.testing import process


@pytest.fixture(autouse=True)
def _only_on_the_stub():
    if process.kind() != "cuda":
        pytest.skip("needs fdhw-stub cuda")
