"""Pass a call on to a model that may learn the names and number of its inputs from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fdhw.backends.arguments import Array, Tensors
from fdhw.backends.base import Backend
from fdhw.info import TensorInfo


def may_learn(model: Backend) -> bool:
    """Tell whether ``model`` can take a call that does not match the inputs that it declares."""
    return type(model)._admit_inputs is not Backend._admit_inputs


def map_arrays(model: Backend, given: Any, change: Callable[[Array], Any]) -> Any:
    """Return a call's inputs, by name or in order as they came, with ``change`` made to each."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = list(enumerate(given if isinstance(given, list | tuple) else [given]))
    tensors = Tensors("input", [TensorInfo(str(name)) for name, _ in pairs], model.device)
    changed = {
        name: change(tensors.adopt_input(place, value, model._cast))
        for place, (name, value) in enumerate(pairs)
    }
    return changed if isinstance(given, Mapping) else list(changed.values())
