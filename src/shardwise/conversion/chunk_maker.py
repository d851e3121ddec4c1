"""A portion of new chunks: copied as they are, encoded anew, or cut from the source's values."""

import functools
import struct

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import gather
from shardwise.conversion import grids
from shardwise.conversion.contents import decoded, fetch, read_boxes
from shardwise.conversion.partition import Partition, Portion
from shardwise.engine.stored_array import StoredArray
from shardwise.format.chunk import Ints
from shardwise.format.compressors import Blosc, Buffer
from shardwise.format.layout import Shape
from shardwise.format.shard import Encoded
from shardwise.plan.edit import Edit
from shardwise.plan.selection import select
from shardwise.plan.tiling import Tiling
from shardwise.plan.values import Wanted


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
        target = self._target
        (part,) = Tiling(target).parts(await self.read(portion, portion.chunks, target.chunks))[1]
        edit = Edit(target, part, self._partition.order, None, keep_empty=False)
        return await gather(functools.partial(runtime.current().work, edit.encode), edit.batches)

    async def read(self, portion: Portion, positions: Ints, piece: Shape) -> Wanted:
        """The values of these new chunks or objects. Only stored chunks are asked for."""
        source, old = self._source, self._source.metadata
        if halving := self._partition.halving:
            boxes = grids.whole(shape := self._target.shape).covered_by(positions, piece)
            found = await read_boxes(source, boxes, halving)
            return [(select(box.slices, shape), values) for box, values in zip(boxes, found)]
        box = grids.whole(old.shape).around(positions, piece)
        values = np.empty(box.shape, old.dtype)

        def wanted(boxes: list[grids.Box]) -> Wanted:
            return [(select(it.slices, old.shape), values[it.slices_in(box)]) for it in boxes]

        stored = wanted(box.covered_by(portion.sources, old.chunks))
        if sum(some.size for _, some in stored) < values.size:
            await runtime.current().work(np.copyto, values, old.fill)
        await (source.read_listed if self._certain else source.read)(stored)
        return wanted(box.covered_by(positions, piece))
