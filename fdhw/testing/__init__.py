"""Test with no hardware: stub libraries that are stricter than the vendors' own."""

from typing import TYPE_CHECKING

from fdhw.lazy import exports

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

# Imported on first use, since some need pytest, hypothesis or ONNX.
_LAZY = {
    ".bmodel_writer": ["bmodel"],
    ".contract": ["BackendContract"],
    ".cuda": ["stub_cuda"],
    ".paddle_mobile": ["stub_paddle_mobile"],
    ".recording": ["Recording"],
    ".records": ["Allocation", "Call", "StubViolation"],
    ".sophgo": ["stub_sophgo"],
    ".stub": ["Stub"],
    ".subject": ["Subject"],
    ".sweep": ["Fault", "fault_sweep"],
    ".tensorrt.plans": ["engine"],
    ".tensorrt_stub": ["stub_tensorrt"],
}
__getattr__, __dir__ = exports(globals(), _LAZY, ("process", "strategies"))
