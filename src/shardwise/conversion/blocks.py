"""The shape of the blocks in which to read an array, when memory holds only so much of it."""

import functools
import math
from typing import NamedTuple

import numpy as np

from shardwise.conversion import grids
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata

# What these cost, in bytes that could be read and decoded in the same time.
REQUEST_COST, BLOCK_COST = 1 << 20, 1 << 19
LEAST_GAIN = 0.05  # a block grows only if each doubling cuts log2 of the cost by this much
SAMPLE = 1024  # blocks examined along an axis; the rest are taken to be like them


class Layout(NamedTuple):
    """The layout of the array that is read."""

    shape: Shape
    itemsize: int
    chunks: Shape
    shards: Shape | None
    """Given only for a remote store, where each run of chunks costs a request."""

    @classmethod
    def of(cls, metadata: ArrayMetadata, remote: bool, itemsize: int) -> "Layout":
        shape = tuple(max(1, length) for length in metadata.shape)
        shards = metadata.shards if remote else None
        return cls(shape, itemsize or metadata.dtype.itemsize, metadata.chunks, shards)


class Block(NamedTuple):
    cost: float
    shape: Shape
    passes: float
    """How often each chunk is read."""


@functools.lru_cache(256)
def cheapest(layout: Layout, unit: Shape, max_bytes: int, within: Shape | None = None) -> Block:
    """Finds the cheapest block to read that is a multiple of `unit`, growing an axis at a time.

    It takes at most `max_bytes`, unless one unit is larger. With `within`, no block crosses the
    edge of a grid of that shape.
    """
    bounds = within or grids.times(grids.counts(layout.shape, unit), unit)
    sides = [_sides(layout, axis, step, end) for axis, (step, end) in enumerate(zip(unit, bounds))]
    best = _block(layout, unit, bounds)
    while True:
        offers = []
        for axis, now in enumerate(best.shape):
            for side in sides[axis]:
                shape = (*best.shape[:axis], side, *best.shape[axis + 1 :])
                if side > now and math.prod(shape) * layout.itemsize <= max_bytes:
                    offer = _block(layout, shape, bounds)
                    offers.append(
                        (math.log2(best.cost / offer.cost) / math.log2(side / now), offer)
                    )
        if not offers or max(offers)[0] < LEAST_GAIN:
            return best
        best = max(offers)[1]


def _sides(layout: Layout, axis: int, unit: int, bound: int) -> list[int]:
    """Block sides worth trying: doublings, even splits, and multiples of chunks or shards."""
    most = -(-min(bound, layout.shape[axis]) // unit)
    pieces = [shape[axis] for shape in (layout.chunks, layout.shards) if shape]
    firsts = {1, 3, *(-(-n // unit) for n in pieces), *(math.lcm(n, unit) // unit for n in pieces)}
    doublings = range(most.bit_length() + 1)
    counts = {first << n for first in firsts for n in doublings}
    counts |= {-(-most // 2**n) for n in doublings}
    return [count * unit for count in sorted(counts) if count <= most]


def _block(layout: Layout, shape: Shape, bounds: Shape) -> Block:
    def overlaps(pieces: Shape) -> float:
        return math.prod(map(_overlaps, layout.shape, shape, bounds, pieces))

    chunks = overlaps(layout.chunks)
    cost = chunks * math.prod(layout.chunks) * layout.itemsize + BLOCK_COST * overlaps(layout.shape)
    if layout.shards:
        # Shards are mostly in Morton order, so a block's thin sides cut it into runs.
        grid = grids.counts(tuple(map(min, layout.shards, layout.shape)), layout.chunks)
        cuts = [n for n, whole in zip(grids.counts(shape, layout.chunks), grid) if n < whole]
        runs = sum(chunks / math.prod(min(n, whole) for whole in grid) for n in cuts)
        cost += REQUEST_COST * (overlaps(layout.shards) + runs)
    return Block(cost, shape, chunks / math.prod(grids.counts(layout.shape, layout.chunks)))


@functools.lru_cache(4096)
def _overlaps(length: int, side: int, bound: int, piece: int) -> float:
    """Along one axis, how many pairs of a block and a piece overlap."""
    each = -(-bound // side)
    count = length // bound * each + -(-(length % bound) // side)
    outer, inner = np.divmod(np.arange(min(count, SAMPLE)), each)
    starts = outer * bound + inner * side
    stops = np.minimum(np.minimum(starts + side, (outer + 1) * bound), length)
    # Each piece meets a block, and one more for each end of a block that falls inside it.
    cuts = np.count_nonzero((stops % piece > 0) & (stops < length))
    return -(-length // piece) + int(cuts) * count / len(stops)
