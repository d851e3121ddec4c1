"""What is left to zarr's own pipeline, and the writes that are refused as unsafe."""

import asyncio
import dataclasses
from typing import Any
from weakref import WeakValueDictionary

import zarr
from zarr.core.array import create_codec_pipeline
from zarr.storage import MemoryStore, StorePath

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import each
from shardwise.errors import ShardwiseError
from shardwise.format import dtypes
from shardwise.format.layout import Shape
from shardwise.plan.values import as_values, has_masked, is_missing
from shardwise.storage.base import Storage
from shardwise.storage.opening import storage_for
from shardwise.store.contract import NoConditionsError
from shardwise.store.remote import is_on
from shardwise.store.zarr.translation import folder_of, open_zarr_store, why_unprotected
from shardwise.zarr.counting import count
from shardwise.zarr.entries import Entry, with_none_as_empty
from shardwise.zarr.settings import Settings


class Fallback:
    """zarr's own pipeline for one array. Each `why` says why the engine cannot take the call."""

    def __init__(self, theirs: Any, settings: Settings) -> None:
        self.stock, self._settings = create_codec_pipeline(theirs), settings
        self._zarr_format = theirs.zarr_format

    async def read(self, entries: list[Entry], out: Any, drop_axes: Shape, why: str) -> Any:
        self._refuse_if_strict(entries[0], why)
        count("fallback")
        return await self.stock.read(entries, out, drop_axes)

    async def write(self, entries: list[Entry], value: Any, drop_axes: Shape, why: str) -> None:
        self._refuse_if_strict(entries[0], why)
        count("fallback")
        value = await asyncio.to_thread(self._without_gaps, value, entries[0].spec.fill_value)
        store = self._store_to_swap_in(entries)
        locks = runtime.current().shared(Fallback, WeakValueDictionary[object, asyncio.Lock])

        async def write_one(entry: Entry) -> None:  # it reads, changes and writes, so take turns
            key = asyncio.get_running_loop(), getattr(entry.place, "path", None)
            async with locks.setdefault(key, asyncio.Lock()):
                if entry.is_complete or store is None:
                    await self.stock.write([entry], value, drop_axes)
                else:
                    await runtime.current().call(self._swap(store, entry, value, drop_axes))

        try:
            await each(write_one, entries, lambda: zarr.config.get("async.concurrency") or 64)
        except NoConditionsError as error:
            self.refuse_if_partial(entries, error.cause)
            raise

    def _without_gaps(self, value: Any, fill: object) -> Any:
        """Fills the gaps: zarr would store what a mask hides, and spell out a missing string."""
        values = value.as_ndarray_like()
        if not (has_masked(values) or hasattr(values.dtype, "na_object")):
            return value
        dtype = dtypes.TEXT if values.dtype.kind == "T" else values.dtype
        keeps_nan = fill is not None and is_missing(fill)  # its codecs may be unknown to us
        values = as_values(with_none_as_empty(values, self._zarr_format), dtype, keeps_nan)
        return value.from_ndarray_like(values.astype(dtype, copy=False))

    def _store_to_swap_in(self, entries: list[Entry]) -> Storage | None:
        """Our own store for the root of zarr's, if these writes need compare-and-swap."""
        place, is_whole = entries[0].place, all(entry.is_complete for entry in entries)
        if is_whole or self._settings.has_one_writer or not isinstance(place, StorePath):
            return None
        store = storage_for(*open_zarr_store(place.store, fsync=self._settings.fsync))
        if store.features.adapted and (why := why_unprotected(place.store, place.path)):
            self.refuse_if_partial(entries, why)
        return store if store.writable and not store.features.adapted else None

    async def _swap(self, store: Storage, entry: Entry, value: Any, drop_axes: Shape) -> None:
        """Lets zarr change a copy of the object, and stores that on condition. Runs on our loop."""
        key, spec = entry.place.path, entry.spec
        if not store.deletes_on_condition:
            config = dataclasses.replace(spec.config, write_empty_chunks=True)
            spec = dataclasses.replace(spec, config=config)

        async def attempt() -> None:
            old, version, _ = await store.read_file(key, int) or (None, None, None)
            await store.require_swap(key, unversioned=old is not None and version is None)
            copy = StorePath(MemoryStore(), "copy")
            if old is not None:
                await copy.set(spec.prototype.buffer.from_bytes(old))
            await self.stock.write([entry._replace(place=copy, spec=spec)], value, drop_axes)
            if (new := await copy.get(spec.prototype)) is not None:
                await store.put(key, [new.to_bytes()], old is None, version)
            elif old is not None:
                await store.remove(key, version)

        await store.until_no_conflict(attempt)
        if fs := getattr(entry.place.store, "fs", None):
            fs.invalidate_cache()

    def _refuse_if_strict(self, entry: Entry, why: str) -> None:
        if self._settings.strict or is_on(zarr.config.get("codec_pipeline.strict", False)):
            raise ShardwiseError(f"{_name(entry)}: codec_pipeline.strict is set, and {why}")

    def refuse_if_partial(self, entries: list[Entry], why: str) -> None:
        if not (self._settings.has_one_writer or all(entry.is_complete for entry in entries)):
            raise NoConditionsError(
                f"{_name(entries[0])}: a write to part of a shard or chunk could undo that of "
                f"another process, since {why}. If only one process writes, call "
                "shardwise.zarr.enable(single_writer=True), or set codec_pipeline.single_writer in "
                "zarr's config"
            ) from None


def _name(entry: Entry) -> str:
    """A name for messages. It avoids the store's repr, which may show a secret."""
    store = getattr(entry.place, "store", None)
    return f"{folder_of(store) or f'<{type(store).__name__}>'}/{getattr(entry.place, 'path', '')}"
