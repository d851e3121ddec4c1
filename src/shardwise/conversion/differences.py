"""Where two arrays of one shape and type differ, whatever their layouts."""

import collections
import hashlib
import itertools
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Use
from shardwise.concurrency.tasks import each, gather
from shardwise.conversion import blocks, grids
from shardwise.conversion.comparing import first_unequal
from shardwise.conversion.contents import read_boxes, read_stored
from shardwise.conversion.halving import Halving
from shardwise.engine.stored_array import StoredArray
from shardwise.format.chunk import Ints
from shardwise.format.dtypes import Array
from shardwise.format.empty import all_fill
from shardwise.format.filters import flat_bytes
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata

MOST_PASSES = 3  # if comparing block by block would read an array more often, digests are used
AT_ONCE = 4  # blocks


class Side(NamedTuple):
    array: StoredArray
    chunks: Ints
    """The positions of all its stored chunks, and perhaps of absent ones too."""
    itemsize: int = 0
    """The memory that a value takes, where its type does not tell."""
    level: tuple[ArrayMetadata, Halving] | None = None
    """If given, the side and its `chunks` are this level, as it follows from the array."""

    @property
    def metadata(self) -> ArrayMetadata:
        return self.level[0] if self.level else self.array.metadata

    @property
    def stored(self) -> blocks.Stored:
        remote = not self.array.store.features.blocking
        return blocks.Stored.of(self.metadata, remote, self.itemsize)

    async def read(self, box: grids.Box, chunks: Ints) -> Array:
        """`chunks` are those of its own that reach into the box."""
        if not self.level:
            return (await read_stored(self.array, [box], chunks))[0]
        values = np.full(box.shape, self.array.metadata.fill)
        if parts := box.covered_by(chunks, self.metadata.chunks) if len(chunks) else []:
            for part, some in zip(parts, await read_boxes(self.array, parts, self.level[1])):
                values[part.slices_in(box)] = some
        return values


class Difference(NamedTuple):
    at: Shape
    values: tuple[object, object]


class _FoundError(Exception):
    """Ends the search. Its argument is the `Difference`."""


async def find_difference(
    one: Side, other: Side, advance: Callable[[float], object] = lambda _: None
) -> Difference | None:
    """Bit for bit. The arrays share a budget. `advance` is told the share that was just done."""
    search = _Search(one, other, advance)
    try:
        await search.run()
    except _FoundError as found:
        difference: Difference = found.args[0]
        return difference
    return None


class _Search:
    def __init__(self, one: Side, other: Side, advance: Callable[[float], object]) -> None:
        self._sides, self._advance, self._budget = (one, other), advance, one.array.budget
        self._whole, self._fill = grids.whole(one.metadata.shape), one.array.metadata.fill
        self._same_fill = first_unequal(self._fill, other.array.metadata.fill) is None
        self._itemsize = max(side.stored.itemsize for side in self._sides)

    async def run(self) -> None:
        if not all(self._whole.shape):
            return
        one, other = (side.stored for side in self._sides)
        room, cell = self._budget.capacity // 16, (1,) * len(one.shape)
        # Blocks of one side's whole chunks, in the shape in which the other is cheapest to read.
        mine, theirs = (
            blocks.cheapest(other, one.chunks, room),
            blocks.cheapest(one, other.chunks, room),
        )
        if (best := min(mine, theirs)).passes <= MOST_PASSES:
            await self._visit(self._compare, best.shape, cell, self._sides, 1)
            return
        sums = [await self._digests(0, mine.shape, theirs.shape, mine.shape)]
        sums.append(await self._digests(1, theirs.shape, mine.shape, mine.shape))
        places = sums[0].keys() | sums[1].keys()
        if differing := sorted(at for at in places if sums[0].get(at) != sums[1].get(at)):
            await self._visit(self._compare, mine.shape, cell, self._sides, 0, differing)

    async def _visit(
        self,
        function: Callable[[grids.Box, list[Array]], Awaitable[None]],
        block: Shape,
        grid: Shape,
        sides: Sequence[Side],
        share: float,
        places: Iterable[Shape] | None = None,
    ) -> None:
        """Calls `function` with each block, or those at `places`, and the sides' values in it.

        If the fill values are equal, a block shrinks to the cells of `grid` with stored chunks.
        """
        reach = [_reaching(side, self._whole, block) for side in sides]
        count = math.prod(counts := grids.counts(self._whole.shape, block))
        if places is None and self._same_fill:
            count = len(places := sorted({place for found in reach for place in found}))

        async def visit(place: Shape) -> None:
            box = self._whole.part(np.array(place, np.int64), block)
            held = [
                (it, it.chunks[found.get(place, [])].astype(np.int64))
                for it, found in zip(sides, reach)
            ]
            boxes = [box.around(some, side.metadata.chunks) for side, some in held if len(some)]
            if self._same_fill:
                start, stop = np.array(grids.bounding(boxes), np.int64)
                box = box.around(np.stack([start, stop - 1]) // np.array(grid, np.int64), grid)
            async with self._budget.lease(Use.KEEP, 3 * box.size * self._itemsize):
                await function(box, await gather(lambda it: it[0].read(box, it[1]), held))
            self._advance(share / count)

        await each(visit, np.ndindex(counts) if places is None else places, lambda: AT_ONCE)

    async def _compare(self, box: grids.Box, values: list[Array]) -> None:
        one, other = values
        if (at := await runtime.current().work(first_unequal, one, other)) is not None:
            place = tuple(map(int.__add__, box.start, at))
            raise _FoundError(Difference(place, (one.item(*at), other.item(*at))))

    async def _digests(self, number: int, own: Shape, other: Shape, by: Shape) -> dict[Shape, int]:
        """For each block of shape `by`, the sum of the digests of its pieces in one side.

        A piece is where a block of shape `own` overlaps one of shape `other`. Both sides get the
        same pieces, although each is read only once, in the blocks that suit it.
        """
        side, sums = self._sides[number], collections.defaultdict[Shape, int](int)

        async def add(box: grids.Box, found: list[Array]) -> None:
            (values,) = found
            for start, digest in await runtime.current().work(self._pieces, box, values, other):
                sums[tuple(map(int.__floordiv__, start, by))] += digest

        await self._visit(add, own, other, [side], 1 / 2)
        return sums

    def _pieces(self, box: grids.Box, values: Array, grid: Shape) -> list[tuple[Shape, int]]:
        """The start and the digest of each piece of the box that is not all fill value."""
        edges = [
            itertools.pairwise([start, *range(start // side * side + side, stop, side), stop])
            for start, stop, side in zip(box.start, box.stop, grid)
        ]
        found = []
        for sides in itertools.product(*edges):
            piece = grids.Box(*zip(*sides))
            if not all_fill((some := values[piece.slices_in(box)])[None], self._fill)[0]:
                digest = hashlib.sha256(repr(piece.start).encode())
                text = some.dtype.hasobject
                digest.update(repr(some.tolist()).encode() if text else flat_bytes(some))
                found.append((piece.start, int.from_bytes(digest.digest())))
        return found


def _reaching(side: Side, whole: grids.Box, block: Shape) -> dict[Shape, Ints]:
    """For the place of each block, the rows of the side's chunks that reach into it."""
    rows, places = grids.overlapping(side.chunks, side.metadata.chunks, whole, block)
    return {tuple(place.tolist()): rows[members] for place, members in grids.grouped(places)}
