"""The stub under clients that were not written for it."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest

from fdhw import testing
from tests.cuda.nvidia import compile_c, nvidias_file
from tests.support import missing


def run_client(path, folder, *arguments):
    program = folder / "client"
    flags = ["-o", program, path, f"-Wl,-rpath,{path.parent}"]
    compiled = compile_c(Path(__file__).with_name("client.c"), *flags)
    assert compiled.returncode == 0, compiled.stderr
    return subprocess.run([program, *arguments], capture_output=True, text=True, timeout=60)


def test_a_c_program(runtime, tmp_path):
    process = run_client(runtime.library.path if runtime else nvidias_file(), tmp_path)
    total = sum(range(10, 1000))
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.split() == [str(total), str(2 * total)]


def test_a_c_programs_race_is_found(stub_cuda, tmp_path):
    assert "race: cudaGraphLaunch" in run_client(stub_cuda.library.path, tmp_path, "race").stderr


@pytest.fixture
def polygraphy_on(monkeypatch):
    try:
        from polygraphy.cuda import cuda
    except ImportError as error:
        missing(str(error))

    def use(stub):
        wrapper = cuda.Cuda.__new__(cuda.Cuda)  # its constructor only finds the file
        wrapper.handle = ctypes.CDLL(str(stub.library.path))
        monkeypatch.setattr(cuda, "G_CUDA", wrapper)
        return cuda

    return use


def test_polygraphy(polygraphy_on, stub_cuda):
    cuda, data = polygraphy_on(stub_cuda), np.arange(600, dtype=np.float32).reshape(20, 30)
    with cuda.DeviceArray((2,), np.float32) as array, cuda.Stream() as stream:
        array.resize(data.shape)
        array.copy_from(data, stream)
        assert stub_cuda.pending == 1
        np.testing.assert_array_equal(array.numpy(), data)
        result = array.copy_from(-data).copy_to(np.empty_like(data), stream)
        stream.synchronize()
        np.testing.assert_array_equal(result, -data)
    assert stub_cuda.allocations == stub_cuda.handles == []


def test_a_race_through_polygraphy_is_found(polygraphy_on):
    with pytest.raises(testing.StubViolation, match="race"), testing.stub_cuda() as stub:
        cuda, data = polygraphy_on(stub), np.ones(8, np.float32)
        with cuda.DeviceArray((8,), np.float32) as array, cuda.Stream() as a, cuda.Stream() as b:
            array.copy_from(data, a).copy_to(data, b)
