"""Run ONNX models and serialised engines on NVIDIA TensorRT."""

from fdhw.backends.tensorrt.backend import TensorRTBackend
from fdhw.backends.tensorrt.engines.build import build_engine
from fdhw.backends.tensorrt.library import Installation, installation

__all__ = ["Installation", "TensorRTBackend", "build_engine", "installation"]
