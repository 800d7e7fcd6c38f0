"""Read what a Sophgo bmodel says of its networks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fdhw.dtypes import SOPHGO
from fdhw.errors import ModelError
from fdhw.formats import bmodel_table
from fdhw.formats.bmodel_table import MAGIC, MAX_RANK, EncryptedError, Fields, numbers
from fdhw.formats.checked_flatbuffers import MalformedError
from fdhw.info import ModelInfo, NetworkInfo, Quantization, TensorInfo
from fdhw.shapes import Shape, covering

MAX_NETWORKS = 4096
MAX_STAGES = 1024
MAX_TENSORS = 4096
MAX_CORES = 64
MAX_NAME_BYTES = 4096

IO_ALONE = 1  # the address mode in which inputs and outputs have memory of their own

_TPUV7_CHIPS = ("BM1690", "SG2260")
_ITEM_BYTES = (4, 2, 1, 1, 2, 2, 4, 4, 2, 0.5, 0.5)  # by dtype code; not numpy's, to stay light
_FLOAT_CODES = (0, 1, 8)


@dataclass(frozen=True)
class Tensor:
    """An input or output of one stage. ``dtype`` and ``scale`` are in the vendor's terms."""

    name: str
    dtype: int
    shape: Shape
    scale: float = 1.0
    zero_point: int = 0

    @property
    def nbytes(self) -> int:
        return math.ceil(math.prod(self.shape) * _ITEM_BYTES[self.dtype])

    @property
    def packed(self) -> bool:
        return _ITEM_BYTES[self.dtype] < 1

    @property
    def quantized(self) -> bool:
        return self.dtype not in _FLOAT_CODES and (self.scale, self.zero_point) != (1, 0)


@dataclass(frozen=True)
class Stage:
    """One set of shapes that a network was compiled for; the largest, if it is dynamic."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


@dataclass(frozen=True)
class Network:
    """One network. With ``fixed_outputs``, a launch's output shapes are always its stage's."""

    name: str
    dynamic: bool
    cores: int
    addr_mode: int
    stages: tuple[Stage, ...]
    fixed_outputs: bool = True
    scratch_bytes: int = 0

    def declared(self, shape: Shape) -> Shape:
        """Return a stage's ``shape`` with -1 on the axes that may be smaller."""
        if not self.dynamic:
            return shape
        # The file does not say which axes vary. An image's channels never can.
        channels = 1 if len(shape) >= 4 else None
        return tuple(
            size if size == 1 or axis == channels else -1 for axis, size in enumerate(shape)
        )

    def describe(self) -> NetworkInfo:
        return NetworkInfo(
            inputs=self._tensors([stage.inputs for stage in self.stages], are_inputs=True),
            outputs=self._tensors([stage.outputs for stage in self.stages], are_inputs=False),
            stages=tuple({t.name: t.shape for t in stage.inputs} for stage in self.stages),
        )

    def _tensors(
        self, stages: Sequence[Sequence[Tensor]], *, are_inputs: bool
    ) -> tuple[TensorInfo, ...]:
        infos = []
        for versions in zip(*stages, strict=True):
            tensor, quantization = versions[0], None
            if tensor.quantized:  # both of the vendor's scales multiply
                scale = 1 / tensor.scale if are_inputs else tensor.scale
                quantization = Quantization(scale, tensor.zero_point)
            shape = covering(self.declared(version.shape) for version in versions)
            dtype = None if tensor.packed else SOPHGO.to_numpy(tensor.dtype)
            infos.append(TensorInfo(tensor.name, shape, dtype, quantization))
        return tuple(infos)


@dataclass(frozen=True)
class BModel:
    """A bmodel that is safe to hand to Sophgo's runtime, as far as its table shows."""

    chip: str
    networks: dict[str, Network]
    metadata: dict[str, str]
    payload_bytes: int


def recognizes(head: bytes) -> bool:
    """Tell whether a file that starts with ``head`` is a bmodel."""
    return head.startswith(MAGIC)


def read(data: memoryview | bytes, label: str = "the bmodel") -> BModel:
    """Check a bmodel and return its networks. Only the header and the table are touched."""
    try:
        model, payload_bytes = bmodel_table.read_table(memoryview(data))
        chip = _text(model["chip"])
        if reason := _unsupported(model, chip):
            raise ModelError(f"{label} is unsupported: {reason}")
        networks = [_network(net) for net in _counted(model["nets"], "networks", MAX_NETWORKS)]
        _check_unique([network.name for network in networks], "networks")
    except EncryptedError:
        raise ModelError(f"{label} is unsupported: it appears to be encrypted") from None
    except MalformedError as error:
        raise ModelError(f"{label} is damaged: {error}") from None
    about = {"version": model["version"], "compiled": model["time"]}
    metadata = {
        key: str(text[:MAX_NAME_BYTES], "utf-8", "replace").strip() for key, text in about.items()
    }
    return BModel(chip, {network.name: network for network in networks}, metadata, payload_bytes)


def describe(data: memoryview | bytes, label: str = "the bmodel") -> ModelInfo:
    """Answer ``fdhw.inspect`` for a bmodel."""
    model = read(data, label)
    networks = {name: network.describe() for name, network in model.networks.items()}
    return ModelInfo("bmodel", networks, model.chip, dict(model.metadata))


def _unsupported(model: Fields, chip: str) -> str | None:
    if chip.startswith(_TPUV7_CHIPS):
        return f"it is for the {chip}, which needs Sophgo's TPUv7 runtime"
    if model.get("device_num", 1) > 1:
        return f"it is a multi-chip model, for {model['device_num']} chips"
    for net in model["nets"]:
        if net.get("cascade", {}).get("main_name") or net.get("cascade", {}).get("device"):
            return "it is a multi-chip (cascade) model"
        if "stages" not in net and (net.get("old_static") or net.get("old_dynamic")):
            return "it is in the layout of Sophgo's first SDKs; compile it again"
        if any(stage.get("weights", {}).get("encrypt_mode") for stage in net.get("stages", [])):
            return "its weights are encrypted"
    return None


def _network(net: Fields) -> Network:
    name = _text(net["name"])
    tables = _counted(net.get("stages", []), f"stages in network {name!r}", MAX_STAGES)
    stages = tuple(_stage(table) for table in tables)
    if len({_signature(stage) for stage in stages}) > 1:
        raise MalformedError(f"the stages of network {name!r} have different tensors")
    cores = max(table.get("core_num", 0) for table in tables) or 1
    if cores > MAX_CORES:
        raise MalformedError(f"network {name!r} asks for {cores} cores; the limit is {MAX_CORES}")
    dynamic = bool(tables[0].get("is_dynamic"))
    subnets = [subnet for table in tables for subnet in table.get("subnets", [])]
    computes_shapes = any(subnet.get("mode") or subnet.get("is_dynamic") for subnet in subnets)
    scratch = max(max(t.get("ctx_size", 0), sum(numbers(t, "ctx_sizes", "Q"))) for t in tables)
    return Network(
        name,
        dynamic,
        cores,
        net.get("addr_mode", 0),
        stages,
        fixed_outputs=not dynamic and not computes_shapes,
        scratch_bytes=scratch + sum(table.get("io_size", 0) for table in tables),
    )


def _stage(table: Fields) -> Stage:
    bmodel_table.check_program(table)
    sides = []
    for side in ("inputs", "outputs"):
        sides.append(tuple(map(_tensor, _counted(table[side], side, MAX_TENSORS))))
        _check_unique([tensor.name for tensor in sides[-1]], side)
    return Stage(*sides)


def _signature(stage: Stage) -> object:
    return tuple(tuple(tensor.dtype for tensor in side) for side in (stage.inputs, stage.outputs))


def _tensor(table: Fields) -> Tensor:
    name, dtype = _text(table["name"]), table.get("dtype", 0)
    if dtype >= len(_ITEM_BYTES):
        raise MalformedError(f"tensor {name!r} has the unknown data type {dtype}")
    if not table.get("shapes") or "dims" not in table["shapes"][0]:
        raise MalformedError(f"tensor {name!r} has no shape")
    if len(table["shapes"][0]["dims"]) > MAX_RANK * 8:
        raise MalformedError(f"tensor {name!r} is over the limit of {MAX_RANK} dimensions")
    shape = tuple(numbers(table["shapes"][0], "dims", "Q"))
    if not all(0 < size < 2**31 for size in shape):
        raise MalformedError(f"tensor {name!r} has shape {shape}; sizes go from 1 to 2**31 - 1")
    tensor = Tensor(name, dtype, shape, table.get("scale", 1.0), table.get("zero_point", 0))
    if table.get("store_mode", 0) not in (0, 1, 2) or (
        table.get("store_mode") and _ITEM_BYTES[dtype] > 2
    ):
        raise MalformedError(f"tensor {name!r} has the store mode {table['store_mode']}")
    if tensor.quantized and not 0 < tensor.scale < math.inf:
        raise MalformedError(f"tensor {name!r} has the scale {tensor.scale}")
    if 0 < table.get("size", 0) < tensor.nbytes:
        raise MalformedError(f"tensor {name!r} of shape {shape} has only {table['size']} bytes")
    return tensor


def _counted(tables: list[Fields], what: str, limit: int) -> list[Fields]:
    if not 0 < len(tables) <= limit:
        raise MalformedError(f"it has {len(tables)} {what}; the limit is 1 to {limit}")
    return tables


def _check_unique(names: list[str], what: str) -> None:
    if len(set(names)) < len(names):
        raise MalformedError(f"two of its {what} have the same name")


def _text(raw: memoryview) -> str:
    if len(raw) > MAX_NAME_BYTES:
        raise MalformedError(f"a name is over the limit of {MAX_NAME_BYTES} bytes")
    try:
        text = str(raw, "utf-8")
    except UnicodeDecodeError:
        raise MalformedError(f"the name {bytes(raw[:40])!r} is not UTF-8") from None
    if "\0" in text:
        raise MalformedError(f"the name {text[:40]!r} holds a NUL")
    return text
