"""How long ``import fdhw`` takes beside ``import numpy``, each in a fresh interpreter."""

from __future__ import annotations

import compileall
import statistics
import subprocess
import sys

from harness import judge, machine, show

import fdhw


def import_seconds(module: str) -> float:
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def main() -> int:
    print(machine())
    # As pip does on installing; numpy has its bytecode too.
    compileall.compile_dir(fdhw.__path__[0], quiet=1)
    pairs = [(import_seconds("fdhw"), import_seconds("numpy")) for _ in range(32)][1:]
    ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
    show("Import", {"fdhw, numpy included": ours, "numpy": theirs})
    return 0 if judge("fdhw / numpy", ours / theirs, at_most=1.5) else 1


if __name__ == "__main__":
    sys.exit(main())
