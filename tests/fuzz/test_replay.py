"""A recording of Sophgo's real runtime gives its numbers on the stub."""

import pytest

import fdhw
from fdhw import InputError, testing
from tests.fuzz.models import mix, mixer, mixer_inputs, same
from tests.support import DIGITS, digits_test_set, run_python


@pytest.mark.parametrize("option", ["float_io", "any_batch"])
def test_a_model_that_hides_its_launches_is_not_recorded(tpu, option):
    with fdhw.load(mixer(), **{option: True}) as model, pytest.raises(InputError, match=option):
        testing.Recording(model)


def test_converted_and_padded_launches_are_recorded_through_a_stub(tpu):
    inputs = mixer_inputs(7)
    floats = {**inputs, "q": inputs["q"].astype("float32") - 1}
    tpu.compute = mix
    with fdhw.load(mixer()) as real, testing.stub_sophgo() as front:
        front.compute = recording = testing.Recording(real)
        with fdhw.load(mixer(), float_io=True, any_batch=True) as model:
            model.infer(floats)
    tpu.compute = recording
    with fdhw.load(mixer(), float_io=True, any_batch=True) as model:
        assert len(recording) == 2 and same(model.infer(floats), mix(inputs))
        with pytest.raises(InputError, match="has not seen"):
            model.infer({**floats, "x": floats["x"] * 2})


@pytest.mark.simulator
def test_the_real_runtimes_results_replay(tmp_path):
    run_python(
        """
        import sys
        import fdhw
        from fdhw import testing
        from tests.support import DIGITS, digits_test_set

        path, images = DIGITS / "digits.bmodel", digits_test_set()["image"]
        with fdhw.load(path, simulator=True) as real, testing.stub_sophgo() as tpu:
            tpu.compute = recording = testing.Recording(real)
            with fdhw.load(path, any_batch=True) as model:
                model.infer(images[:3])
        recording.save(sys.argv[1])
        """,
        tmp_path / "digits.recording",
    )
    digits = digits_test_set()
    with testing.stub_sophgo() as tpu, fdhw.load(DIGITS / "digits.bmodel", any_batch=True) as model:
        tpu.compute = testing.Recording.load(tmp_path / "digits.recording")
        probs = model.infer(digits["image"][:3])["probs_Softmax"]
    assert probs == pytest.approx(digits["probs"][:3], abs=1e-5)
