"""The objects that an appender fills side by side: encoded bit by bit, and stored once.

They lie beyond the array's shape, where a killed appender may have left some, or a rival may be
writing. So we store only where there is nothing; or else note the object's version, shut out any
rival, and then swap. An object without chunks is stored too, so that a late rival finds it taken.
"""

import asyncio
import contextlib
import functools
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Protocol

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Lease, Use
from shardwise.concurrency.tasks import each
from shardwise.engine.writing.edges import LARGEST_QUICK_SWAP
from shardwise.engine.writing.held_chunks import HeldChunks
from shardwise.engine.writing.object_writer import ANY, Expected, ObjectWriter
from shardwise.engine.writing.shard_stream import ending_with
from shardwise.engine.writing.spool import Spool
from shardwise.errors import ConflictError, ShardwiseError
from shardwise.format.dtypes import Array
from shardwise.format.shard import Encoded
from shardwise.plan.blocks import Block, Part
from shardwise.plan.edit import Edit
from shardwise.plan.selection import Selection
from shardwise.plan.tiling import Position, Tiling
from shardwise.source.source import Source
from shardwise.store.blocking import BufferHandle, Handle

HELD_SHARE = 1 / 8  # of the budget, for one row's chunks; the rest wait in a file


class Claim(Protocol):
    """The right to write beyond the shape. Both methods raise once another writer has it."""

    async def check(self) -> None: ...

    async def renew(self) -> None:
        """From here on, nobody who began earlier can grow the array."""


class ShardRow:
    """Runs on the runtime's loop. `continues` tells that its objects hold frames already."""

    def __init__(
        self, source: Source, writer: ObjectWriter, budget: Budget, continues: bool
    ) -> None:
        self._source, self._writer, self._budget = source, writer, budget
        self.continues, self._metadata = continues, source.objects.metadata
        self._channel, self._tiling = source.objects.store.channel, Tiling(self._metadata)
        self._chunks = defaultdict[Position, HeldChunks](HeldChunks)
        self._unencoded = defaultdict[Position, list[Block]](list)
        self._leases, self._spooling = list[Lease](), asyncio.Lock()
        self._in_memory = 0
        self.spool: Spool | None = None

    def add_partial_chunks(self, place: Selection, values: Array) -> None:
        """Frames that begin or end inside a chunk, and so have to be laid over what is stored."""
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

    async def _keep(self, data: bytes) -> tuple[Handle, int]:
        fits = self._in_memory + len(data) <= self._budget.capacity * HELD_SHARE
        # Others wait for a `Use.WRITE` lease to end, but the rest of the shard may never come.
        if fits and (lease := self._budget.lease_if_free(Use.KEEP, len(data))):
            self._leases.append(lease)
            self._in_memory += len(data)
            return BufferHandle(data), 0
        async with self._spooling:
            spool = self.spool = self.spool or Spool("an appender")
            await runtime.current().work(spool.write_at, start := spool.size, [data])
            return spool, start

    async def store(self, claim: Claim) -> None:
        positions = sorted({*self._chunks, *self._unencoded})

        async def store_one(position: Position) -> None:
            part, chunks = Part(position, self._unencoded[position]), self._chunks[position]
            attempt: Callable[[], Awaitable[None]]
            with self._source.objects.naming(position):
                if self.continues:
                    attempt = functools.partial(self._writer.update, part, chunks, claim.renew)
                else:
                    attempt = _NewObject(self._source, self._writer, part, chunks, claim).attempt
                await self._channel.until_no_conflict(attempt)

        try:
            await each(store_one, positions, lambda: self._source.width)
        finally:
            self._source.distrust()

    def close(self) -> None:
        self._chunks.clear()
        self._unencoded.clear()
        while self._leases:
            self._leases.pop().release()
        if self.spool:
            self.spool.close()


class _NewObject:
    def __init__(
        self, source: Source, writer: ObjectWriter, part: Part, chunks: HeldChunks, claim: Claim
    ) -> None:
        self._objects, self._writer, self._part, self._claim = source.objects, writer, part, claim
        self._channel, metadata = source.objects.store.channel, source.objects.metadata
        old = chunks.alone(metadata.cells)
        self._batches = writer.batches(part, old, keep=not metadata.sharding)
        self._size = chunks.size + len(part.cells) * metadata.codec.nbytes
        self._put = functools.partial(writer.put, part.tile, may_be_empty=True)

    async def attempt(self) -> None:
        in_parts = self._objects.ranged and self._size > LARGEST_QUICK_SWAP
        if in_parts and not self._channel.features.streams_conditional_writes:
            # An upload in parts takes no condition, so the claim is checked as late as can be.
            await self._claim.renew()
            await self._put(ending_with(self._batches, self._claim.check), self._size, 2, ANY)
            return await self._check_afterwards()
        with contextlib.suppress(ConflictError):
            await self._put(self._batches, self._size, 1, Expected(absent=True))
            return
        expected = await self._writer.state(self._part.tile)
        await self._claim.renew()
        await self._put(self._batches, self._size, 1, expected)

    async def _check_afterwards(self) -> None:
        try:
            await self._claim.check()
        except ShardwiseError as error:
            name = self._objects.name(self._part.tile)
            error.args = (
                f"{error}. {name} was written just then, so values that another writer has "
                "appended to it may have to be written again",
            )
            raise
