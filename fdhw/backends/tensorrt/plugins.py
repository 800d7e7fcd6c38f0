"""Load libraries of TensorRT plugins."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fdhw.backends.tensorrt import log
from fdhw.backends.tensorrt.flavor import Flavor
from fdhw.errors import InputError, UnavailableError


def as_paths(option: Any) -> tuple[Path, ...]:
    """Check the ``plugins`` option: one path or several."""
    single = isinstance(option, str | bytes) or not isinstance(option, Iterable)
    paths = []
    for value in [option] if single else option:
        if not isinstance(value, str | os.PathLike):
            raise InputError(f"plugins must be paths of shared libraries, not {value!r}")
        if not os.path.isfile(value):
            raise UnavailableError(f"the plugin library {os.fspath(value)!r} does not exist")
        paths.append(Path(value).resolve())
    return tuple(paths)


def load(flavor: Flavor, paths: Iterable[Path]) -> None:
    """Register each library's plugins, once, for the life of the process."""
    for path in map(str, paths):
        if path in flavor.loaded_plugins:
            continue
        try:
            library = ctypes.CDLL(path)
        except OSError as error:
            raise UnavailableError(f"the plugin library {path} does not load: {error}") from None
        # One kind registers itself as it loads. The other waits to be asked for its creators.
        if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
            log.take_errors()
            if flavor.trt.get_plugin_registry().load_library(path) is None:
                raise UnavailableError(
                    f"TensorRT refuses the plugin library {path}: {log.call_failed('load_library')}"
                )
        flavor.loaded_plugins[path] = library
