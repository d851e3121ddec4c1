"""Writing an array: a covered object is replaced, any other goes by compare-and-swap."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardwise import runtime
from shardwise.aio.combining import Combiner, destination
from shardwise.aio.files import require_swap
from shardwise.aio.objects import Objects, load
from shardwise.aio.progress import Advance
from shardwise.aio.shard_stream import Batches, NoChunksError, ShardStream, encode_ahead
from shardwise.aio.small_objects import write_tile
from shardwise.aio.values import Wanted
from shardwise.errors import (
    ConflictError,
    InvalidArgumentError,
    MetadataError,
    NotFoundError,
    ShardwiseError,
    StoreError,
)
from shardwise.format.shard import Encoded, WriteOrder, assemble, cells_in_order
from shardwise.plan.blocks import IN_BOUNDS, Part
from shardwise.plan.edit import BATCH_BYTES, Edit, OldChunks
from shardwise.plan.selection import Selection
from shardwise.plan.tiling import Position, Tiling
from shardwise.store.bucket import BucketStore
from shardwise.store.contract import NoConditionsError
from shardwise.store.direct import BufferHandle, Handle
from shardwise.traffic.gate import Gate
from shardwise.traffic.tasks import each

T = TypeVar("T")

# A swap is one request, which carries this much in about the time of an upload in parts.
LARGEST_QUICK_SWAP = 32 << 20
BUFFERED = 8 << 20  # decoded bytes; a larger shard is streamed
AHEAD = runtime.CORES + 1  # batches of one shard that are encoded at a time


class StoredShape(NamedTuple):
    shape: tuple[int, ...]
    has_changed: bool
    """Whether the array has been appended to or resized before."""


Look = Callable[[], Awaitable[StoredShape]]


class Writer:
    """Runs on the runtime's loop. `stored_shape` reads the metadata, as ours may be outdated."""

    def __init__(
        self,
        objects: Objects,
        budget: Gate,
        order: WriteOrder,
        keep_empty: bool,
        stored_shape: Look,
    ) -> None:
        self._objects, self._budget, self._stored_shape = objects, budget, _fresh(stored_shape)
        self._metadata, self._channel = objects.metadata, objects.channel
        self._ordered = order != "unordered"
        self.order = cells_in_order(self._metadata.grid, self._metadata.strides, order)
        """An object's cells in the order of writing."""
        # Without a fill value, other readers would leave an absent chunk undefined.
        self._keep_empty = keep_empty or self._metadata.document.get("fill_value") is None
        self._combiner: Combiner[Any] = runtime.current().shared("writes", Combiner)
        layout = {**self._metadata.document, "attributes": None}
        settings = order, keep_empty, self._channel.single_writer
        self._kind = destination(objects.store), repr(layout), settings
        self._ahead = max(1, min(AHEAD, int(budget.capacity) // (4 * self._batch_bytes)))

    @property
    def _batch_bytes(self) -> int:
        return min(max(BATCH_BYTES, self._metadata.codec.nbytes), self._metadata.object_bytes)

    async def write(self, wanted: Wanted, advance: Advance = None, all_out: bool = False) -> None:
        """With `all_out`, an object that fails does not stop the others."""
        metadata, direct = self._metadata, self._channel.direct
        small = metadata.object_bytes <= BATCH_BYTES and (
            self._objects.ranged or not metadata.shards
        )
        in_tiles = direct and small and all(self._is_aligned(s) for s, _ in wanted)
        look = _once(self._stored_shape)
        if at_edge := bool(in_tiles and any(self._reaches_overhang(s) for s, _ in wanted)):
            in_tiles = (await look()).shape == metadata.shape
        tiling = Tiling(metadata, min(128, BATCH_BYTES // metadata.object_bytes) if in_tiles else 1)
        count, parts = tiling.parts(wanted)
        left_over, failures = set[Position](), list[ShardwiseError]()

        async def write_object(part: Part) -> None:
            await self._combiner.submit(
                (self._kind, part.tile), (part, self._covers(part), look), self._commit
            )

        async def write_part(part: Part) -> None:
            try:
                if direct and in_tiles:
                    arguments = self._objects, direct, tiling, self.order, self._keep_empty, at_edge
                    left_over.update(await runtime.current().work(write_tile, *arguments, part))
                else:
                    await write_object(part)
            except ShardwiseError as error:
                if not all_out:
                    raise
                failures.append(error)
            if advance:
                advance(1 / count)

        def width() -> int:
            return 2 * runtime.CORES if direct else self._channel.endpoint.limiter.limit

        await each(write_part, [*parts] if count == 1 else parts, width)
        if left_over:
            rest = (part for part in Tiling(metadata).parts(wanted)[1] if part.tile in left_over)
            await each(write_object, rest, width)
        if failures:
            raise failures[0]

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

    async def _commit(self, writes: list[tuple[Part, bool, Look]]) -> None:
        position = writes[0][0].tile
        part = Part(position, [block for part, *_ in writes for block in part.blocks])
        with self._objects.naming(position):
            if not any(covers for _, covers, _ in writes):
                await self._channel.until_no_conflict(lambda: self._update(part))
            elif self._metadata.overhangs(position):
                looks = iter([writes[0][2]])  # after a conflict, the call's look is outdated
                await self._channel.until_no_conflict(
                    lambda: self._replace_edge(part, next(looks, None))
                )
            else:
                await self.replace(position, self._batches(part, None, self._keep_empty))

    async def _replace_edge(self, part: Part, look: Look | None) -> None:
        """An append may put values in the part that overhangs, at any moment before we land.

        So we note the object's version, then see that the array has not grown, then swap.
        `look` is the one look that a whole call takes, which does for an object that is absent.
        """
        position, key, direct = part.tile, self._objects.key(part.tile), self._channel.direct
        batches = self._batches(part, None, self._keep_empty)
        size = self._metadata.cells_in_bounds(position) * self._metadata.codec.nbytes
        streamed = direct and self._objects.ranged and size > BUFFERED
        # Most edges are new, and asking would cost a round trip; a small upload risks little.
        exists, version, asked = False, None, bool(direct) or size > BUFFERED or not look
        with contextlib.suppress(NotFoundError):
            if asked:
                exists, version = True, (await self._channel.head(key)).version
        stored = await (look() if look and not exists else self._stored_shape())
        if self._has_grown(position, stored):
            return await self._update(part)
        if self._channel.single_writer or (exists and version is None):
            return await self.replace(position, batches)
        longest = self._largest_swap if stored.has_changed else LARGEST_QUICK_SWAP
        if not direct and self._objects.ranged and size > longest:
            return await self._replace_large_edge(position, batches)
        # In a bucket, deleting cannot be made conditional, so an emptied object is stored.
        if (keep := exists and not direct) and not self._objects.sharding:
            batches = self._batches(part, None, keep_empty=True)
        try:
            async with self._budget.hold(self._working_memory + (0 if streamed else size), 0.1):
                memory = BATCH_BYTES if streamed else None
                if await self._store(position, batches, memory, not exists, version, keep):
                    return
            if direct and exists:
                await runtime.current().work(direct.remove, key, version)
        except NoConditionsError:  # so nobody else can append either
            return await self.replace(position, self._batches(part, None, self._keep_empty))
        except ConflictError:
            if asked:
                raise
        if not asked:
            await self._replace_edge(part, None)

    async def _replace_large_edge(self, position: Position, batches: Batches) -> None:
        """An upload in parts takes no condition, so the shape is checked last, and afterwards."""
        name = self._objects.store.backend.locate(self._objects.key(position))

        async def then_look() -> AsyncGenerator[Encoded, None]:
            async with contextlib.aclosing(batches()) as encoded:
                async for batch in encoded:
                    yield batch
            if self._has_grown(position, await self._stored_shape()):
                raise ConflictError(f"{name}: the array grew during the upload")

        await self.replace(position, then_look)
        if self._has_grown(position, await self._stored_shape()):
            raise StoreError(
                f"{name}: was written, but the array grew as the upload ended; "
                "values that were appended to this shard just then may have to be written again"
            )

    def _has_grown(self, position: Position, stored: StoredShape) -> bool:
        """Into this object. Raises if it has shrunk: our values would show when it grows again."""
        ends = [(p + 1) * n for p, n in zip(position, self._metadata.object_shape)]
        ours, theirs = ([*map(min, ends, shape)] for shape in (self._metadata.shape, stored.shape))
        if any(map(int.__lt__, theirs, ours)):
            raise MetadataError(
                f"{self._objects.store.url}: has shrunk to {stored.shape} after it was opened; "
                "refresh() it, or open it again"
            )
        return theirs != ours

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
        await self._channel.require_conditions(key)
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
                await self._store(position, batches, memory, not handle, version, bool(handle))

    @property
    def _largest_swap(self) -> int:
        store = self._channel.store
        return store._largest_put if isinstance(store, BucketStore) else 2**62

    def _check_swappable(self, key: str, least_size: int) -> None:
        """The store would refuse too, but only once the shard had been downloaded."""
        if least_size > self._largest_swap:
            raise InvalidArgumentError(
                f"{self._channel.store.locate(key)}: part of a shard cannot be written once it is "
                f"over {self._largest_swap:,} bytes; write whole shards, or use smaller ones"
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
        await require_swap(self._objects.store, self._objects.key(position), True, handle.version)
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
        may_be_empty: bool = False,
    ) -> bool:
        """False if nothing was stored, because there are no chunks."""
        key, sharding = self._objects.key(position), self._objects.sharding
        if sharding and stream_memory:
            body = ShardStream(sharding, batches, may_be_empty, stream_memory)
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
        if not may_be_empty and not any(len(batch.cells) for batch in encoded):
            return False
        if not sharding:
            buffers = [buffer for batch in encoded for buffer in batch.buffers]
        elif sharding.wrappers:
            buffers = await runtime.current().work(assemble, sharding, encoded)
        else:
            buffers = assemble(sharding, encoded)
        await self._channel.write(key, buffers, if_absent, version)
        return True


def _once(ask: Callable[[], Awaitable[T]]) -> Callable[[], Awaitable[T]]:
    lock, answers = asyncio.Lock(), list[T]()

    async def answer() -> T:
        async with lock:
            if not answers:
                answers.append(await ask())
        return answers[0]

    return answer


def _fresh(ask: Callable[[], Awaitable[T]]) -> Callable[[], Awaitable[T]]:
    """Callers share a question, but only one that was asked after they came."""
    lock, asked, answers = asyncio.Lock(), 0, dict[int, T]()

    async def answer() -> T:
        nonlocal asked
        came = asked
        async with lock:
            if max(answers, default=0) <= came:
                asked += 1
                answers.clear()
                answers[asked] = await ask()
            return answers[asked]

    return answer
