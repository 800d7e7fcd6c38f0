"""The pytest plugin: a fixture per stub. A stub is imported and loaded only when one is used."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from fdhw import testing

if TYPE_CHECKING:
    from fdhw.testing.stub import Stub


@pytest.fixture
def stub_sophgo() -> Iterator[Stub]:
    """An open ``fdhw.testing.stub_sophgo()``. Misuse or a leak fails the test."""
    with testing.stub_sophgo() as stub:
        yield stub


@pytest.fixture
def stub_paddle_mobile() -> Iterator[Stub]:
    """An open ``fdhw.testing.stub_paddle_mobile()``. Misuse or a leak fails the test."""
    with testing.stub_paddle_mobile() as stub:
        yield stub


@pytest.fixture
def stub_cuda() -> Iterator[Stub]:
    """An open ``fdhw.testing.stub_cuda()``. A race, other misuse or a leak fails the test."""
    with testing.stub_cuda() as stub:
        yield stub


@pytest.fixture
def stub_tensorrt(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Stub]:
    """An open ``fdhw.testing.stub_tensorrt()``, with an empty engine cache unless one is chosen."""
    if not os.environ.get("FDHW_CACHE_DIR"):
        monkeypatch.setenv("FDHW_CACHE_DIR", str(tmp_path_factory.mktemp("fdhw")))
    with testing.stub_tensorrt() as stub:
        yield stub
