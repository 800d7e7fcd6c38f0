"""What ``fdhw doctor`` looks for."""

from __future__ import annotations

from fdhw.probing import package

PROBES = {
    "onnxruntime": lambda: package(
        "onnxruntime", "ONNX models on the CPU need it: install fdhw's 'onnxruntime' extra."
    ),
}
