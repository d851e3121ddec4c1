"""The parts of an open array that belong to one process and one shape."""

import contextlib
import functools
from typing import Any

import numpy as np

from shardwise import runtime
from shardwise.aio.changes import check_same_node
from shardwise.aio.files import naming, read_signed
from shardwise.aio.inventory import inventory
from shardwise.aio.node import DEFAULT_MEMORY, Options
from shardwise.aio.objects import Objects
from shardwise.aio.progress import Advance
from shardwise.aio.reader import Reader
from shardwise.aio.values import Wanted
from shardwise.aio.writer import StoredShape, Writer
from shardwise.format import documents
from shardwise.format.metadata import ArrayMetadata
from shardwise.plan.tiling import Position
from shardwise.traffic.gate import Gate
from shardwise.traffic.opened import OpenedStore
from shardwise.traffic.tasks import each


class Engine:
    """Its coroutines run on the runtime's loop."""

    def __init__(self, store: OpenedStore, metadata: ArrayMetadata, options: Options) -> None:
        self.runtime, self.metadata, self._options = runtime.current(), metadata, options
        self.store, self.objects = store, Objects(store, metadata)
        if options.max_memory:
            self.budget = Gate(options.max_memory)
        else:
            self.budget = self.runtime.shared("memory", lambda: Gate(DEFAULT_MEMORY))
        self.reader = Reader(self.objects, self.budget, options.cache_bytes)

    @functools.cached_property
    def writer(self) -> Writer:
        order, keep_empty = self._options.order, self._options.write_empty_chunks
        return Writer(self.objects, self.budget, order, keep_empty, self.stored_shape)

    @property
    def may_be_nested(self) -> bool:
        """Old OME-Zarr has its chunks in folders without saying so. Only a chunk can tell."""
        return self.objects.metadata.separator_is_assumed and not self.objects.any_found

    def _nested(self) -> "Engine":
        return Engine(self.store, self.metadata.nested(), self._options)

    def _follow(self, nested: "Engine") -> None:
        self.objects, self.reader = nested.objects, nested.reader
        vars(self).pop("writer", None)

    async def read(self, wanted: Wanted, advance: Advance = None) -> None:
        objects = self.objects
        await self.reader.read(wanted, advance)
        if objects.metadata.separator_is_assumed and not objects.any_found:
            await (nested := self._nested()).reader.read(wanted)
            if nested.objects.any_found:
                self._follow(nested)

    def read_blocking(self, wanted: Wanted, advance: Advance = None) -> None:
        if self.may_be_nested:
            self.runtime.block(self.read(wanted, advance))
        else:
            self.reader.read_blocking(wanted, advance)

    async def write(self, wanted: Wanted, advance: Advance = None, all_out: bool = False) -> None:
        if direct := self.store.channel.direct:
            direct.check_folder(self.store.folder)
        if self.may_be_nested:
            nested = self._nested()
            entries: Any = self.store.list()
            async with contextlib.aclosing(entries):
                async for key, _ in entries:
                    if self.metadata.position(key):
                        break
                    if nested.metadata.position(key):
                        self._follow(nested)
                        break
            self.objects.any_found = True  # or soon will be
        await self.writer.write(wanted, advance, all_out)

    async def stored_shape(self) -> StoredShape:
        """Raises if the array has gone, or another is in its place."""
        known = self.metadata.document
        file = await read_signed(self.store, name := documents.own_file(known))
        stored = check_same_node(self.store, known, file.document)
        with naming(self.store.locate(name)):
            shape = documents.lengths(stored.get("shape"), "shape", 0, len(self.metadata.shape))
        return StoredShape(shape, bool(file.signatures))

    async def stored_objects(self) -> list[Position]:
        found = await inventory(self.store, self.objects.metadata, most_probes=0)
        if found.metadata.layout != self.objects.metadata.layout:
            self._follow(self._nested())
        beyond = filter(None, map(found.metadata.position, found.other_keys))
        return [*map(tuple, found.positions.tolist()), *beyond]

    async def stored_chunks(self) -> list[Position]:
        metadata, found = self.metadata, list[Position]()

        async def add(position: Position) -> None:
            index = await self.reader.index(position) if metadata.shards else np.zeros((1, 2))
            cells = [] if index is None else np.flatnonzero(index[:, 0] >= 0).tolist()
            found.extend(metadata.chunk_position(position, cell) for cell in cells)

        await each(add, await self.stored_objects())
        counts = [-(-length // chunk) for length, chunk in zip(metadata.shape, metadata.chunks)]
        return sorted(chunk for chunk in found if all(map(int.__lt__, chunk, counts)))
