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
    """Something with a ``close()``. Subclasses free the native side in ``on_release``."""

    noun: ClassVar[str] = "resource"
    # Whoever makes calls on its siblings must be stopped before those are closed.
    closes_first: ClassVar[bool] = False

    # Whether this can no longer be used. It is true at first, so a half-built one frees nothing.
    closed = True
    forked = False
    _closes_when_empty = False

    def __init__(self, parent: Resource | None = None) -> None:
        """Start owning. Closing ``parent`` closes this, and ``parent`` is released after it."""
        if parent is not None:
            try:
                parent.hold()
            except ClosedError:
                self.on_orphaned()
                raise
        self._parent = parent
        self._owners: dict[int, Resource] = {}
        self._dependents: _Registry = {}
        self.holds: list[None] = [None]
        self._steps = {"close": True, "release": True}  # popped, so that each happens once
        self.closed = False
        _unreleased[id(self)] = weakref.ref(self)
        if parent is not None:
            parent.own(self)

    def close(self) -> None:
        """Free this and whatever it made. Closing again does nothing."""
        if self.closed or not self._steps.pop("close", False):
            return
        self.closed = True
        try:
            for owner in self._owners.values():
                owner._dependents.pop(id(self), None)
                if owner._closes_when_empty:
                    owner.close_when_empty()
            if self._dependents:
                _close_all(self._dependents)
        finally:
            self.drop()

    def close_when_empty(self) -> None:
        """Close as soon as nothing is left that closing would take along."""
        self._closes_when_empty = True
        if not self._dependents:
            self.close()

    def on_release(self) -> None:
        """Free the native side. Runs once, on any thread, perhaps from the garbage collector."""

    def on_orphaned(self) -> None:
        """Clean up when the parent closed between the native allocation and ``__init__``."""

    def own(self, dependent: Resource) -> None:
        """Close ``dependent`` along with this, and keep this alive for as long as it is."""
        dependent._owners[id(self)] = self
        self._dependents[id(dependent)] = weakref.ref(dependent)

    def held(self) -> Hold:
        """Put off the release for a ``with`` block. Entering raises if this is closed."""
        return Hold(self)

    def hold(self) -> None:
        """Put off the release until the matching ``drop``. Raises if already closed."""
        if not self.closed:
            self.holds.append(None)
            if not self.closed:
                return
            self.drop()
        raise self.closed_error()

    def drop(self) -> None:
        """End one ``hold``. The last to go releases."""
        holds = self.holds
        holds.pop()
        if holds or not self._steps.pop("release", False):
            return
        _unreleased.pop(id(self), None)
        parent, self._parent = self._parent, None
        try:
            self.on_release()
        finally:
            if parent is not None:
                parent.drop()
            self._owners = {}

    def check_open(self) -> None:
        """Raise if this is closed."""
        if self.closed:
            raise self.closed_error()

    def closed_error(self) -> ClosedError:
        """Return the error for a use after closing."""
        if self.forked:
            return ClosedError(
                f"this {self.noun} was opened before a fork and belongs to the parent process; "
                "start workers with the 'spawn' method and open it there"
            )
        return ClosedError(f"this {self.noun} is closed")

    def __enter__(self) -> Self:
        self.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if not self.closed:
            self.close_unattended()

    def close_unattended(self) -> None:
        """Close for the garbage collector or at exit, logging a failure."""
        try:
            self.close()
        except Exception as error:  # there is no caller to raise it to
            # Only its text: a log record that kept the traceback would keep the parents too.
            logger.warning("could not release a %s: %s", self.noun, repr(error))

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {self.noun} cannot be copied or pickled")


class Hold:
    """What ``Resource.held`` gives. A generator would cost four times as much."""

    __slots__ = ("_resource",)

    def __init__(self, resource: Resource) -> None:
        self._resource = resource

    def __enter__(self) -> None:
        self._resource.hold()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._resource.drop()


class SerialResource(Resource):
    """A resource whose calls take turns. Its lock is free whenever it can be collected."""

    def __init__(self, parent: Resource | None = None) -> None:
        self.call_lock = threading.RLock()
        super().__init__(parent)

    def close(self) -> None:
        """Wait for a call in progress, then free this and whatever it made."""
        if not self.closed:  # a forked child may have inherited the lock while it was taken
            with self.call_lock:
                super().close()

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Keep other calls out, and this unreleased, for a block."""
        self.check_open()
        with self.call_lock, self.held():
            yield


def unreleased() -> list[Resource]:
    """Return every resource whose native side still exists, oldest first."""
    return list(_alive(_unreleased))


def _alive(registry: _Registry) -> Iterator[Resource]:
    for reference in registry.copy().values():
        if (resource := reference()) is not None:
            yield resource


def _closing_order(registry: _Registry) -> list[Resource]:
    return sorted(_alive(registry), key=lambda resource: resource.closes_first)[::-1]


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
        resource.close_unattended()


def _disown_after_fork() -> None:
    for resource in unreleased():
        resource.closed = resource.forked = True
        resource._steps.clear()
    _unreleased.clear()


os.register_at_fork(after_in_child=_disown_after_fork)
