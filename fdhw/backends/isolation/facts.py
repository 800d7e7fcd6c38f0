"""What the child tells its parent about a model or a device, so that it can stand in for them."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from types import FunctionType

from fdhw.backends import portable
from fdhw.backends.base import Backend
from fdhw.backends.learning import may_learn
from fdhw.cpu import CpuDevice
from fdhw.device import Device
from fdhw.info import TensorInfo

# The inputs and outputs that calls are held to, then those that the model shows. They differ for
# a model that learns as it runs.
Declaration = tuple[tuple[TensorInfo, ...], ...]


@dataclass(frozen=True)
class ModelFacts:
    """``members`` maps a backend's own public names to whether each is a method."""

    name: str
    title: str
    declaration: Declaration
    metadata: bytes
    cast: bool
    may_learn: bool
    members: dict[str, bool]
    on_host: bool
    device_keys: list[int]  # its device, among those that the parent knows

    @classmethod
    def of(cls, model: Backend, device_keys: list[int]) -> ModelFacts:
        return cls(
            model.name,
            type(model).__name__,
            declaration_of(model),
            portable.dumps(model.metadata, "the model's metadata"),
            model._cast,
            may_learn(model),
            _members(model, Backend),
            isinstance(model.device, CpuDevice),
            device_keys,
        )


@dataclass(frozen=True)
class DeviceFacts:
    """A driver's own methods are left out: they give things that work in its process alone."""

    kind: str
    index: int
    name: str
    memory: int | None
    max_bytes: int
    attributes: list[str]

    @classmethod
    def of(cls, device: Device) -> DeviceFacts:
        attributes = [name for name, method in _members(device, Device).items() if not method]
        return cls(
            device.kind, device.index, device.name, device.memory, device._max_bytes, attributes
        )


def declaration_of(model: Backend) -> Declaration:
    """Return a model's inputs and outputs as they are now."""
    return model._inputs.infos, model._outputs.infos, model.inputs, model.outputs


def _members(item: object, base: type) -> dict[str, bool]:
    methods = FunctionType, classmethod, staticmethod
    return {
        name: isinstance(inspect.getattr_static(item, name, None), methods)
        for name in set(dir(item)) - set(dir(base))
        if not name.startswith("_")
    }
