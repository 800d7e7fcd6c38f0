"""Let the caller use float32 for a network's quantised and half-precision tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fdhw import casting
from fdhw.arrays import DeviceArray
from fdhw.dtypes import SOPHGO, is_float
from fdhw.errors import InputError
from fdhw.formats.bmodel import Stage, Tensor
from fdhw.host import HostArray
from fdhw.info import TensorInfo


class FloatIO:
    """The conversions of one network, which happen on the host."""

    def __init__(self, stage: Stage) -> None:
        self._inputs = [tensor if _converts(tensor) else None for tensor in stage.inputs]
        self._outputs = [tensor if _converts(tensor) else None for tensor in stage.outputs]

    def __bool__(self) -> bool:
        return any(self._inputs) or any(self._outputs)

    def inputs(self, infos: Sequence[TensorInfo]) -> list[TensorInfo]:
        """Return the inputs as the caller sees them."""
        return _as_float32(infos, self._inputs)

    def outputs(self, infos: Sequence[TensorInfo]) -> list[TensorInfo]:
        """Return the outputs as the caller sees them."""
        return _as_float32(infos, self._outputs)

    def encode(self, inputs: Sequence[Any]) -> list[Any]:
        """Return the inputs in the network's own types."""
        return [
            array if tensor is None else _encode(array, tensor)
            for array, tensor in zip(inputs, self._inputs, strict=True)
        ]

    def raw_targets(self, out: Sequence[Any]) -> list[Any]:
        """Return those of the caller's arrays that the network can fill directly."""
        for target, tensor in zip(out, self._outputs, strict=True):
            if tensor is not None and isinstance(target, DeviceArray):
                raise _on_host_only("output", tensor)
        return [
            None if tensor else target for target, tensor in zip(out, self._outputs, strict=True)
        ]

    def decode(self, results: Sequence[Any]) -> list[Any]:
        """Return the results as the caller sees them."""
        return [
            array if tensor is None else _decode(array, tensor)
            for array, tensor in zip(results, self._outputs, strict=True)
        ]

    def check_enqueue(self) -> None:
        """Refuse to leave on the device an output that would need converting."""
        for tensor in filter(None, self._outputs):
            raise _on_host_only("output", tensor)


def _converts(tensor: Tensor) -> bool:
    dtype = SOPHGO.to_numpy(tensor.dtype)
    return tensor.quantized or (is_float(dtype) and dtype.itemsize < 4)


def _as_float32(infos: Sequence[TensorInfo], tensors: Sequence[Tensor | None]) -> list[TensorInfo]:
    return [
        info if tensor is None else TensorInfo(info.name, info.shape, np.float32)
        for info, tensor in zip(infos, tensors, strict=True)
    ]


def _encode(array: HostArray | DeviceArray, tensor: Tensor) -> HostArray:
    if isinstance(array, DeviceArray):
        raise _on_host_only("input", tensor)
    dtype = SOPHGO.to_numpy(tensor.dtype)
    if not tensor.quantized:
        return casting.cast(array, dtype, f"input {tensor.name!r}")
    if np.isnan(array).any():
        raise InputError(f"input {tensor.name!r} holds NaN, which {dtype} cannot stand for")
    # As the vendor does: scale in float32, round halves away from zero, and saturate.
    with np.errstate(over="ignore"):
        scaled = np.array(
            array * np.float32(tensor.scale) + np.float32(tensor.zero_point), np.float64
        )
    scaled += np.copysign(0.5, scaled)
    limits = np.iinfo(dtype)
    return np.clip(scaled, limits.min, limits.max, out=scaled).astype(dtype)


def _decode(array: HostArray, tensor: Tensor) -> HostArray:
    real = array.astype(np.float32)
    if tensor.quantized:
        real -= np.float32(tensor.zero_point)
        real *= np.float32(tensor.scale)
    return real


def _on_host_only(role: str, tensor: Tensor) -> InputError:
    return InputError(
        f"float_io converts {role} {tensor.name!r} on the host, so it cannot be a device array; "
        "use infer with numpy arrays, or load without float_io"
    )
