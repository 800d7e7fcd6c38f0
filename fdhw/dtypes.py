"""Translate between ``numpy.dtype`` and each vendor's numbering of data types."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from fdhw.errors import InputError, UnavailableError

__all__ = ["DLPACK", "FASTDEPLOY", "FLUID", "PADDLE2ONNX", "SOPHGO", "TENSORRT", "TORCH"]

Code = TypeVar("Code")

_NUMPY_NAMES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_FLOAT8_NAMES = tuple(
    f"float8_{layout}"
    for layout in (
        "e3m4",
        "e4m3",
        "e4m3b11fnuz",
        "e4m3fn",
        "e4m3fnuz",
        "e5m2",
        "e5m2fnuz",
        "e8m0fnu",
    )
)
_EXTENDED_NAMES = ("bfloat16", *_FLOAT8_NAMES)
_PACKED_NAMES = ("int4", "uint4", "float4_e2m1fn")
NAMES = _NUMPY_NAMES + _EXTENDED_NAMES  # of every dtype that a tensor can have


def as_dtype(like: DTypeLike) -> np.dtype[Any]:
    """Return ``like`` as a native-endian dtype that a tensor can have."""
    if isinstance(like, str) and like in _EXTENDED_NAMES + _PACKED_NAMES:
        return _named(like)
    if like is None:  # numpy would read it as float64
        raise InputError("a dtype is required, not None")
    try:
        dtype = np.dtype(like)
    except (TypeError, ValueError, SyntaxError):
        raise InputError(f"{like!r} is not a dtype") from None
    return _canonical(dtype)


def is_float(dtype: np.dtype[Any]) -> bool:
    """Tell whether ``dtype`` is a real floating-point type, bfloat16 and fp8 included."""
    return dtype.kind == "f" or is_extended(dtype)


def is_extended(dtype: np.dtype[Any]) -> bool:
    """Tell whether ``dtype`` comes from ``ml_dtypes``, so that ``.npy`` files cannot name it."""
    return dtype.type.__name__ in _EXTENDED_NAMES


@cache
def _canonical(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return _named(dtype.name)  # slow in numpy, hence the cache


@cache
def _named(name: str) -> np.dtype[Any]:
    if name in _NUMPY_NAMES:
        return np.dtype(name)
    if name in _EXTENDED_NAMES:
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return extended
    if name in _PACKED_NAMES:
        raise InputError(f"packed 4-bit tensors ({name}) are not supported")
    raise InputError(f"{name} is not a dtype that a tensor can have")


class Table(Generic[Code]):
    """One numbering of data types. An unknown code or dtype raises ``InputError``."""

    def __init__(self, title: str, names: Mapping[Any, str]) -> None:
        self._title = title
        self._names = names
        self._keys = {name: key for key, name in names.items()}

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the dtypes that have a code."""
        return tuple(name for name in self._keys if name in NAMES)

    def to_numpy(self, code: Code) -> np.dtype[Any]:
        """Return the dtype that ``code`` stands for."""
        try:
            name = self._names[self._key(code)]
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{code!r} is not a known {self._title} data type") from None
        return _named(name)

    def from_numpy(self, dtype: DTypeLike) -> Code:
        """Return the code that stands for ``dtype``."""
        name = as_dtype(dtype).name
        if name not in self._keys:
            raise InputError(f"{self._title} has no data type for {name}")
        return self._code(self._keys[name])

    def _key(self, code: Any) -> Any:
        if isinstance(code, bool):
            raise TypeError
        return operator.index(code)

    def _code(self, key: Any) -> Code:
        code: Code = key
        return code

    def __repr__(self) -> str:
        return f"<{self._title} data types>"


class _DLPackTable(Table[tuple[int, int]]):
    def to_numpy(self, code: tuple[int, int] | int, bits: int | None = None) -> np.dtype[Any]:
        """Return the dtype of a DLPack type code and width, given as a pair or one by one."""
        pair: Any = code if bits is None else (code, bits)
        return super().to_numpy(pair)

    def _key(self, code: Any) -> Any:
        kind, bits = code
        return super()._key(kind), super()._key(bits)


class _TorchTable(Table[Any]):
    def _key(self, code: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(code, torch.dtype):
            raise TypeError
        return str(code).removeprefix("torch.")

    def _code(self, key: Any) -> Any:
        try:
            import torch
        except ImportError as error:
            raise UnavailableError("torch is missing: install fdhw's 'torch' extra") from error
        if not hasattr(torch, key):
            raise InputError(f"torch {torch.__version__} has no data type for {key}")
        return getattr(torch, key)


def _numbered(names: str, start: int = 0) -> dict[int, str]:
    return dict(enumerate(names.split(), start))


_PADDLE = _numbered("bool int16 int32 int64 float16 float32 float64") | _numbered("uint8 int8", 20)
_NOT_IN_TORCH = ("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz")

SOPHGO: Table[int] = Table(
    "Sophgo", _numbered("float32 float16 int8 uint8 int16 uint16 int32 uint32 bfloat16 int4 uint4")
)
TENSORRT: Table[int] = Table(
    "TensorRT",
    _numbered("float32 float16 int8 int32 bool uint8 float8_e4m3fn bfloat16 int64")
    | _numbered("int4 float4_e2m1fn float8_e8m0fnu", 9),
)
FASTDEPLOY: Table[int] = Table("FastDeploy", _PADDLE)
FLUID: Table[int] = Table("Fluid", _PADDLE | _numbered("bfloat16 complex64 complex128", 22))
PADDLE2ONNX: Table[int] = Table(
    "paddle2onnx", _numbered("float32 float64 uint8 int8 int32 int64 float16")
)
TORCH: Table[Any] = _TorchTable(
    "torch", {name: name for name in NAMES if name not in _NOT_IN_TORCH}
)
DLPACK = _DLPackTable(
    "DLPack",
    {
        **{(0, bits): f"int{bits}" for bits in (4, 8, 16, 32, 64)},
        **{(1, bits): f"uint{bits}" for bits in (4, 8, 16, 32, 64)},
        **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
        (4, 16): "bfloat16",
        **{(5, bits): f"complex{bits}" for bits in (64, 128)},
        (6, 8): "bool",
        **{(code, 8): name for code, name in enumerate(_FLOAT8_NAMES, 7)},
    },
)
