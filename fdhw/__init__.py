"""Drive inference accelerators from plain Python."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from fdhw import dtypes
from fdhw.arrays import DeviceArray, Memory
from fdhw.buffers import Buffer
from fdhw.catalog import BACKENDS, devices
from fdhw.device import Device
from fdhw.errors import (
    ClosedError,
    CrashError,
    DriverError,
    Error,
    InputError,
    ModelError,
    OutOfMemoryError,
    UnavailableError,
)
from fdhw.info import DeviceInfo, ModelInfo, NetworkInfo, Quantization, TensorInfo
from fdhw.sources import Source

if TYPE_CHECKING:
    from fdhw import cuda, paddle_mobile, sophgo
    from fdhw.backends.base import Backend
    from fdhw.backends.onnxruntime import OnnxRuntimeBackend
    from fdhw.backends.paddle_mobile import PaddleMobileBackend
    from fdhw.backends.pool import Pool
    from fdhw.backends.poros import PorosBackend
    from fdhw.backends.predictor import Predictor
    from fdhw.backends.registry import inspect, load
    from fdhw.backends.sophgo import SophgoBackend
    from fdhw.backends.tensorrt import TensorRTBackend
    from fdhw.backends.timing import BenchmarkResult
    from fdhw.preprocess import Placement, Preprocess
    from fdhw.ranges import ShapeFit, ShapeRange

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "BenchmarkResult",
    "Buffer",
    "ClosedError",
    "CrashError",
    "Device",
    "DeviceArray",
    "DeviceInfo",
    "DriverError",
    "Error",
    "InputError",
    "Memory",
    "ModelError",
    "ModelInfo",
    "NetworkInfo",
    "OnnxRuntimeBackend",
    "OutOfMemoryError",
    "PaddleMobileBackend",
    "Placement",
    "Pool",
    "PorosBackend",
    "Predictor",
    "Preprocess",
    "Quantization",
    "ShapeFit",
    "ShapeRange",
    "SophgoBackend",
    "Source",
    "TensorInfo",
    "TensorRTBackend",
    "UnavailableError",
    "cuda",
    "devices",
    "dtypes",
    "inspect",
    "load",
    "paddle_mobile",
    "sophgo",
]

# Imported on first use, so that `import fdhw` costs little more than `import numpy`.
_LAZY_PACKAGES = ("cuda", "paddle_mobile", "sophgo", "testing")
_LAZY_NAMES = {
    "Backend": "fdhw.backends.base",
    "BenchmarkResult": "fdhw.backends.timing",
    "Placement": "fdhw.preprocess",
    "Pool": "fdhw.backends.pool",
    "Predictor": "fdhw.backends.predictor",
    "Preprocess": "fdhw.preprocess",
    "ShapeFit": "fdhw.ranges",
    "ShapeRange": "fdhw.ranges",
    "inspect": "fdhw.backends.registry",
    "load": "fdhw.backends.registry",
    **{backend.class_name: backend.package for backend in BACKENDS.values()},
}

logging.getLogger("fdhw").addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name in _LAZY_PACKAGES:
        return importlib.import_module(f"fdhw.{name}")
    if name in _LAZY_NAMES:
        value = globals()[name] = getattr(importlib.import_module(_LAZY_NAMES[name]), name)
        return value
    raise AttributeError(f"module 'fdhw' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
