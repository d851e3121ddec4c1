"""Replacing an object that overhangs the array, where an append may put values at any moment.

So we note the object's version, check that the array has not grown, and then compare and swap.
"""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from shardwise.concurrency import runtime
from shardwise.concurrency.coalescing import Coalescer
from shardwise.engine.layout import ShardLayout
from shardwise.engine.writing.object_writer import Expected, ObjectWriter
from shardwise.errors import ConflictError
from shardwise.plan.blocks import Part
from shardwise.store.bucket.conditions import TooLargeForConditionsError
from shardwise.store.contract import NoConditionsError


class StoredShape(NamedTuple):
    shape: tuple[int, ...]
    keeps_beyond: bool
    """Whether what objects hold beyond the shape must stay, as during an append or an update."""

    def holds_more(self, ours: Sequence[int], ends: Sequence[int]) -> bool:
        """Whether the array has grown past `ours` into an object with these ends, or will."""
        sides = zip(ends, ours, self.shape)
        return self.keeps_beyond or any(min(end, stored) > own for end, own, stored in sides)


ShapeReader = Callable[[], Awaitable[StoredShape]]
"""Reads the array's shape from the store."""


class EdgeWriter:
    def __init__(self, layout: ShardLayout, writer: ObjectWriter, read_shape: ShapeReader) -> None:
        self._layout, self._writer = layout, writer
        self._metadata, self._store = layout.metadata, writer.store
        self._read_shape = functools.partial(
            Coalescer[StoredShape]().get, None, read_shape, fresh=True
        )

    async def replace(self, part: Part, among: int) -> None:
        size = self._metadata.cells_in_bounds(part.tile) * self._metadata.codec.nbytes
        # Most edge objects are new, so try a small one at once and save asking for its version.
        if size <= runtime.current().tuning.buffered_shard:
            with contextlib.suppress(ConflictError):
                if await self._swap(part, size, among, Expected(absent=True)):
                    return
        await self._store.until_no_conflict(lambda: self._ask_and_swap(part, size, among))

    async def _ask_and_swap(self, part: Part, size: int, among: int) -> None:
        key, expected = self._metadata.key(part.tile), await self._writer.state(part.tile)
        ends = [(at + 1) * side for at, side in zip(part.tile, self._metadata.object_shape)]
        shape = self._metadata.shape
        if not expected.absent and (await self._read_shape()).holds_more(shape, ends):
            await self._store.require_swap(key)
            await self._writer.update(part)
        elif not await self._swap(part, size, among, expected) and expected.version:
            try:
                await self._store.remove(key, expected.version)
            except NoConditionsError:
                await self._store.remove(key)

    async def _swap(self, part: Part, size: int, among: int, expected: Expected) -> bool:
        """Stores the chunks on condition.

        False if there are no chunks to store, and nothing was done.
        """
        position, writer = part.tile, self._writer
        if any(expected):
            # Where deleting cannot be made conditional, an emptied object is stored.
            keep = not (expected.absent or self._store.deletes_on_condition)
            batches = writer.batches(part, keep=keep and not self._layout.sharding)
            try:
                return await writer.put(position, batches, size, among, expected, keep)
            except TooLargeForConditionsError:
                raise
            except NoConditionsError:  # then nobody can be appending
                pass
        await writer.replace(position, writer.batches(part), among)
        return True
