"""Drive inference accelerators from plain Python."""

import logging
from typing import TYPE_CHECKING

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
from fdhw.lazy import exports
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
_LAZY = {
    ".backends.base": ["Backend"],
    ".backends.pool": ["Pool"],
    ".backends.predictor": ["Predictor"],
    ".backends.registry": ["inspect", "load"],
    ".backends.timing": ["BenchmarkResult"],
    ".preprocess": ["Placement", "Preprocess"],
    ".ranges": ["ShapeFit", "ShapeRange"],
    **{backend.package: [backend.class_name] for backend in BACKENDS.values()},
}
__getattr__, __dir__ = exports(globals(), _LAZY, ("cuda", "paddle_mobile", "sophgo", "testing"))

logging.getLogger("fdhw").addHandler(logging.NullHandler())
