"""Pass a call on to a model that may learn the names and number of its inputs from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fdhw.backends.arguments import Array, Tensors
from fdhw.backends.base import Backend
from fdhw.info import TensorInfo

_CONSTANTS = str, int, float, type(None)
_NOT_ARRAYS = Mapping, list, tuple, *_CONSTANTS


def may_learn(model: Backend) -> bool:
    """Tell whether ``model`` can take a call that does not match the inputs that it declares."""
    return type(model)._admit_inputs is not Backend._admit_inputs


def is_flat(given: Any) -> bool:
    """Tell whether a call has arrays alone: no nesting, Python number, string or ``None``."""
    if isinstance(given, Mapping):
        given = given.values()
    elif not isinstance(given, list | tuple):
        given = [given]
    return not any(isinstance(value, _NOT_ARRAYS) for value in given)


def map_arrays(model: Backend, given: Any, change: Callable[[Array], Any]) -> Any:
    """Return a call's inputs in the form that they came in, with ``change`` made to each array."""

    def visit(value: Any, name: object) -> Any:
        if isinstance(value, Mapping):
            return {key: visit(item, key) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [visit(item, place) for place, item in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, _CONSTANTS):
            return value
        tensors = Tensors("input", [TensorInfo(str(name))], model.device)
        return change(tensors.adopt_input(0, value, cast=False))

    return visit(given, 0)
