"""The parts of an open array that belong to one process and one shape."""

import functools

import numpy as np

from shardwise import runtime
from shardwise.aio.documents import naming, read_file
from shardwise.aio.node import DEFAULT_MEMORY, Options
from shardwise.aio.objects import Objects
from shardwise.aio.reader import Reader
from shardwise.aio.writer import Writer
from shardwise.errors import NotFoundError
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
        return Writer(self.objects, self.budget, order, keep_empty, self._has_grown)

    async def stored_shape(self) -> tuple[int, ...]:
        name = "zarr.json" if self.metadata.zarr_format == 3 else ".zarray"
        if (document := (await read_file(self.store, name))[0]) is None:
            raise NotFoundError(f"{self.store.locate(name)}: no longer exists")
        with naming(self.store.locate(name)):
            return documents.lengths(document.get("shape"), "shape", 0, len(self.metadata.shape))

    async def _has_grown(self) -> bool:
        return any(map(int.__gt__, await self.stored_shape(), self.metadata.shape))

    async def stored_objects(self) -> dict[Position, int]:
        """Their sizes, by position."""
        listed = {self.metadata.position(key): size async for key, size in self.store.list()}
        return {position: size for position, size in listed.items() if position is not None}

    async def stored_chunks(self) -> list[Position]:
        metadata, found = self.metadata, list[Position]()

        async def add(position: Position) -> None:
            index = await self.reader.index(position) if metadata.shards else np.zeros((1, 2))
            cells = [] if index is None else np.flatnonzero(index[:, 0] >= 0).tolist()
            found.extend(metadata.chunk_position(position, cell) for cell in cells)

        await each(add, await self.stored_objects())
        counts = [-(-length // chunk) for length, chunk in zip(metadata.shape, metadata.chunks)]
        return sorted(chunk for chunk in found if all(map(int.__lt__, chunk, counts)))
