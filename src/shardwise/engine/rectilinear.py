"""An array on a rectilinear grid. Its objects of one shape are read as an array of their own."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from shardwise.concurrency.budget import Budget
from shardwise.concurrency.cache import Cache
from shardwise.concurrency.tasks import each
from shardwise.engine.caching import CachePolicy, CachingDecode
from shardwise.engine.chunk_request import ChunkRequest
from shardwise.engine.decoding import Context, Decode, DecodeListed
from shardwise.engine.explaining import Explanation, explain, placeholder
from shardwise.engine.inventory import MOST_PROBES, Inventory, inventory
from shardwise.engine.options import Options
from shardwise.engine.progress import Advance
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.writing.edges import ShapeReader
from shardwise.errors import CorruptDataError, InvalidArgumentError
from shardwise.format.chunk import Ints
from shardwise.format.compressors import Buffer
from shardwise.format.dtypes import Array
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.plan.blocks import SOME, WHOLE, Part
from shardwise.plan.rectilinear import RectilinearTiling
from shardwise.plan.selection import Selection
from shardwise.plan.tiling import Position, Tiling
from shardwise.plan.values import Wanted
from shardwise.storage.base import Storage
from shardwise.storage.check import Check

KEPT_SHAPES = 256
READ_ONLY = "an array on a rectilinear grid can only be read; `convert` copies it to a regular one"


def open_stored(
    store: Storage,
    metadata: ArrayMetadata,
    options: Options,
    budget: Budget | None = None,
    check: Check | None = None,
    read_shape: ShapeReader | None = None,
) -> StoredArray:
    """As `StoredArray`, for a grid of either kind."""
    kind = RectilinearArray if metadata.edges else StoredArray
    return kind(store, metadata, options, budget, check, read_shape)


class _OneShape(ArrayMetadata):
    """The array as it would be if all its objects had one shape. Their keys are the same."""

    def __init__(self, whole: ArrayMetadata, shape: Shape) -> None:
        grid = {"name": "regular", "configuration": {"chunk_shape": [*shape]}}
        lengths = [count * side for count, side in zip(whole.object_counts, shape)]
        super().__init__(whole.document | {"chunk_grid": grid, "shape": lengths})
        self._whole = whole

    def chunk_position(self, position: Position, cell: int) -> Position:
        return self._whole.chunk_position(position, cell)


class _Objects(StoredArray):
    """Those of one shape."""

    def keep_chunks_in(self, own: Cache[Array] | None) -> None:
        """Uses the whole array's own cache, if that has one."""
        if own:
            self._own_cache = own
            self._use(self.metadata)

    async def read_parts(
        self,
        parts: list[Part],
        advance: Advance,
        missing: set[Position] | None,
        is_listed: Callable[[Position], bool] | None,
    ) -> None:
        needs_all, policy = self.options.missing == "raise", None
        context = Context(
            self._reader.layout, Tiling(self.metadata), self.budget, advance, missing, needs_all
        )
        size = sum(len(part.cells) for part in parts) * self.metadata.codec.nbytes
        if (cache := self._cache) and size <= cache.capacity:
            policy = CachePolicy(cache, WHOLE if cache.is_own else SOME, size // len(parts))

        def request(part: Part) -> ChunkRequest:
            if is_listed and is_listed(part.tile):
                return DecodeListed(context, part)
            return CachingDecode(context, policy, part) if policy else Decode(context, part)

        await self._reader.read(lambda: (map(request, parts), len(parts)))

    async def explain_parts(self, parts: list[Part], told: Explanation) -> None:
        work = functools.partial(explain, self._reader, self.budget, (len(parts), parts), told)
        await self.store.run(work, self._reader.versions)


class RectilinearArray(StoredArray):
    """Without shards, a *chunk* is named by its object's position."""

    _listed: frozenset[Position] = frozenset()
    """The objects that the last inventory has seen."""

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"_listed": self._listed}

    def with_budget(self, budget: Budget) -> StoredArray:
        other = RectilinearArray(self.store, self.metadata, self.options, budget, self.check)
        other._listed = self._listed
        return other

    def _use(self, metadata: ArrayMetadata) -> None:
        super()._use(_OneShape(metadata, metadata.object_shape))
        self.metadata, self._uneven = metadata, RectilinearTiling(metadata)
        self._by_shape: dict[Shape, _Objects] = {}

    def _objects(self, shape: Shape) -> _Objects:
        if not (found := self._by_shape.get(shape)):
            metadata = _OneShape(self.metadata, shape)
            found = _Objects(self.store, metadata, self.options, self.budget, self.check)
            found.keep_chunks_in(self._own_cache)
            if len(self._by_shape) < KEPT_SHAPES:
                self._by_shape[shape] = found
        return found

    async def _read(
        self,
        wanted: Wanted,
        advance: Advance = None,
        missing: set[Position] | None = None,
        is_listed: Callable[[Position], bool] | None = None,
    ) -> None:
        groups = [*self._uneven.parts_by_shape(wanted)]
        count = sum(len(parts) for _, parts in groups)
        per_tile = advance and (lambda share: advance(share / count))

        async def read(group: tuple[Shape, list[Part]]) -> None:
            await self._objects(group[0]).read_parts(group[1], per_tile, missing, is_listed)

        await each(read, groups, lambda: self.store.width)

    async def read(
        self,
        wanted: Wanted,
        advance: Advance = None,
        reads_ahead: bool = True,
        missing: set[Position] | None = None,
    ) -> None:
        await self._read(wanted, advance, missing)

    def read_blocking(self, wanted: Wanted, advance: Advance = None) -> None:
        self.runtime.block(self._read(wanted, advance))

    async def read_listed(self, wanted: Wanted) -> None:
        """Without shards, boxes may also reach into chunks that were never seen."""
        is_exact = bool(self.metadata.sharding)
        await self._read(wanted, is_listed=lambda tile: is_exact or tile in self._listed)

    async def explain(self, selection: Selection) -> Explanation:
        told = Explanation()
        for shape, parts in self._uneven.parts_by_shape(placeholder(selection)):
            await self._objects(shape).explain_parts(parts, told)
        return told

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgumentError(f"{self.store.url}: {READ_ONLY}")

    write = with_shape = write_encoded = erase_object = store_empty = shard_row = _refuse

    def _owner(self, chunk: Position) -> tuple[Shape, Position]:
        """The shape of a chunk's object, and the chunk's place among those of that shape."""
        position, cell = self.metadata.find_chunk(chunk)
        own = self._objects(shape := self.metadata.shape_of(position)).metadata
        return shape, ArrayMetadata.chunk_position(own, position, cell)

    async def read_encoded(self, chunks: Iterable[Position]) -> list[Buffer | None]:
        owners, found = [*map(self._owner, chunks)], dict[tuple[Shape, Position], Buffer | None]()
        groups = defaultdict[Shape, list[Position]](list)
        for shape, chunk in owners:
            groups[shape].append(chunk)

        async def read(shape: Shape) -> None:
            pieces = await self._objects(shape).read_encoded(groups[shape])
            found.update(((shape, chunk), it) for chunk, it in zip(groups[shape], pieces))

        await each(read, groups)
        return [found[owner] for owner in owners]

    def peek_encoded(self, chunk: Position) -> None:
        return None

    def decode(self, chunks: Ints, pieces: list[Buffer]) -> Array:
        """Without shards, the chunks must have one shape."""
        if self.metadata.sharding:
            return super().decode(chunks, pieces)
        return self._objects(self._owner(tuple(chunks[0].tolist()))[0]).decode(chunks, pieces)

    def damaged(self, chunk: Position, cause: object) -> CorruptDataError:
        shape, place = self._owner(chunk)
        return self._objects(shape).damaged(place, cause)

    async def inventory(self, most_probes: int = MOST_PROBES) -> Inventory:
        found = await inventory(self.store, self.metadata, most_probes)
        if found.certain and not self.metadata.sharding:
            self._listed = frozenset(map(tuple, found.positions.tolist()))
        return found

    async def chunks_in(self, position: Position, listed: bool = False) -> Ints:
        metadata, objects = self.metadata, self._objects(self.metadata.shape_of(position))
        chunks = await objects.chunks_in(position, listed)
        if not metadata.sharding:
            return chunks
        moved: Ints = chunks % np.array(objects.metadata.grid) + metadata.chunk_position(
            position, 0
        )
        return moved.compress((moved * metadata.chunks < metadata.shape).all(axis=1), axis=0)
