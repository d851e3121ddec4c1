"""Streamed bodies: between event loops, and on their way into a store."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from shardwise.concurrency import runtime
from shardwise.concurrency.waiting import shield_with_grace
from shardwise.store.blocking import Guard
from shardwise.store.contract import Buffer, Store

T = TypeVar("T")

COPY_MEMORY = 16 << 20


class Hinted:
    """`pieces`, with the attributes by which `body` tells a store how to upload it."""

    def __init__(
        self, pieces: AsyncIterator[Buffer], body: object, most_parts: int | None = None
    ) -> None:
        self._pieces, self.most_parts = pieces, most_parts
        self.size_hint: int | None = getattr(body, "size_hint", None)
        self.memory: int | None = getattr(body, "memory", None)

    def __aiter__(self) -> AsyncIterator[Buffer]:
        return self._pieces


class ObjectBody:
    """An object of any size as the body of a write, which a retry can take again."""

    memory = COPY_MEMORY

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key = store, key

    async def __aiter__(self) -> AsyncIterator[Buffer]:
        async for piece in (await self._store.read(self._key)).stream():
            yield piece


async def send_stream(
    store: Store,
    key: str,
    body: AsyncIterable[Buffer],
    if_absent: bool,
    version: str | None,
    before_end: Callable[[], Awaitable[None]] | None = None,
    guard: Guard | None = None,
    most_parts: int | None = None,
) -> str | None:
    """Writes a stream so that it does not land after the call has ended.

    Cancelling stops it at once while the body streams. After that, it may be at the server.
    `before_end` can still abort it, by raising, and the `guard` can hang up at any time.
    `most_parts` are sent at once.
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

    hinted = Hinted(pieces(), body, most_parts)
    write = store.write(key, hinted, if_absent=if_absent, version=version)
    watched = guard.watch(write, lambda: taken) if guard else write
    return await shield_with_grace(watched, worth_it=lambda: taken)


async def _next(items: AsyncIterator[T]) -> list[T]:
    async for item in items:
        return [item]
    return []


async def from_runtime(owner: runtime.Runtime, items: Any) -> AsyncIterator[Any]:
    """Iterates, from this loop, an async generator that runs on the runtime's."""

    async def call(step: Callable[[], Coroutine[Any, Any, T]]) -> T:
        owner.check_not_forked("this stream")
        return await owner.call(step())

    try:
        while found := await call(lambda: _next(items)):
            yield found[0]
    finally:
        await call(items.aclose)


def to_runtime(body: AsyncIterable[Buffer]) -> AsyncIterator[Buffer]:
    """The reverse of `from_runtime`: the caller's body goes on running on the caller's loop."""
    loop, items = asyncio.get_running_loop(), aiter(body)

    async def pieces() -> AsyncIterator[Buffer]:
        while found := await runtime.Job(_next(items), loop).finish():
            yield found[0]

    return pieces()
