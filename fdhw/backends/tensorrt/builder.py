"""Turn an ONNX model into a serialised engine."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fdhw.backends.tensorrt import flavor as flavors
from fdhw.backends.tensorrt import half, log, profiles
from fdhw.backends.tensorrt import plugins as plugin_libraries
from fdhw.backends.tensorrt.flavor import Flavor
from fdhw.backends.tensorrt.onnx_source import OnnxSource
from fdhw.backends.tensorrt.profiles import Profile
from fdhw.backends.tensorrt.signature import Signature
from fdhw.errors import InputError, ModelError
from fdhw.formats import onnx
from fdhw.options import flag, integer
from fdhw.ranges import ShapeRange
from fdhw.shapes import MAX_BYTES
from fdhw.sources import Source

DEFAULT_WORKSPACE = 2**30

Progress = Callable[[str, int, int], object]
ShapesOption = Mapping[str, Sequence[Sequence[int] | None] | ShapeRange]
PluginsOption = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class BuildOptions:
    """The options that change an engine."""

    shapes: Profile
    fp16: bool
    tf32: bool
    workspace: int
    plugins: tuple[Path, ...]

    @classmethod
    def checked(
        cls, shapes: Any, fp16: Any, tf32: Any, workspace: Any, plugins: Any
    ) -> BuildOptions:
        """Make one from a caller's values."""
        return cls(
            profiles.parse(shapes),
            flag("fp16", fp16),
            flag("tf32", tf32),
            integer("workspace", workspace, 0, MAX_BYTES),
            plugin_libraries.as_paths(plugins),
        )


def build_engine(
    source: object,
    *,
    shapes: ShapesOption | None = None,
    fp16: bool = False,
    tf32: bool = True,
    workspace: int = DEFAULT_WORKSPACE,
    plugins: PluginsOption = (),
    progress: Progress | None = None,
) -> bytes:
    """Build an ONNX model, a path or bytes, and return the engine. TensorRT-RTX needs no GPU.

    ``shapes`` must bound every input whose shape varies. ``progress(phase, done, total)`` hears
    of each step, with counts for the whole build; an exception from it cancels the build.
    """
    options = BuildOptions.checked(shapes, fp16, tf32, workspace, plugins)
    source = Source(source)
    if not onnx.recognizes(source.content()):
        raise ModelError(f"{source} is damaged, or is not an ONNX model")
    model = OnnxSource(source)
    flavor = flavors.current()
    plugin_libraries.load(flavor, options.plugins)
    with parsed(flavor, model, options) as network:
        profile = profiles.initial(network.signature, options.shapes)
        for name in profiles.unbounded(network.signature, profile):
            declared = next(info.shape for info in network.signature.inputs if info.name == name)
            varies = "values" if name in network.signature.shape_tensors else f"shape {declared}"
            raise InputError(f"input {name!r} has varying {varies}: give its min, opt and max")
        return network.build(profile, progress=progress)


@contextmanager
def parsed(flavor: Flavor, model: OnnxSource, options: BuildOptions) -> Iterator[Network]:
    """Parse a model, in half precision if the options and the flavour call for that."""
    model.check_unchanged()
    convert = options.fp16 and not flavor.has_fp16_flag
    with half.converted(model) if convert else nullcontext((model.data, model.path)) as files:
        yield Network(flavor, model.title, options, *files)


class Network:
    """A parsed model."""

    def __init__(
        self, flavor: Flavor, title: str, options: BuildOptions, data: bytes, path: Path | None
    ) -> None:
        self._flavor, self._title, self._options = flavor, title, options
        log.take_errors()
        try:
            self._builder = flavor.trt.Builder(flavor.logger)
        except TypeError as error:  # how pybind11 reports a null factory result
            raise log.call_failed("Builder", str(error)) from None
        self._network = flavor.create_network(self._builder, options.fp16)
        if self._network is None:
            raise log.call_failed("create_network")
        self._parser = flavor.trt.OnnxParser(self._network, flavor.logger)  # owns the weights
        with log.deferring_interrupts():
            accepted = self._parser.parse(data, str(path)) if path else self._parser.parse(data)
        if not accepted:
            errors = map(self._parser.get_error, range(self._parser.num_errors))
            logged = log.take_errors()
            reasons = "; ".join(dict.fromkeys(map(_parser_reason, errors))) or logged
            raise ModelError(f"{flavor} cannot parse {title}: {reasons}")
        self.signature = Signature.of_network(self._network)

    def build(
        self,
        profile: Profile,
        capability: tuple[int, int] | None = None,
        progress: Progress | None = None,
    ) -> bytes:
        """Build for ``profile``, which bounds every input, and for a GPU of ``capability``."""
        trt, options = self._flavor.trt, self._options
        config = self._builder.create_builder_config()
        if config is None:
            raise log.call_failed("create_builder_config")
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
        (config.set_flag if options.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        self._flavor.configure(config, options.fp16, capability)
        self._add_profile(config, profile)
        with log.deferring_interrupts() as interruptions:
            config.progress_monitor = _new_monitor(trt, progress, interruptions)
            plan = self._builder.build_serialized_network(self._network, config)
        if plan is None:
            raise log.model_refused("build_serialized_network", f"cannot build {self._title}")
        return bytes(plan)

    def _add_profile(self, config: Any, profile: Profile) -> None:
        shape_tensors = self.signature.shape_tensors
        varying = [info.name for info in self.signature.inputs if -1 in (info.shape or ())]
        if not varying and not shape_tensors:
            return
        native = self._builder.create_optimization_profile()
        for name in (*varying, *shape_tensors):
            set_bounds = native.set_shape_input if name in shape_tensors else native.set_shape
            try:
                set_bounds(name, *profile[name])
            except (RuntimeError, TypeError, ValueError) as error:
                raise InputError(
                    f"TensorRT refuses the range {profile[name]} of input {name!r}: "
                    f"{log.take_errors() or error}"
                ) from None
        if config.add_optimization_profile(native) < 0:
            raise log.call_failed("add_optimization_profile")


def _parser_reason(error: Any) -> str:
    operator, node = error.node_operator(), error.node_name()
    if not operator:
        return str(error.desc())
    where = f" (node {node!r})" if node else ""
    return f"operator {operator}{where} is not supported as used ({error.desc()})"


def _new_monitor(trt: Any, progress: Progress | None, interruptions: list[BaseException]) -> Any:
    """Return an ``IProgressMonitor`` that reports to ``progress``, and stops once interrupted."""

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        root = ""
        done = total = 0

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            if parent_phase is None:
                self.root, self.done, self.total = phase_name, 0, num_steps
            self.report(phase_name)

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase_name == self.root:
                self.done = step + 1
            self.report(phase_name)
            return not interruptions

        def phase_finish(self, phase_name: str) -> None:
            if phase_name == self.root:
                self.done = self.total
                self.report(phase_name)

        def report(self, phase: str) -> None:
            try:
                if progress is not None and not interruptions:
                    progress(phase, self.done, self.total)
            except BaseException as error:  # TensorRT would print it and carry on
                interruptions.append(error)

    return Monitor()
