"""Where two arrays of one shape and type differ, whatever their layouts."""

import collections
import hashlib
import itertools
import math
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Use
from shardwise.concurrency.tasks import each, gather
from shardwise.conversion import blocks, grids
from shardwise.conversion.comparing import first_unequal
from shardwise.conversion.contents import read_boxes
from shardwise.engine.stored_array import StoredArray
from shardwise.format.chunk import Ints
from shardwise.format.dtypes import Array
from shardwise.format.empty import all_fill
from shardwise.format.filters import flat_bytes
from shardwise.format.layout import Shape

MOST_PASSES = 3  # if comparing block by block would read an array more often, digests are used
AT_ONCE = 4  # blocks


class Side(NamedTuple):
    array: StoredArray
    chunks: Ints
    """The positions of all its stored chunks, and perhaps of absent ones too."""

    @property
    def stored(self) -> blocks.Stored:
        return blocks.Stored.of(self.array.metadata, not self.array.store.features.blocking)

    async def read(self, box: grids.Box) -> Array:
        if not len(self.chunks):  # on a disk it may have no folder
            return np.full(box.shape, self.array.metadata.fill)
        return (await read_boxes(self.array, [box]))[0]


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
        self._whole, self._fill = grids.whole(one.array.metadata.shape), one.array.metadata.fill
        self._same_fill = first_unequal(self._fill, other.array.metadata.fill) is None

    async def run(self) -> None:
        if not all(self._whole.shape):
            return
        one, other = (side.stored for side in self._sides)
        room = self._budget.capacity // 16
        # Blocks of one side's whole chunks, in the shape in which the other is cheapest to read.
        mine, theirs = (
            blocks.cheapest(other, one.chunks, room),
            blocks.cheapest(one, other.chunks, room),
        )
        if (best := min(mine, theirs)).passes <= MOST_PASSES:
            await self._visit(self._compare, best.shape, self._sides, 1)
            return
        sums = [await self._digests(0, mine.shape, theirs.shape, mine.shape)]
        sums.append(await self._digests(1, theirs.shape, mine.shape, mine.shape))
        for place in sorted(sums[0].keys() | sums[1].keys()):
            if sums[0].get(place) != sums[1].get(place):
                await self._compare(self._whole.part(np.array(place), mine.shape))

    async def _visit(
        self,
        function: Callable[[grids.Box], Awaitable[None]],
        block: Shape,
        sides: Iterable[Side],
        share: float,
    ) -> None:
        """Calls `function` on each block, but skips unstored ones if the fill values are equal."""
        grid = grids.counts(self._whole.shape, block)
        places: Iterable[Ints] = (np.array(at, np.int64) for at in np.ndindex(grid))
        count = math.prod(grid)
        if self._same_fill:
            held = [
                grids.overlapping(it.chunks, it.array.metadata.chunks, self._whole, block)[1]
                for it in sides
            ]
            count = len(places := grids.distinct(np.concatenate(held)))

        async def visit(place: Ints) -> None:
            box = self._whole.part(place, block)
            async with self._budget.lease(Use.KEEP, 3 * math.prod(box.shape) * self._fill.itemsize):
                await function(box)
            self._advance(share / count)

        await each(visit, places, lambda: AT_ONCE)

    async def _compare(self, box: grids.Box) -> None:
        one, other = await gather(lambda side: side.read(box), self._sides)
        if (at := await runtime.current().work(first_unequal, one, other)) is not None:
            place = tuple(map(int.__add__, box.start, at))
            raise _FoundError(Difference(place, (one.item(*at), other.item(*at))))

    async def _digests(self, number: int, own: Shape, other: Shape, by: Shape) -> dict[Shape, int]:
        """For each block of shape `by`, the sum of the digests of its pieces in one side.

        A piece is where a block of shape `own` overlaps one of shape `other`. Both sides get the
        same pieces, although each is read only once, in the blocks that suit it.
        """
        side, sums = self._sides[number], collections.defaultdict[Shape, int](int)

        async def add(box: grids.Box) -> None:
            values = await side.read(box)
            for start, digest in await runtime.current().work(self._pieces, box, values, other):
                sums[tuple(map(int.__floordiv__, start, by))] += digest

        await self._visit(add, own, [side], 1 / 2)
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
