"""The memory budget, which lends to everything that holds bytes."""

import asyncio
import enum
import heapq
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any, Self

from shardwise.concurrency.cache import Cache


class Use(enum.IntEnum):
    """What a lease is for. Its holder may wait only for uses further down, so none deadlocks."""

    KEEP = 0
    """Held until the program asks for it, if it ever does: read-ahead, and a batch's values."""
    WRITE = 1
    FETCH = 2
    OPEN = 3
    """An index or a whole object that a thread reads from disk."""
    DECODE = 4


# The share of the budget that each use may fill, together with those above it. So a stalled
# iterator or a long upload always leaves room for reads, and requests leave room to decode them.
CEILINGS = (1 / 2, 3 / 4, 7 / 8, 7 / 8, 1)
INDEX_SHARE, CHUNK_SHARE = 1 / 4, 3 / 4  # for the caches, while no lease needs it


class Budget:
    """Any thread may use it. One lease of each use is granted even if it alone is too large."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self._by_use = [0] * len(Use)
        self._waiting: list[list[tuple[float, int, Lease, Callable[[], object]]]] = [
            [] for _ in Use
        ]
        # Reentrant, since the garbage collector may return a lease at any moment. The caches
        # share it, as two locks could deadlock.
        self._lock, self._tickets, self._owner = threading.RLock(), itertools.count(), os.getpid()
        self.indexes = Cache[Any](int(capacity * INDEX_SHARE), self._lock)
        self.chunks = Cache[Any](int(capacity * CHUNK_SHARE), self._lock)

    def lease(self, use: Use, size: int, patience: float = 0.0) -> "Lease":
        """For `with` or `async with`. It queues as if it had come `patience` seconds later."""
        return Lease(self, use, size, patience)

    def lease_if_free(self, use: Use, size: int) -> "Lease | None":
        lease = Lease(self, use, size)
        with self._lock:
            return lease if self._fits(use, size) and self._hold(lease, size) else None

    def make_room(self) -> None:
        """Evict from the caches until they fit beside the leases. Call it after adding to one."""
        # The client joins a reply's pieces, and so holds it twice for part of the time.
        room = self.capacity - self.used - self._by_use[Use.FETCH] // 2
        if self.indexes.used + self.chunks.used > room:
            self.chunks.shrink_to(room - self.indexes.used)
            self.indexes.shrink_to(self.capacity - self.used)

    def grant(self, lease: "Lease", size: int) -> bool:
        """Bring a lease up to that size, if that needs no waiting."""
        with self._lock:
            may = lease.held or not self._waiting[lease.use]
            return bool(may) and self._grant(lease, size)

    def enqueue(self, lease: "Lease", rank: float, wake: Callable[[], object]) -> None:
        with self._lock:
            heapq.heappush(self._waiting[lease.use], (rank, next(self._tickets), lease, wake))
            self._admit()

    def take_back(self, lease: "Lease") -> None:
        if self._owner == os.getpid():  # in a forked child, the lock may be held for ever
            with self._lock:
                lease.ended = True
                self._hold(lease, 0)
                if any(self._waiting):
                    self._admit()

    def _grant(self, lease: "Lease", size: int) -> bool:
        alone = self._by_use[lease.use] == lease.held
        return (alone or self._fits(lease.use, size - lease.held)) and self._hold(lease, size)

    def _fits(self, use: Use, size: int) -> bool:
        if self.used + size <= self.capacity * CEILINGS[use]:
            return True
        total = 0.0
        for other, (held, share) in enumerate(zip(self._by_use, CEILINGS)):
            total += held + size * (other == use)
            if total > share * self.capacity:
                if other >= use:
                    return False
                total = share * self.capacity  # a lease that is too large must not block the rest
        return True

    def _hold(self, lease: "Lease", size: int) -> bool:
        more, lease.held = size - lease.held, size
        self.used += more
        self._by_use[lease.use] += more
        if more > 0:
            self.make_room()
        return True

    def _admit(self) -> None:
        for waiting in reversed(self._waiting):
            while waiting:
                first = _, _, lease, wake = heapq.heappop(waiting)
                if lease.ended:
                    continue
                if not self._grant(lease, lease.size):
                    heapq.heappush(waiting, first)
                    break
                wake()


class Lease:
    """It ends with its block, with `release`, or when nothing refers to it any more."""

    __slots__ = ("_budget", "_patience", "ended", "held", "size", "use")

    def __init__(self, budget: Budget, use: Use, size: int, patience: float = 0.0) -> None:
        self.held, self.ended = 0, False
        self._budget, self.use, self.size, self._patience = budget, use, size, patience

    def grow_to(self, size: int) -> bool:
        """False if there is no room now. It never waits, as two that grow could deadlock."""
        return size <= self.held or self._budget.grant(self, size)

    def release(self, *_: object) -> None:
        self._budget.take_back(self)

    __exit__ = release

    def __enter__(self) -> Self:
        try:
            if not self._budget.grant(self, self.size):
                (granted := threading.Lock()).acquire()
                self._budget.enqueue(self, 0, granted.release)
                granted.acquire()
            return self
        except BaseException:
            self.release()
            raise

    async def __aenter__(self) -> Self:
        if not self._budget.grant(self, self.size):
            loop, granted = asyncio.get_running_loop(), asyncio.Event()
            rank = loop.time() + self._patience
            self._budget.enqueue(self, rank, lambda: loop.call_soon_threadsafe(granted.set))
            try:
                await granted.wait()
            except BaseException:
                self.release()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._budget.take_back(self)

    def __del__(self) -> None:
        if getattr(self, "held", 0):
            self.release()
