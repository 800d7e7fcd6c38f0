"""Run ONNX models on the CPU, with ONNX Runtime."""

from fdhw.backends.onnxruntime.backend import OnnxRuntimeBackend
from fdhw.backends.onnxruntime.backend import library as library

__all__ = ["OnnxRuntimeBackend"]
