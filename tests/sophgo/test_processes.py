"""What needs a process of its own: the other chips, the choice of library, exit and fork."""

import pytest

from tests.support import run_python

pytestmark = pytest.mark.simulator

PRELUDE = """
import os, sys, numpy as np, pytest, fdhw
from fdhw.sophgo import simulator
from tests.sophgo.cases import *
"""


def run(code, *args, **options):
    return run_python(PRELUDE + "if True:\n" + code, *args, **options)


def test_bm1684():
    run("""
        assert names_for("BM1684") == ["conv_f32_bm1684"]
        with fdhw.load(path("conv_f32_bm1684"), simulator=True):  # so that the next one is second
            check_every_case("conv_f32_bm1684")
        check_every_case("conv_f32_bm1684")
    """)


@pytest.mark.parametrize("chip", ["CV184X", "BM1684X2"])
def test_the_newest_chips(chip):
    run(
        """
        (name,) = names_for(sys.argv[1])
        check_every_case(name)
        """,
        chip,
    )


def test_opening_the_simulator_leaves_the_callers_subnormal_numbers_alone():
    run("""
        tiny = np.array([1], np.uint32).view(np.float32)
        with fdhw.sophgo.Device(simulator="bm1684x"):
            assert (tiny * 2).view(np.uint32).tolist() == [2]
    """)


def test_bm1688_with_one_core_either_core_and_both():
    run("""
        device = fdhw.sophgo.Device(simulator="bm1688")
        assert len(names := names_for("BM1688") + names_for("CV186X")) == 7
        for name in set(names) - {"addr_io_tag_fuse_odd"}:
            check_every_case(name)

        # Fused tensors of odd sizes lie back to back, with no padding.
        with fdhw.load(path("addr_io_tag_fuse_odd"), device=device) as odd:
            a, b, c = (np.arange(-1, n - 1, dtype="f2") for n in (3, 21, 5))
            given = [a[None], b.reshape(3, 7), c[None]]
            for results in (odd(given), odd.enqueue(list(map(device.upload, given)))):
                found = [np.ravel(each).tolist() for each in results.values()]
                assert found == [a.clip(0).tolist(), (b + b).tolist(), (c * c).tolist()]

        (case,) = cases("conv_f32_bm1688")
        x, y = case.inputs["x"], case.outputs["y_Relu"]
        model = fdhw.load(path("conv_f32_bm1688"), device=device, cores=[1])
        assert bits(model(x)) == bits(model.clone(cores=[0])(x)) == bits(case.outputs)

        # This chip computes in the caller's memory, and its simulator cannot copy on the device.
        room = device.empty(400, "float32")
        source = room[2 : 2 + x.size].reshape(x.shape)
        source.copy_from(x)
        model.enqueue(source, out=room[6 : 6 + y.size].reshape(y.shape))
        assert room[6 : 6 + y.size].numpy().tobytes() == y.tobytes()
        with pytest.raises(fdhw.InputError, match="aligned to 8 bytes"):
            model.enqueue(room[1 : 1 + x.size].reshape(x.shape))

        # Beside another model, each has memory of its own.
        (other,) = cases("conv_2core_bm1688")
        both = fdhw.load(path("conv_2core_bm1688"), device=device)
        third = fdhw.load(path("conv_f32_bm1688"), device=device, cores=[1])
        assert bits(both(other.inputs)) == bits(other.outputs)
        for each in (third, third.clone(cores=[0]), model):
            assert bits(each(x)) == bits(case.outputs)

        for cores in ([2], [0, 1], []):
            with pytest.raises(fdhw.InputError, match="core"):
                model.clone(cores=cores)
        for cores in ([0], [1, 1]):
            with pytest.raises(fdhw.InputError, match="2 distinct"):
                fdhw.load(path("conv_2core_bm1688"), device=device, cores=cores)
    """)


def test_exit_without_closing_is_clean_even_in_the_middle_of_work():
    # The simulator exits with 255 if any of its memory is still allocated.
    process = run("""
        import threading
        (case,) = cases("conv_f32")
        model = fdhw.load(path("conv_f32"), simulator=True)
        cycle = [model.clone(), model.device.buffer("int8", 100), model.enqueue(case.inputs)]
        cycle.append(cycle)
        del cycle
        pending, busy = model.enqueue(case.inputs), threading.Event()

        def work(twin):
            try:
                while True:
                    twin(case.inputs)
                    busy.set()
            except fdhw.ClosedError:
                pass

        threading.Thread(target=work, args=[model.clone()], daemon=True).start()
        busy.wait()
    """)
    assert process.stderr == ""
    assert "[BMRT]" not in process.stdout


def test_a_forked_child_gets_errors_and_the_parent_goes_on():
    run("""
        (case,) = cases("conv_f32")
        model = fdhw.load(path("conv_f32"), simulator=True)
        if not (child := os.fork()):
            status = 1
            try:
                with pytest.raises(fdhw.ClosedError, match="fork"):
                    model(case.inputs)
                with pytest.raises(fdhw.ClosedError, match="fork"):
                    fdhw.load(path("conv_f32"), simulator=True)
                model.close()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert bits(model(case.inputs)) == bits(case.outputs)
    """)


def test_a_library_is_chosen_in_order_and_never_as_a_fallback(tmp_path):
    run(
        """
        import pathlib, shutil
        scratch, folder = pathlib.Path(sys.argv[1]), simulator.folder("bm1684x")
        os.environ["FDHW_SOPHGO_DIR"] = str(scratch)
        with pytest.raises(fdhw.UnavailableError, match="no libbmrt.so in .*FDHW_SOPHGO_DIR"):
            fdhw.sophgo.Device()
        (scratch / "libbmrt.so").write_text("not a library")
        with pytest.raises(fdhw.UnavailableError, match="cannot load"):
            fdhw.sophgo.Device()
        shutil.copy(folder / "libbmlib.so.0", scratch)
        with pytest.raises(fdhw.UnavailableError, match="without its libcmodel"):
            fdhw.sophgo.Device()
        with pytest.raises(fdhw.InputError, match="not both"):
            fdhw.sophgo.Device(library=folder, simulator="bm1684x")

        device = fdhw.sophgo.Device(library=folder)
        assert device.simulated and device.library.path.parent == folder.resolve()
        with pytest.raises(fdhw.UnavailableError, match="second library"):
            fdhw.sophgo.Device()
        os.environ["FDHW_SOPHGO_DIR"] = str(folder)
        assert fdhw.sophgo.Device().library is device.library
        del os.environ["FDHW_SOPHGO_DIR"]
        with pytest.raises(fdhw.UnavailableError, match="/opt/sophon.*simulator=True"):
            fdhw.sophgo.Device()
        """,
        tmp_path,
    )


def test_a_library_that_the_host_loaded_is_the_one_in_use():
    run("""
        import ctypes
        bmlib = ctypes.CDLL(str(simulator.folder("bm1684x") / "libbmlib.so.0"))
        handle = ctypes.c_void_p()
        assert bmlib.bm_dev_request(ctypes.byref(handle), 0) == 0
        with pytest.raises(fdhw.UnavailableError, match="second library"):
            fdhw.sophgo.Device(simulator="bm1688")
        (case,) = cases("conv_f32")
        with fdhw.sophgo.Device.from_handle(handle) as device:
            model = fdhw.load(path("conv_f32"), device=device)
            assert bits(model(case.inputs)) == bits(case.outputs)
        bmlib.bm_dev_free(handle)
    """)
