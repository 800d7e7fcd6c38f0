"""Find TensorRT, and hide how releases 10 and 11 and TensorRT-RTX differ."""

from __future__ import annotations

import importlib
import os
import threading
from dataclasses import dataclass
from typing import Any

from fdhw import libraries
from fdhw.backends.tensorrt import log
from fdhw.errors import UnavailableError

_MODULES = ("tensorrt", "tensorrt_rtx")
_VARIABLE = "FDHW_TENSORRT"
_TURING = (7, 5)

_lock = threading.Lock()


@dataclass(frozen=True)
class Installation:
    """The TensorRT in use: the name of its module, and its version."""

    name: str
    version: str


class Flavor:
    """One TensorRT module, with its logger and its stock plugins registered."""

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.installation = Installation(trt.__name__, trt.__version__)
        self.is_rtx = hasattr(trt, "IRuntimeCache")
        major = trt.__version__.partition(".")[0]
        if not self.is_rtx and major not in ("10", "11"):
            raise UnavailableError(
                f"{trt.__name__} {trt.__version__} is not supported: install release 10 or 11"
            )
        # Without the flag, a network's precision is that of its graph.
        self.has_fp16_flag = hasattr(trt.BuilderFlag, "FP16")
        self.logger = log.new_bridge(trt)
        self.loaded_plugins: dict[str, Any] = {}
        if not trt.init_libnvinfer_plugins(self.logger, ""):
            raise log.call_failed("init_libnvinfer_plugins")

    def create_network(self, builder: Any, fp16: bool) -> Any:
        """Return a strongly typed network, unless the builder is to choose half precision."""
        typed = getattr(self.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        weak = typed is None or (fp16 and self.has_fp16_flag)
        return builder.create_network(0 if weak else 1 << int(typed or 0))

    def configure(self, config: Any, fp16: bool, capability: tuple[int, int] | None) -> None:
        """Set the builder options that not every flavour has."""
        trt = self.trt
        if fp16 and self.has_fp16_flag:
            config.set_flag(trt.BuilderFlag.FP16)
        if self.is_rtx:
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or it cannot be captured
            if capability == _TURING:  # its portable engines leave Turing out
                config.num_compute_capabilities = 1
                config.set_compute_capability(trt.ComputeCapability.SM75, 0)

    def context_settings(self, engine: Any) -> tuple[Any, ...]:
        """Return what ``create_execution_context`` takes, and then what must live as long.

        The caller provides the scratch memory, so that contexts can share it. RTX compiles
        kernels for each new context, unless they share a runtime cache.
        """
        strategy = self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self.is_rtx:
            return (strategy,)
        config = engine.create_runtime_config()
        if config is None:
            raise log.call_failed("create_runtime_config")
        config.set_execution_context_allocation_strategy(strategy)
        # The default, LAZY, starts on slow general kernels, which a graph would keep for good.
        eager = self.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        config.dynamic_shapes_kernel_specialization_strategy = eager
        cache = config.create_runtime_cache()
        if cache is None or not config.set_runtime_cache(cache):
            raise log.call_failed("set_runtime_cache")
        return config, cache

    def scratch_size(self, engine: Any) -> int:
        """Return the bytes of scratch memory that serve any of an engine's profiles."""
        if hasattr(engine, "device_memory_size_v2"):
            return int(engine.device_memory_size_v2)
        return int(engine.device_memory_size)  # 10.0

    def set_scratch(self, context: Any, ptr: int, nbytes: int) -> None:
        """Give a context its scratch memory."""
        if hasattr(context, "set_device_memory"):
            context.set_device_memory(ptr, nbytes)
        else:
            context.device_memory = ptr  # 10.0

    def may_capture(self, context: Any, stream: int) -> bool:
        """Tell whether a capture is worth trying. Only RTX can say in advance."""
        return not self.is_rtx or bool(context.is_stream_capturable(stream))

    def profile_values(self, engine: Any, name: str, profile: int) -> Any:
        """Return a shape tensor's bounds. The bindings name these two arguments the wrong way."""
        return engine.get_tensor_profile_values(profile, name)

    def aliased_input(self, engine: Any, output: str) -> str | None:
        """Return the input that an output updates in place, which recent releases can express."""
        ask = getattr(engine, "get_aliased_input_tensor", None)
        return None if ask is None else ask(output) or None

    def __str__(self) -> str:
        return f"{self.installation.name} {self.installation.version}"


def current() -> Flavor:
    """Return the TensorRT that a newly loaded model uses."""
    trt = libraries.substitute_for("tensorrt") or _import()
    with _lock:
        # TensorRT keeps using the first logger that it is given, so the module keeps it alive.
        flavor: Flavor | None = getattr(trt, "_fdhw_flavor", None)
        if flavor is None:
            flavor = trt._fdhw_flavor = Flavor(trt)
        return flavor


def installation() -> Installation:
    """Return which TensorRT fdhw would use, or raise ``UnavailableError``. It needs no GPU."""
    return current().installation


def _import() -> Any:
    chosen = os.environ.get(_VARIABLE)
    if chosen and chosen not in _MODULES:
        raise UnavailableError(f"{_VARIABLE} must be {' or '.join(_MODULES)}, not {chosen!r}")
    names = (chosen,) if chosen else _MODULES
    for name in names:
        try:
            module = importlib.import_module(name)
        except (ImportError, OSError) as error:
            if isinstance(error, ModuleNotFoundError) and error.name == name:
                continue
            raise UnavailableError(f"{name} is installed, but does not import: {error}") from error
        if hasattr(module, "Runtime"):  # any folder of that name imports, too
            return module
    raise UnavailableError(
        f"TensorRT is missing (no module {' or '.join(names)}): install fdhw's 'tensorrt' extra, "
        "or 'tensorrt-rtx' for an RTX card"
    )
