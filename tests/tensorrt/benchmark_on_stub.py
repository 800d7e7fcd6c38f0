"""Run the latency benchmark's code on the CUDA stub. The times mean nothing."""

import ctypes
import sys

from cuda.bindings import runtime
from polygraphy import cuda as polygraphy_cuda

from fdhw import testing
from tests.support import ROOT
from tests.tensorrt.test_on_a_gpu import stub_kernel

# Where cuda-python returns what C writes through a pointer: that parameter's place.
RESULT_PLACES = {
    "cudaGraphInstantiateWithFlags": 0,
    "cudaMalloc": 0,
    "cudaMallocHost": 0,
    "cudaStreamCreate": 0,
    "cudaStreamEndCapture": 1,
}


class StubCudart:
    """``cuda.bindings.runtime``, which can load only the real driver, in front of the stub."""

    def __init__(self, library):
        self.library = library

    def __getattr__(self, name):
        if isinstance(real := getattr(runtime, name), type):
            return real

        def call(*given):
            arguments, result = [ctypes.c_void_p(int(each)) for each in given], ctypes.c_void_p()
            if name in RESULT_PLACES:
                arguments.insert(RESULT_PLACES[name], ctypes.byref(result))
            status = getattr(self.library, name)(*arguments)
            assert not status, f"{name} gave {status}"
            return (status, result.value) if name in RESULT_PLACES else (status,)

        return call


def main():
    sys.modules["torch"] = None  # or Polygraphy spends seconds importing it
    sys.path.insert(0, str(ROOT / "benchmarks"))
    import tensorrt_latency
    import tensorrt_stand_in

    with testing.stub_cuda() as gpu, tensorrt_stand_in.stand_in(stub_kernel(gpu)):
        library = ctypes.CDLL(str(gpu.library.path))
        polygraphy_cuda.cuda.G_CUDA = wrapper = object.__new__(polygraphy_cuda.Cuda)
        wrapper.handle = library
        tensorrt_latency.report(StubCudart(library), "the stub", calls=1, rounds=2)
