"""How an array's conversion is cut up.

A *tile* is one task: a new object, or several that share source chunks. It is made a *block*
of new chunks at a time.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwise import runtime
from shardwise.conversion import grids
from shardwise.conversion.options import Shape
from shardwise.conversion.stored import cells_of
from shardwise.format.chunk import Ints
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.shard import cells_in_order
from shardwise.store.upload import MAX_PARTS, MIN_PART

LOCAL_BLOCK = 2 << 20  # stays in cache between reading, decoding and writing
REMOTE_BLOCK = 8 << 20
MOST_CHUNKS_IN_BLOCK = 4096  # each is a few Python objects, however small it is
LOADS = 2  # groups of source chunks that are on their way into one block


class Block(NamedTuple):
    chunks: Ints
    """The new chunks, in the order of writing."""
    sources: Ints


class Tile(NamedTuple):
    position: Ints
    sources: Ints
    """The stored source chunks that reach into it."""
    objects: Ints
    """The new objects that are still to be written."""
    weight: float
    """Its share of the array's decoded bytes."""


class Tiler:
    def __init__(
        self,
        source: ArrayMetadata,
        target: ArrayMetadata,
        max_memory: int,
        remote_source: bool,
        remote_target: bool,
        fills_gaps: bool,
    ) -> None:
        self._source, self.target, self._box = source, target, grids.whole(source.shape)
        self.rechunks = source.chunks != target.chunks or fills_gaps
        chunk_bytes, room = target.codec.nbytes, max_memory // 4
        usual = min(REMOTE_BLOCK if remote_source or self.rechunks else LOCAL_BLOCK, room // 8)
        self._per_block = max(1, min(usual // chunk_bytes, MOST_CHUNKS_IN_BLOCK, target.cells))
        self._tile = self._block = target.object_shape
        if self.rechunks:
            self._cover_source_chunks(room, usual)
            self._per_block = math.prod(grids.counts(self._block, target.chunks))
        self.per_load = max(1, min(usual // 2 // source.codec.nbytes, MOST_CHUNKS_IN_BLOCK))
        loading = LOADS * (self.per_load + 1) * source.codec.nbytes if self.rechunks else 0
        block = 2 * self._per_block * chunk_bytes + loading
        blocks = -(-target.cells // self._per_block)
        self.ahead = max(1, min(blocks, 2 * runtime.CORES + 4 * remote_source, 2 * room // block))
        """Blocks of one tile in the making."""
        parts = 2 * max(MIN_PART, target.object_bytes // MAX_PARTS)
        buffered = max(parts, min(room, 48 << 20)) if remote_target else REMOTE_BLOCK
        self.write_memory = min(target.object_bytes, buffered)
        self.memory = self.ahead * block + self.write_memory + 64 * target.cells
        """The most that one tile needs."""

    def _cover_source_chunks(self, room: int, usual: int) -> None:
        """Blocks span a source chunk where there is room, so that it is seldom decoded twice."""
        target = self.target
        span = tuple(map(min, self._source.chunks, (max(1, n) for n in target.shape)))
        objects = _within(grids.counts(span, target.object_shape), room // target.object_bytes)
        if math.prod(objects) > 1:
            self._tile = self._block = grids.times(objects, target.object_shape)
            return
        wanted = tuple(map(min, grids.counts(span, target.chunks), target.grid))
        grid = [*_within(wanted, room // target.codec.nbytes)]
        for axis in reversed(range(len(grid))):
            spare = max(1, usual // (math.prod(grid) * target.codec.nbytes))
            grid[axis] = min(grid[axis] * spare, target.grid[axis])
        self._block = grids.times(tuple(grid), target.chunks)

    def objects(self, sources: Ints) -> Ints:
        """The new objects that these source chunks reach into."""
        shape = self.target.object_shape
        return grids.distinct(grids.overlapping(sources, self._source.chunks, self._box, shape)[1])

    def tiles(self, sources: Ints, finished: Ints) -> Iterator[Tile]:
        rows, places = grids.overlapping(sources, self._source.chunks, self._box, self._tile)
        weight = len(sources) * self._source.codec.nbytes / max(1, len(rows))
        done, shape = {row.tobytes() for row in finished}, self.target.object_shape
        for position, members in grids.grouped(places):
            some, objects = sources[rows[members]].astype(np.int64), position[None]
            if self._tile != shape:
                objects = self._parts(some, self._box.part(position, self._tile), shape)
            waiting = [row.tobytes() not in done for row in objects]
            yield Tile(position, some, objects[waiting], weight * len(some))

    def _parts(self, sources: Ints, box: grids.Box, shape: Shape) -> Ints:
        """The pieces of that shape in the box that the source chunks reach into."""
        found = grids.overlapping(sources, self._source.chunks, box, shape)[1]
        return grids.distinct(found) + np.array(grids.counts(box.start, shape), np.int64)

    def blocks(self, tile: Tile) -> list[Block]:
        if not self.rechunks:
            chunks, step = self._in_order(tile.sources), self._per_block
            runs = (chunks[at : at + step] for at in range(0, len(chunks), step))
            return [Block(run, run) for run in runs]
        box, found = self._box.part(tile.position, self._tile), []
        rows, places = grids.overlapping(tile.sources, self._source.chunks, box, self._block)
        for place, members in grids.grouped(places):
            sources = tile.sources[rows[members]]
            chunks = self._parts(sources, box.part(place, self._block), self.target.chunks)
            found.append(Block(self._in_order(chunks), sources))
        return found

    def _in_order(self, chunks: Ints) -> Ints:
        if len(chunks) == 1:
            return chunks
        return chunks[self._ranks[cells_of(self.target, chunks)].argsort(kind="stable")]

    @functools.cached_property
    def _ranks(self) -> Ints:
        return cells_in_order(self.target.grid, self.target.strides, "morton").argsort()


def _within(grid: Shape, most: int) -> Shape:
    """Halve the longest side until the grid has no more than `most` cells, or one."""
    sides = [*grid]
    while math.prod(sides) > max(1, most):
        longest = sides.index(max(sides))
        sides[longest] = -(-sides[longest] // 2)
    return tuple(sides)
