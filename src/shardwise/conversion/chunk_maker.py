"""A portion of new chunks: copied as they are, encoded anew, or cut from the source's values."""

import functools
import struct

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import gather
from shardwise.conversion import grids
from shardwise.conversion.contents import decoded, fetch, read_boxes, read_stored
from shardwise.conversion.partition import Partition, Portion
from shardwise.engine.stored_array import StoredArray
from shardwise.format.chunk import Ints
from shardwise.format.compressors import Blosc, Buffer
from shardwise.format.dtypes import Array
from shardwise.format.empty import all_fill
from shardwise.format.layout import Shape
from shardwise.format.shard import Encoded
from shardwise.plan.blocks import Part
from shardwise.plan.edit import Edit
from shardwise.plan.selection import select
from shardwise.plan.tiling import Tiling
from shardwise.plan.values import Wanted

SPARSE = 8  # a box of which stored chunks fill less than one part in this many
LEAST_NARROWED = 1 << 20  # values; fewer are sooner encoded than read twice


class ChunkMaker:
    """`certain` says that the source chunks asked for were seen in the store."""

    def __init__(
        self, source: StoredArray, partition: Partition, repack: bool, certain: bool
    ) -> None:
        self._source, self._partition, self._target = source, partition, partition.target
        self._repack, self._certain = repack, certain

    async def make(self, portion: Portion) -> list[Encoded]:
        """The encoded chunks of a portion that lies in one object."""
        if self._partition.rechunks or self._partition.halving:
            return await self._cut(portion)
        chunks, pieces = await fetch(self._source, portion.sources, self._certain)
        if not self._repack:
            return await runtime.current().work(self._recode, chunks, pieces)
        for row, piece in enumerate(pieces):
            if self._looks_cut(piece):
                self._source.decode(chunks[row:], [piece])  # raises an error that names it
        lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
        return [Encoded(self._partition.cells_of(chunks), pieces, lengths)]

    def _looks_cut(self, piece: Buffer) -> bool:
        """Whether a chunk seems truncated, judged by its length. Other damage is not seen."""
        codec = self._source.metadata.codec
        if codec.chain.exact and not codec.stored.hasobject:
            return len(piece) != codec.chain.encoded_size
        if codec.chain.steps and isinstance(codec.chain.steps[-1], Blosc):
            return len(piece) < 16 or struct.unpack_from("<I", piece, 12)[0] != len(piece)
        return not len(piece)

    def _recode(self, chunks: Ints, pieces: list[Buffer]) -> list[Encoded]:
        return [
            Encoded(self._partition.cells_of(some), *self._target.codec.encode(stack))
            for some, stack in decoded(self._source, chunks, pieces)
        ]

    async def _cut(self, portion: Portion) -> list[Encoded]:
        portion, target = await self.narrowed(portion), self._target
        if not len(portion.chunks):
            return []
        (part,) = Tiling(target).parts(await self.read(portion, portion.chunks, target.chunks))[1]
        return await self.encode(part)

    async def encode(self, part: Part) -> list[Encoded]:
        edit = Edit(self._target, part, self._partition.order, None, keep_empty=False)
        return await gather(functools.partial(runtime.current().work, edit.encode), edit.batches)

    async def narrowed(self, portion: Portion) -> Portion:
        """If stored chunks fill little of the portion, drops the new chunks that get no value."""
        if self._partition.halving:
            return portion
        target, whole = self._target, grids.whole(self._target.shape)
        size = sum(box.size for box in whole.covered_by(portion.chunks, target.chunks))
        outer = whole.around(portion.chunks, target.chunks)
        stored = outer.covered_by(portion.sources, self._source.metadata.chunks)
        if size < max(LEAST_NARROWED, SPARSE * sum(box.size for box in stored)):
            return portion
        values = await read_stored(self._source, stored, portion.sources, self._certain)
        found = await runtime.current().work(lambda: [*map(self._with_values, stored, values)])
        return portion._replace(chunks=grids.distinct(np.concatenate(found)))

    def _with_values(self, box: grids.Box, values: Array) -> Ints:
        """The new chunks in which these values are not all the fill value."""
        held = ~all_fill(values.ravel(), self._target.fill).reshape(values.shape)
        for axis, (start, stop, side) in enumerate(zip(*box, self._target.chunks)):
            edges = np.arange(start // side * side, stop, side).clip(start) - start
            held = np.logical_or.reduceat(held, edges, axis)
        found: Ints = np.argwhere(held) + np.array(box.start) // self._target.chunks
        return found

    async def read(self, portion: Portion, positions: Ints, piece: Shape) -> Wanted:
        """The values of these new chunks or objects. Only stored chunks are asked for."""
        boxes = grids.whole(shape := self._target.shape).covered_by(positions, piece)
        if halving := self._partition.halving:
            found = await read_boxes(self._source, boxes, halving)
        else:
            found = await read_stored(self._source, boxes, portion.sources, self._certain)
        return [(select(box.slices, shape), values) for box, values in zip(boxes, found)]
