"""Telling whether one of zarr's arrays is still the one in the store."""

import asyncio
import contextlib
import operator
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, NamedTuple

from shardwise.errors import AccessDeniedError, MetadataError
from shardwise.format import consolidated, documents, rectilinear
from shardwise.format.documents import Document
from shardwise.format.layout import Shape
from shardwise.nodes.checks import GoneError, OutdatedError, may_hold_objects, shape_in
from shardwise.nodes.files import read_bytes, read_file
from shardwise.storage.base import SmallFile, Storage
from shardwise.storage.check import Check
from shardwise.storage.versions import NEVER, Timestamp, now
from shardwise.zarr.describing import as_zarr_reads

_WAY_OUT = "open it again, after consolidating its group's metadata anew if that has any"
_PAUSES = 0.01, 0.1, 1.0  # seconds, before a file that is half written is read again

Extent = tuple[Any, ...]
"""How far cells reach along each axis: a length, or on a rectilinear grid an object's index and a
length within that object. zarr does not tell where such an object starts."""


class _Size(NamedTuple):
    shape: Shape
    extent: Extent

    @classmethod
    def of(cls, document: Document, shape: Shape) -> "_Size":
        if not (edges := rectilinear.edges_of(document, shape)):
            return cls(shape, shape)
        lasts = [int(axis.index(max(axis.length - 1, 0))) for axis in edges]
        ends = ((at, axis.length - int(axis.span(at)[0])) for at, axis in zip(lasts, edges))
        return cls(shape, tuple(ends))


@contextlib.contextmanager
def _listed(extent: Extent, extents: list[Extent]) -> Iterator[None]:
    extents.append(extent)
    try:
        yield
    finally:
        extents.remove(extent)


class ZarrCheck(Check):
    """Passes while the array has the same layout, and holds the cells of all calls under way.

    zarr does not tell its pipeline of a resize, so the shape that it opened says nothing.
    """

    def __init__(self, store: Storage, document: Document, held: Mapping[str, Any]) -> None:
        """`held` is the dict of a store in memory, where the file can be seen without a call."""
        super().__init__(store, documents.own_file(document))
        self._document, self._held = document, held
        self._extents, self._written = list[Extent](), list[Extent]()
        """Of the calls under way, and of the writes among them."""
        opened = _Size.of(document, tuple(document["shape"]))
        self._parsed: tuple[bytes | None, _Size] = None, opened
        self.is_regular = opened.extent == opened.shape
        self.furthest = opened.extent
        """All cells that the array was ever seen to have."""
        self._is_only_consolidated = False

    @property
    def shape(self) -> Shape | None:
        """As it last passed."""
        return self._size_in(data).shape if (data := self.data) else None

    @property
    def extent(self) -> Extent:
        """As it last passed."""
        return self._size_in(data).extent if (data := self.data) else self.furthest

    def largest_grid(self, sides: Shape) -> Shape:
        """The most objects that it was seen to have along each axis. `sides` are any object's."""
        if self.is_regular:
            return tuple(-(-length // side) for length, side in zip(self.furthest, sides))
        return tuple(last + 1 for last, _ in self.furthest)

    @contextlib.asynccontextmanager
    async def reaching(self, extent: Extent, is_write: bool = False) -> AsyncIterator[None]:
        """Around a call whose cells lie within `extent`. Runs on any loop."""
        with _listed(extent, self._extents):
            if self._is_short(self.data, [extent]):
                await self.store.call(self.afresh())
            with _listed(extent, self._written if is_write else []):  # once it is not refused
                yield

    async def confirm_since(self, began: Timestamp) -> None:
        """Raises unless all that a call has seen so far is this array's. Runs on any loop."""
        await self.store.call(self.confirm(began, now(), self.slack))

    async def look(self) -> None:
        await super().look()
        if self._is_short(self.data, extents := [*self._extents]):
            # That reply may be from before a resize. This one is newer than all of these calls.
            written, file = [*self._written], await self._fetch()
            with self._judging():
                self.judge(file and file.data)
                self._check_holds(file, written)
            self._check_holds(file, extents)  # a read alone breaks off no write

    def _check_holds(self, file: SmallFile | None, extents: list[Extent]) -> None:
        if file and self._is_short(file.data, extents):
            raise self.shrunk_to(self._size_in(file.data).shape)

    def shrunk_to(self, shape: Shape | None) -> OutdatedError:
        url = self.store.url
        return OutdatedError(f"{url}: has shrunk to {shape} after it was opened; {_WAY_OUT}")

    def judge(self, data: bytes | None) -> None:
        if data is not None:
            self._size_in(data)
        elif not self._is_only_consolidated:
            name = self.store.locate(self._name)
            raise GoneError(f"{name}: no longer exists, or is being replaced; {_WAY_OUT}")

    def _is_short(self, data: bytes | None, extents: list[Extent]) -> bool:
        stored = self._size_in(data).extent if data else ()
        return any(any(map(operator.gt, extent, stored)) for extent in extents)

    def _size_in(self, data: bytes) -> _Size:
        """Raises if the file is another array's."""
        if (known := self._parsed)[0] == data:
            return known[1]
        for parse in documents.parse, as_zarr_reads:
            with contextlib.suppress(MetadataError):
                stored = parse(data)
                size = _Size.of(stored, shape_in(self.store, self._document, stored))
                self._note_growth(stored, size)
                self._parsed = data, size
                return size
        name = self.store.locate(self._name)
        raise OutdatedError(f"{name}: was replaced after it was opened; {_WAY_OUT}")

    def _note_growth(self, stored: Document, size: _Size) -> None:
        self.furthest = tuple(map(max, self.furthest, size.extent))
        if not self.is_regular and size.extent == self.furthest:  # the new sides must stay too
            self._document = self._document | {it: stored[it] for it in ("shape", "chunk_grid")}

    async def _fetch(self) -> SmallFile | None:
        if (buffer := self._held.get(key := self.folder + self._name)) is not None:
            with contextlib.suppress(OutdatedError, AttributeError):  # a wrapper may recode it
                self.judge(data := buffer.to_bytes())
                return SmallFile(data, None, NEVER)
        fetch = super()._fetch if self._file else self._fetch_first
        file = await fetch()
        # zarr writes the file by itself, so a cache may hold an earlier one.
        forget = self.store.features.forget
        if forget and file and self._would_fail(file.data) and await forget(key):
            file = await fetch()
        for pause in _PAUSES:
            if not (file and self._may_be_half_written(file.data)):
                break
            await asyncio.sleep(pause)
            file = await fetch()
        return file

    def _would_fail(self, data: bytes) -> bool:
        try:
            return self._is_short(data, [*self._extents])
        except OutdatedError:
            return True

    def _may_be_half_written(self, data: bytes) -> bool:
        """A store of zarr's may write in place, as a cache does that processes share."""
        if self.store.features.adapted and data != self._parsed[0]:
            try:
                documents.parse(data)
            except MetadataError:
                return True
        return False

    async def _fetch_first(self) -> SmallFile | None:
        """Notes if the array has objects but no file of its own, as some are published."""
        with contextlib.suppress(AccessDeniedError):  # some hosts say 403 for what is absent
            if found := await super()._fetch():
                self._is_only_consolidated = False
                return found
        if not self._is_only_consolidated:
            self._is_only_consolidated = await self._is_listed() and await self._lies_bare()
        return None

    async def _is_listed(self) -> bool:
        """Whether the consolidated metadata of a group above names the array."""
        zarr_format, group = self._document["zarr_format"], self.store.parent()
        while group:
            with contextlib.suppress(AccessDeniedError, MetadataError):
                if found := (await read_file(group, consolidated.FILES[zarr_format])).document:
                    path = self.store.prefix.removeprefix(group.folder)
                    if path in consolidated.nodes_in(found, zarr_format):
                        return True
            group = group.parent()
        return False

    async def _lies_bare(self) -> bool:
        """Whether its folder has objects, and is no other node's."""
        for name in documents.NODE_NAMES:
            with contextlib.suppress(AccessDeniedError):
                if (await read_bytes(self.store, name)).data is not None:
                    return False
        return await may_hold_objects(self.store)
