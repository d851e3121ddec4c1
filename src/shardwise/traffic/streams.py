"""A streamed write that does not land after its call has ended."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator

from shardwise.store.contract import Buffer, Store
from shardwise.traffic.tasks import cancel_all, outlast


class Hinted:
    """`pieces`, with the attributes by which `body` tells a store how to upload it."""

    def __init__(self, pieces: AsyncIterator[Buffer], body: object) -> None:
        self._pieces = pieces
        self.size_hint: int | None = getattr(body, "size_hint", None)
        self.memory: int | None = getattr(body, "memory", None)

    def __aiter__(self) -> AsyncIterator[Buffer]:
        return self._pieces


async def send_stream(
    store: Store, key: str, body: AsyncIterable[Buffer], if_absent: bool, version: str | None
) -> str | None:
    """Cancelling stops it at once while the body streams. After that, it may be at the server."""
    taken = asyncio.Event()

    async def pieces() -> AsyncIterator[Buffer]:
        async for piece in body:
            yield piece
            del piece
        taken.set()

    async def outcome() -> str | None:
        return await write

    hinted = Hinted(pieces(), body)
    write = asyncio.ensure_future(store.write(key, hinted, if_absent=if_absent, version=version))
    write.add_done_callback(lambda _: taken.set())
    try:
        await taken.wait()
    except asyncio.CancelledError:
        if not taken.is_set():
            await cancel_all([write])
            raise
        if task := asyncio.current_task():  # it came just too late, so is passed on to `outlast`
            task.uncancel()
            task.cancel()
    return await outlast(outcome())
