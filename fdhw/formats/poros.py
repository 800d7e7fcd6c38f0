"""The ``.poros`` file: a compiled torch model, with what is needed to compile it again.

It is an uncompressed zip. ``poros.json`` comes first, and docs/poros.md lists the rest.
"""

from __future__ import annotations

import base64
import json
import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fdhw.errors import ModelError
from fdhw.files import atomic_write
from fdhw.formats import zips
from fdhw.host import HostArray
from fdhw.info import ModelInfo, NetworkInfo, TensorInfo
from fdhw.shapes import as_shape
from fdhw.sources import Source

VERSION = 1

_MANIFEST, _MODULE, _ENGINE = "poros.json", "module", "engine"


@dataclass(frozen=True)
class Contents:
    """What a file holds. ``settings`` is the backend's own, and is any JSON object."""

    module: bytes
    engine: bytes | None
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    prewarm: Sequence[Sequence[HostArray]]
    settings: dict[str, Any]
    metadata: dict[str, Any]


def recognizes(source: Source) -> bool:
    """Tell whether ``source`` begins as a ``.poros`` file does."""
    return zips.first_name(source) == _MANIFEST


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    """Write a file, which appears whole or not at all."""
    manifest = {
        "version": VERSION,
        "inputs": [_tensor_to_json(info) for info in contents.inputs],
        "outputs": [_tensor_to_json(info) for info in contents.outputs],
        "prewarm": [[array.shape for array in arrays] for arrays in contents.prewarm],
        "settings": contents.settings,
        "metadata": {name: _value_to_json(value) for name, value in contents.metadata.items()},
    }
    entries = {_MANIFEST: json.dumps(manifest, indent=1).encode(), _MODULE: contents.module}
    if contents.engine is not None:
        entries[_ENGINE] = contents.engine
    for number, arrays in enumerate(contents.prewarm):
        for place, array in enumerate(arrays):
            entries[f"prewarm/{number}/{place}"] = array.tobytes()
    with atomic_write(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, data in entries.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # with no date, so that saves compare


def read(source: Source) -> Contents:
    """Return everything in a file, checked against its checksums."""
    with zips.opened(source) as archive:
        manifest = _manifest(archive, source)
        network = _network(manifest)
        prewarm = [
            [
                _array(archive.read(f"prewarm/{number}/{place}"), stage[info.name], info)
                for place, info in enumerate(network.inputs)
            ]
            for number, stage in enumerate(network.stages)
        ]
        return Contents(
            archive.read(_MODULE),
            archive.read(_ENGINE) if _ENGINE in archive.namelist() else None,
            network.inputs,
            network.outputs,
            prewarm,
            dict(manifest["settings"]),
            _metadata(manifest),
        )


def describe(source: Source) -> ModelInfo:
    """Answer ``fdhw.inspect``. Each prewarm set is a stage."""
    with zips.opened(source) as archive:
        manifest = _manifest(archive, source)
        return ModelInfo("poros", {"forward": _network(manifest)}, metadata=_metadata(manifest))


def _manifest(archive: zipfile.ZipFile, source: Source) -> Any:
    manifest = json.loads(zips.read_text(archive, _MANIFEST))
    if manifest["version"] != VERSION:
        raise ModelError(
            f"{source} is a .poros file of version {manifest['version']!r}, but this fdhw reads "
            f"version {VERSION}: upgrade fdhw, or compile the model again"
        )
    return manifest


def _network(manifest: Any) -> NetworkInfo:
    inputs = tuple(TensorInfo(**tensor) for tensor in manifest["inputs"])
    outputs = tuple(TensorInfo(**tensor) for tensor in manifest["outputs"])
    stages = tuple(
        {info.name: as_shape(shape) for info, shape in zip(inputs, shapes, strict=True)}
        for shapes in manifest["prewarm"]
    )
    return NetworkInfo(inputs, outputs, stages)


def _array(data: bytes, shape: Sequence[int], info: TensorInfo) -> HostArray:
    if info.dtype is None:
        raise ValueError(f"input {info.name!r} has no dtype")
    return np.frombuffer(data, info.dtype).reshape(shape).copy()


def _tensor_to_json(info: TensorInfo) -> dict[str, Any]:
    dtype = None if info.dtype is None else info.dtype.name
    return {"name": info.name, "shape": info.shape, "dtype": dtype}


def _value_to_json(value: Any) -> dict[str, Any]:
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    return {"value": value}


def _metadata(manifest: Any) -> dict[str, Any]:
    return {
        name: base64.b64decode(entry["base64"]) if "base64" in entry else entry["value"]
        for name, entry in manifest["metadata"].items()
    }
