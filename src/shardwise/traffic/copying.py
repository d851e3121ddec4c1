"""Copying an object of any size from one store to another. Runs on the runtime's loop."""

from collections.abc import AsyncIterator

from shardwise.store.contract import Buffer
from shardwise.traffic.folder import StoreFolder

COPY_MEMORY = 16 << 20


async def copy_object(source: StoreFolder, target: StoreFolder, key: str) -> None:
    await target.channel.write_stream(target.folder + key, _Source(source, key), False, None)


class _Source:
    """The body of a write, which a retry can take again."""

    memory = COPY_MEMORY

    def __init__(self, store: StoreFolder, key: str) -> None:
        self._store, self._key = store, key

    async def __aiter__(self) -> AsyncIterator[Buffer]:
        async for piece in (await self._store.read(self._key)).stream():
            yield piece
