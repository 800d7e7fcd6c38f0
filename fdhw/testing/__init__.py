"""Test with no hardware: stub libraries that are stricter than the vendors' own."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fdhw.testing.bmodel_writer import bmodel
    from fdhw.testing.contract import BackendContract
    from fdhw.testing.cuda import stub_cuda
    from fdhw.testing.paddle_mobile import stub_paddle_mobile
    from fdhw.testing.recording import Recording
    from fdhw.testing.records import Allocation, Call, StubViolation
    from fdhw.testing.sophgo import stub_sophgo
    from fdhw.testing.stub import Stub
    from fdhw.testing.subject import Subject
    from fdhw.testing.sweep import Fault, fault_sweep
    from fdhw.testing.tensorrt.plans import engine
    from fdhw.testing.tensorrt_stub import stub_tensorrt

__all__ = [
    "Allocation",
    "BackendContract",
    "Call",
    "Fault",
    "Recording",
    "Stub",
    "StubViolation",
    "Subject",
    "bmodel",
    "engine",
    "fault_sweep",
    "stub_cuda",
    "stub_paddle_mobile",
    "stub_sophgo",
    "stub_tensorrt",
]

# Each name's module, imported on first use: some need pytest, hypothesis or ONNX.
_MODULES = {
    "Allocation": "records",
    "BackendContract": "contract",
    "Call": "records",
    "Fault": "sweep",
    "Recording": "recording",
    "Stub": "stub",
    "StubViolation": "records",
    "Subject": "subject",
    "bmodel": "bmodel_writer",
    "engine": "tensorrt.plans",
    "fault_sweep": "sweep",
    "stub_cuda": "cuda",
    "stub_paddle_mobile": "paddle_mobile",
    "stub_sophgo": "sophgo",
    "stub_tensorrt": "tensorrt_stub",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    if name in ("process", "strategies"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
