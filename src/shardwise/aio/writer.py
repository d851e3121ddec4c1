"""Writing an array: a covered object is replaced, any other goes by compare-and-swap."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable

import numpy as np

from shardwise import runtime
from shardwise.aio.combining import Combiner, destination
from shardwise.aio.objects import Objects, load
from shardwise.aio.progress import Advance
from shardwise.aio.shard_stream import Batches, NoChunksError, ShardStream, encode_ahead
from shardwise.aio.small_objects import write_tile
from shardwise.aio.values import Wanted
from shardwise.errors import InvalidArgumentError, NotFoundError, StoreError
from shardwise.format.shard import WriteOrder, assemble, cells_in_order
from shardwise.plan.blocks import IN_BOUNDS, Part
from shardwise.plan.edit import BATCH_BYTES, Edit, OldChunks
from shardwise.plan.selection import Selection
from shardwise.plan.tiling import Position, Tiling
from shardwise.store.bucket import BucketStore
from shardwise.store.direct import BufferHandle, Handle
from shardwise.traffic.gate import Gate
from shardwise.traffic.tasks import each

BUFFERED = 8 << 20  # decoded bytes; a larger shard is streamed
AHEAD = runtime.CORES + 1  # batches of one shard that are encoded at a time


class Writer:
    """Runs on the runtime's loop. `has_grown` asks the store whether our shape is outdated."""

    def __init__(
        self,
        objects: Objects,
        budget: Gate,
        order: WriteOrder,
        keep_empty: bool,
        has_grown: Callable[[], Awaitable[bool]],
    ) -> None:
        self._objects, self._budget, self._has_grown = objects, budget, has_grown
        self._metadata, self._channel = objects.metadata, objects.channel
        self._ordered = order != "unordered"
        self.order = cells_in_order(self._metadata.grid, self._metadata.strides, order)
        """An object's cells in the order of writing."""
        # Without a fill value, other readers would leave an absent chunk undefined.
        self._keep_empty = keep_empty or self._metadata.document.get("fill_value") is None
        self._combiner: Combiner[tuple[Part, bool]] = runtime.current().shared("writes", Combiner)
        layout = {**self._metadata.document, "attributes": None}
        self._kind = destination(objects.store), repr(layout), order, keep_empty
        self._ahead = max(1, min(AHEAD, int(budget.capacity) // (4 * self._batch_bytes)))

    @property
    def _batch_bytes(self) -> int:
        return min(max(BATCH_BYTES, self._metadata.codec.nbytes), self._metadata.object_bytes)

    async def write(self, wanted: Wanted, advance: Advance = None) -> None:
        metadata, direct = self._metadata, self._channel.direct
        small = metadata.object_bytes <= BATCH_BYTES and (
            self._objects.ranged or not metadata.shards
        )
        in_tiles = direct and small and all(self._is_aligned(s) for s, _ in wanted)
        # Replacing an object that overhangs would wipe what lies past the shape that we know.
        has_grown = _once(self._has_grown)
        if in_tiles and any(self._reaches_overhang(s) for s, _ in wanted):
            in_tiles = not await has_grown()
        tiling = Tiling(metadata, min(128, BATCH_BYTES // metadata.object_bytes) if in_tiles else 1)
        count, parts = tiling.parts(wanted)

        async def write_part(part: Part) -> None:
            if direct and in_tiles:
                arguments = self._objects, direct, tiling, self.order, self._keep_empty, part
                await runtime.current().work(write_tile, *arguments)
            else:
                covers = self._covers(part)
                if covers and metadata.overhangs(part.tile):
                    covers = not await has_grown()
                await self._combiner.submit((self._kind, part.tile), (part, covers), self._commit)
            if advance:
                advance(1 / count)

        limiter = self._channel.endpoint.limiter
        await each(
            write_part,
            [*parts] if count == 1 else parts,
            lambda: 2 * runtime.CORES if direct else limiter.limit,
        )

    def _is_aligned(self, selection: Selection) -> bool:
        """Whether it covers every object that it touches."""
        return all(
            isinstance(pick, range)
            and pick.step == 1
            and pick.start % side == 0
            and (pick.stop % side == 0 or pick.stop == length)
            for pick, side, length in zip(
                selection.picks, self._metadata.object_shape, self._metadata.shape
            )
        )

    def _reaches_overhang(self, selection: Selection) -> bool:
        return any(
            length % side and length - 1 in pick
            for pick, side, length in zip(
                selection.picks, self._metadata.object_shape, self._metadata.shape
            )
        )

    def _covers(self, part: Part) -> bool:
        needed = self._metadata.cells_in_bounds(part.tile)
        if len(part.cells) < needed:
            return False
        return int(np.count_nonzero(np.bincount(part.cells[part.covers >= IN_BOUNDS]))) == needed

    async def _commit(self, writes: list[tuple[Part, bool]]) -> None:
        position = writes[0][0].tile
        part = Part(position, [block for part, _ in writes for block in part.blocks])
        with self._objects.naming(position):
            if any(covers for _, covers in writes):
                await self.replace(position, self._batches(part, None, self._keep_empty))
            else:
                await self._channel.until_no_conflict(lambda: self._update(part))

    def _batches(self, part: Part, old: OldChunks | None, keep_empty: bool) -> Batches:
        return lambda: encode_ahead(
            Edit(self._metadata, part, self.order, old, keep_empty), self._ahead, self._ordered
        )

    @property
    def _working_memory(self) -> int:
        return 2 * min(self._ahead * self._batch_bytes, self._metadata.object_bytes)

    async def replace(self, position: Position, batches: Batches) -> None:
        """Store an object made of these chunks, without reading it; with none, delete it."""
        size = self._metadata.object_bytes
        streamed = self._objects.ranged and size > BUFFERED
        upload = min(size, int(self._budget.capacity) * 3 // 4) if streamed else size
        if streamed and self._channel.direct:
            upload = BATCH_BYTES
        async with self._budget.hold(self._working_memory + upload, 0.1):
            if not await self._store(position, batches, upload if streamed else None):
                await self._channel.delete(self._objects.key(position))

    async def _update(self, part: Part) -> None:
        position, key, direct = part.tile, self._objects.key(part.tile), self._channel.direct
        streamed = direct and self._objects.ranged and self._metadata.object_bytes > BUFFERED
        size = 0 if streamed else await self._size_bound(key)
        new = 0 if streamed else len(np.unique(part.cells)) * self._metadata.codec.nbytes
        self._check_swappable(key, size - new)
        async with self._budget.hold(self._working_memory + size + new, 0.1):
            handle = (
                self._objects.open(direct, position)
                if direct
                else await self._fetch(position, size)
            )
            with handle or contextlib.nullcontext():
                old = await self._old_chunks(position, handle) if handle else None
                # Deleting cannot be made conditional, so an emptied object is stored.
                keep_empty = self._keep_empty or bool(handle and not self._objects.sharding)
                batches = self._batches(part, old, keep_empty)
                memory = BATCH_BYTES if streamed else None
                version = handle.version if handle else None
                await self._store(position, batches, memory, not handle, version)

    def _check_swappable(self, key: str, least_size: int) -> None:
        """The store would refuse too, but only once the shard had been downloaded."""
        store = self._channel.store
        if isinstance(store, BucketStore) and least_size > store._largest_put:
            raise InvalidArgumentError(
                f"{store.locate(key)}: part of a shard cannot be written once it is over "
                f"{store._largest_put:,} bytes; write whole shards, or use smaller ones"
            )

    async def _size_bound(self, key: str) -> int:
        """Where the worst case would crowd out other writes, a round trip to ask is cheap."""
        if (size := self._metadata.object_bytes) <= min(self._budget.capacity / 8, 1 << 30):
            return size
        try:
            return (await self._channel.head(key)).size or 0
        except NotFoundError:
            return 0

    async def _fetch(self, position: Position, size: int) -> Handle | None:
        check = functools.partial(self._objects.check_size, position)
        try:
            fetched = await self._channel.fetch_object(
                self._objects.key(position), size, 0.1, check
            )
        except NotFoundError:
            return None
        return BufferHandle(fetched.data, fetched.info.version)

    async def _old_chunks(self, position: Position, handle: Handle) -> OldChunks:
        if handle.version is None:
            name = self._objects.store.backend.locate(self._objects.key(position))
            raise StoreError(
                f"{name}: the store gives no versions, so writing part of it could lose an update"
            )
        source, rows = await runtime.current().work(self._objects.open_up, position, handle)
        checked = self._objects.checked(position, rows, source.size)
        return OldChunks(checked, functools.partial(load, source))

    async def _store(
        self,
        position: Position,
        batches: Batches,
        stream_memory: int | None,
        if_absent: bool = False,
        version: str | None = None,
    ) -> bool:
        """False if nothing was stored, because there are no chunks and no version to replace."""
        key, sharding = self._objects.key(position), self._objects.sharding
        if sharding and stream_memory:
            body = ShardStream(sharding, batches, version is not None, stream_memory)
            if self._metadata.dtype.hasobject:  # their bound is so loose that parts would be huge
                body.size_hint = None
            try:
                async with contextlib.aclosing(body):
                    await self._channel.write_stream(key, body, if_absent, version)
            except NoChunksError:
                return False
            self._channel.counts.bytes_written += body.size
            return True
        encoded = [batch async for batch in batches()]
        if version is None and not any(len(batch.cells) for batch in encoded):
            return False
        if not sharding:
            buffers = [buffer for batch in encoded for buffer in batch.buffers]
        elif sharding.wrappers:
            buffers = await runtime.current().work(assemble, sharding, encoded)
        else:
            buffers = assemble(sharding, encoded)
        await self._channel.write(key, buffers, if_absent, version)
        return True


def _once(ask: Callable[[], Awaitable[bool]]) -> Callable[[], Awaitable[bool]]:
    lock, answers = asyncio.Lock(), list[bool]()

    async def answer() -> bool:
        async with lock:
            if not answers:
                answers.append(await ask())
        return answers[0]

    return answer
