"""Dynamic networks, fused detectors and address modes, as the compiler makes them."""

import numpy as np
import pytest

import fdhw
from fdhw import InputError, ModelError
from fdhw.formats import bmodel
from tests.sophgo.cases import MODELS, bits, called, cases, path

SEQUENCE = {"q": (1,), "k": (1,)}


def heads(length, count=2):
    return [np.ones((1, length, count, 8), "f")] * 2


def test_without_dynamic_axes_the_error_names_the_option(tpu):
    with fdhw.load(path("dyn_shd")) as model, pytest.raises(InputError) as caught:
        model.infer(heads(2))
    assert "dynamic_axes={'q': (1,)}" in str(caught.value)
    assert "transpose" not in str(caught.value)


def test_dynamic_axes_says_exactly_what_varies(tpu):
    with fdhw.load(path("dyn_shd"), dynamic_axes=SEQUENCE) as model:
        assert [info.shape for info in model.inputs] == [(1, -1, 2, 8)] * 2
        assert model.infer(heads(3))["y_Softmax"].shape == (1, 3, 2, 8)
        for wrong in (heads(3, 1), heads(9)):
            with pytest.raises(InputError):
                model.infer(wrong)
    with fdhw.load(path("dyn_pre_packed"), dynamic_axes={"x_raw": (1, 2)}) as model:
        with pytest.raises(InputError, match="only the axes"):
            model.infer(np.zeros((1, 8, 8, 1), "uint8"))


@pytest.mark.parametrize(
    ("name", "axes", "words"),
    [
        ("dyn_shd", {"z": 1}, "'z'"),
        ("dyn_shd", {"q": 4}, "axis"),
        ("dyn_shd", [1], "dict"),
        ("conv_f32", {"x": 2}, "dynamic"),
    ],
)
def test_dynamic_axes_that_make_no_sense(tpu, name, axes, words):
    with pytest.raises(InputError, match=words):
        fdhw.load(path(name), dynamic_axes=axes)


def test_a_large_enough_device_out_is_bound_directly(tpu):
    tpu.compute = lambda inputs: 2 * inputs["q"]
    with fdhw.load(path("dyn_shd"), dynamic_axes=SEQUENCE) as model:
        inputs, out = map(model.device.upload, heads(3)), model.device.empty((1, 8, 2, 8), "f")
        inputs = list(inputs)
        tpu.calls.clear()
        result = model.enqueue(inputs, out=out)["y_Softmax"]
        assert not called(tpu, "memcpy", "malloc")
        assert result.ptr == out.ptr
        np.testing.assert_array_equal(result.numpy(), 2 * heads(3)[0])


@pytest.mark.simulator
def test_a_detector_fills_the_start_of_the_largest_buffer():
    name = "post_yolov8"
    with fdhw.load(path(name), simulator=True) as model:
        ((output, largest),) = model.stage_outputs[0].items()
        assert model.outputs[0].shape == (1, 1, -1, 7)
        on_host, on_device = np.empty(largest, "f"), model.device.empty(largest, "f")
        for case in cases(name)[:1]:
            results = model.infer(case.inputs, out=on_host)
            assert bits(results) == bits(case.outputs)
            assert np.shares_memory(results[output], on_host)
            results = model.enqueue(case.inputs, out=on_device)
            assert bits(results) == bits(case.outputs)
            assert results[output].ptr == on_device.ptr


def test_a_model_and_inspect_tell_how_it_was_compiled(tpu):
    for name, facts in (
        ("conv_2core_bm1688", ("io_tag", 2, False)),
        ("addr_io_tag_fuse", ("io_tag_fuse", 1, False)),
        ("dyn_seq", ("basic", 1, True)),
    ):
        (network,) = fdhw.inspect(path(name)).networks.values()
        assert (network.address_mode, network.cores, network.dynamic) == facts
        with fdhw.load(path(name)) as model:
            assert (model.address_mode, len(model.cores), model.dynamic) == facts
            assert model.stage_outputs == network.stage_outputs
    assert network.stage_outputs[0]["hidden_MatMul"] == (1, 8, 16)


def test_an_unknown_address_mode_is_refused(monkeypatch):
    monkeypatch.setattr(bmodel, "ADDRESS_MODES", bmodel.ADDRESS_MODES[:5])
    with pytest.raises(ModelError, match="address mode"):
        fdhw.inspect(path("addr_in_reuse"))


def test_a_cvimodel_is_refused_by_name():
    with pytest.raises(ModelError, match="cvimodel") as caught:
        fdhw.load((MODELS / "conv_cv181x.cvimodel").read_bytes())
    assert "damaged" not in str(caught.value)
