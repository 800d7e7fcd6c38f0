"""Use torch without leaving a trace: no warning, no changed flag, no foreign exception."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from fdhw.errors import Error, ModelError, OutOfMemoryError

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")

# Warning filters, and the state of torch's exporters, belong to the whole process.
_compiling = threading.RLock()


@contextmanager
def quietly() -> Iterator[list[warnings.WarningMessage]]:
    """Collect warnings, such as TorchScript's deprecation, instead of showing them.

    What the block makes must outlast a caller's inference mode, so that is suspended too.
    """
    with _compiling, torch.inference_mode(False), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def summary(error: BaseException) -> str:
    """Return the cause of a torch error in one line, without its tracebacks."""
    while error.__cause__ is not None and not isinstance(error, Error):
        error = error.__cause__
    text = str(error).partition("\nException raised from")[0]
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [type(error).__name__]
    if "Traceback of TorchScript" in text:
        causes = [
            line for line in lines if line.partition(": ")[0].endswith(("Error", "Exception"))
        ]
        return (causes or lines)[-1][:500]
    return lines[0][:500]


def translated(error: Exception, doing: str) -> Error:
    """Return the fdhw error for whatever torch or a model's own code raised."""
    if isinstance(error, Error):
        return error
    # TorchScript's interpreter keeps only the text of an error, not its type.
    if isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY):
        return OutOfMemoryError("torch", detail=summary(error))
    return ModelError(f"{doing}: {summary(error)}")


@contextmanager
def reporting(doing: str) -> Iterator[None]:
    """Turn any exception into an fdhw error that begins with ``doing``."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise translated(error, doing) from error


class _Tf32Switch:
    """torch's TF32 flags are global, so only runs that agree on them may overlap."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._users = 0
        self._allowed = False
        self._undo = ExitStack()

    @contextmanager
    def __call__(self, allowed: bool) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._users or self._allowed == allowed)
            if not self._users:
                self._set("tf32" if allowed else "ieee")
                self._allowed = allowed
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                if not self._users:
                    self._undo.close()
                    self._changed.notify_all()

    def _set(self, precision: str) -> None:
        # A flag that was never set follows its parent, and cannot always be put back in that
        # state. So the parent goes first, and a child is touched only if it did not follow.
        backends = torch.backends
        parent = backends.cudnn  # despite the name, it covers cuBLAS too
        for flag in (parent, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul):
            before = flag.fp32_precision
            if before != precision:
                inherited = flag is parent and before == backends.fp32_precision
                self._undo.callback(
                    setattr, flag, "fp32_precision", "none" if inherited else before
                )
                flag.fp32_precision = precision


tf32_allowed = _Tf32Switch()
