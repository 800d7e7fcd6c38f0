"""``fdhw run``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import click
import numpy as np

from fdhw import TensorInfo
from fdhw.cli import flags, inputs
from fdhw.cli.array_files import check_destination, widened, write_npz
from fdhw.cli.command import Command, Report
from fdhw.cli.models import open_model
from fdhw.cli.text import counted, shape_text, table
from fdhw.host import HostArray
from fdhw.shapes import Shape

_MOST_VALUES_SHOWN = 100


@flags.with_flags()
@click.command(cls=Command, params=[flags.INPUT_SHAPE], help=f"Run a model once.\n\n{inputs.HELP}")
@click.argument("model")
@click.argument("arguments", metavar="INPUT...", nargs=-1)
@click.option("-o", "--output", metavar="OUT.npz", help="Save the outputs instead of showing them.")
def run(
    model: str,
    arguments: tuple[str, ...],
    output: str | None,
    input_shapes: Mapping[str, Shape] | None,
    **options: Any,
) -> Report:
    if output is not None:
        check_destination(output, [model, *inputs.files_in(arguments)])
    with open_model(model, flags.given(options)) as loaded:
        results = loaded.infer(inputs.read_inputs(loaded, arguments, input_shapes))
        summaries = [_summary(tensor, results[tensor.name]) for tensor in loaded.outputs]

    if output is None:
        data = [summary | {"values": widened(results[summary["name"]])} for summary in summaries]
        return Report({"outputs": data}, [line for each in data for line in _shown(each)][:-1])
    write_npz(output, results)
    rows = [
        (name, widened(array).dtype, shape_text(array.shape)) for name, array in results.items()
    ]
    return Report(
        {"outputs": summaries, "path": output},
        [f"Wrote {counted(len(results), 'output')} to {output}", *table(rows, indent=2)],
    )


def _summary(tensor: TensorInfo, result: HostArray) -> dict[str, Any]:
    values = widened(result)
    finite = values[np.isfinite(values)]
    summary = {
        "name": tensor.name,
        "shape": result.shape,
        "dtype": result.dtype,
        "quantization": tensor.quantization,
        "not_finite": values.size - finite.size,
    }
    if finite.size == 0 or finite.dtype.kind == "c":
        return summary | dict.fromkeys(("min", "max", "mean"))
    with np.errstate(over="ignore"):
        mean = finite.mean(dtype=np.float64)
    return summary | {"min": finite.min().item(), "max": finite.max().item(), "mean": mean}


def _shown(output: Mapping[str, Any]) -> Iterator[str]:
    yield f"{output['name']}  {output['dtype']}  {shape_text(output['shape'])}"
    facts = [
        f"{key} {output[key]:.6g}" for key in ("min", "max", "mean") if output[key] is not None
    ]
    if output["not_finite"]:
        facts.append(f"{output['not_finite']:,} NaN or infinite")
    if (quantization := output["quantization"]) is not None:
        facts.append(f"scale {quantization.scale:.6g}  zero point {quantization.zero_point}")
    if facts:
        yield "  " + "  ".join(facts)
    values = np.array2string(
        output["values"],
        max_line_width=98,
        precision=4,
        suppress_small=max(abs(output["min"] or 0), abs(output["max"] or 0)) >= 0.1,
        threshold=_MOST_VALUES_SHOWN,
        edgeitems=3 if len(output["shape"]) <= 2 else 2,
        floatmode="maxprec_equal",
    )
    lines = [f"  {line}" for line in values.splitlines() if line]
    yield from lines if len(lines) <= 12 else [*lines[:5], "   ...", *lines[-5:]]
    yield ""
