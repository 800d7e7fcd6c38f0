"""The Sophgo backend."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from fdhw.backends.arguments import Array
from fdhw.backends.base import Backend
from fdhw.backends.sophgo import batching, opening
from fdhw.backends.sophgo.float_io import FloatIO
from fdhw.backends.sophgo.stages import stage_for
from fdhw.backends.timing import BenchmarkResult, Timer
from fdhw.dtypes import SOPHGO
from fdhw.errors import InputError, UnavailableError
from fdhw.formats import bmodel
from fdhw.info import ModelInfo, TensorInfo
from fdhw.options import flag, integer
from fdhw.shapes import Shape
from fdhw.sophgo import Device, DeviceArray
from fdhw.sophgo.device import LibraryOption
from fdhw.sophgo.launcher import Launcher
from fdhw.sophgo.link import Link
from fdhw.sophgo.runtime import Runtime
from fdhw.sources import Source

if TYPE_CHECKING:
    from typing_extensions import Self


class IOBuffers(NamedTuple):
    """A runtime's own input and output memory, by tensor name."""

    inputs: dict[str, DeviceArray]
    outputs: dict[str, DeviceArray]


class _Settings(NamedTuple):
    """The options that a clone inherits."""

    network: str | None
    cores: int | Sequence[int] | None
    float_io: bool
    any_batch: bool
    cast: bool


class SophgoBackend(Backend):
    """One network of a bmodel, on a Sophgo TPU or its simulator.

    ``network`` defaults to the file's first, and ``cores`` to the first that it needs.
    ``simulator`` is a chip's name, or ``True`` for the model's. ``float_io`` takes and gives
    float32 for quantised and half-precision tensors. ``any_batch`` splits and pads axis 0 over the
    compiled stages. ``share_memory`` lets the file's networks share their scratch memory.
    """

    name = "sophgo"

    def __init__(
        self,
        source: object,
        *,
        device: int | str | Device = 0,
        network: str | None = None,
        cores: int | Sequence[int] | None = None,
        simulator: bool | str | None = False,
        library: LibraryOption = None,
        float_io: bool = False,
        any_batch: bool = False,
        share_memory: bool = False,
        cast: bool = False,
    ) -> None:
        settings = _Settings(
            network,
            cores,
            flag("float_io", float_io),
            flag("any_batch", any_batch),
            flag("cast", cast),
        )
        share_memory = flag("share_memory", share_memory)
        file = opening.ModelFile(source)
        file.network(network)
        if isinstance(device, Device):
            opening.check_device_options(device, simulator, library)
        with Device.acquire(
            device, simulator=file.simulated_chip(simulator), library=library
        ) as on:
            self._open(file, file.load(on, share_memory=share_memory), settings)

    @property
    def device(self) -> Device:
        """The device that the model runs on."""
        return self._runtime.device

    @property
    def network(self) -> str:
        """The name of the network that this runs."""
        return self._launcher.network.name

    @property
    def networks(self) -> tuple[str, ...]:
        """The names of all the file's networks. ``clone(network=...)`` opens another."""
        return tuple(self._runtime.model.networks)

    @property
    def stages(self) -> tuple[dict[str, Shape], ...]:
        """The input shapes of each compiled stage; their upper bounds, if they are dynamic."""
        return self._launcher.network.describe().stages

    @property
    def float_io(self) -> bool:
        """Whether quantised and half-precision tensors are passed as float32."""
        return self._settings.float_io

    @property
    def any_batch(self) -> bool:
        """Whether axis 0 is split and padded over the stages."""
        return self._settings.any_batch

    # These two first offer a call to the launcher's short cuts, which serve a loop in a few
    # microseconds. Whatever those decline, every mistake included, takes the usual path.

    def infer(self, inputs: Any, *, out: Any = None) -> dict[str, Any]:
        if self._runs_as_given and not self.closed:
            arrays = self._inputs.in_order(inputs)
            targets = None if out is None else self._outputs.in_order(out, partial=True)
            with self.call_lock, self.held():
                results = self._launcher.run_again(arrays, targets)
            if results is not None:
                return self._outputs.by_name(results)
        return self._call(self.on_infer, inputs, out, False)

    __call__ = infer

    def enqueue(self, inputs: Any, *, out: Any = None) -> dict[str, Any]:
        if out is not None and self._runs_as_given and not self.closed:
            arrays = inputs if type(inputs) is list else self._inputs.in_order(inputs)
            targets = out if type(out) is list else self._outputs.in_order(out, partial=True)
            with self.call_lock:
                if not self.closed and self._launcher.enqueue_again(arrays, targets):
                    return dict(zip(self._outputs.names, targets))  # noqa: B905 (a keyword is slow)
        return self._call(self.on_enqueue, inputs, out, True)

    def io_buffers(self, stage: int = 0) -> IOBuffers:
        """Return the runtime's own memory for a stage's tensors, which a launch does not copy.

        The arrays close with this backend.
        """
        network, runtime = self._launcher.network, self._runtime
        tensors = network.stages[integer("stage", stage, 0, len(network.stages) - 1)]
        with self.exclusively():
            if not runtime.link.new_layout:
                raise UnavailableError("io_buffers needs libsophon 0.5.1 or later")
            if not runtime.share_memory and network.addr_mode != bmodel.IO_ALONE:
                raise InputError(
                    f"the runtime has no lasting buffers for network {network.name!r}: load it "
                    "with share_memory=True, or compile it with --addr_mode io_alone"
                )
            inputs, outputs = runtime.io_memory(network.name, stage)
            return IOBuffers(
                self._wrap(tensors.inputs, inputs), self._wrap(tensors.outputs, outputs)
            )

    @classmethod
    def recognizes(cls, source: Source) -> bool:
        return bmodel.recognizes(source.head())

    @classmethod
    def describe(cls, source: Source) -> ModelInfo:
        return bmodel.describe(source.content(), str(source))

    def on_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        network = self._launcher.network
        if self._batcher is not None:
            for label, info, shape in zip(self._inputs.labels, self.inputs, shapes, strict=True):
                self.device.checked_size(shape, cast(Any, info.dtype), label)
            stage = self._batcher.select(shapes)
            results = [(shapes[0][0], *tensor.shape[1:]) for tensor in stage.outputs]
        else:
            stage = stage_for(network, shapes)
            self._launcher.select(shapes, stage)
            results = [tensor.shape for tensor in stage.outputs]
        return results if network.fixed_outputs else [(-1,) * len(shape) for shape in results]

    def on_infer(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Array]:
        if self._floats is None:
            return self._runner.run(inputs, out)
        raw_out = self._floats.raw_targets(out)
        return self._floats.decode(self._runner.run(self._floats.encode(inputs), raw_out))

    def on_enqueue(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Array]:
        if self._floats is not None:
            self._floats.check_enqueue()
            inputs = self._floats.encode(inputs)
        return self._runner.enqueue(inputs, out)

    def on_synchronize(self) -> None:
        self._launcher.queue.wait()

    def on_clone(
        self,
        *,
        device: int | str | Device | None = None,
        network: str | None = None,
        cores: int | Sequence[int] | None = None,
        float_io: bool | None = None,
        any_batch: bool | None = None,
        cast: bool | None = None,
    ) -> Self:
        flags = {"float_io": float_io, "any_batch": any_batch, "cast": cast}
        changes: dict[str, Any] = {
            name: flag(name, v) for name, v in flags.items() if v is not None
        }
        changes |= {
            name: v for name, v in (("network", network), ("cores", cores)) if v is not None
        }
        settings = self._settings._replace(**changes)
        if (
            cores is None
            and self._file.network(settings.network).cores != self._launcher.network.cores
        ):
            settings = settings._replace(cores=None)
        twin = type(self).__new__(type(self))
        target = self.device if device is None else device
        if not isinstance(target, Device):
            index = Device.parse_index(target)
            target = self.device
            if index != target.index:
                target = Device._on(Link.acquire(target.library, index))
                target.closes_when_unused = True
        with Device.acquire(target):
            runtime = self._runtime
            if target is self.device:
                runtime.share()
            else:
                runtime = self._file.load(target, share_memory=runtime.share_memory)
            twin._open(self._file, runtime, settings)
        return twin

    def on_close(self) -> None:
        del self._file  # it may hold gigabytes, or keep the caller from closing their mmap
        try:
            self._launcher.close()
        finally:
            self._runtime.unshare()

    def _open(self, file: opening.ModelFile, runtime: Runtime, settings: _Settings) -> None:
        """Finish construction, taking over the caller's share of ``runtime``."""
        with ExitStack() as undo:
            undo.callback(runtime.unshare)
            network = runtime.network(file.network(settings.network).name)
            if settings.any_batch:
                batching.check_batched(network)
            cores = opening.chosen_cores(settings.cores, network, runtime)
            self._launcher = Launcher(runtime, network, cores)
            undo.callback(self._launcher.close)
            self._file, self._runtime, self._settings = file, runtime, settings
            self._batcher = batching.Batcher(self._launcher) if settings.any_batch else None
            self._runner = self._batcher or self._launcher
            self._floats = (FloatIO(network.stages[0]) or None) if settings.float_io else None
            self._runs_as_given = network.fixed_outputs and not (self._batcher or self._floats)
            self.may_write_over_inputs = self._launcher.may_alias and not self._batcher
            inputs, outputs = self._declarations(network)
            super().__init__(
                inputs=inputs,
                outputs=outputs,
                device=runtime.device,
                metadata=runtime.model.metadata,
                cast=settings.cast,
            )
            undo.pop_all()

    def _declarations(
        self, network: bmodel.Network
    ) -> tuple[Sequence[TensorInfo], Sequence[TensorInfo]]:
        described = network.describe()
        inputs: Sequence[TensorInfo] = described.inputs
        outputs: Sequence[TensorInfo] = described.outputs
        if self._floats is not None:
            inputs, outputs = self._floats.inputs(inputs), self._floats.outputs(outputs)
        if self._batcher is not None:
            inputs, outputs = batching.with_any_batch(inputs), batching.with_any_batch(outputs)
        return inputs, outputs

    def _wrap(
        self, tensors: Sequence[bmodel.Tensor], memories: Sequence[Any]
    ) -> dict[str, DeviceArray]:
        arrays = {}
        for tensor, memory in zip(tensors, memories, strict=True):
            array = arrays[tensor.name] = self.device.wrap(
                memory, tensor.shape, SOPHGO.to_numpy(tensor.dtype)
            )
            self.own(array.memory)
        return arrays

    def on_benchmark(self, inputs: Sequence[Array], timer: Timer) -> BenchmarkResult:
        raw = inputs if self._floats is None else self._floats.encode(inputs)
        return timer.measure_on_device(self, raw, self._runner.enqueue)
