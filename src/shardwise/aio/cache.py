"""What an open array remembers between calls."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

from shardwise.format.chunk import Ints

T = TypeVar("T")

INDEX_CACHE_BYTES = 64 << 20
ENTRY_OVERHEAD = 400  # bytes of Python objects


class ShardIndex(NamedTuple):
    rows: Ints
    size: int | None
    version: str | None
    asked_at: int = 0
    """The reader's tick when the request was sent. A call that began later must not trust it."""


class Cache(Generic[T]):
    """Drops what was used longest ago, to stay within a number of bytes."""

    def __init__(self, capacity: int) -> None:
        self._room, self._lock = capacity, threading.Lock()
        self._items: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: Hashable, value: T, size: int) -> None:
        with self._lock:
            self._room += self._items.pop(key, (None, 0))[1] - size - ENTRY_OVERHEAD
            self._items[key] = value, size + ENTRY_OVERHEAD
            while self._room < 0:
                self._room += self._items.popitem(last=False)[1][1]

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._room += self._items.pop(key, (None, 0))[1]
