"""Ownership of native resources: who frees what, once, and in which order.

*Closing* a resource is immediate: any later use raises. *Releasing* it, the native free, waits
until nothing holds it. Its children hold it, so they go first whichever way the garbage
collector visits them. So do calls in progress, and exports to other libraries.

Holding takes no lock, because a finalizer can run on any thread at any moment. Holds are items
of a list, whose ``append`` and ``pop`` are atomic.
"""

from __future__ import annotations

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, ClassVar, NoReturn

from fdhw.errors import ClosedError

if TYPE_CHECKING:
    from typing_extensions import Self

logger = logging.getLogger("fdhw")

_Registry = dict[int, "weakref.ref[Resource]"]
_unreleased: _Registry = {}


class Resource:
    """Something with a ``close()``. Subclasses free the native side in ``_release``."""

    _noun: ClassVar[str] = "resource"
    # Whoever makes calls on its siblings must be stopped before those are closed.
    _closes_first: ClassVar[bool] = False

    _closed = True  # until __init__ runs, so that a half-built object releases nothing
    _forked = False

    def __init__(self, parent: Resource | None = None) -> None:
        """Start owning. Closing ``parent`` closes this, and ``parent`` is released after it."""
        if parent is not None:
            try:
                parent._hold()
            except ClosedError:
                self._orphaned()
                raise
        self._parent = parent
        self._owners: list[Resource] = []
        self._dependents: _Registry = {}
        self._holds: list[None] = [None]
        self._steps = {"close": True, "release": True}  # popped, so that each happens once
        self._closed = False
        _unreleased[id(self)] = weakref.ref(self)
        if parent is not None:
            parent._own(self)

    @property
    def closed(self) -> bool:
        """Whether this can no longer be used."""
        return self._closed

    def close(self) -> None:
        """Free this and whatever it made. Closing again does nothing."""
        if self._closed or not self._steps.pop("close", False):
            return
        self._closed = True
        for owner in self._owners:
            owner._dependents.pop(id(self), None)
        try:
            if self._dependents:
                _close_all(self._dependents)
        finally:
            self._drop()

    def _release(self) -> None:
        """Free the native side. Runs once, on any thread, perhaps from the garbage collector."""

    def _orphaned(self) -> None:
        """Clean up when the parent closed between the native allocation and ``__init__``."""

    def _own(self, dependent: Resource) -> None:
        """Close ``dependent`` along with this, and keep this alive for as long as it is."""
        dependent._owners.append(self)
        self._dependents[id(dependent)] = weakref.ref(dependent)

    def _hold(self) -> None:
        """Put off the release until the matching ``_drop``. Raises if already closed."""
        if not self._closed:
            self._holds.append(None)
            if not self._closed:
                return
            self._drop()
        raise self._closed_error()

    def _drop(self) -> None:
        holds = self._holds
        holds.pop()
        if holds or not self._steps.pop("release", False):
            return
        _unreleased.pop(id(self), None)
        parent, self._parent = self._parent, None
        try:
            self._release()
        finally:
            if parent is not None:
                parent._drop()
            self._owners = []

    def _check_open(self) -> None:
        if self._closed:
            raise self._closed_error()

    def _closed_error(self) -> ClosedError:
        if self._forked:
            return ClosedError(
                f"this {self._noun} was opened before a fork and belongs to the parent process; "
                "start workers with the 'spawn' method and open it there"
            )
        return ClosedError(f"this {self._noun} is closed")

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if not self._closed:
            self._close_unattended()

    def _close_unattended(self) -> None:
        try:
            self.close()
        except Exception as error:  # there is no caller to raise it to
            # Only its text: a log record that kept the traceback would keep the parents too.
            logger.warning("could not release a %s: %s", self._noun, repr(error))

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {self._noun} cannot be copied or pickled")


class SerialResource(Resource):
    """A resource whose calls take turns. Its lock is free whenever it can be collected."""

    def __init__(self, parent: Resource | None = None) -> None:
        self._lock = threading.RLock()
        super().__init__(parent)

    def close(self) -> None:
        """Wait for a call in progress, then free this and whatever it made."""
        if not self._closed:  # a forked child may have inherited the lock while it was taken
            with self._lock:
                super().close()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Keep other calls out, and this unreleased, for a block."""
        self._check_open()
        with self._lock:
            self._hold()
            try:
                yield
            finally:
                self._drop()


def unreleased() -> list[Resource]:
    """Return every resource whose native side still exists, oldest first."""
    return list(_alive(_unreleased))


def _alive(registry: _Registry) -> Iterator[Resource]:
    for reference in registry.copy().values():
        if (resource := reference()) is not None:
            yield resource


def _closing_order(registry: _Registry) -> list[Resource]:
    return sorted(_alive(registry), key=lambda resource: resource._closes_first)[::-1]


def _close_all(registry: _Registry) -> None:
    failures: list[BaseException] = []
    for resource in _closing_order(registry):
        try:
            resource.close()
        except BaseException as failure:  # the rest must still be freed
            failures.append(failure)
    if failures:
        raise failures[0]


@atexit.register
def _close_at_exit() -> None:
    for resource in _closing_order(_unreleased):
        resource._close_unattended()


def _disown_after_fork() -> None:
    for resource in unreleased():
        resource._closed = resource._forked = True
        resource._steps.clear()
    _unreleased.clear()


os.register_at_fork(after_in_child=_disown_after_fork)
