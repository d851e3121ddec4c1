"""The memory budget, which lends to everything that holds bytes."""

import copy
import enum
import threading
from collections.abc import Callable
from typing import Any

from shardwise.concurrency.cache import Cache
from shardwise.concurrency.limits import Limits
from shardwise.concurrency.semaphore import Lease, Semaphore


class Use(enum.IntEnum):
    """What a lease is for. Its holder may wait only for uses further down, so none deadlocks."""

    KEEP = 0
    """Held until the program asks for it, if it ever does: results read ahead, a batch's values."""
    WRITE = 1
    FETCH = 2
    OPEN = 3
    """An index or a whole object that a thread reads from disk."""
    DECODE = 4


# The share of the budget that each use may fill, together with those above it. So a stalled
# iterator or a long upload always leaves room for reads, and requests leave room to decode them.
CEILINGS = (1 / 2, 3 / 4, 7 / 8, 7 / 8, 1)
LEAST_SHARE = 1 / 32  # of a budget, for each who shares it


class Budget:
    """Any thread may use it. One lease of each use is granted even if it alone is too large."""

    def __init__(self, capacity: int, new_lock: Callable[[], Any] = threading.Lock) -> None:
        self._limits, self.new_lock = Limits.of(capacity), new_lock
        self.lock = threading.RLock()  # the caches share it, as two locks could deadlock
        self.indexes = Cache[Any](self._limits.index_cache, self.lock)
        self.chunks = Cache[Any](self._limits.chunk_cache, self.lock)
        self.used, self.uses = 0, [_Use(self, use) for use in Use]
        self._sharers: list[Budget] = []

    def share(self) -> "Budget":
        """A budget that lends what the other shares have left of this one, and has its caches.

        Requests to a store cannot fill a budget, so each share that stalls leaves some to the next.
        """
        other = copy.copy(self)
        other.used, other.uses = 0, [_Use(other, use) for use in Use]
        self._sharers.append(other)
        return other

    def end_share(self) -> None:
        self._sharers.remove(self)

    @property
    def capacity(self) -> int:
        total = self._limits.memory
        if not self._sharers:
            return total
        taken = sum(other.used for other in self._sharers if other is not self)
        return max(total - taken, int(total * LEAST_SHARE))

    @property
    def limits(self) -> Limits:
        return self._limits._replace(memory=self.capacity) if self._sharers else self._limits

    def lease(self, use: Use, size: int, delay: float = 0.0) -> Lease:
        """A lease for `with` or `async with`. It queues as if it had come `delay` seconds later."""
        return Lease(self.uses[use], size, delay)

    def lease_if_free(self, use: Use, size: int) -> Lease | None:
        lease = self.lease(use, size)
        with self.lock:
            is_free = self.fits(use, size) and self.uses[use].grant(lease, size, is_first=True)
        return lease if is_free else None

    def make_room(self) -> None:
        """Evicts from the caches until they fit beside the leases. Call it after adding to one."""
        capacity, replies = self.capacity, self.uses[Use.FETCH]
        # The allocator keeps the memory of replies that have gone, for those that follow. The
        # client joins a reply's pieces, and so holds it twice for part of the time.
        room = capacity - (self.used - replies.used) - replies.peak * 3 // 2
        if self.indexes.used + self.chunks.used > room:
            self.chunks.shrink_to(room - self.indexes.used)
            self.indexes.shrink_to(capacity - self.used)

    def fits(self, use: Use, size: int) -> bool:
        capacity = self.capacity
        if self.used + size <= capacity * CEILINGS[use]:
            return True
        total = 0.0
        for other, share in enumerate(CEILINGS):
            total += self.uses[other].used + size * (other == use)
            if total > share * capacity:
                if other >= use:
                    return False
                total = share * capacity  # a lease that is too large must not block the rest
        return True


class _Use(Semaphore):
    """The semaphore of one use, whose room depends on what the others hold."""

    def __init__(self, budget: Budget, use: Use) -> None:
        super().__init__(0, budget.lock)
        self._budget, self._use = budget, use
        self.peak = 0
        """The most that was in use since nothing was."""

    def fits(self, more: int, held: int) -> bool:
        return self.used == held or self._budget.fits(self._use, more)

    def _add(self, weight: int, lease: Lease | None = None) -> None:
        self.used += weight
        self._budget.used += weight
        if lease:
            lease.held += weight
        self.peak = max(self.peak, self.used) if self.used else 0
        if weight > 0:
            self._budget.make_room()

    def admit(self) -> None:
        for use in reversed(self._budget.uses):
            if use.queue:
                Semaphore.admit(use)

    def new_lock(self) -> Any:
        return self._budget.new_lock()
