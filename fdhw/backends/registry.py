"""Find the backend for a name or for a model."""

from __future__ import annotations

import logging
from typing import Any

from fdhw import catalog
from fdhw.backends.base import Backend
from fdhw.cpu import CpuDevice
from fdhw.errors import InputError, ModelError, UnavailableError
from fdhw.info import ModelInfo
from fdhw.interrupts import pass_on
from fdhw.options import check_keywords, flag
from fdhw.sources import Source

logger = logging.getLogger("fdhw")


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
        device = options.get("device")
        chosen = backend_for(Source(source), device) if backend is None else backend_named(backend)
    check_keywords(chosen.__init__, options, f"the {chosen.name or chosen.__name__} backend")
    construct: Any = chosen
    try:
        model: Backend = construct(source, **options)
    except UnavailableError as error:
        is_default = backend is None and "device" not in options
        if is_default and backend_for(Source(source), "cpu") is not chosen:
            raise UnavailableError(f"{error}; to run it on the CPU, pass device='cpu'") from error
        raise
    return model


def inspect(source: object) -> ModelInfo:
    """Describe a model without running any code from it."""
    source = Source(source)
    return backend_for(source).describe(source)


def backend_named(name: str) -> type[Backend]:
    """Return a built-in backend, or one from the ``fdhw.backends`` entry-point group."""
    return catalog.find("backend", name, Backend)  # type: ignore[type-abstract]


def backend_for(source: Source, device: object = None) -> type[Backend]:
    """Return the first backend that recognises ``source``, among those for ``device``."""
    on_cpu = isinstance(device, CpuDevice) or str(device) in ("cpu", "cpu:0")
    for name in sorted(catalog.BACKENDS, key=lambda n: catalog.BACKENDS[n].is_for_cpu != on_cpu):
        if (backend := backend_named(name)).recognizes(source):
            return backend
    for name in catalog.plugins("backend"):
        try:
            if (backend := backend_named(name)).recognizes(source):
                return backend
        except Exception as error:  # one broken package must not hide the others
            pass_on(error)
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
        f"({', '.join(filter(None, (each.formats for each in catalog.BACKENDS.values())))})"
    )
