"""Find the backend for a name or for a model."""

from __future__ import annotations

import importlib
import logging
from typing import TYPE_CHECKING, Any

from fdhw.backends.base import Backend
from fdhw.errors import InputError, ModelError, UnavailableError
from fdhw.info import ModelInfo
from fdhw.options import check_keywords, flag
from fdhw.sources import Source

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

logger = logging.getLogger("fdhw")

# In the order that they are asked about a model: those with the surest signatures come first.
BUILT_IN = {
    "sophgo": "SophgoBackend",
    "poros": "PorosBackend",
    "paddle_mobile": "PaddleMobileBackend",
    "tensorrt": "TensorRTBackend",
}


def load(
    source: object,
    *,
    backend: str | type[Backend] | None = None,
    isolate: bool = False,
    timeout: float | None = None,
    **options: Any,
) -> Backend:
    """Load a model from a path, from bytes, or from an object that a backend knows.

    The backend follows from the content, unless its name or its class is given. ``options`` go to
    its constructor. With ``isolate`` it runs in a child process: a crash there, or a call that
    takes more than ``timeout`` seconds, raises ``CrashError``.
    """
    if flag("isolate", isolate):
        from fdhw.backends.isolation.backend import load_isolated

        return load_isolated(Source(source), timeout, {"backend": backend, **options})
    if timeout is not None:
        raise InputError("timeout needs isolate=True: only a separate process can be stopped")
    if isinstance(backend, type) and issubclass(backend, Backend):
        chosen = backend
    else:
        chosen = backend_for(Source(source)) if backend is None else backend_named(backend)
    check_keywords(chosen.__init__, options, f"the {chosen.name or chosen.__name__} backend")
    construct: Any = chosen
    model: Backend = construct(source, **options)
    return model


def inspect(source: object) -> ModelInfo:
    """Describe a model without running any code from it."""
    source = Source(source)
    return backend_for(source).describe(source)


def backend_named(name: str) -> type[Backend]:
    """Return a built-in backend, or one from the ``fdhw.backends`` entry-point group."""
    if isinstance(name, str) and name in BUILT_IN:
        built_in: type[Backend] = getattr(
            importlib.import_module(f"fdhw.backends.{name}"), BUILT_IN[name]
        )
        return built_in
    plugins = _plugins()
    if not isinstance(name, str) or name not in plugins:
        raise InputError(
            f"there is no backend {name!r}; there are {', '.join([*BUILT_IN, *plugins])}"
        )
    try:
        found = plugins[name].load()
    except Exception as error:  # another package's import can raise anything
        raise UnavailableError(f"the backend {name!r} does not import: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise UnavailableError(f"the backend {name!r} is {found!r}, not a subclass of fdhw.Backend")
    return found


def backend_for(source: Source) -> type[Backend]:
    """Return the first backend that recognises ``source``."""
    for name in BUILT_IN:
        if (backend := backend_named(name)).recognizes(source):
            return backend
    for name in _plugins():
        try:
            if (backend := backend_named(name)).recognizes(source):
                return backend
        except Exception as error:  # one broken package must not hide the others
            logger.warning("the backend %r could not be asked about %s: %s", name, source, error)
    head = source.head()
    if source.path is None and source.data is None:
        raise ModelError(f"{source} is not a model: pass a path, bytes or a torch module")
    if head.startswith(b"version https://git-lfs"):
        raise ModelError(f"{source} is a Git LFS pointer, not the model: run 'git lfs pull'")
    if not head and not (source.path and source.path.is_dir()):
        raise ModelError(f"{source} is empty")
    raise ModelError(
        f"{source} is damaged, or in none of the formats that fdhw reads "
        "(bmodel, ONNX, TensorRT engine, TorchScript, .pt2, .poros, Paddle Fluid)"
    )


def _plugins() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group="fdhw.backends")}
