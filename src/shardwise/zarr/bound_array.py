"""The engine for one of zarr's arrays, at one location."""

import dataclasses

from shardwise.concurrency import runtime
from shardwise.concurrency.coalescing import Coalescer
from shardwise.engine.options import Options
from shardwise.engine.stored_array import StoredArray
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.plan.tiling import Position
from shardwise.plan.values import Wanted
from shardwise.storage.opening import resolve
from shardwise.zarr.entries import extent_of, shape_for
from shardwise.zarr.location import Location

LARGEST_MERGED = 4 << 20  # bytes of a result; a larger read would hold up the others


class Merger:
    """Makes one read of an array's small ones that arrive together. Runs on zarr's loop."""

    def __init__(self, stored: StoredArray) -> None:
        self.stored, self._reads = stored, Coalescer[set[Position] | None]()

    async def read_alone(self, wanted: Wanted, exactly: bool = False) -> set[Position]:
        """Returns the objects that do not exist; all of them only if `exactly`."""
        missing = set[Position]()
        await self.stored.store.call(self.stored.read(wanted, None, not exactly, missing))
        return missing

    async def read(self, wanted: Wanted) -> set[Position]:
        """As `read_alone`, perhaps with the objects that other reads have missed."""
        if sum(array.nbytes for _, array in wanted) <= LARGEST_MERGED:
            missing = await self._reads.gather(None, wanted, self._read_all, shield=True)
            if missing is not None:
                return missing
        return await self.read_alone(wanted)

    async def _read_all(self, members: list[Wanted]) -> set[Position] | None:
        """Reads for all. None if that fails for several, as the fault may be only one's."""
        try:
            return await self.read_alone([pair for wanted in members for pair in wanted])
        except Exception:
            if len(members) == 1:
                raise
            return None


class BoundArray:
    """One of zarr's arrays, in our engine."""

    def __init__(self, location: Location, metadata: ArrayMetadata, options: Options) -> None:
        self.location, self.metadata, self._options = location, metadata, options
        if location.is_adapted:  # the setting is for all arrays, but no other process knows it
            self._options = dataclasses.replace(options, cache_dir=None)
        self._alone = resolve(location.store, single_writer=True)
        self._budget = runtime.current().new_budget(own) if (own := options.max_memory) else None
        self._reader: Merger | None = None

    def _metadata_for(self, shape: Shape) -> ArrayMetadata:
        if shape == self.metadata.shape:
            return self.metadata
        return ArrayMetadata(self.metadata.document | {"shape": [*shape]})

    async def read(self, wanted: Wanted, exactly: bool) -> set[Position]:
        """As `Merger.read_alone`."""
        async with self.location.check.reaching(extent := extent_of(wanted)):
            reader = self._reader_for(shape_for(self.metadata, extent))
            return await (reader.read_alone(wanted, True) if exactly else reader.read(wanted))

    def _reader_for(self, shape: Shape) -> Merger:
        """A reader for at least that shape. It is kept, since it learns the pattern of reads."""
        known = self._reader.stored.metadata.shape if self._reader else shape
        if not self._reader or any(map(int.__gt__, shape, known)):
            metadata = self._metadata_for(tuple(map(max, shape, known)))
            store, check = self.location.store, self.location.check
            self._reader = Merger(StoredArray(store, metadata, self._options, self._budget, check))
        return self._reader

    async def write(
        self, wanted: Wanted, lengths: dict[int, int], write_empty_chunks: bool, single_writer: bool
    ) -> None:
        """Stores values. `lengths` has the array's current length where it is known."""
        location, is_sharded = self.location, bool(self.metadata.sharding)
        options = dataclasses.replace(self._options, write_empty_chunks=write_empty_chunks)
        shape = shape_for(self.metadata, extent := extent_of(wanted), lengths)
        # An adapter cannot swap, so an edge object that may hold more counts as partly written.
        if location.is_adapted and lengths:
            found = await runtime.current().call(location.read_shape(shape, is_sharded))
            if found.holds_more(shape, ends := shape_for(self.metadata, extent, {})):
                shape = ends
        stored = StoredArray(
            self._alone if single_writer else location.store,
            self._metadata_for(shape),
            options,
            self._budget,
            location.check,
            None if location.is_adapted else lambda: location.read_shape(shape, is_sharded),
        )
        try:
            async with location.check.reaching(extent, is_write=True):
                await runtime.current().call(stored.write(wanted))
        finally:
            location.note_change()
