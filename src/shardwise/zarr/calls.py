"""One array's reads and writes, each done by the engine or left to zarr. Runs on zarr's loop."""

import asyncio
import dataclasses
import functools
from typing import Any, get_args

import numpy as np
import zarr
from zarr.core.buffer import cpu

from shardwise.engine.options import Options
from shardwise.errors import InvalidArgumentError, MetadataError
from shardwise.format.documents import Document
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.shard import WriteOrder
from shardwise.plan.values import Wanted
from shardwise.store.contract import NoConditionsError
from shardwise.store.zarr.translation import is_in_first_environment
from shardwise.zarr.bound_array import BoundArray
from shardwise.zarr.counting import count
from shardwise.zarr.describing import codecs_of, describe, document_of
from shardwise.zarr.entries import Entries, Entry
from shardwise.zarr.fallback import Fallback, LeftToZarr
from shardwise.zarr.keys import folder_in
from shardwise.zarr.location import Location
from shardwise.zarr.settings import Settings

_PRESENT, _MISSING = {"status": "present"}, {"status": "missing"}
_LAZY_BYTES = 64 << 20  # how much to take at once of lazy values, such as a dask array


class Calls:
    """Serves the calls for one array. `theirs` is zarr's metadata object for the array."""

    def __init__(self, theirs: Any, settings: Settings | None = None) -> None:
        self._theirs, self._settings = theirs, settings or Settings.now()
        self.fallback = Fallback(theirs, self._settings)
        self._location: Location | None = None
        self._bound: BoundArray | None = None

    @classmethod
    def at_opening(cls, theirs: Any, store: Any) -> "Calls":
        is_in_first_environment(store)  # records the environment that the store is opened in
        return cls(theirs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Calls, (self._theirs, self._settings)

    @functools.cached_property
    def _first_key(self) -> str:
        return str(self._theirs.encode_chunk_key((0,) * len(self._theirs.shape)))

    @functools.cached_property
    def _document(self) -> Document:
        return document_of(self._theirs)

    @functools.cached_property
    def _metadata(self) -> ArrayMetadata | str:
        """Our model of the array, or the reason why only zarr can handle it."""
        try:
            return describe(self._theirs, self._document)
        except MetadataError as error:
            return str(error)

    def _locate(self, entry: Entry) -> Location | str:
        """Returns where the array of a call lies, or the reason why that is not known."""
        if not isinstance(entry.place, zarr.storage.StorePath):
            return "it is in no store"
        store, path = entry.place.store, entry.place.path
        if (folder := folder_in(path, self._first_key)) is None:
            return f"{path!r} is no key of this array"
        location = self._location  # read once, as a loop in another thread may replace it
        if not (location and location.leads_to(store, folder)):
            try:
                location = Location(store, folder, self._document, self._settings.fsync)
            except (InvalidArgumentError, MetadataError) as error:
                return str(error)
            self._location = location
        return location

    def _bind(self, entry: Entry, buffer: Any, is_write: bool = False) -> BoundArray | LeftToZarr:
        """Returns our array for a call, unless that is left to zarr."""
        if isinstance(location := self._locate(entry), str):
            return LeftToZarr(location, None)
        if isinstance(metadata := self._metadata, str):
            return LeftToZarr(metadata, location)
        if type(buffer) is not cpu.NDBuffer or entry.spec.prototype != cpu.buffer_prototype:
            return LeftToZarr("its buffers are not zarr's own for the CPU", location)
        if metadata.dtype.names and not is_write and buffer.dtype.names != metadata.dtype.names:
            return LeftToZarr("only some of its fields are selected", location)
        if metadata.position(entry.place.path.removeprefix(location.folder)) is None:
            return LeftToZarr(f"{entry.place.path!r} is no key of this array", None)
        if is_write and not location.store.writable:
            return LeftToZarr("shardwise only reads from web hosts", location)
        bound = self._bound
        if not (bound and bound.location is location):
            bound = self._bound = BoundArray(location, metadata, self._options())
        return bound

    def _options(self) -> Options:
        """With the order of chunks that zarr's sharding codec was given, if any."""
        for codec in codecs_of(self._theirs):
            order: Any = getattr(codec, "subchunk_write_order", None)
            if order in get_args(WriteOrder):
                return dataclasses.replace(self._settings.options, order=order)
        return self._settings.options

    async def read(self, batch: list[Any], out: Any, drop_axes: Shape) -> Any:
        if not batch:
            return ()
        listed = [*map(Entry._make, batch)]
        if isinstance(bound := self._bind(listed[0], out), LeftToZarr):
            return await self.fallback.read(listed, out, drop_axes, bound)
        count("native")
        folder, result = bound.location.folder, out.as_ndarray_like()
        entries = Entries(listed, bound.metadata, folder)
        if (selection := entries.as_one(result.shape)) and selection.shape == result.shape:
            wanted, pieces = Wanted([(selection, selection.align(result))]), list[Any]()
        else:
            wanted, pieces = await asyncio.to_thread(entries.to_read, result, drop_axes)
        exactly = not getattr(listed[0].spec.config, "read_missing_chunks", True)
        missing = await bound.read(wanted, exactly) if wanted else set()
        if pieces:
            await asyncio.to_thread(lambda: [result.__setitem__(*piece) for piece in pieces])
        paths = {folder + bound.metadata.key(position) for position in missing}
        return tuple(_MISSING if entry.place.path in paths else _PRESENT for entry in listed)

    async def write(self, batch: list[Any], value: Any, drop_axes: Shape) -> None:
        if not batch:
            return
        listed = [*map(Entry._make, batch)]
        if getattr(listed[0].place, "read_only", False):
            # This raises zarr's own error.
            return await self.fallback.stock.write(batch, value, drop_axes)
        if isinstance(bound := self._bind(listed[0], value, True), LeftToZarr):
            return await self.fallback.write(listed, value, drop_axes, bound)
        count("native")
        if why := bound.location.why_unprotected:
            self.fallback.refuse_if_partial(listed, why)
        values, step = value.as_ndarray_like(), len(listed)
        if not isinstance(values, np.ndarray):
            step = max(1, _LAZY_BYTES // bound.metadata.object_bytes)
        for start in range(0, len(listed), step):
            await self._write(bound, listed[start : start + step], values, drop_axes)

    async def _write(
        self, bound: BoundArray, listed: list[Entry], values: Any, drop_axes: Shape
    ) -> None:
        entries = Entries(listed, bound.metadata, bound.location.folder)
        wanted, lengths = await asyncio.to_thread(
            lambda: (entries.to_write(values, drop_axes), entries.lengths_shown())
        )
        if not wanted:
            return
        keep = listed[0].spec.config.write_empty_chunks
        write = functools.partial(bound.write, wanted, lengths, keep)
        try:
            await write(single_writer=bound.location.is_adapted or self._settings.has_one_writer)
        except NoConditionsError as error:
            self.fallback.refuse_if_partial(listed, error.cause)
            await write(single_writer=True)  # whole shards, which zarr too would simply store
