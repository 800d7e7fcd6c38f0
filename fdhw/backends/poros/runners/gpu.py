"""Run a module with torch on a GPU, moving its data with ``fdhw.cuda``."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from fdhw import cuda, dtypes
from fdhw.arrays import DeviceArray
from fdhw.backends.arguments import Array
from fdhw.backends.poros.programs.base import Variant
from fdhw.backends.poros.runners.base import PlanRunner
from fdhw.backends.poros.runners.forward import Forward
from fdhw.backends.poros.runners.graphs import CALLS_TO_ENTER, Graphs, stepper
from fdhw.backends.poros.runners.torch_cuda import TorchCuda
from fdhw.backends.poros.runners.tuning import Tuner
from fdhw.backends.poros.tensors import to_numpy
from fdhw.backends.poros.torch_state import reporting, tf32_allowed, translated
from fdhw.errors import Error, OutOfMemoryError
from fdhw.host import HostArray


def tuned_runner(
    tuner: Tuner, device: cuda.Device, stream: object, known: Variant | None, *, race: bool
) -> GpuRunner:
    """Return a warm runner for the best variant."""
    with reporting(f"torch cannot use {device}"):
        gpu = TorchCuda(device, stream)
    try:
        with gpu.current(), tf32_allowed(tuner.tf32):
            forward = tuner.best(stepper(gpu) if race else None, known)
        return GpuRunner(forward, gpu, tuner.tf32, tuner.prewarm.sets)
    except BaseException:
        gpu.close()
        raise


class GpuRunner(PlanRunner):
    """A repeated shape costs one copy in, one graph launch and one copy out."""

    def __init__(
        self, forward: Forward, gpu: TorchCuda, tf32: bool, sets: Sequence[Sequence[HostArray]]
    ) -> None:
        self._gpu = gpu
        self._stream = gpu.stream
        self._tf32 = tf32
        self._sets = sets
        self._start_afresh(forward)
        self.graphs = Graphs(self.forward, gpu)
        nothing = [None] * len(forward.structure.names)
        for arrays in sets:
            for _ in range(CALLS_TO_ENTER):
                self.infer(arrays, nothing)
        self._start_afresh(forward)  # prewarming must not count in a module's state

    def infer(self, inputs: Sequence[Array], out: Sequence[Array | None]) -> Sequence[Array]:
        return self._call(inputs, out, waits=True)

    def enqueue(self, inputs: Sequence[Array], out: Sequence[Array | None]) -> Sequence[Array]:
        return self._call(inputs, out, waits=False)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def clone(self, stream: object) -> PlanRunner:
        gpu = TorchCuda(self._stream.device, stream)
        try:
            return GpuRunner(self.forward, gpu, self._tf32, self._sets)
        except BaseException:
            gpu.close()
            raise

    def close(self) -> None:
        try:
            self._stream.close()  # which waits for it
        finally:
            # Dropping a graph frees its capture stream's cuBLAS workspace, so that comes before
            # another model can have the stream.
            self.graphs.clear()
            self._gpu.close()

    def _start_afresh(self, forward: Forward) -> None:
        with reporting("the model cannot be copied"), self._gpu.current():
            self.forward = forward.fresh()

    def _call(
        self, inputs: Sequence[Array], out: Sequence[Array | None], *, waits: bool
    ) -> list[Array]:
        stream = self._stream
        reads = [array for array in inputs if isinstance(array, DeviceArray)]
        results: list[Array] = []  # a download's target must outlive it, on failure too
        try:
            with self._gpu.current():
                stream.before(reads, ())
                try:
                    outputs = self._launch(inputs, waits)
                    for tensor, target in zip(outputs, out, strict=True):
                        self._deliver(tensor, target, waits, results)
                finally:
                    stream.after(reads, ())
        except Error:
            raise
        except Exception as error:
            raise translated(error, f"torch failed on {stream.device}") from error
        finally:
            if waits:  # last, so that restoring torch's stream overlaps with the GPU's work
                stream.synchronize()
        return results

    def _launch(self, inputs: Sequence[Array], waits: bool) -> Sequence[Tensor]:
        shapes = tuple([array.shape for array in inputs])
        replay = self.graphs.get(shapes)
        if replay is not None:
            for tensor, array in zip(replay.inputs, inputs, strict=True):
                self._fill(tensor, array, waits)
            replay.graph.replay()
            return replay.outputs
        # An empty input may launch nothing, which would count against graphs for every shape.
        is_due = all(array.nbytes for array in inputs) and self.graphs.is_due(shapes)
        tensors = [self._as_tensor(array, waits, own=is_due) for array in inputs]
        with tf32_allowed(self._tf32):
            outputs = [self._gpu.result(tensor) for tensor in self._run(tensors)]
            if is_due:
                gpu = self._stream.device.gpu
                with gpu.capture_lock:
                    if not gpu.setups:  # a capture would fail another thread's engine build
                        self.graphs.capture(shapes, tensors)
        return outputs

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        try:
            return self.forward(tensors)
        except OutOfMemoryError:
            if not self.forward.module.is_pure:
                raise
        self._stream.device.empty_cache()
        return self.forward(tensors)

    def _as_tensor(self, array: Array, waits: bool, *, own: bool) -> Tensor:
        if isinstance(array, DeviceArray) and not own:
            return self._gpu.view(array)
        tensor = self._gpu.empty(array.shape, array.dtype)
        self._fill(tensor, array, waits)
        return tensor

    def _fill(self, tensor: Tensor, array: Array, waits: bool) -> None:
        if isinstance(array, DeviceArray):
            self._stream.enqueue_copy(tensor.data_ptr(), array.ptr, array.nbytes)
        else:
            self._stream.enqueue_upload(tensor.data_ptr(), array, waits_later=waits)

    def _deliver(
        self, tensor: Tensor, target: Array | None, waits: bool, results: list[Array]
    ) -> None:
        """Start the copy of one output to ``target``, or to a new array, and add that."""
        if tensor.device != self._gpu.device:  # a size, or another Python number
            results.append(to_numpy(tensor, always_copy=True))
            return
        stream, shape = self._stream, tuple(tensor.shape)
        dtype = dtypes.TORCH.to_numpy(tensor.dtype)
        if target is None or target.shape != shape or target.dtype != dtype:
            # The base class reports a target that does not fit.
            target = (stream.device.new_host_array if waits else stream.empty)(shape, dtype)
        results.append(target)
        if isinstance(target, np.ndarray):
            stream.enqueue_download(target, tensor.data_ptr())
            return
        stream.before((), (target,))
        try:
            stream.enqueue_copy(target.ptr, tensor.data_ptr(), target.nbytes)
        finally:
            stream.after((), (target,))
