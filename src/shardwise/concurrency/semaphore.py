"""The semaphore behind every limit: on requests, on memory, and on a client's share of either."""

import asyncio
import heapq
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any, Self

_tickets = itertools.count()


class Semaphore:
    """Has weights and priorities, and may be used from any thread.

    A weight above the capacity is admitted when nothing else is held.
    """

    def __init__(self, capacity: float, lock: "threading.RLock | None" = None) -> None:
        self.capacity, self.used = capacity, 0
        self.queue: list[tuple[float, int, Lease, Callable[[], object]]] = []
        # Reentrant, since the garbage collector may return a lease at any moment.
        self._lock, self._owner = lock or threading.RLock(), os.getpid()

    def fits(self, more: int, held: int) -> bool:
        """Whether one who has `held` may have `more`."""
        return self.used == held or self.used + more <= self.capacity

    def _add(self, weight: int, lease: "Lease | None" = None) -> None:
        """Changes all counts with no call between them, where Ctrl-C could strike."""
        self.used += weight
        if lease:
            lease.held += weight

    def try_acquire(self, weight: int = 1, held: int = 0) -> bool:
        """Takes a weight if that needs no waiting. One who has `held` some passes the queue."""
        with self._lock:
            if is_free := (held > 0 or not self.queue) and self.fits(weight, held):
                self._add(weight)
            return is_free

    async def acquire(self, weight: int = 1, delay: float = 0.0) -> None:
        """Queues as if it were `delay` seconds later: a low priority that cannot starve."""
        if not self.try_acquire(weight):
            (await Lease(self, weight, delay).__aenter__()).detach()

    def release(self, weight: int = 1) -> None:
        with self._lock:
            self._add(-weight)
            self.admit()

    def admit(self) -> None:
        """Wakes those at the head of the queue that now fit. Call it after raising the capacity."""
        with self._lock:
            while self.queue:
                first = _, _, lease, wake = heapq.heappop(self.queue)
                if lease.ended:
                    continue
                if not self.grant(lease, lease.size, is_first=True):
                    heapq.heappush(self.queue, first)
                    return
                wake()

    def grant(self, lease: "Lease", size: int, is_first: bool = False) -> bool:
        """Brings a lease up to that size, if that needs no waiting."""
        with self._lock:
            more = size - lease.held
            if is_free := bool(is_first or lease.held or not self.queue) and self.fits(
                more, lease.held
            ):
                self._add(more, lease)
            return is_free

    def enqueue(self, lease: "Lease", rank: float, wake: Callable[[], object]) -> None:
        """Calls `wake` once the lease is granted. The lowest rank goes first."""
        with self._lock:
            heapq.heappush(self.queue, (rank, next(_tickets), lease, wake))
            self.admit()

    def take_back(self, lease: "Lease") -> None:
        if self._owner == os.getpid():  # in a forked child, the lock may be held for ever
            with self._lock:
                lease.ended = True
                self._add(-lease.held, lease)
                self.admit()

    def new_lock(self) -> Any:
        """A lock for a thread to wait on."""
        return threading.Lock()


class Lease:
    """A weight that is held until its block ends, until `release`, or until it is forgotten."""

    __slots__ = ("_delay", "_semaphore", "ended", "held", "size")

    def __init__(self, semaphore: Semaphore, size: int, delay: float = 0.0) -> None:
        self.held, self.ended = 0, False
        self._semaphore, self.size, self._delay = semaphore, size, delay

    def grow_to(self, size: int) -> bool:
        """False if there is no room now. It never waits, as two that grow could deadlock."""
        return size <= self.held or self._semaphore.grant(self, size)

    def detach(self) -> None:
        """Leaves it to the caller to release the weight."""
        self.held = 0

    def release(self, *_: object) -> None:
        self._semaphore.take_back(self)

    __exit__ = release

    def __enter__(self) -> Self:
        try:
            if not self._semaphore.grant(self, self.size):
                (granted := self._semaphore.new_lock()).acquire()
                self._semaphore.enqueue(self, 0, granted.release)
                granted.acquire()
            return self
        except BaseException:
            self.release()
            raise

    async def __aenter__(self) -> Self:
        if not self._semaphore.grant(self, self.size):
            loop, granted = asyncio.get_running_loop(), asyncio.Event()
            rank = loop.time() + self._delay
            self._semaphore.enqueue(self, rank, lambda: loop.call_soon_threadsafe(granted.set))
            try:
                await granted.wait()
            except BaseException:
                self.release()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._semaphore.take_back(self)

    def __del__(self) -> None:
        if getattr(self, "held", 0):
            self.release()
