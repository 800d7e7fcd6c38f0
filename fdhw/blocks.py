"""Keep freed blocks for reuse, because allocating one takes a device longer than a small copy."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar


class _Sized(Protocol):
    size: int


Block = TypeVar("Block", bound=_Sized)


def size_class(nbytes: int, least: int) -> int:
    """Round up, by an eighth at most, to a multiple of ``least`` that similar requests share."""
    step = 1 << nbytes.bit_length() >> 4
    if step < least:
        step = least
    return -(-nbytes // step) * step


class BlockCache(Generic[Block]):
    """At most ``limit`` bytes of idle blocks. The oldest go first."""

    def __init__(self, limit: int, free: Callable[[list[Block]], None]) -> None:
        self.limit = limit
        self.idle_bytes = 0
        self._free = free
        self._by_age: dict[Block, None] = {}
        self._by_size: dict[int, list[Block]] = {}
        # A finalizer may run on the thread that has the lock, so it leaves its block here.
        self._returned: deque[Block] = deque()
        self._lock = threading.Lock()

    def take(self, size: int, suits: Callable[[Block], bool] | None = None) -> Block | None:
        """Return an idle block of ``size``: the newest that ``suits``, or else the oldest."""
        block = None
        with self._lock:
            if blocks := self._by_size.get(size):
                block = blocks[-1]
                if suits is not None and len(blocks) > 1:
                    block = next(filter(suits, reversed(blocks)), blocks[0])
                self._remove(block)
        if self._returned:
            self._settle()
        return block

    def put(self, block: Block) -> None:
        """Give a block back. This never waits for the lock."""
        if block.size > self.limit:
            self._free([block])
            return
        self._returned.append(block)
        self._settle()

    def shrink(self, limit: int = 0) -> None:
        """Free idle blocks until at most ``limit`` bytes are left."""
        with self._lock:
            surplus = self._trim(limit)
        self._free(surplus)
        self._settle()

    def close(self) -> None:
        """Free every idle block, and from now on each one that comes back."""
        self.limit = 0
        self._settle(trim=True)

    def _settle(self, trim: bool = False) -> None:
        while (trim or self._returned) and self._lock.acquire(False):
            trim = False
            try:
                surplus = self._trim(self.limit)
            finally:
                self._lock.release()
            if surplus:
                self._free(surplus)

    def _trim(self, limit: int) -> list[Block]:
        while self._returned:
            block = self._returned.popleft()
            self._by_age[block] = None
            self._by_size.setdefault(block.size, []).append(block)
            self.idle_bytes += block.size
        surplus = []
        while self.idle_bytes > limit:
            surplus.append(next(iter(self._by_age)))
            self._remove(surplus[-1])
        return surplus

    def _remove(self, block: Block) -> None:
        del self._by_age[block]
        blocks = self._by_size[block.size]
        if blocks[-1] is block:
            blocks.pop()
        else:
            blocks.remove(block)
        self.idle_bytes -= block.size
