"""A data set's own limits on reading, so that a store that stalls holds up no other."""

import weakref
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from shardwise.concurrency.budget import Budget
from shardwise.concurrency.gate import Gate
from shardwise.store.contract import Store
from shardwise.traffic.channel import Channel

T = TypeVar("T")

LEFT_TO_OTHERS = 4  # requests of a store's limit that one client cannot take
LEAST_SHARE = 1 / 32  # of the worker's budget

current_client = ContextVar[str | None]("current_client", default=None)


class MountChannel(Channel):
    """Has a limit of its own, even beside another data set in the same bucket."""

    def __init__(self, store: Store, name: str, sockets: int) -> None:
        super().__init__(store)
        self._name, self._sockets = (store.endpoint, name), Gate(sockets)
        self._shares = weakref.WeakValueDictionary[str | None, Gate]()

    async def _retry(
        self,
        attempt: Callable[[], Awaitable[T]],
        patience: float = 0.0,
        slots: int = 1,
        *args: Any,
        **options: Any,
    ) -> T:
        if self._blocking:
            return await super()._retry(attempt, patience, slots, *args, **options)
        share = self._shares.setdefault(current_client.get(), Gate(0))
        share.capacity = self._most_for_a_client()
        if slots:
            await share.acquire(slots, patience)
        try:
            await self._sockets.acquire(1, patience)
            try:
                return await super()._retry(attempt, patience, slots, *args, **options)
            finally:
                self._sockets.release()
        finally:
            share.capacity = self._most_for_a_client()
            share.release(slots)

    def _most_for_a_client(self) -> float:
        limit = min(self.endpoint.limiter.limit, self._sockets.capacity)
        return limit - min(LEFT_TO_OTHERS, limit // 8)  # the limit only grows while nearly reached


class MountBudget(Budget):
    """Lends what the other data sets have left of the worker's budget, and shares its caches.

    Requests to a store cannot fill a budget, so each one that stalls leaves some for the next.
    """

    def __init__(self, whole: Budget, siblings: list[Budget]) -> None:
        super().__init__(whole.capacity)
        self._siblings, self.indexes, self.chunks = siblings, whole.indexes, whole.chunks
        self._lock = whole._lock  # noqa: SLF001  # the caches use it too
        siblings.append(self)

    @property
    def capacity(self) -> int:
        left = self._total - sum(other.used for other in self._siblings) + self.used
        return max(left, int(self._total * LEAST_SHARE))

    @capacity.setter
    def capacity(self, total: int) -> None:
        self._total = total
