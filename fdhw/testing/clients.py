"""Fit other people's Python packages to the process's stub, as each one is imported."""

from __future__ import annotations

import importlib
import importlib.util
from types import ModuleType

from fdhw.testing import process

_ADAPTERS = {"torch": "fdhw.testing.torch"}


def adapt(module: ModuleType) -> None:
    """Make a package that has just been imported run on the stub."""
    adapter = _ADAPTERS.get(module.__name__)
    if adapter and importlib.util.find_spec(adapter):
        importlib.import_module(adapter).install(process.stub())


def tensorrt_module() -> ModuleType:
    """Return what ``import tensorrt`` gives."""
    module: ModuleType = process.stub().module  # type: ignore[attr-defined]
    return module
