"""A shard's bytes, produced while they are being stored."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import TypeAlias

from shardwise.concurrency import runtime
from shardwise.format.compressors import Buffer
from shardwise.format.shard import Encoded, ShardBuilder, Sharding
from shardwise.storage.spool import Spool

Batches: TypeAlias = Callable[[], AsyncGenerator[Encoded, None]]
"""Starts a shard's chunks from the beginning, as a retry needs."""


class NoChunksError(Exception):
    """Ends a write that would store a shard without chunks."""


class ShardStream:
    """The body of a write. `size_hint` and `memory` tell the store how to cut it into parts."""

    def __init__(self, sharding: Sharding, batches: Batches, may_be_empty: bool, memory: int):
        self._sharding, self._batches, self._may_be_empty = sharding, batches, may_be_empty
        self.size_hint: int | None = sharding.largest
        self.memory, self.size = memory, 0
        self._started: list[AsyncGenerator[Buffer, None]] = []

    def __aiter__(self) -> AsyncGenerator[Buffer, None]:
        self._started.append(self._spooled() if self._sharding.at_start else self._chunks_first())
        return self._started[-1]

    async def aclose(self) -> None:
        """Stop encoding that a failed write left running, since it reads the caller's array."""
        for stream in self._started:
            while stream.ag_running:  # type: ignore[attr-defined]  # the store's task is ending
                await asyncio.sleep(0.001)
            await stream.aclose()

    async def _chunks_first(self) -> AsyncGenerator[Buffer, None]:
        builder, chunks, self.size = ShardBuilder(self._sharding), 0, self._sharding.index_size
        async with contextlib.aclosing(self._batches()) as batches:
            async for batch in batches:
                chunks += len(batch.cells)
                self.size += int(batch.lengths.sum())
                builder.add(batch)
                for buffer in batch.buffers:
                    yield buffer
        if not chunks and not self._may_be_empty:
            raise NoChunksError
        yield builder.finish()[0]

    async def _spooled(self) -> AsyncGenerator[Buffer, None]:
        """Yields a shard whose index goes first. It is known last, so chunks wait in a file."""
        work, step = runtime.current().work, runtime.current().tuning.batch_bytes
        waiting, size = list[Buffer](), 0
        with Spool("a shard with its index at the start") as spool:
            async with contextlib.aclosing(self._chunks_first()) as buffers:
                async for buffer in buffers:
                    if size >= step:
                        await work(spool.write_at, spool.size, waiting)
                        waiting, size = [], 0
                    waiting.append(buffer)
                    size += len(buffer)
            yield waiting.pop()
            for start in range(0, spool.size, step):
                yield await work(spool.read, start, min(start + step, spool.size))
            for buffer in waiting:
                yield buffer
