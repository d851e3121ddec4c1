"""The bound on what a worker holds for its clients, and who gives way when it is reached."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Hashable

from shardwise.concurrency.limits import Limits
from shardwise.concurrency.semaphore import Semaphore
from shardwise.service.protocol import eviction
from shardwise.service.protocol.exchange import Exchange, HTTPError

READING = 256 << 20  # bytes, for requests and decoding
EVICTION_INTERVAL = 0.5  # seconds


def overloaded() -> HTTPError:
    return HTTPError(503, "too many requests at once; try again", {"Retry-After": "1"})


class _Pool(Semaphore):
    def __init__(self, capacity: float) -> None:
        super().__init__(capacity)
        self.holders: set[Exchange] = set()


class Memory:
    def __init__(self, timeout: float) -> None:
        limits = Limits.of(READING)
        self._timeout = timeout
        self._pools = {largest: _Pool(capacity) for largest, capacity in limits.answers.items()}
        self._of_client = limits.client_answers
        self._of_data_set = limits.data_set_answers
        self._streamable = limits.streamable_answers
        self._shares = weakref.WeakValueDictionary[Hashable, _Pool]()

    def _size_class(self, size: int) -> float:
        return next(largest for largest in self._pools if size <= largest)

    def has_room(self, size: int) -> bool:
        """Whether to hold an answer that could be streamed instead."""
        largest = self._size_class(size)
        return self._pools[largest].used + size <= self._streamable[largest]

    def _pools_for(self, exchange: Exchange, size: int) -> list[_Pool]:
        """The client's share, the data set's share, and the whole pool."""
        largest = self._size_class(size)
        return [
            self._share(self._of_client[largest], largest, exchange.data_set, exchange.client),
            self._share(self._of_data_set[largest], largest, exchange.data_set),
            self._pools[largest],
        ]

    def _share(self, capacity: float, *name: Hashable) -> _Pool:
        if (share := self._shares.get(name)) is None:
            share = self._shares[name] = _Pool(capacity)
        return share

    @contextlib.asynccontextmanager
    async def hold(self, exchange: Exchange, size: int) -> AsyncIterator[Callable[[int], None]]:
        """Gives a function to call with the answer's real size, once it is made."""
        acquired: list[_Pool] = []

        def lower(new: int) -> None:
            nonlocal size
            while len(acquired) > 1:  # the shares are for waiting on the store, which is over
                acquired[0].holders.discard(exchange)
                acquired.pop(0).release(size)
            spare = max(0, size - new)
            size -= spare
            acquired[0].release(spare)

        try:
            deadline = asyncio.get_running_loop().time() + self._timeout / 3
            for pool in self._pools_for(exchange, size):
                if not pool.try_acquire(size):
                    load = acquired[-1].used if acquired else size
                    await self._wait_for(exchange, pool, size, load, deadline)
                acquired.append(pool)
                pool.holders.add(exchange)
            yield lower
        finally:
            for pool in acquired:
                pool.holders.discard(exchange)
                pool.release(size)

    async def _wait_for(
        self, exchange: Exchange, pool: _Pool, size: int, load: int, deadline: float
    ) -> None:
        """Waits for room. A lighter `load` goes first: a smaller answer, or a smaller owner."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def make_room() -> None:
            nonlocal timer
            victim = eviction.slowest(pool.holders, self._timeout)
            if victim := victim or eviction.stalled_elsewhere(pool.holders, exchange):
                victim.evict()
            timer = loop.call_later(EVICTION_INTERVAL / (10 if victim else 1), make_room)

        timer = loop.call_later(EVICTION_INTERVAL, make_room)
        try:
            async with asyncio.timeout_at(deadline):
                await pool.acquire(size, self._timeout * min(load / pool.capacity, 1))
        except TimeoutError:
            raise overloaded() from None
        finally:
            timer.cancel()
