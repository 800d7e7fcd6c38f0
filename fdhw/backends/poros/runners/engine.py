"""Run a lowered program on the TensorRT backend."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from fdhw import cuda
from fdhw.arrays import DeviceArray
from fdhw.backends import tensorrt
from fdhw.backends.arguments import Array
from fdhw.backends.poros.programs.base import NotPossibleError
from fdhw.backends.poros.programs.reference import Reference, disagreement
from fdhw.backends.poros.runners.base import PlanRunner
from fdhw.backends.poros.runners.lowering import Lowering
from fdhw.errors import DriverError, InputError, ModelError, UnavailableError
from fdhw.shapes import Shape

logger = logging.getLogger("fdhw.poros")

# An engine that meets one of these is given up. Running out of memory is a DriverError too.
_REFUSALS = (DriverError, InputError, ModelError, UnavailableError)


def open_engine(
    lowering: Lowering,
    reference: Reference,
    saved: bytes | None,
    device: cuda.Device,
    stream: object,
) -> tuple[EngineRunner, str]:
    """Return a checked engine and how it came about, or raise ``NotPossibleError``."""
    checked = "and it matches the module on the prewarm data"
    how = "the graph was lowered to an engine"
    if saved is not None:
        try:
            runner = _checked(lowering, reference, saved, device, stream)
            return runner, f"the saved engine fits this machine, {checked}"
        except NotPossibleError as error:
            logger.warning("rebuilding the saved engine: %s", error)
            how = "the saved engine does not fit this machine, so it was rebuilt"
    return _checked(lowering, reference, None, device, stream), f"{how}, {checked}"


def _checked(
    lowering: Lowering,
    reference: Reference,
    saved: bytes | None,
    device: cuda.Device,
    stream: object,
) -> EngineRunner:
    options = lowering.options
    runner = None
    try:
        model = _open(lowering, saved, device, stream)
        runner = EngineRunner(model, lowering, stream, can_grow=saved is None)
        sets = runner.prewarm()
        problem = disagreement(reference, sets, reduced=bool(options.fp16 or options.tf32))
        if problem is not None:
            raise NotPossibleError(f"the engine failed the check against the module: {problem}")
        return runner
    except BaseException as error:
        if runner is not None:
            runner.close()
        if isinstance(error, _REFUSALS):
            raise NotPossibleError(f"TensorRT cannot build or run the engine: {error}") from error
        raise


def _open(
    lowering: Lowering, saved: bytes | None, device: cuda.Device, stream: object
) -> tensorrt.TensorRTBackend:
    source, options = lowering.lower() if saved is None else (saved, {})
    return tensorrt.TensorRTBackend(source, device=device, stream=stream, **options)


class EngineRunner(PlanRunner):
    """Owns a TensorRT backend. One that was opened from a saved engine cannot grow by itself."""

    def __init__(
        self, model: tensorrt.TensorRTBackend, lowering: Lowering, stream: object, *, can_grow: bool
    ) -> None:
        self._model = model
        self._lowering = lowering
        self._stream = stream
        self._can_grow = can_grow
        self._outgrown: tensorrt.TensorRTBackend | None = None
        self._output_names = lowering.output_names
        taken = {info.name: info.dtype for info in model.inputs}
        self._inputs = [
            (name, place, info.dtype == np.int64 and taken[name] == np.int32)
            for place, (name, info) in enumerate(
                zip(lowering.input_names, lowering.prewarm.infos, strict=True)
            )
            if name in taken
        ]

    def prewarm(self) -> list[Any]:
        """Run every prewarm set until it counts as repeated, and return the results."""
        nothing = [None] * len(self._output_names)
        results = []
        for arrays in self._lowering.prewarm.sets:
            self.infer(arrays, nothing)
            results.append(self.infer(arrays, nothing))
        return results

    def infer(self, inputs: Sequence[Array], out: Sequence[Array | None]) -> Sequence[Array]:
        return self._call(self._model.infer, inputs, out)

    def enqueue(self, inputs: Sequence[Array], out: Sequence[Array | None]) -> Sequence[Array]:
        return self._call(self._model.enqueue, inputs, out)

    def synchronize(self) -> None:
        self._model.synchronize()

    def clone(self, stream: object) -> PlanRunner:
        twin = self._model.clone(stream=stream)
        return EngineRunner(twin, self._lowering, stream, can_grow=self._can_grow)

    def close(self) -> None:
        try:
            self._model.close()
        finally:
            if self._outgrown is not None:
                self._outgrown.close()

    def serialized_engine(self) -> bytes:
        return bytes(self._model.serialize())

    def prepare(self, shapes: Sequence[Shape]) -> None:
        """Go back to the graph when an input is out of a saved engine's range."""
        ranges = self._model.ranges
        if self._can_grow or all(shapes[place] in ranges[name] for name, place, _ in self._inputs):
            return
        try:
            model = _open(self._lowering, None, cast(cuda.Device, self._model.device), self._stream)
        except NotPossibleError as error:
            raise ModelError(f"the input is out of the saved engine's range, and {error}") from None
        self._model.synchronize()
        # The old backend stays open, since closing it would free the results of its enqueue.
        self._outgrown, self._model, self._can_grow = self._model, model, True

    def _call(
        self,
        run: Callable[..., Mapping[str, Array]],
        inputs: Sequence[Array],
        out: Sequence[Array | None],
    ) -> list[Array]:
        feed = {
            name: _narrowed(inputs[place]) if narrows else inputs[place]
            for name, place, narrows in self._inputs
        }
        pairs = zip(self._output_names, out, strict=True)
        results = run(feed, out={name: each for name, each in pairs if each is not None} or None)
        return [results[name] for name in self._output_names]


def _narrowed(array: Array) -> Array:
    """The values were checked against int32's range before the call got here."""
    return (array.numpy() if isinstance(array, DeviceArray) else array).astype(np.int32)
