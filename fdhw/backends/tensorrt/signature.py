"""A network's inputs and outputs, as TensorRT sees them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fdhw import dtypes
from fdhw.errors import InputError, ModelError
from fdhw.info import TensorInfo
from fdhw.shapes import Shape


@dataclass(frozen=True)
class Signature:
    """``shape_tensors`` are the inputs whose values decide shapes.

    ``axis_names`` has, per input, a name or ``""`` for each axis. TensorRT requires axes of one
    name to be equal.
    """

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    shape_tensors: tuple[str, ...] = ()
    axis_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def check_named_axes(self, shapes: Mapping[str, Shape]) -> None:
        """Refuse inputs that disagree on the size of a named axis."""
        first: dict[str, tuple[str, int]] = {}
        for name, labels in self.axis_names.items():
            for label, size in zip(labels, shapes[name], strict=False):
                other, wanted = first.setdefault(label, (name, size))
                if label and size != wanted:
                    raise InputError(
                        f"input {name!r} has shape {shapes[name]} and input {other!r} has "
                        f"{shapes[other]}, but they must agree on the axis named {label!r}"
                    )

    def to_json(self) -> dict[str, Any]:
        """Return plain data for ``from_json``."""
        return {
            "inputs": [(info.name, info.shape, str(info.dtype)) for info in self.inputs],
            "outputs": [(info.name, info.shape, str(info.dtype)) for info in self.outputs],
            "shape_tensors": self.shape_tensors,
            "axis_names": self.axis_names,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Signature:
        """Undo ``to_json``."""
        return cls(
            tuple(TensorInfo(*fields) for fields in data["inputs"]),
            tuple(TensorInfo(*fields) for fields in data["outputs"]),
            tuple(data["shape_tensors"]),
            {name: tuple(labels) for name, labels in data["axis_names"].items()},
        )

    @classmethod
    def of_network(cls, network: Any) -> Signature:
        """Read a parsed ``INetworkDefinition``."""
        inputs = [network.get_input(place) for place in range(network.num_inputs)]
        outputs = [network.get_output(place) for place in range(network.num_outputs)]
        return cls(
            tuple(tensor_info(tensor.name, tensor.shape, tensor.dtype) for tensor in inputs),
            tuple(tensor_info(tensor.name, tensor.shape, tensor.dtype) for tensor in outputs),
            tuple(tensor.name for tensor in inputs if tensor.is_shape_tensor),
            {
                tensor.name: tuple(
                    tensor.get_dimension_name(axis) or "" for axis in range(len(tensor.shape))
                )
                for tensor in inputs
            },
        )


def tensor_info(name: str, dims: Any, data_type: Any) -> TensorInfo:
    """Describe a tensor from TensorRT's ``Dims`` and ``DataType``."""
    try:
        return TensorInfo(name, as_sizes(dims), dtypes.TENSORRT.to_numpy(int(data_type)))
    except InputError as error:
        raise ModelError(f"tensor {name!r} is not supported: {error}") from None


def as_sizes(dims: Any) -> Shape | None:
    """Return ``Dims`` as a tuple, or ``None`` for the negative rank that marks them invalid."""
    try:
        return tuple(dims[axis] for axis in range(len(dims)))
    except (ValueError, OverflowError):
        return None
