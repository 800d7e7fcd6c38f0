"""Another package's driver: the one in the manual, published as installing it would."""

import importlib
import json
import re
import sys

import numpy as np
import pytest

import fdhw
from fdhw.cli import doctor, main
from fdhw.testing import BackendContract, Subject
from tests.support import ROOT

BACKEND = """

class Twice(fdhw.Backend):
    def __init__(self, source, *, device="abacus:0", cast=False):
        self.cast = cast
        x, y = (fdhw.TensorInfo(name, (-1, 3), "float32") for name in "xy")
        super().__init__(inputs=[x], outputs=[y], device=device, cast=cast)

    def on_infer(self, inputs, out):
        return [np.asarray(inputs[0]) * 2]

    def on_clone(self):
        return Twice(None, device=self.device, cast=self.cast)


class Absent(Abacus):
    @classmethod
    def discover(cls):
        raise fdhw.UnavailableError("libabsent.so was not found")
"""


@pytest.fixture
def abacus(tmp_path, monkeypatch):
    manual = (ROOT / "docs" / "backends.md").read_text().partition("## Writing a driver")[2]
    code = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    (tmp_path / "abacus.py").write_text(code + BACKEND)
    record = tmp_path / "abacus-2.5.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: abacus\nVersion: 2.5\n")
    entries = ["abacus = abacus:Abacus", "absent = abacus:Absent", "broken = no_such_module:Device"]
    (record / "entry_points.txt").write_text("\n".join(["[fdhw.drivers]", *entries]))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("abacus")
    yield module
    del sys.modules["abacus"]
    assert not module.BLOCKS


class TestItsBackend(BackendContract):
    test_exits_cleanly_without_close = None

    @pytest.fixture
    def subject(self, abacus):
        inputs = [np.full((2, 3), value, "f") for value in (1, 2)]
        samples = [({"x": x}, {"y": x * 2}) for x in inputs]
        return Subject(lambda **options: fdhw.load(b"", backend=abacus.Twice, **options), samples)


def test_its_arrays_do_all_that_others_do(abacus):
    with abacus.Abacus(1) as device, device.buffer("int16", 6) as buffer:
        array = buffer.view((3, 2))
        array.fill(7)
        array[0].copy_from(np.int16([1, 2]))
        array[1:].copy_from(array[:2])
        assert array.numpy().tolist() == [[1, 2], [1, 2], [7, 7]]


def test_its_devices_are_listed_and_serve_a_pool(abacus, caplog):
    found = [device for device in fdhw.devices() if device.kind == "abacus"]
    assert [(each.index, each.name) for each in found] == [(0, "Abacus"), (1, "Abacus")]
    assert "no_such_module" in caplog.text and "libabsent" not in caplog.text
    with fdhw.Pool(b"", backend=abacus.Twice, devices=found) as pool:
        assert "abacus:0, abacus:1" in repr(pool)
        assert pool.submit(np.ones((1, 3), "f")).result()["y"].tolist() == [[2, 2, 2]]


def test_its_backend_takes_a_built_in_device_by_name(abacus, stub_cuda):
    with abacus.Twice(b"", device="cuda:0") as model:
        assert isinstance(model.device, fdhw.cuda.Device)
        assert model.enqueue(np.ones((1, 3), "f"))["y"].numpy().tolist() == [[2, 2, 2]]
    assert model.device.closed


@pytest.mark.parametrize(
    ("device", "cause"),
    [("tpu:0", "no driver 'tpu'.*abacus"), (0, "a name such as"), ("cpu:x", "cpu")],
)
def test_a_device_that_means_nothing_is_refused(abacus, device, cause):
    with pytest.raises(fdhw.InputError, match=cause):
        abacus.Twice(b"", device=device)


def test_doctor_reports_it(abacus, monkeypatch, capsys):
    names = [name for name in doctor.probes() if name.endswith(" driver")]
    monkeypatch.setattr(doctor, "probes", lambda: names)
    main(["doctor", "--json"], standalone_mode=False)
    found = {each["name"]: each for each in json.loads(capsys.readouterr().out)["libraries"]}
    assert {name: each["status"] for name, each in found.items()} == {
        "abacus driver": "ok",
        "absent driver": "missing",
        "broken driver": "broken",
    }
    assert found["abacus driver"]["version"] == "2.5"
    assert "2 devices" in found["abacus driver"]["detail"]
