"""``fdhw build``."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from fdhw import InputError, ModelError, Source
from fdhw.cli import flags
from fdhw.cli.array_files import check_destination
from fdhw.cli.command import Command, Report, note
from fdhw.cli.text import plain, shape_text, size_text, time_text
from fdhw.files import atomic_write
from fdhw.formats import onnx


@flags.with_flags("shapes", "fp16", "keep_fp32", "tf32", "workspace", "plugins")
@click.command(cls=Command)
@click.argument("model", metavar="MODEL.onnx")
@click.option("-o", "--output", metavar="MODEL.engine", help="Default: beside the model.")
def build(model: str, output: str | None, **options: Any) -> Report:
    """Build a TensorRT engine from an ONNX model. With TensorRT-RTX, this needs no GPU."""
    from fdhw.backends import tensorrt

    if output is None:
        output = str(Path(model).parent / f"{Path(model).stem}.engine")
    check_destination(output, [model])
    options["shapes"] = _with_default_batches(model, options["shapes"] or {}) or None
    builder = tensorrt.installation()
    start = time.perf_counter()
    with _progress(f"Building with {builder.name} {builder.version}") as progress:
        engine = tensorrt.build_engine(model, progress=progress, **flags.given(options))
    seconds = time.perf_counter() - start
    with atomic_write(output) as file:
        file.write(engine)
    return Report(
        {"path": output, "nbytes": len(engine), "seconds": seconds, "tensorrt": builder},
        [f"Wrote {output} ({size_text(len(engine))}) in {time_text(seconds)}"],
    )


def _with_default_batches(model: str, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``shapes``, and a batch of 1 for each other input whose batch size alone varies."""
    source = Source(model)
    if not source.head() or not onnx.recognizes(source.content()):
        raise ModelError(f"{model} is damaged, or is not an ONNX model")
    shapes = dict(shapes)
    file = onnx.read(source.content(), model)
    bounded = {*shapes, *(label for name in shapes for label in file.axis_names.get(name, ()))}
    bounded.discard("")
    for tensor in file.inputs:
        shape = tensor.shape or ()
        labels = file.axis_names.get(tensor.name, ("",) * len(shape))
        free = [axis for axis, size in enumerate(shape) if size < 0 and labels[axis] not in bounded]
        if tensor.name in shapes or not free:
            continue
        varies = f"input {tensor.name!r} has shape {shape_text(shape)}"
        if free != [0] or (-1 in shape[1:] and not labels[0]):
            raise InputError(
                f"{varies}: give its range with --shape {tensor.name}=MIN:OPT:MAX"
                + (labels[free[-1]] and f", or an axis's with --shape {labels[free[-1]]}=1:8:64")
            )
        if labels[0]:
            shapes[labels[0]] = (1, 1, 1)
            bounded.add(labels[0])
        else:
            shapes[tensor.name] = ((1, *shape[1:]),) * 3
        note(f"Warning: {varies} and no --shape, so the engine takes only a batch of 1.")
    return shapes


@contextmanager
def _progress(title: str) -> Iterator[Callable[[str, int, int], None]]:
    """Draw a bar on a terminal. A log gets a line for each tenth of the work instead."""
    from tqdm import tqdm

    style = "{percentage:3.0f}%|{bar:30}| {elapsed} {desc}"
    tenths_noted = -1

    def progress(phase: str, done: int, total: int) -> None:
        nonlocal tenths_noted
        share = min(done / max(total, 1), 1)
        if tenths_noted < 0:  # not sooner, so that a refusal is all that the user reads
            bar.write(title, file=sys.stderr)
        bar.set_description_str(plain(phase), refresh=False)
        bar.update(share - bar.n)
        if int(share * 10) > tenths_noted:
            tenths_noted = int(share * 10)
            if bar.disable:
                note(f"{share:4.0%} {phase}")

    with tqdm(total=1, bar_format=style, leave=False, disable=None, miniters=0) as bar:
        yield progress
