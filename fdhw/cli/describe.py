"""``fdhw inspect`` and ``fdhw devices``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import fdhw
from fdhw.cli.command import Command, Report
from fdhw.cli.simulator import install_on_first_use
from fdhw.cli.text import shape_text, size_text, table

_LONGEST_VALUE = 200


@click.command(cls=Command)
@click.argument("model")
def inspect(model: str) -> Report:
    """Show a model's inputs, outputs and metadata. No code from the file runs."""
    info = fdhw.inspect(model)
    lines = [f"{model}: {info.format}" + (f" for {info.chip}" if info.chip else "")]
    for name, network in info.networks.items():
        lines += ["", f"Network {name}", *_network(network)]
    metadata = dict(info.metadata)
    if info.format == "fluid":
        lines += _fluid_contents(metadata)
    if metadata := {key: value for key, value in metadata.items() if value is not None}:
        lines += ["", "Metadata"]
        lines += table([(key, _shortened(value)) for key, value in metadata.items()], 2)
    return Report(info, lines)


@click.command(cls=Command)
@click.option("--simulator", is_flag=True, help="List Sophgo's simulator in place of its cards.")
def devices(simulator: bool) -> Report:
    """List this machine's accelerators."""
    if simulator:
        install_on_first_use()
        found = fdhw.sophgo.devices(simulator="bm1684x") + fdhw.cuda.devices()
    else:
        found = fdhw.devices()
    if not found:
        return Report(found, ["No accelerators were found. 'fdhw doctor' shows what is missing."])
    rows = [
        (each.kind, each.index, each.name, "-" if each.memory is None else size_text(each.memory))
        for each in found
    ]
    return Report(found, table([("kind", "index", "name", "memory"), *rows]))


def _network(network: fdhw.NetworkInfo) -> Iterator[str]:
    rows = [
        (
            role,
            tensor.name,
            "any dtype" if tensor.dtype is None else tensor.dtype,
            shape_text(tensor.shape),
            _quantization(tensor.quantization),
        )
        for role, tensors in (("input", network.inputs), ("output", network.outputs))
        for tensor in tensors
    ]
    yield from table(rows, 2)
    for number, stage in enumerate(network.stages):
        shapes = ", ".join(f"{name} {shape_text(shape)}" for name, shape in stage.items())
        yield f"  stage {number}: {shapes}"


def _fluid_contents(metadata: dict[str, Any]) -> Iterator[str]:
    """Take what is particular to Fluid out of ``metadata``, and list it."""
    operators, parameters = metadata.pop("operators"), metadata.pop("parameters")
    yield from ("", f"Operators ({sum(operators.values())})", *table(operators.items(), 2))
    rows = [
        (name, each["dtype"], shape_text(each["shape"]), size_text(each["bytes"]))
        for name, each in parameters.items()
    ]
    total = size_text(metadata.pop("parameter_bytes"))
    yield from ("", f"Parameters ({len(rows)}, {total})", *table(rows, 2))
    if rewrites := metadata.pop("rewrites"):
        yield from ("", "Rewrites", *table(rewrites.items(), 2))
    yield from ("", f"paddle-mobile {'can' if metadata.pop('runs') else 'cannot'} run this model.")
    yield from (f"  {obstacle}" for obstacle in metadata.pop("obstacles"))


def _quantization(quantization: fdhw.Quantization | None) -> str:
    if quantization is None:
        return ""
    return f"scale {quantization.scale:.6g}, zero point {quantization.zero_point}"


def _shortened(value: object) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}... (see --json)"
