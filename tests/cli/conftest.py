import json
import os
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from fdhw.cli import main
from tests.support import digits_test_set


class Cli:
    """Runs the command in this process, where stubs apply, or as a user does."""

    def __call__(self, *arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def json(self, *arguments, status=0):
        text = self(*arguments, "--json", status=status).stdout
        return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))

    def error(self, *arguments):
        result = self(*arguments, status=1)
        assert result.stdout == ""
        assert result.stderr.startswith("Error: ")
        return result.stderr

    def process(self, *arguments, env=None, **options):
        command = [sys.executable, "-m", "fdhw", *map(str, arguments)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return subprocess.run(command, env=os.environ | (env or {}), timeout=120, **options)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """The command, in an empty folder that holds ``digit.npy`` and ``digits.npy``."""
    monkeypatch.chdir(tmp_path)
    images = digits_test_set()["image"]
    np.save("digit.npy", images[:1])
    np.save("digits.npy", images[:10])
    return Cli()


@pytest.fixture
def echo(tmp_path, stub_sophgo):
    """Make a model on the stub that gives each input NAME back as NAME_out."""
    from fdhw import TensorInfo, testing

    stub_sophgo.compute = lambda inputs: {f"{name}_out": array for name, array in inputs.items()}

    def make(*inputs, file="echo.bmodel", **options):
        outputs = [TensorInfo(f"{i.name}_out", i.shape, i.dtype, i.quantization) for i in inputs]
        (tmp_path / file).write_bytes(testing.bmodel(inputs, outputs, **options))
        return tmp_path / file

    return make
