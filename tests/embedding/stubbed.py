"""Backends with stubs of their own, for an isolated process to import."""

import fdhw
from fdhw import testing

_stubs = []


def add_one(inputs):
    return {"y": inputs["x"] + 1}


def double(inputs):
    return {"y": inputs["x"] * 2}


def load(**options):
    x, y = (fdhw.TensorInfo(name, (-1, 3), "float32") for name in "xy")
    data = testing.bmodel(networks={"add_one": ([x], [y]), "double": ([x], [y])}, stages=[1, 4])
    return fdhw.load(data, backend=StubbedSophgo, isolate=True, **options)


class StubbedSophgo(fdhw.SophgoBackend):
    def __init__(self, source, **options):
        if not _stubs:
            _stubs.append(testing.stub_sophgo(devices=2).__enter__())
            _stubs[0].compute = {"add_one": add_one, "double": double}
        super().__init__(source, **options)

    def take_calls(self):
        names = [call.name for call in _stubs[0].calls]
        _stubs[0].calls.clear()
        return names

    def ledger(self):
        return len(_stubs[0].allocations), len(_stubs[0].handles), _stubs[0].violations

    def fail(self, function):
        _stubs[0].fail(function)

    def address_of(self, array):
        return array.ptr


class StubbedTensorRT(fdhw.TensorRTBackend):
    def __init__(self, source, **options):
        _stubs.append(testing.stub_tensorrt().__enter__())
        super().__init__(source, **options)

    def violations(self):
        return _stubs[-1].violations
