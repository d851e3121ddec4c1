"""Where one of zarr's arrays lies: in one store, for one process and one loop."""

import asyncio
import functools
from typing import Any

from zarr.storage import StorePath

from shardwise.concurrency import runtime
from shardwise.engine.writing.edges import StoredShape
from shardwise.errors import MetadataError, NotFoundError
from shardwise.format.documents import Document
from shardwise.format.layout import Shape
from shardwise.nodes.growth import stored_shape
from shardwise.storage.opening import storage_for
from shardwise.store.zarr.references import unwrapped
from shardwise.store.zarr.translation import folder_of, open_zarr_store, why_unprotected
from shardwise.zarr.checking import ZarrCheck


class Location:
    """`store` is our own for the array's `folder`, which is empty or ends in a slash."""

    def __init__(self, theirs: Any, folder: str, document: Document, fsync: bool) -> None:
        self.folder, self.document = folder, document
        self._theirs, self._made_for = theirs, _circumstances(theirs, folder)
        loop = asyncio.get_running_loop()
        self.store = storage_for(*open_zarr_store(StorePath(theirs, folder), loop, fsync))
        self.is_adapted = self.store.features.adapted
        held = getattr(unwrapped(theirs), "_store_dict", None)
        self.check = ZarrCheck(self.store, document, held if type(held) is dict else {})

    def leads_to(self, store: Any, folder: str) -> bool:
        return store is self._theirs and self._made_for == _circumstances(store, folder)

    @functools.cached_property
    def why_unprotected(self) -> str | None:
        """Why a write goes without compare-and-swap, if another process could be writing too."""
        return why_unprotected(self._theirs, self.folder) if self.is_adapted else None

    def note_change(self) -> None:
        """Clears fsspec's listings, by which zarr deletes an array's objects."""
        if not self.is_adapted and (fs := getattr(self._theirs, "fs", None)):
            fs.invalidate_cache()

    async def read_shape(self, ours: Shape, is_sharded: bool) -> StoredShape:
        """The stored shape, which tells whether the array has grown into an edge object.

        Runs on the runtime's loop.
        """
        if is_sharded:  # zarr keeps what a shard holds beyond the edge
            return StoredShape(ours, keeps_beyond=True)
        if self.is_adapted:  # which takes no appender beside other writers
            await self.check.afresh()
            return StoredShape(self.check.shape or ours, keeps_beyond=False)
        try:
            return await stored_shape(self.store, self.document)
        except NotFoundError:  # the check raises for an array that has gone
            return StoredShape(ours, keeps_beyond=False)
        except MetadataError:  # zarr may read the same document in another way than we do
            return StoredShape(ours, keeps_beyond=True)


def _circumstances(store: Any, folder: str) -> object:
    """What must stay the same for a `Location` to be used again. A fork changes the runtime."""
    return folder, folder_of(store), runtime.current(), asyncio.get_running_loop()
