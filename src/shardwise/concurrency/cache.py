"""A cache of a bounded number of bytes, which any thread may use."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

ENTRY_OVERHEAD = 400  # bytes of Python objects


class Cache(Generic[T]):
    """Drops what was used longest ago."""

    def __init__(self, capacity: int, lock: "threading.RLock | None" = None) -> None:
        self.capacity, self.used, self._lock = capacity, 0, lock or threading.RLock()
        self._items: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            return self._use(key)

    def get_many(self, keys: Iterable[Hashable]) -> list[T | None]:
        with self._lock:
            return [*map(self._use, keys)]

    def _use(self, key: Hashable) -> T | None:
        if (item := self._items.get(key)) is None:
            return None
        self._items.move_to_end(key)
        return item[0]

    def put(self, key: Hashable, value: T, size: int) -> None:
        with self._lock:
            self.drop(key)
            self._items[key] = value, size + ENTRY_OVERHEAD
            self.used += size + ENTRY_OVERHEAD
            self.shrink_to(self.capacity)

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self.used -= self._items.pop(key, (None, 0))[1]

    def shrink_to(self, size: int) -> None:
        with self._lock:
            while self._items and self.used > size:
                self.used -= self._items.popitem(last=False)[1][1]
