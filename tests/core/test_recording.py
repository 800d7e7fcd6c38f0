import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fdhw import InputError, ModelError
from fdhw.testing import strategies
from fdhw.testing.layouts import LAYOUTS
from fdhw.testing.recording import Recording
from tests.core.fakes import Arithmetic, FakeArithmetic, arithmetic_sample
from tests.core.references import FEWER
from tests.support import DATA

SAMPLE = DATA / "recordings" / "v1.recording"
INPUTS, OUTPUTS = arithmetic_sample(2)
TENSORS = st.dictionaries(
    st.text(max_size=4),
    strategies.arrays(shape=strategies.shapes(min_side=0), clean=True),
    max_size=2,
)


def bits(arrays):
    return {name: (a.dtype.name, a.shape, a.tobytes()) for name, a in arrays.items()}


def check_sample(recording):
    outputs = recording({"x": np.array([[1, 2]], np.float32), "ids": np.array(7, np.int32)})
    assert len(recording) == 1 and list(outputs) == ["y"]
    assert (outputs["y"].dtype.name, outputs["y"].tolist()) == ("bfloat16", [0.5, -3.0])


def test_a_version_1_file_opens_and_is_written_back_unchanged(tmp_path):
    recording = Recording.load(SAMPLE)
    check_sample(recording)
    recording.save(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == SAMPLE.read_bytes()


@FEWER
@given(TENSORS, TENSORS)
def test_any_call_survives_a_file(tmp_path, inputs, outputs):
    recording = Recording()
    recording.add(inputs, outputs)
    recording.save(tmp_path / "file")
    assert bits(Recording.load(tmp_path / "file")(inputs)) == bits(outputs)


def test_a_call_is_kept_as_the_model_saw_it():
    with FakeArithmetic(cast=True) as model:
        recording = Recording(model)
        x, q, half = INPUTS.values()
        given_inputs = [x.astype(">f8"), model.device.upload(q), LAYOUTS["reversed"](half)]
        for outputs in (recording.capture(given_inputs), recording(INPUTS)):
            assert bits(outputs) == bits(OUTPUTS)
            outputs["sum"].fill(0)
    assert len(recording) == 1 and bits(recording(INPUTS)) == bits(OUTPUTS)


def test_an_unseen_input_is_run_while_the_model_is_open_and_explained_after():
    with Arithmetic() as model:
        recording = Recording(model)
        assert recording and bits(recording(INPUTS)) == bits(OUTPUTS)
    nudged = INPUTS["x"].copy()
    nudged[0, 0] = np.nextafter(nudged[0, 0], np.float32(9))
    with pytest.raises(InputError, match=r"not seen .* differs in 1 of the 6 elements of 'x'$"):
        recording({**INPUTS, "x": nudged})
    with pytest.raises(InputError, match=r"'x' float32 \(3, 2\): it has .*'x' float32 \(2, 3\)"):
        recording({**INPUTS, "x": INPUTS["x"].reshape(3, 2)})


def test_misuse_is_explained():
    with pytest.raises(InputError, match=r"Recording\.load"):
        Recording(SAMPLE)
    with pytest.raises(InputError, match="no model"):
        Recording().capture(INPUTS)
    with pytest.raises(InputError, match="dict of arrays"):
        Recording().add(INPUTS["x"], OUTPUTS)
    with pytest.raises(ModelError, match="no recording"):
        Recording.load(SAMPLE.parent)


def test_a_file_cut_or_changed_anywhere_is_refused_or_still_right(tmp_path):
    path, data = tmp_path / "damaged", SAMPLE.read_bytes()
    for place in range(len(data)):
        path.write_bytes(data[:place])
        with pytest.raises(ModelError, match="damaged"):
            Recording.load(path)
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x81]) + data[place + 1 :])
        try:
            recording = Recording.load(path)
        except ModelError as error:
            assert "is damaged" in str(error)
        else:
            check_sample(recording)


@pytest.mark.parametrize(
    ("header", "tensor", "cause"),
    [
        ({"version": 2}, {}, "version 2 .* upgrade"),
        ({"format": "other"}, {}, "another format"),
        ({"calls": [None]}, {}, "damaged"),
        ({}, {"dtype": "object"}, "object is not a dtype"),
        ({}, {"shape": [2**40]}, "4 bytes are not"),
        ({}, {"name": 3}, "by name"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, header, tensor, cause):
    with zipfile.ZipFile(SAMPLE) as sample, zipfile.ZipFile(tmp_path / "edited", "w") as edited:
        members = {name: sample.read(name) for name in sample.namelist()}
        index = json.loads(members["recording.json"])
        index["calls"][0]["outputs"][0].update(tensor)
        members["recording.json"] = json.dumps(index | header)
        for name, data in members.items():
            edited.writestr(name, data)
    with pytest.raises(ModelError, match=cause):
        Recording.load(tmp_path / "edited")
