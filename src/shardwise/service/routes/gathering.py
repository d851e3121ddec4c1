"""Requests for neighbouring chunks of a shard that come together become one read."""

import asyncio
from typing import Any

from shardwise.engine.stored_array import StoredArray
from shardwise.plan.tiling import Position
from shardwise.store.contract import Buffer

WINDOW = 0.002  # seconds; little beside a round trip, and enough for a viewer's burst
NEAR = 16  # chunks along each axis; those further apart would only wait for one another

_Area = tuple[StoredArray, Position, Position]


class _Gathering:
    task: "asyncio.Task[dict[Position, Buffer | None]]"

    def __init__(self) -> None:
        self.chunks: set[Position] = set()
        self.waiting = 0


class Gatherer:
    """A batch closes before its read begins, so no caller gets bytes older than its request."""

    def __init__(self) -> None:
        self._open: dict[_Area, _Gathering] = {}
        self._under_way: dict[tuple[StoredArray, Position], asyncio.Task[Any]] = {}

    async def read(self, array: StoredArray, chunk: Position) -> Buffer | None:
        if array.store.features.blocking:
            return (await array.read_encoded([chunk]))[0]
        if earlier := self._under_way.get((array, chunk)):
            await asyncio.wait([earlier])  # after which the cache has it, and it is only checked
        area = array, array.metadata.find_chunk(chunk)[0], tuple(c // NEAR for c in chunk)
        if (batch := self._open.get(area)) is None:
            batch = self._open[area] = _Gathering()
            batch.task = asyncio.create_task(self._read_all(area, batch))
        batch.chunks.add(chunk)
        batch.waiting += 1
        try:
            return (await asyncio.shield(batch.task))[chunk]
        finally:
            batch.waiting -= 1
            if not batch.waiting:  # answered, or all have hung up
                batch.task.cancel()
                if self._open.get(area) is batch:
                    del self._open[area]

    async def _read_all(self, area: _Area, batch: _Gathering) -> dict[Position, Buffer | None]:
        await asyncio.sleep(WINDOW)
        del self._open[area]
        chunks = [*batch.chunks]
        array = area[0]
        is_cached = array.options.cache_bytes or array.options.cache_dir
        ours = {(array, chunk) for chunk in chunks if is_cached} - self._under_way.keys()
        self._under_way |= dict.fromkeys(ours, batch.task)
        try:
            found = await array.read_encoded(chunks)
        finally:
            for name in ours:
                del self._under_way[name]
        # Copies, since a view would keep the whole merged range alive for one slow client.
        return {c: None if data is None else bytes(data) for c, data in zip(chunks, found)}
