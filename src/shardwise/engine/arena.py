"""Where a large read keeps its decoded chunks: side by side, in a few large arrays.

The system backs those with huge pages. A thousand chunks that each take fresh memory of their own
cost more in page faults than a fifth of their decoding.
"""

import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from shardwise.concurrency.cache import Cache
from shardwise.format.dtypes import Array

STACK_BYTES = 8 << 20  # NumPy asks for huge pages from 4 MiB on, and the ends of an array get none
FEWEST_STACKS = 16


class InArena(NamedTuple):
    """A chunk in a stack. The stack is an entry of the cache too, and pays for all its rows."""

    stack: Hashable
    row: int


class ChunkArena:
    """Any thread may use it. Only the cache refers to a stack, so one that it drops is freed."""

    def __init__(self, cache: Cache[Any]) -> None:
        self._cache, self._lock = cache, threading.Lock()
        self._key, self._used = object(), 0

    def suits(self, size: float, chunk_bytes: int) -> bool:
        """A read whose chunks have that size in all. A stack is dropped whole, so many must fit."""
        return 2 * chunk_bytes <= STACK_BYTES <= min(size, self._cache.capacity / FEWEST_STACKS)

    def add(self, chunk: Array) -> InArena:
        with self._lock:
            if (stack := self._cache.get(self._key)) is None or self._used == len(stack):
                stack = np.empty((STACK_BYTES // chunk.nbytes, *chunk.shape), chunk.dtype)
                self._key, self._used = object(), 0
                self._cache.put(self._key, stack, stack.nbytes)
            place = InArena(self._key, self._used)
            self._used += 1
        stack[place.row] = chunk
        return place

    def look_up(self, entries: list[Any]) -> list[Array | None]:
        """Entries of the cache, with each `InArena` replaced by its chunk."""
        keys = {entry.stack for entry in entries if type(entry) is InArena}
        stacks = dict(zip(keys, self._cache.get_many(keys)))
        for at, entry in enumerate(entries if keys else ()):
            if type(entry) is InArena:
                entries[at] = None if (stack := stacks[entry.stack]) is None else stack[entry.row]
        return entries
