"""The bound on what a worker holds for its clients."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from shardwise.service.exchange import HTTPError
from shardwise.traffic.gate import Gate

BUDGET = 256 << 20


def overloaded() -> HTTPError:
    return HTTPError(503, "too many requests at once; try again", {"Retry-After": "1"})


class Memory:
    """Apart from the readers' budget, which a holder of this one goes on to wait for."""

    def __init__(self, longest_wait: float) -> None:
        self._gate, self._longest_wait = Gate(BUDGET), longest_wait

    @contextlib.asynccontextmanager
    async def hold(self, size: int) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._longest_wait):
                await self._gate.acquire(size)
        except TimeoutError:
            raise overloaded() from None
        try:
            yield
        finally:
            self._gate.release(size)
