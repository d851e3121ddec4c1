"""The bound on what a worker holds for its clients, and who gives way when it is reached."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Hashable, Iterable

from shardwise.concurrency.gate import Gate
from shardwise.service.protocol.exchange import Exchange, HTTPError

READING = 256 << 20  # bytes, for requests and decoding
# Small answers have memory of their own, so that they never wait for large ones.
SMALL, FOR_SMALL, FOR_LARGE = 8 << 20, 64 << 20, 256 << 20
CLIENT_SHARE, DATA_SET_SHARE = 1 / 2, 3 / 4  # of each of the two pools
LOOK_EVERY = 0.5  # seconds


def overloaded() -> HTTPError:
    return HTTPError(503, "too many requests at once; try again", {"Retry-After": "1"})


def drop_slowest(exchanges: Iterable[Exchange], patience: float) -> bool:
    """Hang up on the client that is furthest from done, if it needs over `patience` seconds."""
    slowest = max(exchanges, key=Exchange.seconds_left, default=None)
    if slowest is None or slowest.seconds_left() <= patience:
        return False
    slowest.hang_up()
    return True


class _Pool(Gate):
    def __init__(self, capacity: float) -> None:
        super().__init__(capacity)
        self.holders: set[Exchange] = set()


class Memory:
    def __init__(self, timeout: float) -> None:
        self._timeout, self._pools = timeout, (_Pool(FOR_SMALL), _Pool(FOR_LARGE))
        self._shares = weakref.WeakValueDictionary[Hashable, _Pool]()

    def has_room(self, size: int) -> bool:
        """For an answer that could be streamed instead. Half is left to those that cannot."""
        pool = self._pools[size > SMALL]
        return pool.used + size <= pool.capacity / 2

    def _pools_for(self, exchange: Exchange, size: int) -> list[_Pool]:
        """The client's share, the data set's share, and the whole pool.

        Requests that wait for a slow store are never dropped, so the shares leave room for others.
        """
        whole = self._pools[size > SMALL]
        return [
            self._share(whole, CLIENT_SHARE, exchange.data_set, exchange.client),
            self._share(whole, DATA_SET_SHARE, exchange.data_set),
            whole,
        ]

    def _share(self, whole: _Pool, fraction: float, *owner: Hashable) -> _Pool:
        if (share := self._shares.get((whole, owner))) is None:
            share = self._shares[whole, owner] = _Pool(whole.capacity * fraction)
        return share

    @contextlib.asynccontextmanager
    async def hold(self, exchange: Exchange, size: int) -> AsyncIterator[Callable[[int], None]]:
        """Gives a function to call with the answer's real size, once it is made."""
        held: list[_Pool] = []

        def lower(new: int) -> None:
            nonlocal size
            while len(held) > 1:  # the shares are for waiting on the store, which is over
                held[0].holders.discard(exchange)
                held.pop(0).release(size)
            held[0].release(size - (size := min(size, new)))

        try:
            deadline = asyncio.get_running_loop().time() + self._timeout / 3
            for pool in self._pools_for(exchange, size):
                if not pool.try_acquire(size):
                    await self._wait_for(pool, size, deadline)
                held.append(pool)
                pool.holders.add(exchange)
            yield lower
        finally:
            for pool in held:
                pool.holders.discard(exchange)
                pool.release(size)

    async def _wait_for(self, pool: _Pool, size: int, deadline: float) -> None:
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def make_room() -> None:
            nonlocal timer
            dropped = drop_slowest(pool.holders, self._timeout)
            timer = loop.call_later(LOOK_EVERY / (10 if dropped else 1), make_room)

        timer = loop.call_later(LOOK_EVERY, make_room)
        try:
            async with asyncio.timeout_at(deadline):
                await pool.acquire(size)
        except TimeoutError:
            raise overloaded() from None
        finally:
            timer.cancel()
