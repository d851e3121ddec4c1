"""How one array is made from another, and how that work is cut up.

A *region* is one task: a new object, or several that share source chunks. It is made a *portion*
of new chunks at a time.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwise.concurrency import runtime
from shardwise.conversion import blocks, grids
from shardwise.conversion.contents import ArrayView
from shardwise.conversion.downsampling import Downsampling
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.writing.object_writer import CELL_BYTES
from shardwise.format.chunk import Ints
from shardwise.format.layout import Shape
from shardwise.format.shard import cells_in_order

LOCAL_PORTION = 2 << 20  # stays in cache between reading, decoding and writing
REMOTE_PORTION = 8 << 20
MOST_CHUNKS_IN_PORTION = 4096  # each is a few Python objects, however small it is


class Transfer(NamedTuple):
    """From one array to its new form, whose metadata is not stored yet. The two share a budget."""

    path: str
    source: StoredArray
    target: StoredArray
    repack: bool = False
    """Whether chunks are copied without being decoded."""
    listed: bool = False
    """Whether the source's chunks were seen in the store, so that a missing one is an error."""
    fills_gaps: bool = False
    """Whether absent chunks are written out, because the new array has another fill value."""
    itemsize: int = 0
    """The memory that a value takes, where its type does not tell."""
    downsampling: Downsampling | None = None
    """Given for a new level, whose source is the level before it."""

    def source_view(self, chunks: Ints) -> ArrayView:
        """Returns the values that the target is to hold, as far as these chunks give them."""
        level = (self.target.metadata, self.downsampling) if self.downsampling else None
        return ArrayView(self.source, chunks, self.itemsize, level)

    @property
    def width(self) -> int:
        """How many requests to have under way at once."""
        return max(self.source.store.width, self.target.store.width)


class Portion(NamedTuple):
    chunks: Ints
    """The new chunks, in the order of writing."""
    sources: Ints
    """The stored source chunks that they are made from."""


class Region(NamedTuple):
    position: Ints
    sources: Ints
    """The stored source chunks that reach into it."""
    objects: Ints
    """The new objects that are still to be written."""
    weight: float
    """Its share of the array's decoded bytes."""


class Partition:
    """Cuts a transfer into regions and portions.

    For a new level, the *sources* are its own chunks: those that stored values reach into.
    """

    def __init__(self, transfer: Transfer) -> None:
        self.transfer = transfer
        self.target = target = transfer.target.metadata
        self._source = source = target if transfer.downsampling else transfer.source.metadata
        self._box = grids.whole(source.shape)
        self.source_chunks = source.chunks
        is_regrouped = source.chunks != target.chunks or source.has_uneven_chunks
        self.rechunks = is_regrouped or transfer.fills_gaps
        remote = transfer.source.store.latency > 0
        stored = blocks.Layout.of(source, remote, transfer.itemsize)
        room = transfer.source.budget.limits.copied_block
        chunk_bytes = math.prod(target.chunks) * stored.itemsize
        window = math.ceil(math.prod(transfer.downsampling.factors)) if transfer.downsampling else 0
        usual = min(REMOTE_PORTION if remote else LOCAL_PORTION, room // (4 * (2 + window)))
        self._per_portion = max(1, min(usual // chunk_bytes, MOST_CHUNKS_IN_PORTION, target.cells))
        self._region = self.block = target.object_shape
        """In rechunking, the shape of a portion."""
        self.passes = 1.0
        """How often each source chunk is read."""
        if self.rechunks:
            self._choose_block(stored, room)
            self._per_portion = math.prod(grids.counts(self.block, target.chunks))
        self.groups_objects = self._region != target.object_shape
        """Whether a region is one portion of several objects."""
        portion = self._per_portion * chunk_bytes
        level_piece = max(chunk_bytes, transfer.source.budget.limits.level_piece)
        portion = 2 * portion + min(window * portion, level_piece)
        portions = -(-target.cells // self._per_portion)
        self.ahead = max(
            1, min(portions, 2 * runtime.current().tuning.cores + 4 * remote, 2 * room // portion)
        )
        """How many portions of one region are made at once."""
        self.portion_bytes = self.ahead * portion
        """The bytes of those portions."""
        reading = 2 * math.prod(source.chunks) * stored.itemsize * self.rechunks
        writing = (
            min(target.cells * chunk_bytes, runtime.current().tuning.buffered_shard)
            + CELL_BYTES * target.cells
        )
        self.memory = self.portion_bytes + reading + writing
        """About the least that one region needs, with what its reads and writes borrow."""

    def _choose_block(self, stored: blocks.Layout, room: int) -> None:
        """Chooses a block that lies in one shard or holds whole ones, as each is one stream."""
        target = self.target
        best = blocks.cheapest(stored, target.chunks, room, target.object_shape)
        if 2 * math.prod(target.object_shape) * stored.itemsize <= room:
            several = blocks.cheapest(stored, target.object_shape, room)
            if several.cost < best.cost:
                best, self._region = several, several.shape
        _, self.block, self.passes = best

    def weight(self, sources: Ints) -> int:
        return len(sources) * self._source.codec.nbytes

    def reached(self, sources: Ints, shape: Shape, box: grids.Box | None = None) -> Ints:
        """Finds the pieces of that shape that source chunks reach into, in a box or anywhere."""
        box = box or self._box
        found = grids.overlapping(sources, self._source.chunks, box, shape)[1]
        return grids.distinct(found) + np.array(grids.counts(box.start, shape), np.int64)

    def regions(self, sources: Ints, finished: Ints) -> Iterator[Region]:
        rows, places = grids.overlapping(sources, self._source.chunks, self._box, self._region)
        weight = self.weight(sources) / max(1, len(rows))
        done = {row.tobytes() for row in finished}
        for position, members in grids.grouped(places):
            some = sources[rows[members]].astype(np.int64)
            objects = position[None]
            if self.groups_objects:
                box = self._box.part(position, self._region)
                objects = self.reached(some, self.target.object_shape, box)
            waiting = [row.tobytes() not in done for row in objects]
            yield Region(position, some, objects[waiting], weight * len(some))

    def portions(self, region: Region) -> list[Portion]:
        if not self.rechunks:
            chunks = self._in_order(region.sources)
            step = self._per_portion
            runs = (chunks[at : at + step] for at in range(0, len(chunks), step))
            return [Portion(run, run) for run in runs]
        box = self._box.part(region.position, self._region)
        found = []
        rows, places = grids.overlapping(region.sources, self._source.chunks, box, self.block)
        for place, members in grids.grouped(places):
            sources = region.sources[rows[members]]
            chunks = self.reached(sources, self.target.chunks, box.part(place, self.block))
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
