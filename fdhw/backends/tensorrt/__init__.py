"""Run ONNX models and serialised engines on NVIDIA TensorRT."""

from fdhw.backends.tensorrt.builder import build_engine
from fdhw.backends.tensorrt.flavor import Installation, installation

__all__ = ["Installation", "build_engine", "installation"]


def __getattr__(name: str) -> object:  # TEMPORARY: until the backend exists
    raise (ModuleNotFoundError if name == "TensorRTBackend" else AttributeError)(name)
