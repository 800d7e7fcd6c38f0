"""Send TensorRT's log to ``logging``, and keep its errors for the exception that follows."""

from __future__ import annotations

import logging
import re
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fdhw.errors import DriverError, Error, ModelError, OutOfMemoryError

logger = logging.getLogger("fdhw.tensorrt")

# By ILogger.Severity: INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE.
_LEVELS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
_OUT_OF_MEMORY = re.compile("out ?of ?memory|cudaErrorMemoryAllocation", re.IGNORECASE)


class _Recent(threading.local):
    def __init__(self) -> None:
        self.errors: deque[str] = deque(maxlen=8)


_recent = _Recent()


def new_bridge(trt: Any) -> Any:
    """Return an ``ILogger`` of the module ``trt``. It must outlive all that TensorRT makes."""

    class Bridge(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            level = _LEVELS[int(severity)]
            if level >= logging.ERROR:
                _recent.errors.append(message.strip())
            logger.log(level, "%s", message)

    return Bridge()


@contextmanager
def deferring_interrupts() -> Iterator[list[BaseException]]:
    """Give a list of exceptions, the first of which is raised on leaving. Ctrl-C goes there.

    During a long call, Python runs only in TensorRT's callbacks, whose exceptions it discards.
    """
    caught: list[BaseException] = []
    takes_over = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if takes_over:
        signal.signal(signal.SIGINT, lambda *_: caught.append(KeyboardInterrupt()))
    try:
        yield caught
    finally:
        if takes_over:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if caught:
        take_errors()
        raise caught[0]


def take_errors() -> str:
    """Return, and forget, the errors that TensorRT has logged on this thread."""
    text = "; ".join(_recent.errors)
    _recent.errors.clear()
    return text


def call_failed(function: str, detail: str = "") -> DriverError:
    """Return the error for a call that has just failed."""
    text = take_errors() or detail
    kind = OutOfMemoryError if _OUT_OF_MEMORY.search(text) else DriverError
    return kind(function, detail=text)


def model_refused(function: str, problem: str) -> Error:
    """Like ``call_failed``, for a call that fails by the model's fault unless memory ran out."""
    error = call_failed(function)
    if isinstance(error, OutOfMemoryError):
        return error
    return ModelError(f"{problem}: {error}")
