"""What ``infer`` adds to the bare shim calls, on the paddle-mobile stub."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from harness import judge, machine, race, show

import fdhw
from fdhw import testing
from fdhw.formats import fluid_files, fluid_writer
from fdhw.paddle_mobile.model import PreparedModel
from fdhw.paddle_mobile.options import LoadOptions

ROOT = Path(__file__).resolve().parent.parent
MODELS = {
    "digits: one input, one output": ROOT / "examples/digits/fluid",
    "twoio: two inputs, two outputs": ROOT / "tests/data/paddle_mobile/twoio/combined",
    "a MobileNet v3 block, rewritten": ROOT / "tests/data/paddle_mobile/real/p2_mobilenet_v3_block",
    "an SSD that finds no boxes": ROOT / "tests/data/paddle_mobile/real/p1_ssd",
}


def as_loaded(folder: Path) -> tuple[bytes, bytes]:
    """Return the program and the parameters that fdhw gives the library."""
    model = fluid_files.read_model(fdhw.Source(folder))
    variant = PreparedModel(model, LoadOptions(), "cpu", str(folder)).general
    if variant is None or variant.values is None:
        return model.program_data, model.parameter_data
    program = variant.checked.program
    weights = fluid_writer.parameter_bytes(program.parameters, variant.values)
    return fluid_writer.program_bytes(program), weights


@contextmanager
def bare_calls(
    library: Any, folder: Path, inputs: dict[str, Any], outputs: dict[str, Any]
) -> Iterator[dict[str, Callable[[], None]]]:
    """Give the two ways to run through the shim alone, with every argument made in advance."""
    lib, ffi = library.lib, library.ffi

    def arguments(name: str, array: Any) -> tuple[Any, ...]:
        dims = ffi.new("int64_t[]", array.shape)
        return net, name.encode(), ffi.from_buffer("float[]", array), dims, array.ndim

    def check(status: int) -> None:
        if status:
            raise RuntimeError(ffi.string(lib.pm_last_error()))

    made = ffi.new("pm_net **")
    check(lib.pm_create(library.handle, lib.PM_CPU, made))
    net = made[0]
    feed, predict, fetch = lib.pm_feed, lib.pm_predict, lib.pm_fetch
    feeds = [arguments(*each) for each in inputs.items()]
    fetches = [arguments(*each) for each in outputs.items() if each[1].size]
    rows = ffi.new("int64_t *")
    counts = [(net, name.encode(), rows) for name, array in outputs.items() if not array.size]
    _, names, data, dims, ranks = zip(*feeds, *fetches, strict=True)
    texts = [ffi.new("char[]", name) for name in names]
    tensors = ffi.new("pm_tensor[]", list(zip(texts, dims, ranks, strict=True)))
    infer = lib.pm_infer
    together = (net, tensors, ffi.new("float *[]", data), len(feeds), len(fetches))

    def step_at_once() -> None:
        if status := infer(*together):
            check(status)

    def step() -> None:
        status = 0
        for each in feeds:
            status |= feed(*each)
        status |= predict(net)
        for each in fetches:
            status |= fetch(*each)
        for each in counts:
            status |= lib.pm_count_rows(*each)
        if status:
            check(status)

    try:
        options = ffi.new("pm_load_options *", {"batch_size": 1, "lod_mode": True})
        code, weights = as_loaded(folder)
        check(lib.pm_load_memory(net, code, len(code), weights, len(weights), options))
        yield {"bare shim calls": step, "bare pm_infer": step_at_once}
    finally:
        lib.pm_destroy(net)


def measure(title: str, folder: Path) -> bool:
    with testing.stub_paddle_mobile(log=False) as stub, fdhw.load(folder) as model:
        inputs = {i.name: np.ones((1, *(i.shape or ())[1:]), np.float32) for i in model.inputs}
        out = model.infer(inputs)
        with bare_calls(stub.library, folder, inputs, out) as bare:
            contenders = {
                **bare,
                "infer": lambda: model.infer(inputs),
                "infer(out=)": lambda: model.infer(inputs, out=out),
            }
            seconds = race(contenders, calls=1000)
    show(title, seconds)
    added = (seconds["infer"] - seconds["bare shim calls"]) * 1e6
    return judge("microseconds that infer adds", added, at_most=10)


if __name__ == "__main__":
    print(machine())
    met = [measure(title, folder) for title, folder in MODELS.items()]
    sys.exit(not all(met))
