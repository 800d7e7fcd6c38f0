"""The TensorRT backend."""

from __future__ import annotations

import ctypes
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fdhw.backends.arguments import Array
from fdhw.backends.base import Backend
from fdhw.backends.tensorrt import cache as caches
from fdhw.backends.tensorrt import flavor as flavors
from fdhw.backends.tensorrt import plugins as plugin_libraries
from fdhw.backends.tensorrt import profiles
from fdhw.backends.tensorrt.builder import (
    DEFAULT_WORKSPACE,
    BuildOptions,
    PluginsOption,
    ShapesOption,
)
from fdhw.backends.tensorrt.engine import Engine
from fdhw.backends.tensorrt.flavor import Flavor
from fdhw.backends.tensorrt.onnx_source import OnnxSource
from fdhw.backends.tensorrt.profiles import Request
from fdhw.backends.tensorrt.recipe import Built, Recipe
from fdhw.backends.tensorrt.runner import Runner
from fdhw.backends.timing import BenchmarkResult, Timer, resident
from fdhw.cuda import Device, Stream
from fdhw.cuda.runtime import unattended
from fdhw.errors import InputError, ModelError
from fdhw.formats import engine as engine_format
from fdhw.formats import onnx as onnx_format
from fdhw.info import ModelInfo, NetworkInfo
from fdhw.options import flag
from fdhw.ranges import ShapeRange
from fdhw.shapes import Shape
from fdhw.sources import Source

if TYPE_CHECKING:
    from typing_extensions import Self

logger = logging.getLogger("fdhw.tensorrt")


class Native(NamedTuple):
    """TensorRT's own objects. All but ``module`` are ``None`` until there is an engine."""

    module: Any
    runtime: Any
    engine: Any
    context: Any


class _Settings(NamedTuple):
    """What a clone inherits. A prebuilt engine has no recipe."""

    flavor: Flavor
    recipe: Recipe | None
    metadata: Mapping[str, Any]
    cuda_graph: bool
    allow_host_code: bool
    cast: bool


class TensorRTBackend(Backend):
    """An ONNX model or a serialised engine, on an NVIDIA GPU. docs/tensorrt.md has the options."""

    name = "tensorrt"

    may_write_over_inputs = True

    _device: Device
    _stream: Stream
    _settings: _Settings
    _built: Built
    _runner: Runner | None

    def __init__(
        self,
        source: object,
        *,
        device: int | str | Device = 0,
        stream: object = None,
        shapes: ShapesOption | None = None,
        fp16: bool = False,
        tf32: bool = True,
        workspace: int = DEFAULT_WORKSPACE,
        cache: bool | str | os.PathLike[str] = True,
        rebuild: bool = True,
        cuda_graph: bool = True,
        plugins: PluginsOption = (),
        allow_host_code: bool = False,
        cast: bool = False,
    ) -> None:
        options = BuildOptions.checked(shapes, fp16, tf32, workspace, plugins)
        folder, rebuild = caches.folder_for(cache), flag("rebuild", rebuild)
        flags = flag("cuda_graph", cuda_graph), flag("allow_host_code", allow_host_code)
        cast = flag("cast", cast)
        source = Source(source)
        model = _read(source, options)
        with Device.acquire(device) as gpu, ExitStack() as undo:
            own_stream = undo.enter_context(Stream(gpu, stream))
            flavor = flavors.current()
            plugin_libraries.load(flavor, options.plugins)
            with gpu.setting_up():
                if isinstance(model, OnnxSource):
                    recipe = Recipe(flavor, model, options, folder, rebuild)
                    built, metadata = recipe.load(gpu), model.file.properties
                else:
                    engine = Engine(flavor, model.plan, str(source), allow_host_code)
                    engine.check_supported()
                    recipe, metadata = None, model.metadata
                    built = Built(engine.signature, engine.profiles, engine)
            self._open(_Settings(flavor, recipe, metadata, *flags, cast), built, own_stream)
            undo.pop_all()

    @property
    def ranges(self) -> dict[str, ShapeRange]:
        """The shapes that each input may have without a rebuild; for a shape tensor, its values.

        These are copies. For an engine with several ``profiles``, they span them all.
        """
        built = self._built
        return profiles.as_ranges(built.signature, functools.reduce(profiles.union, built.profiles))

    @property
    def profiles(self) -> tuple[dict[str, ShapeRange], ...]:
        """The ranges of each of the engine's optimisation profiles."""
        built = self._built
        return tuple(profiles.as_ranges(built.signature, each) for each in built.profiles)

    @property
    def stream(self) -> Stream:
        """The stream that the model runs on."""
        return self._stream

    @property
    def native(self) -> Native:
        """TensorRT's objects, to look at. A rebuild replaces them, and a new shape the context."""
        with self.exclusively():
            module, runner = self._settings.flavor.trt, self._runner
            if runner is None:
                return Native(module, None, None, None)
            return Native(module, runner.engine.runtime, runner.engine.native, runner.lane.context)

    def serialize(self) -> bytes:
        """Return the current engine, which ``fdhw.load`` takes on the same GPU and TensorRT."""
        with self.exclusively(), self._device.current():
            if self._built.engine is None:
                raise InputError("there is no engine yet: give shapes=, or run the model once")
            return bytes(self._built.engine.serialize())

    @classmethod
    def recognizes(cls, source: Source) -> bool:
        if not source.head(1):
            return False
        content = source.content()
        return engine_format.recognizes(content) or onnx_format.recognizes(content)

    @classmethod
    def describe(cls, source: Source) -> ModelInfo:
        content = source.content()
        if not engine_format.recognizes(content):
            model = onnx_format.read(content, str(source))
            network = NetworkInfo(model.inputs, model.outputs)
            return ModelInfo("onnx", {model.name or "main": network}, metadata=model.properties)
        file = engine_format.read(content, str(source))
        with Device(0) as device, device.setting_up():
            engine = Engine(flavors.current(), file.plan, str(source))
            signature, bounds = engine.signature, engine.profiles
            del engine
        stages = tuple(
            {
                info.name: (info.shape or ())
                if info.name in signature.shape_tensors
                else profile[info.name].max
                for info in signature.inputs
            }
            for profile in bounds
        )
        network = NetworkInfo(signature.inputs, signature.outputs, stages)
        return ModelInfo("tensorrt", {"main": network}, metadata=file.metadata)

    def on_shapes(self, shapes: Sequence[Shape]) -> Sequence[Shape | None] | None:
        self._built.signature.check_named_axes(dict(zip(self._inputs.names, shapes, strict=True)))
        if self._built.signature.shape_tensors:
            return None  # their values are yet to come
        return self._select(tuple(shapes)).lane.result_shapes

    def on_infer(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Any]:
        runner = self._runner
        if runner is None or self._built.signature.shape_tensors:
            runner = self._select_by_values(inputs)
        return runner.infer(inputs, out)

    def on_enqueue(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Any]:
        runner = self._runner
        if runner is None or self._built.signature.shape_tensors:
            runner = self._select_by_values(inputs)
        return runner.enqueue(inputs, out)

    def on_synchronize(self) -> None:
        self._stream.synchronize()

    def on_clone(self, *, device: int | str | Device | None = None, stream: object = None) -> Self:
        if (
            not isinstance(device, Device | None)
            and Device.parse_index(device) == self._device.index
        ):
            device = None
        choice = self._device if device is None else device
        with Device.acquire(choice, library=self._device.library.path) as gpu, ExitStack() as undo:
            own_stream = undo.enter_context(Stream(gpu, stream))
            built = self._built if gpu.space == self._device.space else self._moved_to(gpu)
            twin = object.__new__(type(self))
            twin._open(self._settings, built, own_stream)
            undo.pop_all()
        return twin

    def on_close(self) -> None:
        runner, self._runner = self._runner, None
        self._built = self._built._replace(engine=None)
        self._settings = self._settings._replace(recipe=None)
        stream = self._stream
        steps = [stream.queue.synchronize, stream.close, stream.drop]
        if runner is not None:
            steps.insert(1, runner.close)
        self._device.gpu.release(*steps)

    def on_benchmark(self, inputs: Sequence[Array], timer: Timer) -> BenchmarkResult:
        """Bind the arrays in the first run, so that the others time the engine alone."""
        kept: list[object] = []
        no_targets = [None] * len(self.outputs)
        with resident(self.device, inputs) as arrays, self._device.current():

            def step() -> None:
                if kept and self._runner is not None and self._runner.lane.regular:
                    self._runner.lane.repeat()
                else:
                    kept[:] = [self.on_enqueue(arrays, no_targets)]
                    self.on_synchronize()

            return timer.measure(step)

    def _open(self, settings: _Settings, built: Built, stream: Stream) -> None:
        self._settings, self._built, self._stream = settings, built, stream
        self._runner = None if built.engine is None else self._new_runner(built)
        signature = built.signature
        super().__init__(
            inputs=signature.inputs,
            outputs=signature.outputs,
            device=stream.device,
            metadata=settings.metadata,
            cast=settings.cast,
        )
        stream.hold()  # callers can reach it, and must not free it under a graph

    def _new_runner(self, built: Built) -> Runner:
        return Runner(built.engine, built.signature, self._stream, self._settings.cuda_graph)

    def _moved_to(self, gpu: Device) -> Built:
        """Return this model for another GPU, which cannot share its engine."""
        built, settings = self._built, self._settings
        if built.engine is None:
            return built
        if settings.recipe is not None and gpu.name != self._device.name:
            best = {name: bounds.opt for name, bounds in built.profiles[0].items()}
            with gpu.setting_up():
                return settings.recipe.cover(gpu, built.profiles[0], best)
        plan, title = self.serialize(), built.engine.title
        with gpu.setting_up():
            engine = Engine(settings.flavor, plan, title, settings.allow_host_code)
        return built._replace(engine=engine)

    def _select_by_values(self, inputs: Sequence[Any]) -> Runner:
        shape_tensors = self._built.signature.shape_tensors
        return self._select(
            tuple(
                tuple(np.asarray(array).ravel().tolist()) if name in shape_tensors else array.shape
                for name, array in zip(self._inputs.names, inputs, strict=True)
            )
        )

    def _select(self, key: tuple[Shape, ...]) -> Runner:
        """Get ready for each input's shape or, for a shape tensor, its values."""
        runner = self._runner
        if runner is not None and runner.resume(key):
            return runner
        request = dict(zip(self._inputs.names, key, strict=True))
        profile = profiles.choose(self._built.profiles, request)
        if runner is None or profile is None:
            runner, profile = self._grow(request), 0
        runner.start(request, profile)
        return runner

    def _grow(self, request: Request) -> Runner:
        """Replace the engine with one that covers ``request``, or raise and change nothing."""
        recipe, old = self._settings.recipe, self._runner
        problem = profiles.explain(self._built.signature, self._built.profiles, request)
        if recipe is None:
            raise InputError(f"{problem}; a prebuilt engine cannot be rebuilt")
        if not recipe.rebuilds and problem:
            raise InputError(f"{problem}; widen shapes=, or load with rebuild=True")
        if problem:
            logger.warning("%s, so it is being rebuilt; shapes= avoids this", problem)
        self._stream.synchronize()
        self._device.empty_cache()  # the builder needs room to time its kernels
        with self._device.setting_up():
            built = recipe.cover(self._device, self._built.profiles[0], request)
            runner = self._new_runner(built)
            self._built, self._runner = built, runner
            if old is not None:
                unattended(old.close)
        return runner

    def __del__(self) -> None:
        if self.forked:  # TensorRT's destructors call CUDA, which a forked child cannot
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(vars(self)))
        super().__del__()


def _read(source: Source, options: BuildOptions) -> OnnxSource | engine_format.EngineFile:
    content = source.content()
    if not engine_format.recognizes(content):
        if not onnx_format.recognizes(content):
            raise ModelError(f"{source} is damaged, or neither ONNX nor a TensorRT engine")
        return OnnxSource(source)
    defaults = BuildOptions({}, False, True, DEFAULT_WORKSPACE, options.plugins)
    for option, value in vars(options).items():
        if value != getattr(defaults, option):
            raise InputError(f"{option} is an option for building, but {source} is already built")
    return engine_format.read(content, str(source))
