"""Test with no hardware: stub libraries that are stricter than the vendors' own."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fdhw.testing.records import Allocation, Call, StubViolation
    from fdhw.testing.stub import Stub
    from fdhw.testing.sweep import Fault, fault_sweep

__all__ = [
    "Allocation",
    "Call",
    "Fault",
    "Stub",
    "StubViolation",
    "fault_sweep",
]

# Each name's module, imported on first use: some need pytest, hypothesis or ONNX.
_MODULES = {
    "Allocation": "records",
    "Call": "records",
    "Fault": "sweep",
    "Stub": "stub",
    "StubViolation": "records",
    "fault_sweep": "sweep",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    if name == "strategies":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
