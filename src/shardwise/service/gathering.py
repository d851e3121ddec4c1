"""Requests for neighbouring chunks of a shard that come together become one read."""

import asyncio

from shardwise.aio.array import Array
from shardwise.plan.tiling import Position
from shardwise.store.contract import Buffer

WINDOW = 0.002  # seconds; little beside a round trip, and enough for a viewer's burst
NEAR = 16  # chunks along each axis; those further apart would only wait for one another

_Area = tuple[Array, Position, Position]


class _Batch:
    task: "asyncio.Task[dict[Position, Buffer | None]]"

    def __init__(self) -> None:
        self.chunks: set[Position] = set()
        self.waiting = 0


class Gatherer:
    """A batch closes before its read begins, so no caller gets bytes older than its request."""

    def __init__(self) -> None:
        self._open: dict[_Area, _Batch] = {}

    async def read(self, array: Array, chunk: Position) -> Buffer | None:
        if array._store.channel.direct:
            return (await array._engine.reader.read_encoded([chunk]))[0]
        area = array, array._metadata.find_chunk(chunk)[0], tuple(c // NEAR for c in chunk)
        if (batch := self._open.get(area)) is None:
            batch = self._open[area] = _Batch()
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

    async def _read_all(self, area: _Area, batch: _Batch) -> dict[Position, Buffer | None]:
        await asyncio.sleep(WINDOW)
        del self._open[area]
        chunks = [*batch.chunks]
        found = await area[0]._engine.reader.read_encoded(chunks)
        # Copies, since a view would keep the whole merged range alive for one slow client.
        return {c: None if data is None else bytes(data) for c, data in zip(chunks, found)}
