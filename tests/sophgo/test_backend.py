"""The backend on the stub, whose log shows what reaches the device."""

import os
import threading

import numpy as np
import pytest

import fdhw
from fdhw import testing
from tests.sophgo.cases import DIGITS_MODEL, called, path, tensor

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def doubling(tpu, shape=X.shape, **options):
    tpu.compute = lambda inputs: {"y": inputs["x"] * 2}
    return testing.bmodel([tensor("x", shape)], [tensor("y", shape)], **options)


def test_a_call_is_four_native_calls(tpu):
    with fdhw.load(doubling(tpu)) as model:
        tpu.calls.clear()
        model(X)
        assert [call.name for call in tpu.calls] == [
            "bm_memcpy_s2d_partial",
            "bmrt_launch_tensor_ex",
            "bm_thread_sync",
            "bm_memcpy_d2s_partial",
        ]


def test_views_that_are_closed_under_a_call_keep_their_addresses(tpu):
    class Closing(fdhw.SophgoBackend):
        def on_enqueue(self, inputs, out):
            for view in (*inputs, *out):
                view.close()
            return super().on_enqueue(inputs, out)

    with Closing(doubling(tpu)) as model:
        pair = model.device.upload(np.stack([X, X]))
        model.enqueue(pair[0], out=pair[1])
        assert pair.numpy().tolist() == [X.tolist(), (2 * X).tolist()]


@pytest.mark.parametrize("abi", ["0.5.0", "0.5.1"])
def test_each_layout_gives_each_stages_shapes(abi):
    with testing.stub_sophgo(abi=abi), fdhw.load(DIGITS_MODEL) as model:
        assert model.stages == ({"image": (1, 1, 8, 8)}, {"image": (10, 1, 8, 8)})


def test_what_the_older_layout_lacks_is_refused():
    with testing.stub_sophgo(abi="0.5.0") as tpu:
        with pytest.raises(fdhw.Error, match=r"0\.5\.1"):
            fdhw.load(doubling(tpu), share_memory=True)
        with pytest.raises(fdhw.UnavailableError, match=r"0\.5\.1"):
            fdhw.load(path("conv_2core_bm1688"))
        with fdhw.load(doubling(tpu)) as model, pytest.raises(fdhw.UnavailableError):
            model.io_buffers()


@pytest.mark.parametrize(
    ("chip", "tag", "runs"),
    [
        ("BM1688", "CV186X", True),
        ("BM1688", "BM1686", True),
        ("BM1684X", "BM1686", True),
        ("BM1684X", "CV186X", False),
        ("BM1684", "BM1684X", False),
    ],
)
def test_the_vendors_aliases_are_accepted(chip, tag, runs):
    with testing.stub_sophgo(chip=chip) as tpu:
        if runs:
            fdhw.load(doubling(tpu, chip=tag)).close()
        else:
            with pytest.raises(fdhw.ModelError, match=f"{tag}, but .* {chip}$"):
                fdhw.load(doubling(tpu, chip=tag))


@pytest.mark.parametrize(
    ("batch", "launches"),
    [(0, []), (1, [1]), (3, [4]), (11, [10, 1]), (13, [10, 4]), (25, [10] * 3)],
)
@pytest.mark.parametrize("on_device", [False, True])
def test_any_batch_makes_the_fewest_launches_and_pads_with_zeros(tpu, batch, launches, on_device):
    source, seen = doubling(tpu, (-1, 2), stages=[1, 4, 10]), []
    tpu.compute = lambda inputs: seen.append(inputs["x"].copy()) or {"y": inputs["x"] * 2}
    x = np.arange(1, 1 + batch * 2, dtype=np.float32).reshape(batch, 2)
    with fdhw.load(source, any_batch=True) as model:
        result = model.enqueue(model.device.upload(x)) if on_device else model(x)
        np.testing.assert_array_equal(np.asarray(result["y"]), x * 2)
    assert [len(launched) for launched in seen] == launches
    assert sum(launched.sum() for launched in seen) == x.sum()


def test_any_batch_uses_the_stages_whose_other_axes_match(tpu):
    stages = [{"x": (n, width), "y": (n, width)} for n in (1, 4) for width in (320, 640)]
    with fdhw.load(doubling(tpu, (-1, -1), stages=stages), any_batch=True) as model:
        for width in (640, 320):
            x = np.random.default_rng(0).random((6, width), "f4")
            expected = x * 2
            assert model(x, out=x)["y"] is x
            np.testing.assert_array_equal(x, expected)
        with pytest.raises(fdhw.InputError, match=r"\(2, 480\).*axis 0 alone"):
            model(np.zeros((2, 480), "f4"))
        with pytest.raises(fdhw.InputError, match="4 GiB"):
            model(np.broadcast_to(np.float32(0), (2**22, 320)))


def test_any_batch_moves_rows_that_the_chip_needs_aligned(tpu):
    tpu.compute = lambda inputs: {"y_Relu": inputs["x"][:, [0, 1, 2, 0]]}
    x = np.arange(385, dtype=np.float32)
    with fdhw.load(path("conv_f32_bm1688"), any_batch=True) as model:
        result = model(model.device.upload(x)[1:].reshape(2, 3, 8, 8))["y_Relu"]
    np.testing.assert_array_equal(result[:, :3].ravel(), x[1:])


def test_any_batch_refuses_outputs_that_do_not_follow_the_batch(tpu):
    detector = testing.bmodel([tensor("x", (-1, 4))], [tensor("boxes", (1, 200, 7))], stages=[1, 4])
    with pytest.raises(fdhw.ModelError, match=r"'boxes'.*does not follow the batch"):
        fdhw.load(detector, any_batch=True)


def test_float_io_rounds_halves_away_from_zero_and_saturates(tpu):
    takes = tensor("x", (6,), "int8", fdhw.Quantization(0.5, 1))
    tpu.compute = lambda inputs: {"y": inputs["x"]}
    source = testing.bmodel([takes], [tensor("y", (6,), "int8")])
    with fdhw.load(source, float_io=True) as model:
        x = np.float32([-0.25, -0.75, 0.75, 1000, -np.inf, 0])
        assert model(x)["y"].tolist() == [1, -1, 3, 127, -128, 1]
        with pytest.raises(fdhw.InputError, match="NaN"):
            model(x * np.float32("nan"))
        with pytest.raises(fdhw.InputError, match="float_io converts input 'x' on the host"):
            model(model.device.upload(x))


def test_float_io_cannot_leave_a_converted_output_on_the_device(tpu):
    with fdhw.load(path("f16_io"), float_io=True) as model:
        x = np.zeros((2, 8), "f4")
        with pytest.raises(fdhw.InputError, match="float_io converts output"):
            model.enqueue(x)
        assert len(model.benchmark(x, warmup=0, repeats=2).samples) == 2


def test_enqueue_neither_waits_nor_keeps_allocating(tpu):
    with fdhw.load(doubling(tpu)) as model:
        results = [model.enqueue(X + step)["y"] for step in range(4)]
        assert not called(tpu, "sync", "d2s")
        results += [model.enqueue(X + step)["y"] for step in range(4, 9)]
        assert [result.numpy()[0, 0] for result in results] == list(range(0, 18, 2))
        del results
        tpu.calls.clear()
        for _ in range(50):
            model.enqueue(X)
        assert not called(tpu, "malloc", "free")


def test_idle_results_are_given_up_before_memory_runs_out(tpu):
    with fdhw.load(doubling(tpu, (-1, 1024), stages=[1]), any_batch=True) as model:
        x = model.device.upload(np.ones((64, 1024), "f4"))
        model.enqueue(x[:60])
        tpu.memory = sum(allocation.size for allocation in tpu.allocations) + 8 * 4096
        assert model.enqueue(x)["y"].numpy().sum() == 2 * x.size


def test_another_thread_can_read_what_one_enqueued(tpu):
    with fdhw.load(doubling(tpu)) as model:
        results = []
        thread = threading.Thread(target=lambda: results.append(model.enqueue(X)["y"]))
        thread.start()
        thread.join()
        np.testing.assert_array_equal(results[0].numpy(), X * 2)


def test_a_result_feeds_a_launch_on_another_core_in_order():
    with (
        testing.stub_sophgo(chip="BM1688") as tpu,
        fdhw.load(doubling(tpu, chip="BM1688")) as model,
    ):
        with model.clone(cores=[1]) as twin:
            np.testing.assert_array_equal(twin(model.enqueue(X)["y"])["y"], X * 4)
        assert called(tpu, "tensor_multi_cores", "from_core")[:2] == [
            "bmrt_launch_tensor_multi_cores",
            "bm_thread_sync_from_core",
        ]


@pytest.mark.parametrize(("name", "core"), [("conv_f32", 1), ("conv_f32_bm1688", 2)])
def test_an_unknown_chip_has_only_the_cores_of_its_model(tpu, name, core):
    fdhw.load(path(name), cores=[core - 1]).close()
    with pytest.raises(fdhw.InputError, match=f"core of the BM168.* at most {core - 1}"):
        fdhw.load(path(name), cores=[core])


def test_closing_lets_go_of_the_models_bytes(tpu):
    data = bytearray(doubling(tpu))
    with fdhw.load(data) as model, pytest.raises(BufferError):
        data.clear()
    data.clear()
    assert model.closed


def test_a_clone_on_another_device_loads_there(tpu, tmp_path):
    file = tmp_path / "model.bmodel"
    file.write_bytes(doubling(tpu))
    with fdhw.load(file) as model:
        with model.clone(device=1) as twin:
            assert twin.device.index == 1
            np.testing.assert_array_equal(twin(X)["y"], X * 2)
            with pytest.raises(fdhw.InputError, match="sophgo:0"):
                twin(model.enqueue(X)["y"])
        os.utime(file, (0, 0))
        with pytest.raises(fdhw.ModelError, match="has changed"):
            model.clone(device=1)
        file.unlink()
        with pytest.raises(fdhw.ModelError, match="cannot read"):
            model.clone(device=1)


def test_options_that_contradict_an_open_device_are_refused(tpu, tmp_path):
    with fdhw.sophgo.Device() as device, testing.stub_sophgo():
        with pytest.raises(fdhw.InputError, match="already open"):
            fdhw.load(doubling(tpu), device=device, library=tmp_path)
        fdhw.load(doubling(tpu), device=device).close()


def test_devices_are_listed_with_their_memory():
    with testing.stub_sophgo(devices=2, chip="BM1684X", memory=2**30):
        assert fdhw.sophgo.devices() == [
            fdhw.DeviceInfo("sophgo", n, "BM1684X", 2**30) for n in (0, 1)
        ]
    with testing.stub_sophgo(devices=0):
        assert fdhw.sophgo.devices() == []
