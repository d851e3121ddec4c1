"""Reading from disk or memory: plain functions that any thread may run, with no event loop."""

import threading
from collections.abc import Iterable

import numpy as np

from shardwise import runtime
from shardwise.aio.cache import Cache, ShardIndex
from shardwise.aio.demands import Demand
from shardwise.aio.objects import FILE_GAP, Located, Objects, locate
from shardwise.format.chunk import DamagedChunkError, Ints, Packed
from shardwise.format.dtypes import Array
from shardwise.format.shard import DamagedShardError
from shardwise.plan.ranges import Span, merge
from shardwise.plan.tiling import Position, Tiling
from shardwise.store.direct import BufferHandle, DirectStore, Handle

SMALL_OBJECT = 32 << 10  # decoded bytes; such objects are read whole, many in one go
CACHED_INDEX = 1 << 10  # a smaller index is not worth remembering


class DirectReader:
    def __init__(self, objects: Objects, store: DirectStore, indexes: Cache[ShardIndex]) -> None:
        self._objects, self._store, self._indexes = objects, store, indexes
        self._metadata, self._counts = objects.metadata, objects.channel.counts

    @property
    def objects_per_tile(self) -> int:
        wrapped = self._objects.sharding and not self._objects.ranged
        small = self._metadata.object_bytes <= SMALL_OBJECT and not self._metadata.dtype.hasobject
        return min(1024, (4 << 20) // self._metadata.object_bytes) if small and not wrapped else 1

    def read(
        self, demands: Iterable[Demand], tiling: Tiling, stop: threading.Event | None = None
    ) -> None:
        def serve(demand: Demand) -> None:
            if stop and stop.is_set():
                raise InterruptedError
            if tiling.objects == 1:
                self._read_object(demand, demand.tile, np.arange(len(demand.cells)), demand.cells)
            else:
                self._read_small_objects(demand, tiling)

        if tiling.objects == 1:
            runtime.current().spread(serve, demands)
        else:  # between such short system calls, threads would only fight over the GIL
            for demand in demands:
                serve(demand)

    def read_chunk(self, chunk: Position) -> Array | None:
        """One decoded chunk, if it is stored. Planning would take as long as this does."""
        objects, (position, cell) = self._objects, self._metadata.find_chunk(chunk)
        self._counts.requests += 1
        if (handle := objects.open(self._store, position)) is None:
            return None
        with handle:
            source, index = self._open_up(position, handle)
            start, length = objects.checked(position, index[cell : cell + 1], source.size)[
                0
            ].tolist()
            if start < 0:
                return None
            self._counts.bytes += length
            try:
                return self._metadata.codec.decode_one(source.read(start, start + length))
            except DamagedChunkError as error:
                raise objects.damaged(position, error, cell) from error

    def _read_object(self, demand: Demand, position: Position, entries: Ints, cells: Ints) -> None:
        self._counts.requests += 1
        if (handle := self._objects.open(self._store, position)) is None:
            demand.absent(entries)
            return
        with handle:
            source, index = self._open_up(position, handle)
            found, absent = locate(entries, self._objects.rows(position, index, cells, source.size))
            if len(absent):
                demand.absent(absent)
            found = demand.reduce(found, source.version)
            if len(found.entries):
                self._counts.bytes += int((found.stops - found.starts).sum())
                demand.present(found, source)

    async def index(self, position: Position) -> ShardIndex | None:
        """As `RemoteReader.index`."""
        if (handle := self._objects.open(self._store, position)) is None:
            return None
        with handle:
            return ShardIndex(self._open_up(position, handle)[1], handle.size, handle.version)

    @staticmethod
    def spans(found: Located, shards: int) -> list[tuple[Span, Located]]:
        """As `RemoteReader.spans`."""
        merged = merge(found.starts, found.stops, FILE_GAP, 2**62)
        return [(span, found.pick(span.ranges)) for span in merged]

    def _open_up(self, position: Position, handle: Handle) -> tuple[Handle, Ints]:
        sharding = self._objects.sharding
        if not (self._objects.ranged and sharding and sharding.index_size >= CACHED_INDEX):
            return self._objects.open_up(position, handle)
        if (known := self._indexes.get(position)) and known.version == handle.version:
            self._counts.cache_hits += 1
            return handle, known.rows
        _, rows = self._objects.open_up(position, handle)
        self._indexes.put(position, ShardIndex(rows, handle.size, handle.version), rows.nbytes)
        return handle, rows

    def _read_small_objects(self, demand: Demand, tiling: Tiling) -> None:
        """Lay the objects end to end, and treat them as one shard."""
        numbers, cells = np.divmod(demand.cells, self._metadata.cells)
        wanted, owners = np.unique(numbers, return_inverse=True)
        positions = tiling.positions(demand.tile, wanted)
        keys, most = map(self._metadata.key, positions), self._metadata.largest_object + 1
        bodies = self._store.get_many(self._objects.store.folder, keys, most)
        sizes = np.array([-1 if body is None else len(body) for body in bodies])
        if missing := np.flatnonzero(sizes < 0).tolist():
            keys = map(self._metadata.key, map(positions.__getitem__, missing))
            self._store.check_absent(self._objects.store.folder, keys)
        data = b"".join(filter(None, bodies))
        if data:
            self._objects.any_found = True
        self._counts.requests += len(bodies)
        self._counts.bytes += len(data)
        entries = np.arange(len(cells))
        try:
            if sizes.max() >= most:
                raise DamagedShardError
            found, absent = locate(entries, self._rows(data, sizes, owners, cells))
        except DamagedShardError:  # one is odd: take each by itself, which reads it or names it
            for owner, position in enumerate(positions):
                self._read_object(
                    demand, position, entries[owners == owner], cells[owners == owner]
                )
            return
        if len(absent):
            demand.absent(absent)
        if len(found.entries):
            demand.present(found, BufferHandle(data))

    def _rows(self, data: bytes, sizes: Ints, owners: Ints, cells: Ints) -> Ints:
        """Each entry's row of an index into the joined objects."""
        sharding, exists = self._objects.sharding, sizes >= 0
        stops = np.maximum(sizes, 0).cumsum()
        starts = stops - sizes
        indexes = np.full((len(sizes), self._metadata.cells, 2), -1)
        if not sharding:
            indexes[exists, 0, 0], indexes[:, 0, 1] = 0, sizes
        elif exists.any():
            sharding.index_range(int(sizes[exists].min()))
            at = (starts if sharding.at_start else stops - sharding.index_size)[exists]
            indexes[exists] = sharding.decode_indexes(Packed(data, at, at + sharding.index_size))
        rows: Ints = indexes[owners, cells]
        if sharding:
            sharding.check(rows, sizes[owners])
        rows[:, 0] += np.where(rows[:, 0] >= 0, starts[owners], 0)
        return rows
