"""Storing one object within the budget: whole or streamed, anew or over its old chunks."""

import contextlib
import copy
import functools
import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import NamedTuple

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Use
from shardwise.concurrency.semaphore import Lease
from shardwise.concurrency.tasks import ahead
from shardwise.engine.chunk_request import load
from shardwise.engine.options import Options
from shardwise.engine.reader import Reader
from shardwise.engine.writing.held_chunks import HeldChunks
from shardwise.engine.writing.shard_stream import Batches, NoChunksError, ShardStream
from shardwise.errors import (
    AccessDeniedError,
    InvalidArgumentError,
    NotFoundError,
    StoreError,
    TransientError,
)
from shardwise.format.shard import Encoded, assemble, cells_in_order
from shardwise.plan.blocks import Part
from shardwise.plan.edit import Edit, OldChunks
from shardwise.plan.tiling import Position
from shardwise.storage.check import Check
from shardwise.storage.spool import spooled
from shardwise.store.blocking import ObjectReader
from shardwise.store.bucket.upload import MAX_PARTS, MIN_PART
from shardwise.store.contract import NoConditionsError

CELL_BYTES = 64  # of bookkeeping, for each chunk of a shard that is being written
UPLOADS = 4  # share the memory for parts, so that some send while others begin or end
QUEUE_DELAY = 0.1  # seconds for which later requests for memory may go ahead of a write


class Expected(NamedTuple):
    """The state that an object must be in for a write to land."""

    absent: bool = False
    version: str | None = None


ANY = Expected()


class ObjectWriter:
    def __init__(
        self, reader: Reader, budget: Budget, options: Options, check: Check | None
    ) -> None:
        self._check, self._is_unpublished = check, options.is_unpublished
        self._reader, self._budget, self._layout = reader, budget, reader.layout
        self._metadata = metadata = reader.layout.metadata
        self.store = reader.layout.store.guarded(check)
        self._ordered = options.order != "unordered"
        self.order = cells_in_order(metadata.grid, metadata.strides, options.order)
        """An object's cells in the order of writing."""
        # Other readers leave an absent chunk undefined without a fill value, and spell out a 0.
        fill = metadata.document.get("fill_value")
        is_unsure = fill is None or (metadata.dtype.kind in "SUTO" and fill == 0)
        self.keep_empty = options.write_empty_chunks or is_unsure
        self._tuning = tuning = runtime.current().tuning
        batch = min(max(tuning.batch_bytes, metadata.codec.nbytes), metadata.object_weight)
        self.batches_ahead = max(1, min(tuning.cores + 1, budget.limits.batches // batch))
        self.batch_memory = 2 * batch + CELL_BYTES * metadata.cells
        self._in_flight = min(self.batches_ahead * batch, metadata.object_weight)

    @property
    def _encoding(self) -> int:
        """The memory that encoding one object takes."""
        strings = self._layout.chunk_bytes * min(self.batches_ahead, self._metadata.cells)
        return 2 * max(self._in_flight, strings) + CELL_BYTES * self._metadata.cells

    @contextlib.asynccontextmanager
    async def _room(self, size: int, memory: int) -> AsyncIterator[Lease]:
        """The memory for an object of up to that size, once the store is ready for its upload."""
        most = math.inf if self._metadata.dtype.hasobject else size  # strings have no bound
        async with (
            self.store.uploading(most),
            self._budget.lease(Use.WRITE, memory, QUEUE_DELAY) as lease,
        ):
            yield lease

    def guarded(self, check: Check) -> "ObjectWriter":
        other = copy.copy(self)
        other.store = self.store.guarded(check)
        return other

    def edit(self, part: Part, old: OldChunks | None, keep: bool) -> Edit:
        """The part's values laid over the old chunks. `keep` stores even those that are empty."""
        return Edit(
            self._metadata,
            part,
            self.order,
            old,
            keep or self.keep_empty,
            self._layout.note_decoded,
        )

    def batches(self, part: Part, old: OldChunks | None = None, keep: bool = False) -> Batches:
        def start() -> AsyncGenerator[Encoded, None]:
            edit = self.edit(part, old, keep)
            encode = functools.partial(runtime.current().work, edit.encode)
            return ahead(encode, edit.batches, lambda: self.batches_ahead, self._ordered)

        return start

    async def state(self, position: Position) -> Expected:
        """Asks the store for the object's present state."""
        try:
            return Expected(False, (await self.store.stat(self._metadata.key(position))).version)
        except NotFoundError:
            return Expected(absent=True)

    async def replace(self, position: Position, batches: Batches, among: int = 1) -> None:
        """Store an object made of these chunks, without reading it; with none, delete it."""
        size = self._metadata.object_bytes
        if self._is_unpublished:
            await self._create(position, batches, among)
        elif not await self.put(position, batches, size, among):
            await self._delete_values(position)

    async def _delete_values(self, position: Position) -> None:
        """Deletes an object whose values are all fill now.

        Where a rival's swap could bring it back, it is emptied instead, which that swap then meets.
        """
        if await self.store.deleting_erases(key := self._metadata.key(position)):
            await self.store.remove(key)
        elif not (await self.state(position)).absent:
            await self.store_empty(position)

    async def _create(self, position: Position, batches: Batches, among: int) -> None:
        """Stores a new object, on condition where that is free, so a lost run replaces nothing."""
        size, features = self._metadata.object_bytes, self.store.features
        if features.streams_conditional_writes or not self._stream_memory(size, among, False):
            try:
                await self.put(position, batches, size, among, Expected(absent=True))
                return
            except StoreError as error:  # our own earlier attempt, or a store without conditions
                if isinstance(error, AccessDeniedError | TransientError) or error.errno:
                    raise
                if self._check:
                    await self._check.afresh()
        await self.put(position, batches, size, among)

    async def erase(self, position: Position) -> None:
        """Deletes an object. Where the store refuses that, it stores an empty one in its place."""

        async def empty() -> None:
            if not (expected := await self.state(position)).absent:
                await self.store_empty(position, expected)

        try:
            await self.store.remove(self._metadata.key(position))
        except TransientError:
            raise
        except StoreError:
            await self.store.until_no_conflict(empty)

    async def store_empty(self, position: Position, expected: Expected = ANY) -> None:
        await self.put(position, self._fill_only, 0, 1, expected, may_be_empty=True)

    async def _fill_only(self) -> AsyncGenerator[Encoded, None]:
        if not (metadata := self._metadata).sharding:
            stack = np.broadcast_to(metadata.fill, (1, *metadata.chunks))
            yield Encoded(np.zeros(1, np.int64), *metadata.codec.encode(stack.copy()))

    async def put(
        self,
        position: Position,
        batches: Batches,
        size: int,
        among: int,
        expected: Expected = ANY,
        may_be_empty: bool = False,
        is_encoded: bool = False,
    ) -> bool:
        """Stores one of `among` objects, of up to `size` decoded bytes. False if it is empty.

        If all of it `is_encoded` already, `size` is that of its chunks, which are only copied.
        """
        streaming = self._stream_memory(size, among, expected is not ANY)
        memory = self._encoding
        if is_encoded and not (streaming or self._layout.wrapped):
            # A batch is held twice as it is gathered, and so is a small body as it is sent.
            memory = min(size, self._tuning.batch_bytes) + CELL_BYTES * self._metadata.cells
        async with self._room(size, memory + (streaming or size)):
            return await self._encode_and_store(
                position, batches, streaming, expected, may_be_empty
            )

    async def update(
        self,
        part: Part,
        newer: HeldChunks | None = None,
        before_swap: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """One attempt to read an object, lay `newer` and the part over it, and swap it in."""
        position, key = part.tile, self._metadata.key(part.tile)
        if forget := self.store.features.forget:
            await forget(self.store.folder + key)
        on_disk = self.store.features.streams_conditional_writes
        streaming = self._stream_memory(self._metadata.object_bytes, 1, True) if on_disk else 0
        size = 0 if streaming else await self._size_bound(key)
        new = 0 if streaming else len(np.unique(part.cells)) * self._metadata.codec.nbytes
        new += newer.size if newer and not streaming else 0
        most = max(self._budget.limits.whole_object, self._tuning.least_spooled)
        in_memory = self.store.memory_for(size, most) if self._layout.ranged else size
        # From a file, the old chunks would pile up in memory.
        copied = size if in_memory < size else 0
        streaming = streaming or self._stream_memory(new + copied, 1, conditional=True)
        # The store would refuse too, but only once the shard had been downloaded.
        if size - new > (largest := self.store.features.largest_conditional_write):
            raise InvalidArgumentError(
                f"{self._layout.name(position)}: part of a shard cannot be written once it is "
                f"over {largest:,} bytes; write whole shards, or use smaller ones"
            )
        memory = self._encoding + in_memory + (streaming or new)
        async with self._room(size + new, memory) as lease:
            file = await self._reader.open_whole(position, size, lease)
            with file or contextlib.nullcontext():
                if file and file.version is None:
                    await self.store.require_swap(key, unversioned=True)
                # Before it is decoded, since it may be another array's.
                if before_swap:
                    await before_swap()
                elif self._check:
                    await self._check.before_swap()
                old = await self._old_chunks(position, file, newer)
                # Not every store can delete on condition, and there an emptied object is stored.
                deletes = self.store.deletes_on_condition or self.store.single_writer
                always = old is not None and (newer is not None or not deletes)
                batches = self.batches(part, old, keep=always and not self._layout.sharding)
                expected = Expected(False, file.version) if file else Expected(absent=True)
                if (
                    not await self._encode_and_store(position, batches, streaming, expected, always)
                    and file
                ):
                    await self._delete(key, file.version)

    async def _delete(self, key: str, version: str | None) -> None:
        try:
            await self.store.remove(key, version)
        except NoConditionsError:
            if not self.store.single_writer:
                raise
            await self.store.remove(key)

    async def _old_chunks(
        self, position: Position, file: ObjectReader | None, newer: HeldChunks | None
    ) -> OldChunks | None:
        if file is None:
            return newer.alone(self._metadata.cells) if newer else None
        data, index = await runtime.current().work(self._layout.read_index, position, file)
        rows = self._layout.rows(position, index)
        return newer.over(rows, data) if newer else OldChunks(rows, functools.partial(load, data))

    def _stream_memory(self, size: int, among: int, conditional: bool) -> int:
        """What a streamed shard holds on its way out; 0 if it is to be sent whole."""
        if self._metadata.dtype.hasobject:
            size = max(size, self._layout.chunk_bytes * self._metadata.cells)
        if not self._layout.ranged or size <= self._tuning.buffered_shard:
            return 0
        if self.store.features.streams_conditional_writes:  # it needs no parts at all
            return self._tuning.batch_bytes
        if conditional:  # that is one request, from memory or else from a file
            return 0 if size <= self._budget.limits.whole_object else self._tuning.batch_bytes
        two_parts = 2 * max(MIN_PART, size // MAX_PARTS)
        share = self._budget.limits.upload_parts // min(among, UPLOADS)
        return min(size, max(two_parts, share))

    async def _size_bound(self, key: str) -> int:
        """The most bytes that an object can have. If that is large, asks for its real size."""
        if (size := self._metadata.object_bytes) <= min(self._budget.limits.request, 1 << 30):
            return size
        try:
            return (await self.store.stat(key)).size or 0
        except NotFoundError:
            return 0

    async def _encode_and_store(
        self,
        position: Position,
        batches: Batches,
        streaming: int,
        expected: Expected,
        may_be_empty: bool,
    ) -> bool:
        key, sharding = self._metadata.key(position), self._layout.sharding
        if sharding and streaming:
            body = ShardStream(sharding, batches, may_be_empty, streaming)
            if self._metadata.dtype.hasobject:  # the bound for strings would make huge parts
                body.size_hint = None
            try:
                async with contextlib.aclosing(body):
                    await self._send(key, body, expected)
            except NoChunksError:
                return False
            return True
        make = functools.partial(
            assemble, sharding, [it async for it in batches()], 1, may_be_empty
        )
        (buffers,) = await runtime.current().work(make) if self._layout.wrapped else make()
        if buffers is not None:
            await self.store.put(key, buffers, *expected)
        return buffers is not None

    async def _send(self, key: str, body: ShardStream, expected: Expected) -> None:
        store = self.store
        if expected == ANY or store.features.streams_conditional_writes:
            await store.put_stream(key, body, *expected)
            store.counts.bytes_written += body.size
        else:
            async with spooled(body) as whole:
                await store.put(key, [whole], *expected)
