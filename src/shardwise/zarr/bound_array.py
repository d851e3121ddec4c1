"""The engine for one of zarr's arrays: in one store, one process, and for one loop."""

import asyncio
import dataclasses
import functools
from typing import Any

from zarr.storage import StorePath

from shardwise.concurrency import runtime
from shardwise.concurrency.coalescing import Coalescer
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.writing.edges import StoredShape
from shardwise.errors import MetadataError, NotFoundError
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.growth import stored_shape
from shardwise.plan.tiling import Position
from shardwise.plan.values import Wanted
from shardwise.storage.opening import resolve, storage_for
from shardwise.store.zarr.translation import folder_of, open_zarr_store, why_unprotected
from shardwise.zarr.entries import shape_for
from shardwise.zarr.settings import Settings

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
    """One of zarr's arrays, in our engine. Its `folder` is empty, or ends in a slash."""

    def __init__(
        self, store: Any, folder: str, metadata: ArrayMetadata, settings: Settings
    ) -> None:
        self.folder, self.metadata, self._options = folder, metadata, settings.options
        self._theirs, self._made_for = store, _circumstances(store, folder)
        loop = asyncio.get_running_loop()
        backend, prefix = open_zarr_store(
            StorePath(store, folder), loop, settings.fsync, needs_folder=True
        )
        self.store = storage_for(backend, prefix)
        self.is_adapted = self.store.features.adapted
        if self.is_adapted:  # the setting is for all arrays, but no other process knows this store
            self._options = dataclasses.replace(self._options, cache_dir=None)
        self._alone = resolve(self.store, single_writer=True)
        self._budget = (
            runtime.current().new_budget(own) if (own := self._options.max_memory) else None
        )
        self._reader: Merger | None = None

    @functools.cached_property
    def why_unprotected(self) -> str | None:
        """Why a write goes without compare-and-swap, if another process could be writing too."""
        return why_unprotected(self._theirs, self.folder) if self.is_adapted else None

    def leads_to(self, store: Any, folder: str) -> bool:
        return store is self._theirs and self._made_for == _circumstances(store, folder)

    def _metadata_for(self, shape: Shape) -> ArrayMetadata:
        if shape == self.metadata.shape:
            return self.metadata
        return ArrayMetadata(self.metadata.document | {"shape": [*shape]})

    def reader(self, shape: Shape) -> Merger:
        """A reader for at least that shape. It is kept, since it learns the pattern of reads."""
        known = self._reader.stored.metadata.shape if self._reader else shape
        if not self._reader or any(map(int.__gt__, shape, known)):
            metadata = self._metadata_for(tuple(map(max, shape, known)))
            self._reader = Merger(StoredArray(self.store, metadata, self._options, self._budget))
        return self._reader

    async def write(
        self, wanted: Wanted, lengths: dict[int, int], write_empty_chunks: bool, single_writer: bool
    ) -> None:
        """Stores values. `lengths` has the array's current length where it is known."""
        # zarr keeps what a shard holds beyond the array's edge. An adapter has no way to see
        # to that, so its edge shards count as partly written, and are read first.
        if self.is_adapted and self.metadata.sharding:
            lengths = {}
        options = dataclasses.replace(self._options, write_empty_chunks=write_empty_chunks)
        metadata = self._metadata_for(shape_for(self.metadata, wanted, lengths))
        read_shape = None if self.is_adapted else functools.partial(self._read_shape, metadata)
        store = self._alone if single_writer else self.store
        stored = StoredArray(store, metadata, options, self._budget, read_shape=read_shape)
        try:
            await runtime.current().call(stored.write(wanted))
        finally:
            # fsspec remembers listings, and zarr deletes an array's objects by one.
            if not self.is_adapted and (fs := getattr(self._theirs, "fs", None)):
                fs.invalidate_cache()

    async def _read_shape(self, ours: ArrayMetadata) -> StoredShape:
        """The stored shape, which tells whether the array has grown into an edge shard."""
        if ours.sharding:
            return StoredShape(ours.shape, keeps_beyond=True)
        try:
            return await stored_shape(self.store, ours.document)
        except NotFoundError:  # zarr also writes to an array that has gone
            return StoredShape(ours.shape, keeps_beyond=False)
        except MetadataError:  # zarr may read the same document in another way than we do
            return StoredShape(ours.shape, keeps_beyond=True)


def _circumstances(store: Any, folder: str) -> object:
    """What must stay the same for a `BoundArray` to be used again. A fork changes the runtime."""
    return folder, folder_of(store), runtime.current(), asyncio.get_running_loop()
