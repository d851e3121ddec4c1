"""How an array's conversion is cut up.

A *region* is one task: a new object, or several that share source chunks. It is made a *portion*
of new chunks at a time.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwise.concurrency.pool import CORES
from shardwise.conversion import grids
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.writing.object_writer import BUFFERED, CELL_BYTES
from shardwise.format.chunk import Ints
from shardwise.format.layout import Shape
from shardwise.format.shard import cells_in_order

LOCAL_PORTION = 2 << 20  # stays in cache between reading, decoding and writing
REMOTE_PORTION = 8 << 20
MOST_CHUNKS_IN_PORTION = 4096  # each is a few Python objects, however small it is


class Portion(NamedTuple):
    chunks: Ints
    """The new chunks, in the order of writing."""
    sources: Ints


class Region(NamedTuple):
    position: Ints
    sources: Ints
    """The stored source chunks that reach into it."""
    objects: Ints
    """The new objects that are still to be written."""
    weight: float
    """Its share of the array's decoded bytes."""


class Partition:
    def __init__(self, old: StoredArray, new: StoredArray, fills_gaps: bool) -> None:
        source, target, remote = old.metadata, new.metadata, not old.store.features.blocking
        self._source, self.target, self._box = source, target, grids.whole(source.shape)
        self.rechunks = source.chunks != target.chunks or fills_gaps
        chunk_bytes, room = target.codec.nbytes, old.budget.capacity // 4
        usual = min(REMOTE_PORTION if remote or self.rechunks else LOCAL_PORTION, room // 8)
        self._per_portion = max(1, min(usual // chunk_bytes, MOST_CHUNKS_IN_PORTION, target.cells))
        self._region = self._portion = target.object_shape
        if self.rechunks:
            self._cover_source_chunks(room, usual)
            self._per_portion = math.prod(grids.counts(self._portion, target.chunks))
        self.groups_objects = self._region != target.object_shape
        """Whether a region is one portion of several objects."""
        portion = 2 * self._per_portion * chunk_bytes
        portions = -(-target.cells // self._per_portion)
        self.ahead = max(1, min(portions, 2 * CORES + 4 * remote, 2 * room // portion))
        """Portions of one region in the making."""
        self.held = self.ahead * portion
        """The bytes of those portions."""
        reading = 2 * source.codec.nbytes * self.rechunks
        writing = min(target.object_bytes, BUFFERED) + CELL_BYTES * target.cells
        self.memory = self.held + reading + writing
        """About the least that one region needs, with what its reads and writes borrow."""

    def _cover_source_chunks(self, room: int, usual: int) -> None:
        """Portions span a source chunk where there is room, so that it is seldom decoded twice."""
        target = self.target
        span = tuple(map(min, self._source.chunks, (max(1, n) for n in target.shape)))
        objects = _within(grids.counts(span, target.object_shape), room // target.object_bytes)
        if math.prod(objects) > 1:
            self._region = self._portion = grids.times(objects, target.object_shape)
            return
        wanted = tuple(map(min, grids.counts(span, target.chunks), target.grid))
        grid = [*_within(wanted, room // target.codec.nbytes)]
        for axis in reversed(range(len(grid))):
            spare = max(1, usual // (math.prod(grid) * target.codec.nbytes))
            grid[axis] = min(grid[axis] * spare, target.grid[axis])
        self._portion = grids.times(tuple(grid), target.chunks)

    def objects(self, sources: Ints) -> Ints:
        """The new objects that these source chunks reach into."""
        shape = self.target.object_shape
        return grids.distinct(grids.overlapping(sources, self._source.chunks, self._box, shape)[1])

    def regions(self, sources: Ints, finished: Ints) -> Iterator[Region]:
        rows, places = grids.overlapping(sources, self._source.chunks, self._box, self._region)
        weight = len(sources) * self._source.codec.nbytes / max(1, len(rows))
        done, shape = {row.tobytes() for row in finished}, self.target.object_shape
        for position, members in grids.grouped(places):
            some, objects = sources[rows[members]].astype(np.int64), position[None]
            if self.groups_objects:
                objects = self._parts(some, self._box.part(position, self._region), shape)
            waiting = [row.tobytes() not in done for row in objects]
            yield Region(position, some, objects[waiting], weight * len(some))

    def _parts(self, sources: Ints, box: grids.Box, shape: Shape) -> Ints:
        """The pieces of that shape in the box that the source chunks reach into."""
        found = grids.overlapping(sources, self._source.chunks, box, shape)[1]
        return grids.distinct(found) + np.array(grids.counts(box.start, shape), np.int64)

    def portions(self, region: Region) -> list[Portion]:
        if not self.rechunks:
            chunks, step = self._in_order(region.sources), self._per_portion
            runs = (chunks[at : at + step] for at in range(0, len(chunks), step))
            return [Portion(run, run) for run in runs]
        box, found = self._box.part(region.position, self._region), []
        rows, places = grids.overlapping(region.sources, self._source.chunks, box, self._portion)
        for place, members in grids.grouped(places):
            sources = region.sources[rows[members]]
            chunks = self._parts(sources, box.part(place, self._portion), self.target.chunks)
            found.append(Portion(self._in_order(chunks), sources))
        return found

    def _in_order(self, chunks: Ints) -> Ints:
        if len(chunks) == 1:
            return chunks
        return chunks[self._ranks[self.cells_of(chunks)].argsort(kind="stable")]

    def cells_of(self, chunks: Ints) -> Ints:
        grid, strides = np.array([self.target.grid, self.target.strides], np.int64)
        return chunks % grid @ strides  # type: ignore[no-any-return]

    @functools.cached_property
    def order(self) -> Ints:
        """A new object's cells in the order of writing."""
        return cells_in_order(self.target.grid, self.target.strides, "morton")

    @functools.cached_property
    def _ranks(self) -> Ints:
        return self.order.argsort()


def _within(grid: Shape, most: int) -> Shape:
    """Halve the longest side until the grid has no more than `most` cells, or one."""
    sides = [*grid]
    while math.prod(sides) > max(1, most):
        longest = sides.index(max(sides))
        sides[longest] = -(-sides[longest] // 2)
    return tuple(sides)
