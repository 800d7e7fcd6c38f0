"""Check the plain values that callers pass as options."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fdhw.errors import InputError


def flag(name: str, value: object) -> bool:
    """Return ``value`` as a bool. Truthiness is not enough: ``"no"`` must not mean yes."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def integer(name: str, value: Any, minimum: int = 0, maximum: int | None = None) -> int:
    """Return ``value`` as an int from ``minimum`` to ``maximum``."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise InputError(f"{name} must be an integer, not {value!r}")
    if number < minimum:
        raise InputError(f"{name} must be at least {minimum}, not {number}")
    if maximum is not None and number > maximum:
        raise InputError(f"{name} must be at most {maximum}, not {number}")
    return number


def check_keywords(function: Callable[..., object], given: Iterable[str], what: str) -> None:
    """Refuse any name in ``given`` that is not a keyword-only parameter of ``function``."""
    if not given:
        return
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    for name in given:
        if name not in known:
            raise InputError(f"{what} has no option {name!r}; it has {', '.join(known) or 'none'}")
