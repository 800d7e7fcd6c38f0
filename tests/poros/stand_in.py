"""CPU torch in the place of ``torch.cuda``, on the streams of the CUDA stub.

The backend's own code, and all of its transfers, are the real ones. A graph here is a recording of
operators, which like a CUDA graph knows nothing of the branches that led to them.
"""

import ctypes
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fdhw import cuda, dtypes, testing
from fdhw.backends.poros import placement
from fdhw.backends.poros.runners import gpu
from fdhw.backends.poros.tensors import plain


@contextmanager
def torch_on_stub(**options):
    with (
        testing.stub_cuda(**options) as stub,
        mock.patch.object(BridgingStream, "stub", stub),
        mock.patch.object(gpu, "TorchCuda", StandInCuda),
        mock.patch.object(placement, "torch_device", lambda _: StandInCuda.device),
    ):
        yield stub


class Around(TorchDispatchMode):
    def __init__(self, run):
        super().__init__()
        self.run = run

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.run(op, args, kwargs or {})


class Recording:
    def __init__(self):
        self.steps = []
        self.replays = 0

    def note(self, op, args, kwargs):
        result = op(*args, **kwargs)
        if not op.is_view:
            self.steps.append((op, args, kwargs, result))
        return result

    def replay(self):
        self.replays += 1
        for op, args, kwargs, result in self.steps:
            fresh = op(*args, **kwargs)
            for old, new in zip(*map(pytree.tree_leaves, (result, fresh)), strict=True):
                if torch.is_tensor(old):
                    old.copy_(new)


class BridgingStream(cuda.Stream):
    """The host cannot touch the stub's memory, so kernels carry bytes to and from CPU tensors."""

    stub = None

    def enqueue_upload(self, ptr, source, **options):
        with self._staging(source) as staging:
            super().enqueue_upload(staging, source, **options)
            self.enqueue_copy(ptr, staging, source.nbytes)

    def enqueue_download(self, target, ptr):
        with self._staging(target) as staging:
            self.enqueue_copy(staging, ptr, target.nbytes)
            super().enqueue_download(target, staging)

    def enqueue_copy(self, target, source, nbytes):
        stub = self.stub

        def inwards():
            stub.write(target, ctypes.string_at(source, nbytes))

        def outwards():
            ctypes.memmove(target, stub.read(source, nbytes), nbytes)

        if nbytes and stub.holds(target, nbytes):
            stub.launch(self.handle, inwards, writes=[(target, nbytes)])
        elif nbytes:
            stub.launch(self.handle, outwards, reads=[(source, nbytes)])

    @contextmanager
    def _staging(self, like):
        with self.empty(like.shape, like.dtype) as array, self.using(writes=[array]):
            yield array.ptr


class StandInCuda:
    device = torch.device("cpu")

    def __init__(self, device, borrow=None):
        self.stream = BridgingStream(device, borrow)
        self.tensors = []  # kernels that are still pending may have their addresses

    @contextmanager
    def current(self):
        def in_stream_order(op, args, kwargs):
            self.stream.synchronize()
            return op(*args, **kwargs)

        with self.stream.device.current(), Around(in_stream_order):
            yield

    def empty(self, shape, dtype):
        self.tensors.append(torch.zeros(shape, dtype=dtypes.TORCH.from_numpy(dtype)))
        return self.tensors[-1]

    def view(self, array):
        tensor = self.empty(array.shape, array.dtype)
        self.stream.enqueue_copy(tensor.data_ptr(), array.ptr, array.nbytes)
        return tensor

    def result(self, tensor):
        self.tensors.append(plain(tensor))
        return self.tensors[-1]

    def capture(self, work, sibling):
        graph = Recording()
        with Around(graph.note):
            return graph, work()

    def close(self):
        self.stream.close()
