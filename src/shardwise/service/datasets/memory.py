"""The bound on what a worker holds for its clients."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Use
from shardwise.service.protocol.exchange import HTTPError

BUDGET = 512 << 20  # of which half may wait for clients to take it


def overloaded() -> HTTPError:
    return HTTPError(503, "too many requests at once; try again", {"Retry-After": "1"})


class Memory:
    def __init__(self, longest_wait: float) -> None:
        self._longest_wait = longest_wait

    @contextlib.asynccontextmanager
    async def hold(self, size: int) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(self._longest_wait):
                    await stack.enter_async_context(runtime.current().budget.lease(Use.KEEP, size))
            except TimeoutError:
                raise overloaded() from None
            yield
