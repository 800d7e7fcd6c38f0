"""Look for each library that fdhw can use. ``fdhw doctor`` runs each probe in its own process."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Literal

import fdhw
from fdhw import UnavailableError
from fdhw.cli.text import counted

Status = Literal["ok", "missing", "broken"]


@dataclasses.dataclass(frozen=True)
class Finding:
    """One library's state. ``detail`` says what it found, or what to do."""

    name: str
    status: Status
    version: str | None = None
    path: str | None = None
    detail: str | None = None


def _sophgo(name: str) -> Finding:
    from fdhw.sophgo import loader

    try:
        library = loader.load_library()
    except UnavailableError as error:
        was_there = os.environ.get("FDHW_SOPHGO_DIR") or loader.SDK_FOLDER.exists()
        return Finding(name, "broken" if was_there else "missing", detail=str(error))
    found = _devices(fdhw.sophgo.devices())
    return Finding(name, "ok", loader.sdk_version(library), str(library.path), found)


def _simulator(name: str) -> Finding:
    from fdhw.sophgo import loader, simulator

    try:
        for chip in simulator.CHIPS:
            simulator.folder(chip)
    except UnavailableError as error:
        return Finding(
            name, "broken" if simulator.root().exists() else "missing", detail=str(error)
        )
    loader.load_library(simulator.CHIPS[0])
    chips = f"Simulates {', '.join(simulator.CHIPS)}."
    return Finding(name, "ok", simulator.VERSION, str(simulator.root()), chips)


def _cuda(name: str) -> Finding:
    from fdhw.cuda import runtime

    try:
        cudart = runtime.load()
    except UnavailableError as error:
        status: Status = "broken" if os.environ.get("FDHW_CUDART") else "missing"
        return Finding(name, status, detail=str(error))
    version, path = cudart.get("cudaRuntimeGetVersion", "int"), str(cudart.library.path)
    try:
        cudart.count()
        found = _devices(fdhw.cuda.devices())
    except UnavailableError as error:
        found = str(error).replace(path, "It")
    return Finding(name, "ok", f"{version // 1000}.{version % 1000 // 10}", path, found)


def _tensorrt(name: str) -> Finding:
    from fdhw.backends import tensorrt

    try:
        found = tensorrt.installation()
    except UnavailableError as error:
        if any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
            raise
        return Finding(name, "missing", detail=str(error))
    return Finding(name, "ok", found.version, _folder_of(found.name))


def _paddle_mobile(name: str) -> Finding:
    from fdhw.paddle_mobile import library

    try:
        path = library.find_library().path
    except UnavailableError as error:
        status: Status = "broken" if os.environ.get(library.VARIABLE) else "missing"
        return Finding(name, status, detail=str(error))
    return Finding(name, "ok", path=str(path), detail="It does not report its version.")


def _package(module: str, advice: str, name: str) -> Finding:
    if importlib.util.find_spec(module) is None:
        return Finding(name, "missing", detail=advice)
    version = importlib.import_module(module).__version__
    return Finding(name, "ok", str(version), _folder_of(module))


def _folder_of(module: str) -> str:
    return os.path.dirname(sys.modules[module].__file__ or "")


def _devices(found: list[fdhw.DeviceInfo]) -> str:
    if not found:
        return "It finds no device."
    return f"It finds {counted(len(found), 'device')}: {', '.join(each.name for each in found)}."


PROBES: dict[str, Callable[[str], Finding]] = {
    "Sophgo runtime": _sophgo,
    "Sophgo simulator": _simulator,
    "CUDA runtime": _cuda,
    "TensorRT": _tensorrt,
    "paddle-mobile": _paddle_mobile,
    "onnx": partial(
        _package, "onnx", "TensorRT's fp16 and Poros's engines need it: run 'pip install onnx'."
    ),
    "torch": partial(
        _package, "torch", "The Poros backend needs it: install fdhw's 'torch' extra."
    ),
    "onnxruntime": partial(
        _package,
        "onnxruntime",
        "An ONNX reference in 'fdhw compare' needs it: run 'pip install onnxruntime'.",
    ),
}


def main() -> None:
    """Print, as JSON, the finding of the probe that the first argument names."""
    name = sys.argv[1]
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # the library may print
        try:
            finding = PROBES[name](name)
        except Exception as error:  # importing a broken package can raise anything
            finding = Finding(name, "broken", detail=str(error) or type(error).__name__)
        json.dump(dataclasses.asdict(finding), answer)
