import numpy as np
import pytest

import fdhw
from fdhw import Quantization, TensorInfo, dtypes, testing
from tests.stubs.raw import tiny_model

X, Y = TensorInfo("x", (1, 4), "float32"), TensorInfo("y", (2,), "int32")


@pytest.mark.parametrize("code", range(9))
@pytest.mark.parametrize("shape", [(), (3,), (1, 2, 1, 2, 1, 2, 1, 2)])
def test_tensors_come_back_as_they_were_given(stub_sophgo, code, shape):
    dtype = dtypes.SOPHGO.to_numpy(code)
    inputs, outputs = (TensorInfo("größe", shape, dtype), X), (TensorInfo("y", shape, dtype),)
    stub_sophgo.compute = lambda given: given["größe"]
    with fdhw.load(testing.bmodel(inputs, outputs)) as model:
        assert (model.inputs, model.outputs) == (inputs, outputs)
        assert model([np.full(shape, 3, dtype), np.ones((1, 4), "f4")])["y"].sum() == 3 * np.prod(
            shape
        )


def test_quantization_means_the_same_on_both_sides():
    x, y = (TensorInfo(name, (4,), "int8", Quantization(0.25, -3)) for name in "xy")
    network = fdhw.inspect(testing.bmodel([x], [y])).networks["main"]
    assert (network.inputs, network.outputs) == ((x,), (y,))


def test_stages_networks_and_chip():
    extra = {"inputs": [X], "outputs": [Y], "stages": [{}, {"x": (5, 4)}]}
    model = tiny_model((-1, 4), name="a", stages=[1, 8], networks={"b": extra}, chip="bm1688")
    info = fdhw.inspect(model)
    assert info.chip == "BM1688"
    assert {name: network.stages for name, network in info.networks.items()} == {
        "a": ({"x": (1, 4)}, {"x": (8, 4)}),
        "b": ({"x": (1, 4)}, {"x": (5, 4)}),
    }


def test_networks_can_stand_alone():
    model = testing.bmodel(networks={f"layer_{n}": ([X], [Y]) for n in range(100)})
    assert list(fdhw.inspect(model).networks) == [f"layer_{n}" for n in range(100)]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "lists of TensorInfo"),
        (X, {}, "lists of TensorInfo"),
        ([X, X], {}, "same name"),
        ([TensorInfo("x", (-1, 4), "f4")], {}, "stages="),
        ([TensorInfo("x", (4,))], {}, "dtype"),
        ([TensorInfo("x", (4,), "f8")], {}, "float64"),
        ([TensorInfo("x", (0,), "f4")], {}, "at least 1"),
        ([TensorInfo("x", (2**64,), "u1")], {}, "at most 2147483647"),
        ([TensorInfo("x", (1,) * 9, "f4")], {}, "8 dimensions"),
        ([TensorInfo("x", (4,), "f4", Quantization(2))], {}, "only integers"),
        ([TensorInfo("x", (4,), "i1", Quantization(1e-60))], {}, "float32"),
        ([X], {"stages": []}, "0 stages"),
        ([X], {"stages": [{"z": (1,)}]}, "no tensors"),
        ([X], {"networks": {"main": ([X], [Y])}}, "same name"),
        ([X], {"networks": {"b": {"input": [X]}}}, "no option 'input'"),
        ([X], {"cores": 0}, "cores"),
    ],
)
def test_what_no_bmodel_can_hold_is_refused(inputs, options, message):
    with pytest.raises(fdhw.InputError, match=message):
        testing.bmodel(inputs, [Y], **options)
