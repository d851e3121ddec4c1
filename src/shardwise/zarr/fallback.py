"""What is left to zarr's own pipeline, and the writes that are refused as unsafe."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import AsyncIterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import zarr
from zarr.core.array import create_codec_pipeline
from zarr.storage import MemoryStore, StorePath

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import each, gather
from shardwise.errors import ShardwiseError
from shardwise.format import dtypes
from shardwise.format.layout import Shape
from shardwise.plan.tiling import Position
from shardwise.plan.values import as_values, has_masked, is_missing
from shardwise.storage.versions import now
from shardwise.store.contract import NoConditionsError
from shardwise.store.remote import is_on
from shardwise.store.zarr.file_caches import changing, in_turn, is_cached
from shardwise.store.zarr.translation import folder_of
from shardwise.zarr.checking import Extent
from shardwise.zarr.counting import count
from shardwise.zarr.entries import Entry, with_none_as_empty
from shardwise.zarr.guarding import Step, WriteGuard
from shardwise.zarr.keys import Keys, can_learn
from shardwise.zarr.location import Location
from shardwise.zarr.settings import Settings


class LeftToZarr(NamedTuple):
    """A call that the engine cannot take."""

    why: str
    location: Location | None


class Fallback:
    """zarr's own pipeline for one array, with our check, and our compare-and-swap."""

    def __init__(self, theirs: Any, settings: Settings) -> None:
        self.stock, self._theirs, self._settings = create_codec_pipeline(theirs), theirs, settings
        self._keys = Keys(theirs)

    async def read(self, entries: list[Entry], out: Any, drop_axes: Shape, left: LeftToZarr) -> Any:
        self._refuse_if_strict(entries[0], left.why)
        count("fallback")
        async with self._checked(entries, left.location) as confirm:
            read = functools.partial(self._read, entries, out, drop_axes)
            return (await gather(lambda step: step(), list[Step]([read, confirm])))[0]

    async def _read(self, entries: list[Entry], out: Any, drop_axes: Shape) -> Any:
        if not (isinstance(first := entries[0].place, StorePath) and is_cached(first.store)):
            return await self.stock.read(entries, out, drop_axes)

        async def read_one(entry: Entry) -> Any:
            read = functools.partial(self.stock.read, [entry], out, drop_axes)
            return await in_turn(first.store, entry.place.path, read) or ()  # None in older zarr

        return tuple(itertools.chain(*await gather(read_one, entries, _concurrency)))

    async def write(
        self, entries: list[Entry], value: Any, drop_axes: Shape, left: LeftToZarr
    ) -> None:
        self._refuse_if_strict(entries[0], left.why)
        count("fallback")
        value = await asyncio.to_thread(self._without_gaps, value, entries[0].spec.fill_value)
        location, swaps = left.location, self._swaps(entries, left)
        locks = runtime.current().shared(Fallback, WeakValueDictionary[object, asyncio.Lock])

        async def write_one(entry: Entry) -> None:  # it reads, changes and writes, so take turns
            key = asyncio.get_running_loop(), getattr(entry.place, "path", None)
            dtype, cells = value.dtype, math.prod(entry.spec.shape)
            size = math.inf if dtype.hasobject else cells * dtype.itemsize
            async with locks.setdefault(key, asyncio.Lock()):
                await guard.uploading(size, lambda: store(entry))

        async def store(entry: Entry) -> None:
            await confirm()
            if location and swaps and not entry.is_whole:
                try:
                    swapping = self._swap(location, entry, value, drop_axes)
                    return await runtime.current().call(swapping)
                except NoConditionsError as error:
                    self.refuse_if_partial(entries, error.cause)  # else nobody is appending
            if location and entry.is_complete and not entry.is_whole:
                asking = self._is_complete(location, entry)
                entry = entry._replace(is_complete=await runtime.current().call(asking))
            async with _changing(entry.place):
                await guard.watch(lambda: self.stock.write([entry], value, drop_axes))

        guard = WriteGuard(location.check if location else None)
        async with self._checked(entries, location, is_write=True) as confirm:
            await guard.writing(lambda: each(write_one, entries, _concurrency))

    @contextlib.asynccontextmanager
    async def _checked(
        self, entries: list[Entry], location: Location | None, is_write: bool = False
    ) -> AsyncIterator[Step]:
        """Gives a function that raises if the array is no longer this one, and calls it last."""
        if not location:
            yield functools.partial(asyncio.sleep, 0)
            return
        check = location.check
        confirm = functools.partial(check.confirm_since, now())
        extents = [await self._extent(location, entry) for entry in entries]
        async with check.reaching(tuple(map(max, zip(*extents))), is_write):
            try:
                yield confirm
            except Exception:  # another array's objects may well fail to decode
                await confirm()
                raise
            await confirm()

    async def _position(self, location: Location, entry: Entry) -> Position | None:
        """Raises for a key that the array has not been seen to have. Runs on any loop."""
        key, check = entry.place.path.removeprefix(location.folder), location.check
        position = self._keys.position(key)
        if position is None and can_learn(check.largest_grid(entry.spec.shape)):
            await check.store.call(check.afresh())
            await asyncio.to_thread(self._keys.learn, grid := check.largest_grid(entry.spec.shape))
            if (position := self._keys.position(key)) is None and can_learn(grid):
                raise check.shrunk_to(check.shape)
        return position

    async def _extent(self, location: Location, entry: Entry) -> Extent:
        if (position := await self._position(location, entry)) is None:  # so it may lie anywhere
            return location.check.furthest
        if not location.check.is_regular:
            return tuple(zip(position, entry.extent_within))
        return entry.extent(position)

    def _without_gaps(self, value: Any, fill: object) -> Any:
        """Fills the gaps: zarr would store what a mask hides, and spell out a missing string."""
        values = value.as_ndarray_like()
        if not (has_masked(values) or hasattr(values.dtype, "na_object")):
            return value
        dtype = dtypes.TEXT if values.dtype.kind == "T" else values.dtype
        keeps_nan = fill is not None and is_missing(fill)  # its codecs may be unknown to us
        values = as_values(with_none_as_empty(values, self._theirs.zarr_format), dtype, keeps_nan)
        return value.from_ndarray_like(values.astype(dtype, copy=False))

    def _swaps(self, entries: list[Entry], left: LeftToZarr) -> bool:
        """Whether writes to parts of objects go by compare-and-swap. Raises if they are unsafe."""
        if self._settings.has_one_writer or not isinstance(entries[0].place, StorePath):
            return False
        location = left.location
        if why := location.why_unprotected if location else left.why:
            self.refuse_if_partial(entries, why)
        return bool(location and location.store.writable and not location.is_adapted)

    async def _swap(self, location: Location, entry: Entry, value: Any, drop_axes: Shape) -> None:
        """Lets zarr change a copy of the object, and stores that on condition. Runs on our loop."""
        store, spec = location.store.guarded(location.check), entry.spec
        key = entry.place.path.removeprefix(location.folder)
        if not store.deletes_on_condition:
            config = dataclasses.replace(spec.config, write_empty_chunks=True)
            spec = dataclasses.replace(spec, config=config)

        async def attempt() -> None:
            old, version, _ = await store.read_file(key, int) or (None, None, None)
            await store.require_swap(key, unversioned=old is not None and version is None)
            copy = entry._replace(place=StorePath(MemoryStore(), "copy"), spec=spec)
            if old is not None:
                await copy.place.set(spec.prototype.buffer.from_bytes(old))
                copy = copy._replace(is_complete=await self._is_complete(location, entry))
            await self.stock.write([copy], value, drop_axes)
            if (new := await copy.place.get(spec.prototype)) is not None:
                await store.put(key, [new.to_bytes()], old is None, version)
            elif old is not None:
                await store.remove(key, version)

        await store.until_no_conflict(attempt)
        location.note_change()

    async def _is_complete(self, location: Location, entry: Entry) -> bool:
        """Whether it still covers an edge object, as the array may have grown. Runs on our loop."""
        position = await self._position(location, entry)
        if not (entry.is_complete and position):
            return False
        if not location.check.is_regular:  # on which shardwise never appends
            await location.check.afresh()
            axes = zip(position, entry.extent_within, entry.spec.shape, location.check.extent)
            return all(own == side or stored <= (at, own) for at, own, side, stored in axes)
        ours = entry.extent(position)
        ends = [(at + 1) * side for at, side in zip(position, entry.spec.shape)]
        return not (await location.read_shape(ours, is_sharded=False)).holds_more(ours, ends)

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


def _concurrency() -> int:
    return zarr.config.get("async.concurrency") or 64


def _name(entry: Entry) -> str:
    """A name for messages. It avoids the store's repr, which may show a secret."""
    store = getattr(entry.place, "store", None)
    return f"{folder_of(store) or f'<{type(store).__name__}>'}/{getattr(entry.place, 'path', '')}"


def _changing(place: Any) -> contextlib.AbstractAsyncContextManager[None]:
    is_stored = isinstance(place, StorePath)
    return changing(place.store, place.path) if is_stored else contextlib.nullcontext()
