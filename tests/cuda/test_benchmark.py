"""The benchmark's own code, so that it does not first run where a GPU is paid for."""

import os
import runpy
import subprocess
import sys
from unittest.mock import MagicMock

import pytest

from tests.support import ROOT

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return runpy.run_path(str(BENCHMARKS / "cuda_transfers.py"))


def test_every_contender_runs_on_the_stub(benchmark_module, stub_cuda, capsys):
    peers = {name: MagicMock(__version__="0") for name in ("torch", "cupy")}
    benchmark_module["compare"](peers, [2**20], rounds=1)
    report = capsys.readouterr().out
    for line in "fdhw  ", "torch  ", "cupy  ", "cudaMemcpy", "limit", "us slower":
        assert report.count(f"  {line}") == 2


@pytest.mark.parametrize(
    ("direction", "nbytes", "ours", "met"),
    [
        ("upload", 2**24, 28, True),
        ("upload", 2**24, 29, False),
        ("download", 2**24, 33, True),
        ("download", 4096, 109, True),
        ("download", 4096, 111, False),
    ],
)
def test_targets_are_judged_against_the_faster_peer(benchmark_module, direction, nbytes, ours, met):
    seconds = {"fdhw": ours * 1e-6, "torch": 500e-6, "cupy": 100e-6}
    assert benchmark_module["meets_targets"](direction, nbytes, seconds) is met


def test_the_gpu_script_fails_with_no_gpu():
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    script = BENCHMARKS / "run_on_gpu.sh"
    process = subprocess.run([script], env=environment, capture_output=True, text=True)
    assert process.returncode == 1 and "no usable GPU" in process.stderr
