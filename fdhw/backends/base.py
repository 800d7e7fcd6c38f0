"""The contract that every backend keeps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

from numpy import ndarray

from fdhw.arrays import DeviceArray, Memory
from fdhw.backends.arguments import Array, Tensors
from fdhw.backends.targets import Targets
from fdhw.backends.timing import BenchmarkResult, measure
from fdhw.cpu import CpuDevice
from fdhw.device import Device
from fdhw.errors import InputError, ModelError
from fdhw.host import HostArray
from fdhw.info import ModelInfo, TensorInfo
from fdhw.options import check_keywords, flag, integer
from fdhw.resources import SerialResource
from fdhw.shapes import Shape
from fdhw.sources import Source

if TYPE_CHECKING:
    from typing_extensions import Self

Step = Callable[[Sequence[Any], Sequence[Any]], Sequence[Array]]


class Backend(SerialResource, ABC):
    """A loaded model, ready to run.

    This class checks and casts arguments, locks, closes and benchmarks. A subclass opens its
    model, calls ``super().__init__`` last, and overrides the ``on_*`` hooks, of which only
    ``on_infer`` is required. Hooks run one at a time, and never after ``on_close``.
    """

    name: ClassVar[str] = ""

    _noun = "model"
    _closes_first = True
    _may_write_over_inputs = False  # whether the hooks cope with an ``out`` that overlaps an input

    def __init__(
        self,
        *,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        device: Device | None = None,
        metadata: Mapping[str, Any] | None = None,
        cast: bool = False,
    ) -> None:
        self._cast = flag("cast", cast)
        self._metadata = dict(metadata or {})
        with CpuDevice._lease(0) if device is None else device._lease(device) as self._device:
            self.declare(inputs, outputs)
            super().__init__(self._device)
            self._device._tenants.append(None)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """What the model takes, in order."""
        return self._inputs.infos

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """What the model gives, in order."""
        return self._outputs.infos

    @property
    def device(self) -> Device:
        """The device that the model runs on."""
        return self._device

    @property
    def metadata(self) -> dict[str, Any]:
        """What the model's file says of itself, such as class names."""
        return self._metadata

    def infer(self, inputs: Any, *, out: Any = None) -> dict[str, HostArray]:
        """Run the model and return its outputs, which belong to the caller.

        ``inputs`` is a dict by name, a sequence in order, or one bare array. ``out`` takes the
        same forms, and gives arrays to fill for some or all outputs.
        """
        return self._call(self.on_infer, inputs, out, False)

    __call__ = infer

    def enqueue(self, inputs: Any, *, out: Any = None) -> dict[str, DeviceArray]:
        """Start the model and return its outputs on the device, without waiting for them."""
        return self._call(self.on_enqueue, inputs, out, True)

    def synchronize(self) -> None:
        """Wait for everything that ``enqueue`` started."""
        with self._exclusive():
            self.on_synchronize()

    def benchmark(
        self, inputs: Any, *, warmup: int = 50, repeats: int = 100, include_transfers: bool = False
    ) -> BenchmarkResult:
        """Time the model: on data that is already on the device, or from numpy to numpy."""
        warmup, repeats = integer("warmup", warmup), integer("repeats", repeats, 1)
        if flag("include_transfers", include_transfers):
            return measure(lambda: self.infer(inputs), warmup, repeats)
        held: list[Memory] = []
        with self._exclusive():
            try:
                with self._resident(self._admit_inputs(inputs, held)) as step:
                    return measure(step, warmup, repeats)
            finally:
                for memory in held:
                    memory._drop()

    def clone(self, **options: Any) -> Self:
        """Return a backend for the same model that runs in parallel with this one.

        It shares weights where the vendor can, and stays valid when this one is closed.
        """
        options = {name: value for name, value in options.items() if value is not None}
        check_keywords(self.on_clone, options, f"cloning a {type(self).__name__}")
        with self._exclusive():
            return self.on_clone(**options)

    # Hooks.

    @classmethod
    def recognizes(cls, source: Source) -> bool:
        """Tell, cheaply and by content, whether ``source`` is in this backend's format."""
        return False

    @classmethod
    def describe(cls, source: Source) -> ModelInfo:
        """Answer ``fdhw.inspect``, without running any code from the file."""
        raise ModelError(f"{cls.__name__} cannot describe {source} without loading it")

    def declare(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        """Replace ``inputs`` and ``outputs``, for a subclass that learns them as it runs."""
        self._inputs = Tensors("input", inputs, self._device)
        self._outputs = Tensors("output", outputs, self._device)
        self._no_targets: Sequence[Array | None] = (None,) * len(outputs)
        self._result_shapes: Sequence[Shape | None] = (None,) * len(outputs)
        self._shapes: list[Shape] | None = None

    def on_shapes(self, shapes: Sequence[Shape]) -> Sequence[Shape | None] | None:
        """Get ready for new input shapes, which fit ``inputs``, or raise ``InputError``.

        Called before a run whose shapes differ from the last one's. Return each output's shape
        where it is known in advance, so that a wrong ``out=`` is refused before the run.
        """
        return None

    @abstractmethod
    def on_infer(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Array]:
        """Run, wait, and return one array per output.

        Each input has the declared dtype and must not be changed. It is a contiguous, aligned,
        perhaps read-only numpy array or, on an accelerator, may be a ``DeviceArray`` there.

        ``out`` has, per output, ``None`` or such an array of the caller's, which overlaps no
        input, and whose shape is right if ``on_shapes`` foretold it. Fill and return it, or ignore
        it: any other result must be a numpy array that nothing else refers to, and is copied there.
        """

    def on_enqueue(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Array]:
        """Like ``on_infer``, but return device arrays without waiting. A CPU needs no override."""
        return self.on_infer(inputs, out)

    def on_synchronize(self) -> None:
        """Wait for what ``on_enqueue`` started."""
        self._device.synchronize()

    def on_clone(self) -> Self:
        """Return a new backend for this model. Keyword arguments are ``clone``'s options."""
        raise InputError(f"a {type(self).__name__} cannot be cloned")

    def on_close(self) -> None:
        """Free what the constructor opened. The device may already refuse new work."""

    # The machinery. ``_call`` is the hot path, and is written for the interpreter's speed.

    def _call(self, run: Step, inputs: Any, out: Any, on_device: bool) -> dict[str, Any]:
        if self._closed:  # a forked child may have inherited the lock while it was taken
            raise self._closed_error()
        held: list[Any] = []
        with self._lock:
            if self._closed:
                raise self._closed_error()
            self._holds.append(None)  # a signal handler may close the model under the call
            try:
                arrays = self._admit_inputs(inputs, held)
                if out is not None:
                    results = self._run_into(run, arrays, out, on_device, held)
                elif on_device:
                    results = list(map(self._keep_on_device, run(arrays, self._no_targets)))
                else:
                    results = run(arrays, self._no_targets)
                return self._outputs.by_name(results)
            finally:
                for memory in held:
                    memory._drop()
                if self._closed:
                    self._drop()
                else:
                    self._holds.pop()

    def _admit_inputs(self, given: Any, held: list[Memory]) -> list[Any]:
        tensors = self._inputs
        arrays = tensors.in_order(given)
        shapes = []
        unready: tuple[int, ...] = ()
        place = 0
        for array in arrays:
            if not tensors.is_ready(place, array):
                array = arrays[place] = tensors.adopt_input(place, array, self._cast)
                unready += (place,)
            if type(array) is not ndarray:
                array._memory._hold()
                held.append(array._memory)
            shapes.append(array.shape)
            place += 1  # noqa: SIM113 (enumerate costs more than the rest of the loop)
        if shapes != self._shapes:
            self._change_shapes(shapes)
        for place in unready:  # copies come last, so that a bad shape is refused quickly
            arrays[place] = tensors.conform_input(place, arrays[place])
        return arrays

    def _change_shapes(self, shapes: list[Shape]) -> None:
        self._inputs.check_input_shapes(shapes)
        self._shapes = None
        self._result_shapes = self.on_shapes(shapes) or (None,) * len(self.outputs)
        self._shapes = shapes

    def _run_into(
        self, run: Step, arrays: list[Any], out: Any, on_device: bool, held: list[Memory]
    ) -> Sequence[Any]:
        targets = Targets(self._outputs, out, self._result_shapes, on_device, held)
        if not self._may_write_over_inputs:
            targets.spare(arrays)
        results = targets.fill(run(arrays, targets.direct))
        if on_device:
            for place, result in enumerate(results):
                if not targets.covers(place):
                    results[place] = self._keep_on_device(result)
        return results

    def _keep_on_device(self, result: Array) -> DeviceArray:
        if not isinstance(result, DeviceArray):
            device = self._device
            result = (
                device._take(result) if isinstance(device, CpuDevice) else device.upload(result)
            )
        self._own(result._memory)
        return result

    def _device_step(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Step]:
        """Return what ``benchmark`` uploads, and the part of a call that the device does."""
        return inputs, self.on_enqueue

    @contextmanager
    def _resident(self, inputs: Sequence[Any]) -> Iterator[Callable[[], object]]:
        """Put ``inputs`` on the device, and give a function that runs on them and waits."""
        inputs, start = self._device_step(inputs)
        with ExitStack() as uploads:
            if self._device.kind != "cpu":
                inputs = [uploads.enter_context(self._device.upload(array)) for array in inputs]

            def step() -> object:
                results = start(inputs, self._no_targets)
                self.on_synchronize()
                return results

            self._device.synchronize()
            yield step

    def _release(self) -> None:
        try:
            self.on_close()
        finally:
            self._device._vacate()

    def __del__(self) -> None:
        if not self._closed:
            # Nobody asked to close the device, whose other arrays may still be in use.
            device = self._device
            device._tenants.append(None)
            super().__del__()
            device._tenants.pop()

    def __repr__(self) -> str:
        if not hasattr(self, "_outputs"):
            return super().__repr__()
        takes, gives = ", ".join(self._inputs.names), ", ".join(self._outputs.names)
        state = ", closed" if self._closed else ""
        return f"<{type(self).__name__} ({takes}) -> ({gives}) on {self._device}{state}>"
