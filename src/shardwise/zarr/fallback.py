"""What is left to zarr's own pipeline, and what the user is told about it."""

import asyncio
import warnings
from typing import Any
from weakref import WeakValueDictionary

import zarr
from zarr.core.array import create_codec_pipeline
from zarr.errors import UnstableSpecificationWarning
from zarr.storage import StorePath

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import each
from shardwise.errors import ShardwiseError
from shardwise.format.layout import Shape
from shardwise.store.features import features_of
from shardwise.store.remote import is_on
from shardwise.store.zarr.translation import folder_of, open_zarr_store
from shardwise.zarr.counting import count
from shardwise.zarr.entries import Entry
from shardwise.zarr.settings import Settings


class _IrregularGridWarning(UserWarning, UnstableSpecificationWarning):
    """Irregular grids have no settled specification, so zarr's filter for those applies too."""


class Fallback:
    """zarr's own pipeline for one array. Each `why` says why the engine cannot take the call."""

    def __init__(self, theirs: Any, settings: Settings) -> None:
        self.stock, self._settings = create_codec_pipeline(theirs), settings
        self._warned = False
        is_irregular = theirs.zarr_format == 3 and "Rectilinear" in type(theirs.chunk_grid).__name__
        self._category = _IrregularGridWarning if is_irregular else UserWarning

    async def read(self, entries: list[Entry], out: Any, drop_axes: Shape, why: str) -> Any:
        self.refuse_if_strict(entries[0], why)
        count("fallback")
        return await self.stock.read(entries, out, drop_axes)

    async def write(self, entries: list[Entry], value: Any, drop_axes: Shape, why: str) -> None:
        self.refuse_if_strict(entries[0], why)
        count("fallback")
        if not all(entry.is_complete for entry in entries) and _has_conditions(entries[0].place):
            self.warn_of_races(entries[0], f"zarr's own pipeline writes it, as {why}")
        locks = runtime.current().shared(Fallback, WeakValueDictionary[object, asyncio.Lock])

        async def write_one(entry: Entry) -> None:  # it reads, changes and writes, so take turns
            key = asyncio.get_running_loop(), getattr(entry.place, "path", None)
            async with locks.setdefault(key, asyncio.Lock()):
                await self.stock.write([entry], value, drop_axes)

        await each(write_one, entries, lambda: zarr.config.get("async.concurrency") or 64)

    def refuse_if_strict(self, entry: Entry, why: str) -> None:
        if self._settings.strict or is_on(zarr.config.get("codec_pipeline.strict", False)):
            raise ShardwiseError(f"{_name(entry)}: codec_pipeline.strict is set, and {why}")

    def warn_of_races(self, entry: Entry, why: str) -> None:
        if not (self._warned or self._settings.single_writer):
            self._warned = True
            warnings.warn(
                f"{_name(entry)}: processes that write to one shard or chunk of this array at "
                f"the same time can lose each other's values: {why}. If there is only one, set "
                "codec_pipeline.single_writer in zarr's config",
                self._category,
                stacklevel=1,
            )


def _name(entry: Entry) -> str:
    """A name for messages. It avoids the store's repr, which may show a secret."""
    store = getattr(entry.place, "store", None)
    return f"{folder_of(store) or f'<{type(store).__name__}>'}/{getattr(entry.place, 'path', '')}"


def _has_conditions(place: Any) -> bool:
    """Whether the engine could have made a write there safe from other processes."""
    return isinstance(place, StorePath) and not features_of(open_zarr_store(place.store)[0]).adapted
