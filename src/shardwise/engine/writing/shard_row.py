"""The objects that an append fills side by side: encoded bit by bit, and stored once.

They lie beyond the array's shape, where a killed writer may have left some, and one that only
stalled may still store some. So each is stored on condition, after a check that we hold the claim.
An object without chunks is stored too, so that a late writer finds it taken.
"""

import asyncio
import contextlib
import functools
from collections import defaultdict
from collections.abc import Awaitable, Callable

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Use
from shardwise.concurrency.semaphore import Lease
from shardwise.concurrency.tasks import each
from shardwise.engine.reader import Reader
from shardwise.engine.writing.held_chunks import HeldChunks
from shardwise.engine.writing.object_writer import Expected, ObjectWriter
from shardwise.errors import ConflictError
from shardwise.format.dtypes import Array
from shardwise.format.shard import Encoded
from shardwise.plan.blocks import Block, Part
from shardwise.plan.edit import Edit
from shardwise.plan.selection import Selection
from shardwise.plan.tiling import Position, Tiling
from shardwise.storage.check import Check
from shardwise.storage.spool import Spool
from shardwise.store.blocking import BufferReader, ObjectReader


class ShardRow:
    """The shards for values from `start` on along an axis. Runs on the runtime's loop."""

    def __init__(
        self, reader: Reader, writer: ObjectWriter, budget: Budget, axis: int, start: int
    ) -> None:
        self._reader, self._writer, self._budget = reader, writer, budget
        self._axis, self._metadata = axis, reader.layout.metadata
        self._first, within = divmod(start, self._metadata.object_shape[axis])
        self.continues = within > 0
        """Whether its first objects hold values already."""
        self._store, self._tiling = reader.layout.store, Tiling(self._metadata)
        self._chunks = defaultdict[Position, HeldChunks](HeldChunks)
        self._unencoded = defaultdict[Position, list[Block]](list)
        self._leases, self._spooling = list[Lease](), asyncio.Lock()
        self._in_memory = 0
        self.spool: Spool | None = None

    @property
    def size(self) -> int:
        """The most bytes that its objects can hold, decoded."""
        return len({*self._chunks, *self._unencoded}) * self._metadata.object_bytes

    def add_unencoded(self, place: Selection, values: Array) -> None:
        """Values that are read only when they are stored. They may begin or end inside a chunk."""
        for part in self._tiling.parts([(place, values)])[1]:
            self._unencoded[part.tile] += part.blocks

    async def encode(
        self, place: Selection, values: Array, after_each: Callable[[], object]
    ) -> None:
        """Frames that fill their chunks. `after_each` is called after each batch of chunks."""

        def encode_batch(edit: Edit, batch: slice) -> tuple[Encoded, bytes]:
            chunks = edit.encode(batch)
            return chunks._replace(buffers=[]), b"".join(chunks.buffers)

        async def hold(item: tuple[Position, Edit, slice]) -> None:
            position, edit, batch = item
            async with self._budget.lease(Use.WRITE, self._writer.batch_memory):
                chunks, data = await runtime.current().work(encode_batch, edit, batch)
                self._chunks[position].add(edit.cells[batch], chunks, *await self._keep(data))
            after_each()

        parts, keep_empty = self._tiling.parts([(place, values)])[1], not self._metadata.sharding
        edits = ((part.tile, self._writer.edit(part, None, keep_empty)) for part in parts)
        items = ((at, edit, batch) for at, edit in edits for batch in edit.batches)
        await each(hold, items, lambda: self._writer.batches_ahead)

    async def _keep(self, data: bytes) -> tuple[ObjectReader, int]:
        fits = self._in_memory + len(data) <= self._budget.limits.appender_chunks
        # Others wait for a `Use.WRITE` lease to end, but the rest of the shard may never come.
        if fits and (lease := self._budget.lease_if_free(Use.KEEP, len(data))):
            self._leases.append(lease)
            self._in_memory += len(data)
            return BufferReader(data), 0
        async with self._spooling:
            spool = self.spool = self.spool or Spool("an appender")
            await runtime.current().work(spool.write_at, start := spool.size, [data])
            return spool, start

    async def store(self, claim: Check, check: Callable[[], Awaitable[None]]) -> list[Position]:
        """Stores the row, and returns the objects that it read. `check` asks about the claim."""
        self._writer = self._writer.guarded(claim)
        positions = sorted({*self._chunks, *self._unencoded})
        continued = {at for at in positions if self.continues and at[self._axis] == self._first}

        async def store_one(position: Position) -> None:
            part, chunks = Part(position, self._unencoded[position]), self._chunks[position]
            store = self._writer.update if position in continued else self._create
            with self._reader.layout.naming(position):
                await self._store.until_no_conflict(lambda: store(part, chunks, check))

        try:
            if len(continued) < len(positions):
                await check()
            await each(store_one, positions, lambda: self._reader.layout.store.width)
        finally:
            self._reader.note_change()
        return [*continued]

    async def _create(
        self, part: Part, chunks: HeldChunks, check: Callable[[], Awaitable[None]]
    ) -> None:
        metadata, writer = self._metadata, self._writer
        batches = writer.batches(part, chunks.alone(metadata.cells), keep=not metadata.sharding)
        size = chunks.size + len(part.cells) * metadata.codec.nbytes
        put = functools.partial(
            writer.put, part.tile, batches, size, 1, may_be_empty=True, is_encoded=not part.blocks
        )
        with contextlib.suppress(ConflictError):
            await put(Expected(absent=True))
            return
        expected = await writer.state(part.tile)
        await check()
        await put(expected)

    def close(self) -> None:
        self._chunks.clear()
        self._unencoded.clear()
        while self._leases:
            self._leases.pop().release()
        if self.spool:
            self.spool.close()
