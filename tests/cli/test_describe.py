"""``fdhw inspect`` and ``fdhw devices``."""

from pathlib import Path

import numpy as np
import pytest

from fdhw import TensorInfo, testing
from tests.support import DATA, DIGITS


def test_inspect_a_bmodel(cli):
    assert cli("inspect", DIGITS / "digits.bmodel").stdout.splitlines()[2:8] == [
        "Network digits",
        "  input   image          float32  [?, 1, 8, 8]",
        "  output  probs_Softmax  float32  [?, 10]",
        "  stage 0: image [1, 1, 8, 8] -> probs_Softmax [1, 10]",
        "  stage 1: image [10, 1, 8, 8] -> probs_Softmax [10, 10]",
        "  static, 1 core, address mode basic",
    ]


def test_the_json_keys_are_the_field_names(cli):
    report = cli.json("inspect", DATA / "sophgo" / "int8_asym.bmodel")
    assert set(report) == {"format", "chip", "metadata", "networks"}
    assert (report["format"], report["chip"]) == ("bmodel", "BM1684X")
    network = report["networks"]["dense"]
    assert network["stages"] == [{"x": [2, 8]}]
    quantization = {"scale": pytest.approx(1 / 63.75), "zero_point": -64}
    assert network["inputs"] == [
        {"name": "x", "shape": [2, 8], "dtype": "int8", "quantization": quantization}
    ]


def test_inspect_shows_a_fluid_models_operators_and_parameters(cli):
    rows = [line.split() for line in cli("inspect", DIGITS / "fluid").stdout.splitlines()]
    assert ["conv2d", "2"] in rows
    assert ["fc_w", "float32", "[64,", "10]", "2.5", "KiB"] in rows
    with np.load(DIGITS / "weights.npz") as weights:
        nbytes = sum(array.nbytes for array in weights.values())
    assert cli.json("inspect", DIGITS / "fluid")["metadata"]["parameter_bytes"] == nbytes


def test_inspect_says_whether_paddle_mobile_runs_a_model_and_lists_every_obstacle(cli):
    assert "paddle-mobile can run this model." in cli("inspect", DIGITS / "fluid").stdout
    text = cli("inspect", DATA / "paddle_mobile/edge/topk_int64/combined").stdout
    obstacles = text.partition("paddle-mobile cannot run this model.\n")[2].splitlines()
    assert "int64" in obstacles[0]
    assert "top_k" in obstacles[1]


def test_inspect_onnx(cli):
    (network,) = cli.json("inspect", DIGITS / "digits.onnx")["networks"].values()
    assert network["inputs"][0]["shape"] == [-1, 1, 8, 8]


@pytest.mark.parametrize("content", [b"", b"not a model", None])
def test_inspect_what_is_not_a_model(cli, content):
    if content is not None:
        Path("m.bmodel").write_bytes(content)
    assert "m.bmodel" in cli.error("inspect", "m.bmodel")


def test_names_are_shown_as_plain_text(cli, echo):
    name = "[red]\x1b]0;title\x07\x9b2J\u202e\n{0}"
    model = echo(TensorInfo(name, (1, 1, 8, 8), "float32"))
    np.savez("reference.npz", y=np.load("digit.npy"))
    for command in (
        ["inspect", model],
        ["run", model, "digit.npy"],
        ["run", model, "digit.npy", "-o", "out.npz"],
        ["bench", model],
        ["compare", model, "reference.npz", "digit.npy"],
    ):
        assert r"[red]\x1b]0;title\x07\x9b2J\u202e\n{0}" in cli(*command).stdout
    assert cli.error("run", model, "digits.npy").rstrip().isprintable()
    assert cli.json("run", model, "digit.npy")["outputs"][0]["name"] == f"{name}_out"


def test_devices(cli):
    with testing.stub_sophgo(devices=2, chip="bm1688", memory=2**30):
        found, text = cli.json("devices"), cli("devices").stdout
    assert found[1] == {"kind": "sophgo", "index": 1, "name": "BM1688", "memory": 2**30}
    assert text.splitlines()[2].split() == ["sophgo", "1", "BM1688", "1.0", "GiB"]


def test_no_devices(cli, monkeypatch):
    monkeypatch.setattr("fdhw.devices", list)
    assert cli.json("devices") == []
    assert "fdhw doctor" in cli("devices").stdout
