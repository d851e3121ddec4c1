"""A streamed write that does not land after its call has ended."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable

from shardwise.concurrency.waiting import outlast
from shardwise.store.contract import Buffer, Store


class Hinted:
    """`pieces`, with the attributes by which `body` tells a store how to upload it."""

    def __init__(self, pieces: AsyncIterator[Buffer], body: object) -> None:
        self._pieces = pieces
        self.size_hint: int | None = getattr(body, "size_hint", None)
        self.memory: int | None = getattr(body, "memory", None)

    def __aiter__(self) -> AsyncIterator[Buffer]:
        return self._pieces


async def send_stream(
    store: Store,
    key: str,
    body: AsyncIterable[Buffer],
    if_absent: bool,
    version: str | None,
    before_end: Callable[[], Awaitable[None]] | None = None,
) -> str | None:
    """Cancelling stops it at once while the body streams. After that, it may be at the server.

    `before_end` can still abort it, by raising.
    """
    taken = False

    async def pieces() -> AsyncIterator[Buffer]:
        nonlocal taken
        async for piece in body:
            yield piece
            del piece
        if before_end:
            await before_end()
        taken = True

    hinted = Hinted(pieces(), body)
    write = store.write(key, hinted, if_absent=if_absent, version=version)
    return await outlast(write, worth_it=lambda: taken)
