"""Reading an array: from selections to demands on its objects, served from disk or over a link."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise import runtime
from shardwise.aio.cache import INDEX_CACHE_BYTES, Cache, ShardIndex
from shardwise.aio.demands import BATCH_BYTES, LARGE, Collect, Context, Decode, Demand
from shardwise.aio.direct_reader import DirectReader
from shardwise.aio.objects import Objects, locate
from shardwise.aio.progress import Advance
from shardwise.aio.remote_reader import RemoteReader
from shardwise.aio.values import Wanted
from shardwise.errors import NotFoundError
from shardwise.format.chunk import Ints
from shardwise.format.compressors import Buffer
from shardwise.format.dtypes import Array
from shardwise.plan.blocks import Part
from shardwise.plan.ranges import merge
from shardwise.plan.selection import Selection
from shardwise.plan.tiling import Position, Tiling, within_one_chunk
from shardwise.store.direct import BufferHandle
from shardwise.traffic.gate import Gate
from shardwise.traffic.tasks import each


@dataclass
class Explanation:
    """What a read would fetch, now that the indexes are known."""

    shards: int = 0
    """Objects touched, stored or not. In an unsharded array they are the chunks."""
    chunks: int = 0
    absent_chunks: int = 0
    index_requests: int = 0
    """What a newly opened array needs first."""
    requests: int = 0
    bytes: int = 0
    needed_bytes: int = 0
    """Without the gaps between merged ranges."""

    def __str__(self) -> str:
        return (
            f"{self.chunks} chunks ({self.absent_chunks} absent) in {self.shards} shards: "
            f"{self.index_requests} index requests, then {self.requests} requests for "
            f"{self.bytes:,} bytes ({self.needed_bytes:,} needed)"
        )


class Reader:
    """Its coroutines run on the runtime's loop."""

    def __init__(self, objects: Objects, budget: Gate, cache_bytes: int) -> None:
        self._objects, self._metadata = objects, objects.metadata
        self._cache: Cache[Array] | None = Cache(cache_bytes) if cache_bytes else None
        indexes: Cache[ShardIndex] = Cache(INDEX_CACHE_BYTES)
        self._by_object = self._tiling = Tiling(self._metadata)
        self._source: DirectReader | RemoteReader
        if store := objects.channel.direct:
            self._source = DirectReader(objects, store, indexes)
            if not cache_bytes and (most := self._source.objects_per_tile) > 1:
                self._tiling = Tiling(self._metadata, most)
        else:
            self._source = RemoteReader(objects, indexes, budget, bool(cache_bytes))

    def _plan(self, wanted: Wanted, advance: Advance) -> tuple[int, Iterable[Demand]]:
        count, parts = self._tiling.parts(wanted)
        per_tile = None if advance is None else lambda share: advance(share / count)
        context = Context(self._objects, self._tiling, self._cache, per_tile)
        return count, (Decode(context, part) for part in parts)

    def read_small(self, selection: Selection) -> Any:
        """The result, if it lies in one small chunk on disk or in memory; else None."""
        metadata, source = self._metadata, self._source
        largest = LARGE if metadata.codec.raw else BATCH_BYTES  # or only part of it is read
        if not isinstance(source, DirectReader) or self._cache or metadata.codec.nbytes > largest:
            return None
        if (found := within_one_chunk(selection, metadata.chunks)) is None:
            return None
        if (chunk := source.read_chunk(found[0])) is None:
            if metadata.separator_is_assumed:
                return None
            result = np.full(selection.shape, metadata.fill)
        else:
            result = chunk[found[1]].astype(metadata.dtype, "C").reshape(selection.shape)
        return result[()] if selection.scalar else result

    def read_blocking(self, wanted: Wanted, advance: Advance = None) -> None:
        count, demands = self._plan(wanted, advance)
        if isinstance(self._source, DirectReader):
            self._source.read(demands, self._tiling)
        else:
            runtime.current().block(self._source.read(demands, count))

    async def read(self, wanted: Wanted, advance: Advance = None) -> None:
        await self._serve(*self._plan(wanted, advance), self._tiling)

    async def _serve(self, count: int, demands: Iterable[Demand], tiling: Tiling) -> None:
        if isinstance(self._source, RemoteReader):
            await self._source.read(demands, count)
        else:
            stop = threading.Event()
            await runtime.current().work(
                self._source.read, demands, tiling, stop, on_cancel=stop.set
            )

    async def read_encoded(self, chunks: Sequence[Position]) -> list[Buffer | None]:
        """Chunks by their place in the array's grid of chunks: undecoded, or None if absent."""
        places, cells = [], defaultdict[Position, list[int]](list)
        for position, cell in map(self._metadata.find_chunk, chunks):
            places.append((position, len(cells[position])))
            cells[position].append(cell)
        demands = {position: Collect(position, np.array(some)) for position, some in cells.items()}
        await self._serve(len(demands), demands.values(), self._by_object)
        return [demands[position].chunks[entry] for position, entry in places]

    async def index(self, position: Position) -> Ints | None:
        """An object's present index, checked; None if there is no such object."""
        objects, source, key = self._objects, self._source, self._objects.key(position)
        if not objects.sharding:
            return await self._extent(position)
        with contextlib.suppress(NotFoundError):
            if not objects.ranged:
                data = (await objects.channel.fetch(key)).data
                handle, rows = objects.open_up(position, BufferHandle(data))
                return objects.checked(position, rows, handle.size)
            if index := await source.index(position):
                return objects.checked(position, index.rows, index.size)
        return None

    async def explain(self, selection: Selection, array: Array) -> Explanation:
        count, parts = self._by_object.parts([(selection, array)])
        told = Explanation(count, index_requests=count if self._objects.ranged else 0)

        objects, context = self._objects, Context(self._objects, self._by_object, None, None)

        async def add(part: Part) -> None:
            cells = part.cells if objects.ranged else part.cells * 0
            index = await (self.index(part.tile) if objects.ranged else self._extent(part.tile))
            rows = np.full((len(cells), 2), -1) if index is None else index[cells]
            found, absent = locate(np.arange(len(cells)), rows)
            if objects.ranged:
                found = Decode(context, part).reduce(found, None)
            spans = [span for span, _ in self._source.spans(found, count)]
            told.chunks += len(np.unique(part.cells))
            told.absent_chunks += len(np.unique(part.cells[absent]))
            told.requests += len(spans) if objects.ranged else 1
            told.bytes += sum(stop - start for start, stop, _ in spans)
            told.needed_bytes += sum(
                b - a for a, b, _ in merge(found.starts, found.stops, 0, 2**62)
            )

        await each(add, parts)
        return told

    async def _extent(self, position: Position) -> Ints | None:
        """An index with the whole object as its one cell."""
        with contextlib.suppress(NotFoundError):
            size = (await self._objects.channel.head(self._objects.key(position))).size
            return np.array([[0, size or 0]])
        return None
