"""An array in a store: the one internal API for its values and its chunks."""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.cache import Cache
from shardwise.concurrency.tasks import each
from shardwise.concurrency.tuning import Rule
from shardwise.engine import read_ahead
from shardwise.engine.caching import CachingDecode, ChunkCache, Pattern
from shardwise.engine.chunk_request import ChunkRequest
from shardwise.engine.decoding import Collect, Context, Decode, DecodeListed
from shardwise.engine.explaining import Explanation, explain, placeholder
from shardwise.engine.inventory import MOST_PROBES, Inventory, inventory, vanished
from shardwise.engine.layout import ShardLayout
from shardwise.engine.options import Options
from shardwise.engine.progress import Advance
from shardwise.engine.read_ahead import ReadAhead
from shardwise.engine.reader import Reader, Requests
from shardwise.engine.writing.edges import ShapeReader
from shardwise.engine.writing.shard_row import ShardRow
from shardwise.engine.writing.shard_stream import Batches
from shardwise.engine.writing.writer import Writer
from shardwise.errors import CorruptDataError, MetadataError
from shardwise.format.chunk import DamagedChunkError, Ints, Packed
from shardwise.format.compressors import Buffer
from shardwise.format.dtypes import Array
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.plan.selection import Selection
from shardwise.plan.tiling import Position, Tiling
from shardwise.plan.values import Wanted
from shardwise.storage.base import Storage
from shardwise.storage.check import Check

_DEFAULTS = Options()
LEAST_SCANNED = 128  # objects


class StoredArray:
    """Making one does no I/O. It belongs to one process, and its coroutines to the runtime's loop.

    `check` raises once the array is no longer this one. `read_shape` reads the stored shape;
    without it, the caller vouches that nobody appends.
    A *position* is an object's place in the grid of objects, and a *chunk* its place among chunks.
    """

    def __init__(
        self,
        store: Storage,
        metadata: ArrayMetadata,
        options: Options = _DEFAULTS,
        budget: Budget | None = None,
        check: Check | None = None,
        read_shape: ShapeReader | None = None,
    ) -> None:
        self.store, self.options, self.check, self._read_shape = store, options, check, read_shape
        self.runtime, own = runtime.current(), options.max_memory
        self.budget = budget or (self.runtime.new_budget(own) if own else self.runtime.budget)
        size = options.cache_bytes
        self._own_cache = Cache[Array](size) if size and size != "auto" else None
        self._use(metadata)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (type(self), self.store, self.metadata.document, self.options, self.check)

    def with_budget(self, budget: Budget) -> "StoredArray":
        return StoredArray(self.store, self.metadata, self.options, budget, self.check)

    def _use(self, metadata: ArrayMetadata) -> None:
        if metadata.edges:
            raise MetadataError("the chunk grid 'rectilinear' is not supported here")
        self.metadata = metadata
        self._reader = self._reader_for(metadata)
        self._tiling, self._cache, self._ahead = Tiling(metadata), None, None
        most = 1 if self._own_cache else self._reader.layout.objects_per_tile(writing=False)
        # A tile of many objects passes by every cache. Without latency, they would gain nothing.
        self._scanning = Tiling(metadata, most) if most > 1 else None
        if self._scanning and not self.store.latency:
            self._tiling = self._scanning
        # The size of strings is unknown, so the budget could not account for them.
        shared = self.options.cache_bytes == "auto" and not metadata.dtype.hasobject
        shared &= self._tiling.objects == 1
        if shared or self._own_cache:
            self._cache = ChunkCache(self._reader, self.budget, self._own_cache)
        # What a loop fetches in vain at its end can be as much again as it needed.
        may_waste = self.options.max_overfetch >= 2 and not self.options.has_many_readers
        pays = self.store.latency > 0 and Rule.READ_AHEAD not in self.runtime.tuning.without
        if self._cache and may_waste and pays:
            context = Context(self._reader.layout, self._tiling, self.budget)
            self._ahead = ReadAhead(self._reader, self._cache, context)
        vars(self).pop("_writer", None)

    def _reader_for(self, metadata: ArrayMetadata) -> Reader:
        check = self.check if self.check and self.check.guards_reads else None
        return Reader(ShardLayout(self.store, metadata), self.budget, self.options, check)

    @functools.cached_property
    def _writer(self) -> Writer:
        return Writer(self._reader, self.budget, self.options, self.check, self._read_shape)

    @property
    def scope(self) -> str | None:
        """Equal for arrays of one layout and shape."""
        return self._reader.versions.scope

    # Values

    def _requests(
        self,
        wanted: Wanted,
        advance: Advance,
        pattern: Pattern = Pattern.NONE,
        missing: set[Position] | None = None,
    ) -> Requests:
        tiling = self._tiling
        if self._scanning and self._scanning is not tiling and self._is_scan(wanted, pattern):
            tiling = self._scanning
        needs_all = self.options.missing == "raise" and not self._may_be_nested

        def make() -> tuple[Iterable[ChunkRequest], int]:
            count, parts = tiling.parts(wanted)
            per_tile = advance and (lambda share: advance(share / count))
            context = Context(
                self._reader.layout, tiling, self.budget, per_tile, missing, needs_all
            )
            cache = self._cache if tiling is self._tiling else None
            if cache and (policy := cache.policy(wanted, count, pattern)):
                return map(functools.partial(CachingDecode, context, policy), parts), count
            return map(functools.partial(Decode, context), parts), count

        return make

    def _is_scan(self, wanted: Wanted, pattern: Pattern) -> bool:
        """Whether a read has many objects, and no cache would give or keep any of them."""
        options, selection = self.options, wanted[0][0] if len(wanted) == 1 else None
        if not selection or options.max_age or options.cache_dir or options.has_many_readers:
            return False
        if not all(type(pick) is range for pick in selection.picks):
            return False
        is_many = selection.touched(self.metadata.chunks) >= LEAST_SCANNED
        return is_many and (not self._cache or self._cache.is_useless(selection, pattern))

    def _uncached(
        self, reader: Reader, kind: type[Decode], wanted: Wanted, needs_all: bool = False
    ) -> Requests:
        def make() -> tuple[Iterable[ChunkRequest], int]:
            count, parts = self._tiling.parts(wanted)
            context = Context(reader.layout, self._tiling, self.budget, needs_all=needs_all)
            return (kind(context, part) for part in parts), count

        return make

    @property
    def _may_be_nested(self) -> bool:
        """Old OME-Zarr has its chunks in folders without saying so. Only a chunk can tell."""
        return self.metadata.separator_is_assumed and not self._reader.any_found

    async def read(
        self,
        wanted: Wanted,
        advance: Advance = None,
        reads_ahead: bool = True,
        missing: set[Position] | None = None,
    ) -> None:
        """Reads into the arrays of `wanted`. `missing` takes the objects that do not exist.

        A caller that makes its reads ahead of their use turns `reads_ahead` off. So does one
        that needs `missing` to be complete.
        """
        reader, may_be_nested = self._reader, self._may_be_nested
        if self._ahead and reads_ahead and not may_be_nested:
            if not advance and self._ahead.take(wanted):
                return
            with self._ahead.step(wanted, may_gather=not advance) as step:
                if step.jobs:
                    await read_ahead.wait_for(step.jobs)
                requests = self._requests(step.wanted, advance, step.pattern, missing)
                step.as_of = await reader.read(requests)
        else:
            await reader.read(self._requests(wanted, advance, missing=missing))
        if reader.layout.metadata.separator_is_assumed and not reader.any_found:
            nested = self._reader_for(self.metadata.nested())
            await nested.read(self._uncached(nested, Decode, wanted))
            if nested.any_found:
                self._use(nested.layout.metadata)
        if may_be_nested and self.options.missing == "raise":  # only now are the keys known
            await self._reader.read(self._uncached(self._reader, Decode, wanted, needs_all=True))

    def read_blocking(self, wanted: Wanted, advance: Advance = None) -> None:
        """As `read`, for any thread but the loop's."""
        if self._may_be_nested:
            self.runtime.block(self.read(wanted, advance))
        elif not self._ahead:
            self._reader.read_blocking(self._requests(wanted, advance))
        elif advance or not self._ahead.take(wanted):
            with self._ahead.step(wanted, may_gather=not advance) as step:
                if step.jobs:
                    self.runtime.block(read_ahead.wait_for(step.jobs))
                requests = self._requests(step.wanted, advance, step.pattern)
                step.as_of = self._reader.read_blocking(requests)

    def note_change(self) -> None:
        """Has the store asked before anything cached is used, whatever `max_age` says."""
        self._reader.note_change()

    async def read_listed(self, wanted: Wanted) -> None:
        """As `read`, of chunks that were seen in the store. One that has gone is an error."""
        await self._reader.read(self._uncached(self._reader, DecodeListed, wanted))

    async def explain(self, selection: Selection) -> Explanation:
        told, tiles = Explanation(), Tiling(self.metadata).parts(placeholder(selection))
        work = functools.partial(explain, self._reader, self.budget, tiles, told)
        await self.store.run(work, self._reader.versions)
        return told

    async def write(
        self, wanted: Wanted, advance: Advance = None, keep_going: bool = False
    ) -> list[Position]:
        """Returns the objects that it did not cover, and so had to read.

        With `keep_going`, an object that fails does not stop the others.
        """
        if self._may_be_nested:
            await self._settle_separator()
        try:
            return await self._writer.write(wanted, advance, keep_going)
        finally:
            self.note_change()

    async def with_shape(self, shape: Shape, check: Check | None = None) -> "StoredArray":
        """The same objects under another shape, for the one writer that is changing it."""
        if self._may_be_nested:
            await self._settle_separator()
        metadata = ArrayMetadata(self.metadata.document | {"shape": [*shape]})
        options = dataclasses.replace(self.options, max_age=0)  # it reads to know what to erase
        other = StoredArray(self.store, metadata, options, self.budget, check)
        other._reader.any_found = True  # the separator is settled
        return other

    def shard_row(self, axis: int, start: int) -> ShardRow:
        return ShardRow(self._reader, self._writer.objects, self.budget, axis, start)

    async def erase_object(self, position: Position) -> None:
        try:
            await self._writer.objects.erase(position)
        finally:
            self.note_change()

    async def store_empty(self, position: Position) -> None:
        await self._writer.objects.store_empty(position)

    async def _settle_separator(self) -> None:
        nested, entries = self.metadata.nested(), self.store.list()
        async with contextlib.aclosing(entries):  # type: ignore[type-var]
            async for key, _ in entries:
                if self.metadata.position(key):
                    break
                if nested.position(key):
                    self._use(nested)
                    break
        self._reader.any_found = True  # or soon will be

    # Encoded chunks

    async def read_encoded(self, chunks: Iterable[Position]) -> list[Buffer | None]:
        """The chunks as they are stored; None for an absent one."""
        places, cells = [], defaultdict[Position, list[int]](list)
        for position, cell in map(self.metadata.find_chunk, chunks):
            places.append((position, len(cells[position])))
            cells[position].append(cell)
        tiling, made = Tiling(self.metadata), dict[Position, Collect]()
        for position, some in cells.items():
            made[position] = Collect(tiling, position, np.array(some))
        await self._reader.read(lambda: (made.values(), len(made)))
        return [made[position].chunks[entry] for position, entry in places]

    def peek_encoded(self, chunk: Position) -> tuple[Buffer, str] | None:
        """A chunk and the label of its object, if it is in memory and `max_age` trusts it."""
        return self._reader.peek(*self.metadata.find_chunk(chunk))

    def decode(self, chunks: Ints, pieces: list[Buffer]) -> Array:
        """A stack of these chunks, from their bytes. The error for a damaged one names it."""
        lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
        stops, data = lengths.cumsum(), pieces[0] if len(pieces) == 1 else b"".join(pieces)
        try:
            return self.metadata.codec.decode(Packed(data, stops - lengths, stops))
        except DamagedChunkError as error:
            raise self.damaged(tuple(chunks[error.row].tolist()), error) from error

    def damaged(self, chunk: Position, cause: object) -> CorruptDataError:
        position, cell = self.metadata.find_chunk(chunk)
        return self._reader.layout.damaged(position, cause, cell)

    async def write_encoded(self, position: Position, batches: Batches, among: int = 1) -> None:
        """Replace one of `among` objects by these chunks, or with none delete it."""
        try:
            await self._writer.objects.replace(position, batches, among)
        finally:
            self.note_change()

    # What is stored

    async def inventory(self, most_probes: int = MOST_PROBES) -> Inventory:
        found = await inventory(self.store, self.metadata, most_probes)
        if found.metadata.layout != self.metadata.layout:
            self._use(found.metadata)
        return found

    async def chunks_in(self, position: Position, listed: bool = False) -> Ints:
        """A row for each chunk that an object holds in bounds. A `listed` one must be there."""
        metadata, index = self.metadata, await self._reader.index(position)
        if listed and index is None:
            raise vanished(self._reader.layout.name(position))
        rows = self._reader.layout.rows(position, index) if index else np.zeros((0, 2))
        grid, strides = np.array([metadata.grid, metadata.strides], np.int64)
        chunks: Ints = position * grid + np.flatnonzero(rows[:, 0] >= 0)[:, None] // strides % grid
        return chunks[(chunks * metadata.chunks < metadata.shape).all(axis=1)]

    async def stored_chunks(self, positions: Ints, listed: bool = False) -> Ints:
        """Those in the objects of an inventory, in any order, and the smallest type that fits."""
        counts = [-(-n // side) for n, side in zip(self.metadata.shape, self.metadata.chunks)]
        small = np.min_scalar_type(max([*counts, *self.metadata.object_counts], default=0))
        if not self.metadata.sharding:
            return positions.astype(small)
        found = [positions[:0].astype(small)]

        async def add(position: Ints) -> None:
            found.append((await self.chunks_in(tuple(position.tolist()), listed)).astype(small))

        await each(add, positions)
        return np.concatenate(found)


def _unpickle(
    kind: type[StoredArray],
    store: Storage,
    document: dict[str, Any],
    options: Options,
    check: Check | None,
) -> StoredArray:
    return kind(store, ArrayMetadata(document), options, check=check)
