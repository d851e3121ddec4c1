"""Replacing an object that overhangs the array, where an append may put values at any moment.

So we note the object's version, check that the array has not grown, and then compare and swap.
"""

import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from shardwise.concurrency.sharing import SharedFetches
from shardwise.engine.writing.object_writer import BUFFERED, Expected, ObjectWriter
from shardwise.engine.writing.shard_stream import ending_with
from shardwise.errors import ConflictError, MetadataError, StoreError
from shardwise.plan.blocks import Part
from shardwise.plan.tiling import Position
from shardwise.source.objects import Objects
from shardwise.store.contract import NoConditionsError

# A conditional write is a single request. Up to this size, it is about as fast as a multipart one.
LARGEST_QUICK_SWAP = 32 << 20


class StoredShape(NamedTuple):
    shape: tuple[int, ...]
    has_changed: bool
    """Whether the array has been appended to or resized before."""
    is_reserved: bool
    """Whether an appender may have stored values beyond the shape, which is about to grow."""
    keeps_beyond: bool = False
    """Whether what an existing object holds beyond the shape is to stay in any case."""


ShapeReader = Callable[[], Awaitable[StoredShape]]
"""Reads the array's shape from the store."""


def once(look: ShapeReader) -> ShapeReader:
    """Reads the shape at the first call, and gives that answer ever after."""
    shared, answers = SharedFetches[StoredShape](), list[StoredShape]()

    async def answer() -> StoredShape:
        if not answers:
            answers.append(await shared.get(None, look))
        return answers[0]

    return answer


class EdgeWriter:
    def __init__(self, objects: Objects, writer: ObjectWriter, look: ShapeReader) -> None:
        self._objects, self._writer = objects, writer
        self._metadata, self._channel = objects.metadata, objects.store.channel
        self._look_now = functools.partial(SharedFetches[StoredShape]().get, None, look, fresh=True)

    async def replace(self, part: Part, among: int, look: ShapeReader) -> None:
        """`look` is shared by the whole write. Its answer is recent enough for a new object."""
        size = self._metadata.cells_in_bounds(part.tile) * self._metadata.codec.nbytes
        # Most edge objects are new, so try a small one at once and save asking for its version.
        if size <= BUFFERED and not self._has_grown(part.tile, stored := await look()):
            with contextlib.suppress(ConflictError):
                if await self._swap(part, size, among, Expected(absent=True), stored):
                    return
        await self._channel.until_no_conflict(lambda: self._ask_and_swap(part, size, among))

    async def _ask_and_swap(self, part: Part, size: int, among: int) -> None:
        key, expected = self._objects.key(part.tile), await self._writer.state(part.tile)
        stored = await self._look_now()
        if self._has_grown(part.tile, stored) or (stored.keeps_beyond and not expected.absent):
            await self._channel.require_swap(key)
            await self._writer.update(part)
        elif not await self._swap(part, size, among, expected, stored) and expected.version:
            try:
                await self._channel.delete(key, expected.version)
            except NoConditionsError:
                await self._channel.delete(key)

    async def _swap(
        self, part: Part, size: int, among: int, expected: Expected, stored: StoredShape
    ) -> bool:
        """False if there are no chunks to store, and nothing was done."""
        position, channel, writer = part.tile, self._channel, self._writer
        longest = channel.features.largest_conditional_write
        if not (stored.has_changed or channel.features.streams_conditional_writes):
            longest = LARGEST_QUICK_SWAP
        if any(expected):
            if self._objects.ranged and size > longest:
                await self._replace_in_parts(part, among)
                return True
            # Where deleting cannot be made conditional, an emptied object is stored.
            keep = not (expected.absent or channel.deletes_on_condition)
            batches = writer.batches(part, keep=keep and not self._objects.sharding)
            with contextlib.suppress(NoConditionsError):  # then nobody can be appending
                return await writer.put(position, batches, size, among, expected, keep)
        await writer.replace(position, writer.batches(part), among)
        return True

    async def _replace_in_parts(self, part: Part, among: int) -> None:
        """A multipart upload takes no condition, so check the shape at its end, and again after."""
        position, name = part.tile, self._objects.name(part.tile)

        async def check() -> None:
            if self._has_grown(position, await self._look_now()):
                raise ConflictError(f"{name}: the array grew during the upload")

        await self._writer.replace(position, ending_with(self._writer.batches(part), check), among)
        if self._has_grown(position, await self._look_now()):
            raise StoreError(
                f"{name}: was written, but the array grew as the upload ended; "
                "values that were appended to this shard just then may have to be written again"
            )

    def _has_grown(self, position: Position, stored: StoredShape) -> bool:
        """Whether the array has grown into this object, or an appender is about to grow it.

        Raises if it has shrunk, since our values would show when it grows again.
        """
        ends = [(p + 1) * n for p, n in zip(position, self._metadata.object_shape)]
        ours, theirs = ([*map(min, ends, shape)] for shape in (self._metadata.shape, stored.shape))
        if any(map(int.__lt__, theirs, ours)):
            raise MetadataError(
                f"{self._objects.store.url}: has shrunk to {stored.shape} after it was opened; "
                "refresh() it, or open it again"
            )
        return theirs != ours or stored.is_reserved
