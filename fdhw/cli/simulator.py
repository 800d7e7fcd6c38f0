"""``fdhw simulator install``."""

from __future__ import annotations

import click

import fdhw
from fdhw.cli.command import Command, Report, note


@click.group()
def simulator() -> None:
    """Manage Sophgo's chip simulator."""


@simulator.command(cls=Command)
@click.option("--wheel", metavar="FILE", help="Use this copy of the wheel, and download nothing.")
def install(wheel: str | None) -> Report:
    """Install Sophgo's runtime and chip simulators in the cache.

    They come from Sophgo's tpu-mlir wheel, which pip downloads with your index settings.
    """
    from fdhw.sophgo import simulator

    state = "already installed" if simulator.installed() else "installed"
    path = simulator.install(wheel, progress=True)
    return Report(
        {"path": path, "version": simulator.VERSION, "chips": simulator.CHIPS},
        [f"Sophgo's simulator ({', '.join(simulator.CHIPS)}) is {state} in {path}"],
    )


def install_on_first_use(model: str | None = None) -> None:
    """Install the simulator for ``--simulator``, and say so."""
    from fdhw.sophgo import simulator

    if not simulator.installed():
        simulator.check_machine()
        if model is not None:
            fdhw.inspect(model)  # a damaged model is not worth a download
        note(f"Installing Sophgo's simulator in {simulator.root()}. This happens once.")
        simulator.install(progress=True)
