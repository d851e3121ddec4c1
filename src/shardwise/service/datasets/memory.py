"""The bound on what a worker holds for its clients, and who gives way when it is reached."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable

from shardwise.concurrency.gate import Gate
from shardwise.service.protocol.exchange import Exchange, HTTPError

READING = 256 << 20  # bytes, for requests and decoding
# Small answers have memory of their own, so that they never wait for large ones.
SMALL, FOR_SMALL, FOR_LARGE = 8 << 20, 64 << 20, 256 << 20
LOOK_EVERY = 0.5  # seconds


def overloaded() -> HTTPError:
    return HTTPError(503, "too many requests at once; try again", {"Retry-After": "1"})


def drop_slowest(exchanges: Iterable[Exchange], patience: float) -> bool:
    """Hang up on the client that is furthest from done, if it needs longer than that."""
    slowest = max(exchanges, key=Exchange.seconds_left, default=None)
    if slowest is None or slowest.seconds_left() <= patience:
        return False
    slowest.hang_up()
    return True


class Memory:
    def __init__(self, timeout: float) -> None:
        self._timeout, self._gates = timeout, (Gate(FOR_SMALL), Gate(FOR_LARGE))
        self._holders: dict[Gate, set[Exchange]] = {gate: set() for gate in self._gates}
        self._by_client = collections.Counter[str | None]()

    def has_room(self, size: int) -> bool:
        """While half is free, which is left to those who have no other way."""
        gate = self._gates[size > SMALL]
        return gate.used + size <= gate.capacity / 2

    @contextlib.asynccontextmanager
    async def hold(self, exchange: Exchange, size: int) -> AsyncIterator[Callable[[int], None]]:
        """Gives a function that lowers the size, once the answer is made."""
        gate, client = self._gates[size > SMALL], exchange.client

        def lower(new: int) -> None:
            nonlocal size
            gate.release(size - (size := min(size, new)))

        self._by_client[client] += 1
        try:
            await self._acquire(gate, size, self._by_client[client])
            self._holders[gate].add(exchange)
            try:
                yield lower
            finally:
                self._holders[gate].discard(exchange)
                gate.release(size)
        finally:
            self._by_client[client] -= 1
            if not self._by_client[client]:
                del self._by_client[client]

    async def _acquire(self, gate: Gate, size: int, asked: int) -> None:
        """The more a client has `asked` for, the longer it lets others go first."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def make_room() -> None:
            nonlocal timer
            dropped = drop_slowest(self._holders[gate], self._timeout)
            timer = loop.call_later(LOOK_EVERY / (10 if dropped else 1), make_room)

        timer = loop.call_later(LOOK_EVERY, make_room)
        try:
            async with asyncio.timeout(self._timeout / 3):
                await gate.acquire(size, asked)
        except TimeoutError:
            raise overloaded() from None
        finally:
            timer.cancel()
