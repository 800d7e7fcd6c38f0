"""Run ONNX models on the CPU, with ONNX Runtime."""

from fdhw.backends.onnxruntime.backend import OnnxRuntimeBackend

__all__ = ["OnnxRuntimeBackend"]
