"""Objects on disk or in memory: plain functions that any thread may run, with no event loop."""

import threading
from collections.abc import Iterable

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Lease, Use
from shardwise.concurrency.pool import CORES
from shardwise.format.chunk import Ints, Packed
from shardwise.format.shard import DamagedShardError
from shardwise.plan.edit import BATCH_BYTES
from shardwise.plan.ranges import Span, merge
from shardwise.plan.tiling import Position
from shardwise.source.demand import FILE_GAP, NOTHING, Demand, Located, deliver, locate
from shardwise.source.objects import Objects, ShardIndex
from shardwise.source.options import SourceOptions
from shardwise.source.source import Source
from shardwise.store.blocking import BlockingStore, BufferHandle, Handle

SMALL_OBJECT = 32 << 10  # decoded bytes; such objects are read whole, many in one go
CACHED_INDEX = 1 << 10  # a smaller index is not worth remembering
LEASED_INDEX = 16 << 10  # a smaller one is less than a thread's own stack


class LocalSource(Source):
    def __init__(
        self, objects: Objects, budget: Budget, options: SourceOptions, store: BlockingStore
    ) -> None:
        super().__init__(objects, budget, options)
        self._store, self._folder, self._counts = store, objects.store.folder, self._channel.counts
        index_size = objects.sharding.index_size if objects.sharding else 0
        self._keeps_indexes = objects.ranged and index_size >= CACHED_INDEX
        self._opening = 2 * (self._metadata.object_bytes if objects.wrapped else index_size)
        """Bytes that opening an object takes."""
        self.absences = 0
        """How often an object was not found."""

    @property
    def width(self) -> int:
        return 2 * CORES  # some wait for the disk while the others compute

    def objects_per_tile(self, writing: bool) -> int:
        size = self._metadata.object_bytes
        if self.objects.wrapped or self._metadata.dtype.hasobject:
            return 1
        if writing:
            return max(1, min(128, BATCH_BYTES // size))
        return min(1024, (4 << 20) // size) if size <= SMALL_OBJECT else 1

    async def read(self, demands: Iterable[Demand], count: int) -> None:
        stop = threading.Event()
        await runtime.current().work(self.read_blocking, demands, count, stop, on_cancel=stop.set)

    def read_blocking(
        self, demands: Iterable[Demand], count: int, stop: threading.Event | None = None
    ) -> None:
        def serve(demand: Demand) -> None:
            if stop and stop.is_set():
                raise InterruptedError
            if demand.tiling.objects == 1:
                self._read_object(demand, demand.tile, np.arange(len(demand.cells)), demand.cells)
            else:
                size = 2 * min(len(demand.cells), demand.tiling.objects)
                with self._budget.lease(Use.OPEN, size * self._metadata.object_bytes):
                    by_itself = self._read_small_objects(demand)
                for arguments in by_itself:
                    self._read_object(demand, *arguments)

        # Between the short system calls for small objects, threads would only fight over the GIL.
        most = self._budget.capacity // (2 * self._metadata.codec.nbytes + self._opening)
        runtime.current().spread(serve, demands, most if self.objects_per_tile(False) == 1 else 1)

    def _open(self, position: Position) -> Handle | None:
        """None only if the object was never written."""
        key = self._metadata.key(position)
        if (held := self._store.open(self._folder + key)) is None:
            self.absences += 1
            self._store.check_absent(self._folder, [key])
        else:
            self.any_found = True
        return held

    def _read_object(self, demand: Demand, position: Position, entries: Ints, cells: Ints) -> None:
        self._counts.requests += 1
        if (file := self._open(position)) is None:
            demand.lacks([position])
            return deliver(demand, NOTHING, entries, None)
        size = self._opening if self._opening >= LEASED_INDEX else 0
        with file, self._budget.lease(Use.OPEN, size):
            held, index = self._open_up(position, file)
            rows = self.objects.rows(position, index, cells)
            found, absent = locate(demand, entries, rows, file.label)
            self._counts.bytes += int((found.stops - found.starts).sum())
            deliver(demand, found, absent, held)

    def _open_up(self, position: Position, file: Handle) -> tuple[Handle, ShardIndex]:
        if not self._keeps_indexes:
            return self.objects.open_up(position, file)
        if (index := self.known.get(position)) and index.label == file.label:
            self._counts.cache_hits += 1
        else:
            index = self.objects.open_up(position, file)[1]._replace(label=file.label)
            self.known.put(position, index)
        return file, index

    async def index(self, position: Position) -> ShardIndex | None:
        if (file := self._open(position)) is None:
            return None
        with file:
            return self._open_up(position, file)[1]

    def spans(self, found: Located, count: int) -> Iterable[Span]:
        return merge(found.starts, found.stops, FILE_GAP, 2**62)

    async def open_whole(self, position: Position, size: int, lease: Lease) -> Handle | None:
        return self._open(position)

    def _read_small_objects(self, demand: Demand) -> list[tuple[Position, Ints, Ints]]:
        """Lay the objects end to end, and treat them as one shard.

        If one is odd, returns them all to be taken one by one, which reads it or names it.
        """
        numbers, cells = np.divmod(demand.cells, self._metadata.cells)
        wanted, owners = np.unique(numbers, return_inverse=True)
        positions = demand.tiling.positions(demand.tile, wanted)
        keys, most = [*map(self._metadata.key, positions)], self._metadata.largest_object + 1
        bodies = self._store.get_many(self._folder, keys, most)
        sizes = np.array([-1 if body is None else len(body) for body in bodies])
        if missing := np.flatnonzero(sizes < 0).tolist():
            self.absences += 1
            self._store.check_absent(self._folder, map(keys.__getitem__, missing))
            demand.lacks(map(positions.__getitem__, missing))
        data, entries = b"".join(filter(None, bodies)), np.arange(len(cells))
        self.any_found |= len(missing) < len(keys)
        self._counts.requests += len(bodies)
        self._counts.bytes += len(data)
        try:
            if sizes.max() >= most:
                raise DamagedShardError
            rows = self._joined_rows(data, sizes, owners, cells)
        except DamagedShardError:
            return [
                (at, entries[owners == n], cells[owners == n]) for n, at in enumerate(positions)
            ]
        deliver(demand, *locate(demand, entries, rows, None), BufferHandle(data))
        return []

    def _joined_rows(self, data: bytes, sizes: Ints, owners: Ints, cells: Ints) -> Ints:
        """Each entry's row of an index into the joined objects."""
        sharding, exists = self.objects.sharding, sizes >= 0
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
