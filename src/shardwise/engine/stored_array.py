"""An array in a store: the one internal API for its values and its chunks."""

import contextlib
import errno
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.cache import Cache
from shardwise.concurrency.tasks import each
from shardwise.engine.caching import CachingCollect, CachingDecode, ChunkCache, Pattern
from shardwise.engine.decoding import Collect, Context, Decode, DecodeListed
from shardwise.engine.explaining import Explanation, explain
from shardwise.engine.inventory import MOST_PROBES, Inventory, inventory, vanished
from shardwise.engine.options import Options
from shardwise.engine.progress import Advance
from shardwise.engine.stride import StrideReader
from shardwise.engine.writing.edges import ShapeReader
from shardwise.engine.writing.shard_row import ShardRow
from shardwise.engine.writing.shard_stream import Batches
from shardwise.engine.writing.writer import Writer
from shardwise.errors import CorruptDataError, ShardwiseError
from shardwise.format.chunk import DamagedChunkError, Ints, Packed
from shardwise.format.compressors import Buffer
from shardwise.format.dtypes import Array
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.plan.selection import Selection
from shardwise.plan.tiling import Position, Tiling
from shardwise.plan.values import Wanted
from shardwise.source.check import Check
from shardwise.source.choosing import open_source
from shardwise.source.demand import Demand
from shardwise.source.local import LocalSource
from shardwise.source.remote import RemoteSource
from shardwise.source.source import Source
from shardwise.traffic.folder import StoreFolder

_DEFAULTS = Options()
# Files are missing for a moment while an array on disk is replaced, perhaps by one with the same
# metadata. So a read that missed some, while that file changed, is made again.
MOST_READS = 2

_Demands = Callable[[], tuple[Iterable[Demand], int]]


class StoredArray:
    """Making one does no I/O. It belongs to one process, and its coroutines to the runtime's loop.

    `check` raises once the array is no longer this one. `look` reads the stored shape; without it,
    the caller vouches that nobody appends.
    A *position* is an object's place in the grid of objects, and a *chunk* its place among chunks.
    """

    def __init__(
        self,
        store: StoreFolder,
        metadata: ArrayMetadata,
        options: Options = _DEFAULTS,
        budget: Budget | None = None,
        check: Check | None = None,
        look: ShapeReader | None = None,
    ) -> None:
        self.check = check
        self._read_check = check if check and check.guards_reads else None
        self._local_check = self._read_check if store.features.blocking else None
        self.store, self.options, self.runtime, self._look = store, options, runtime.current(), look
        own = options.max_memory
        self.budget = budget or (Budget(own) if own else self.runtime.budget)
        size = options.cache_bytes
        self._own_cache = Cache[Array](size) if size and size != "auto" else None
        self._use(metadata)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.store, self.metadata.document, self.options, self.check)

    def _use(self, metadata: ArrayMetadata) -> None:
        self.metadata = metadata
        self._source = self._open_source(metadata)
        most = 1 if self._own_cache else self._source.objects_per_tile(writing=False)
        self._tiling, self._cache = Tiling(metadata, most), None
        # The size of strings is unknown, so the budget could not account for them.
        shared = self.options.cache_bytes == "auto" and most == 1 and not metadata.dtype.hasobject
        if shared or self._own_cache:
            self._cache = ChunkCache(
                self._source, self.budget, self._own_cache, self.options.has_many_readers
            )
        self._strides: StrideReader | None = None
        if self._cache and isinstance(self._source, RemoteSource) and not self._cache.keeps_all:
            context = Context(self._source.objects, self._tiling, self.budget)
            self._strides = StrideReader(
                self._source, self._cache, context, self.options.max_age > 0
            )
        vars(self).pop("_writer", None)

    def _open_source(self, metadata: ArrayMetadata) -> Source:
        return open_source(self.store, metadata, self.budget, self.options, self._read_check)

    @functools.cached_property
    def _writer(self) -> Writer:
        return Writer(self._source, self.budget, self.options, self.check, self._look)

    @property
    def width(self) -> int:
        """How many objects it pays to work on at a time."""
        return self._source.width

    # Values

    def _demands(
        self,
        wanted: Wanted,
        advance: Advance,
        pattern: Pattern = Pattern.NONE,
        missing: set[Position] | None = None,
    ) -> tuple[Iterable[Demand], int]:
        count, parts = self._tiling.parts(wanted)
        per_tile = advance and (lambda share: advance(share / count))
        context = Context(self._source.objects, self._tiling, self.budget, per_tile, missing)
        if self._cache and (visit := self._cache.visit(wanted, count, pattern)):
            return map(functools.partial(CachingDecode, context, visit), parts), count
        return map(functools.partial(Decode, context), parts), count

    @property
    def _may_be_nested(self) -> bool:
        """Old OME-Zarr has its chunks in folders without saying so. Only a chunk can tell."""
        return self.metadata.separator_is_assumed and not self._source.any_found

    async def read(
        self,
        wanted: Wanted,
        advance: Advance = None,
        foreseen: bool = False,
        missing: set[Position] | None = None,
    ) -> None:
        """A `foreseen` read is one of many that the caller itself makes ahead of their use.

        `missing` takes the objects that turn out not to exist; for certain only if `foreseen`.
        """
        source = self._source
        if (strides := self._strides) and not foreseen and not self._may_be_nested:
            if not advance and strides.take(wanted):
                return
            async with strides.step(wanted) as pattern:
                if advance or pattern is Pattern.NONE or not await strides.gather(wanted):
                    await source.read(*self._demands(wanted, advance, pattern, missing))
        else:
            await self._read(lambda: self._demands(wanted, advance, missing=missing))
        if source.objects.metadata.separator_is_assumed and not source.any_found:
            nested = self._open_source(self.metadata.nested())
            count, parts = self._tiling.parts(wanted)
            context = Context(nested.objects, self._tiling, self.budget)
            await nested.read((Decode(context, part) for part in parts), count)
            if self._local_check:
                self._local_check.at_once()
            if nested.any_found:
                self._use(nested.objects.metadata)

    def read_blocking(self, wanted: Wanted, advance: Advance = None) -> None:
        """As `read`, for any thread but the loop's."""
        if self._strides and not advance and self._strides.take(wanted):
            return
        if self._strides or self._may_be_nested:
            self.runtime.block(self.read(wanted, advance))
        else:
            self._read_blocking(lambda: self._demands(wanted, advance))

    async def _read(self, demands: _Demands) -> None:
        if not self._local_check:
            return await self._source.read(*demands())
        stop = threading.Event()
        await self.runtime.work(self._read_blocking, demands, stop, on_cancel=stop.set)

    def _read_blocking(self, demands: _Demands, stop: threading.Event | None = None) -> None:
        """On disk and in memory the check comes last, so that it covers all that was read."""
        source, check = self._source, self._local_check
        if not (check and isinstance(source, LocalSource)):
            return source.read_blocking(*demands())
        if check.version is None:
            check.at_once()
        for _ in range(MOST_READS):
            version, absences = check.version, source.absences
            try:
                source.read_blocking(*demands(), stop)
            except ShardwiseError as error:
                if (
                    isinstance(error, CorruptDataError)
                    or getattr(error, "errno", 0) == errno.ENOENT
                ):
                    check.at_once()  # perhaps the cause is that the array was replaced
                raise
            check.at_once()
            if check.version == version or source.absences == absences:
                return

    def distrust(self) -> None:
        """After a change: whatever `max_age` says, ask the store before using what is cached."""
        self._source.distrust()

    async def read_listed(self, wanted: Wanted) -> None:
        """As `read`, of chunks that were seen in the store. One that has gone is an error."""

        def demands() -> tuple[Iterable[Demand], int]:
            count, parts = self._tiling.parts(wanted)
            context = Context(self._source.objects, self._tiling, self.budget)
            return (DecodeListed(context, part) for part in parts), count

        await self._read(demands)

    async def explain(self, selection: Selection) -> Explanation:
        return await explain(self._source, self.budget, selection)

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
            self.distrust()

    async def with_shape(self, shape: Shape, check: Check | None = None) -> "StoredArray":
        """The same objects under another shape, for the one writer that is changing it."""
        if self._may_be_nested:
            await self._settle_separator()
        metadata = ArrayMetadata(self.metadata.document | {"shape": [*shape]})
        other = StoredArray(self.store, metadata, self.options, self.budget, check)
        other._source.any_found = True  # the separator is settled
        return other

    def shard_row(self, axis: int, start: int) -> ShardRow:
        return ShardRow(self._source, self._writer.objects, self.budget, axis, start)

    async def erase_object(self, position: Position) -> None:
        try:
            await self._writer.objects.erase(position)
        finally:
            self.distrust()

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
        self._source.any_found = True  # or soon will be

    # Encoded chunks

    async def read_encoded(self, chunks: Iterable[Position]) -> list[Buffer | None]:
        """The chunks as they are stored; None for an absent one."""
        places, cells = [], defaultdict[Position, list[int]](list)
        for position, cell in map(self.metadata.find_chunk, chunks):
            places.append((position, len(cells[position])))
            cells[position].append(cell)
        tiling = Tiling(self.metadata)
        cache = self._cache if self._cache and self._cache.keeps_all else None
        collect = functools.partial(CachingCollect, cache) if cache else Collect
        made = dict[Position, Collect]()

        def demands() -> tuple[Iterable[Demand], int]:
            made.update({at: collect(tiling, at, np.array(some)) for at, some in cells.items()})
            return made.values(), len(made)

        await self._read(demands)
        return [made[position].chunks[entry] for position, entry in places]

    def encoded_at_hand(self, chunk: Position) -> bytes | None:
        """If it is in memory, and `max_age` allows using it unchecked."""
        (position, cell), known = self.metadata.find_chunk(chunk), self._source.known
        index = known.get(position) if self.options.max_age else None
        if not (self._cache and index and index.label and known.is_trusted(index.asked)):
            return None
        if known.is_vouched(index.seen):
            return self._cache.encoded(position, index.label, cell)
        return None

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
        return self._source.objects.damaged(position, cause, cell)

    async def write_encoded(self, position: Position, batches: Batches, among: int = 1) -> None:
        """Replace one of `among` objects by these chunks, or with none delete it."""
        try:
            await self._writer.objects.replace(position, batches, among)
        finally:
            self.distrust()

    # What is stored

    async def inventory(self, most_probes: int = MOST_PROBES) -> Inventory:
        found = await inventory(self.store, self.metadata, most_probes)
        if found.metadata.layout != self.metadata.layout:
            self._use(found.metadata)
        return found

    async def chunks_in(self, position: Position, listed: bool = False) -> Ints:
        """A row for each chunk that an object holds in bounds. A `listed` one must be there."""
        metadata, index = self.metadata, await self._source.index(position)
        if listed and index is None:
            raise vanished(self._source.objects.name(position))
        rows = self._source.objects.rows(position, index) if index else np.zeros((0, 2))
        grid, strides = np.array([metadata.grid, metadata.strides], np.int64)
        chunks: Ints = position * grid + np.flatnonzero(rows[:, 0] >= 0)[:, None] // strides % grid
        return chunks[(chunks * metadata.chunks < metadata.shape).all(axis=1)]

    async def stored_chunks(self, positions: Ints, listed: bool = False) -> Ints:
        """Those in the objects of an inventory, in any order, and the smallest type that fits."""
        counts = [-(-n // side) for n, side in zip(self.metadata.shape, self.metadata.chunks)]
        small = np.min_scalar_type(max(counts, default=0))
        if not self.metadata.sharding:
            return positions.astype(small)
        found = [positions[:0].astype(small)]

        async def add(position: Ints) -> None:
            found.append((await self.chunks_in(tuple(position.tolist()), listed)).astype(small))

        await each(add, positions)
        return np.concatenate(found)


def _unpickle(
    store: StoreFolder, document: dict[str, Any], options: Options, check: Check | None
) -> StoredArray:
    return StoredArray(store, ArrayMetadata(document), options, check=check)
