"""A block of new chunks: copied as they are, encoded anew, or cut from other chunks."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwise import runtime
from shardwise.aio.array import Array
from shardwise.conversion import grids, stored
from shardwise.conversion.tiles import LOADS, Block, Tiler
from shardwise.errors import ConflictError
from shardwise.format.chunk import Ints
from shardwise.format.compressors import Blosc, Buffer
from shardwise.format.dtypes import Array as Values
from shardwise.format.empty import all_fill
from shardwise.format.shard import Encoded
from shardwise.traffic.tasks import each

AT_ONCE = 256 << 10  # bytes of small chunks that go through a codec in one call


class Decoded(NamedTuple):
    """Values as `(*grid, *chunk shape)`, from the chunk at `corner` on."""

    corner: Ints
    values: Values


class ChunkMaker:
    """`certain` says that the source chunks asked for were seen in the store."""

    def __init__(self, source: Array, tiler: Tiler, repack: bool, certain: bool) -> None:
        self._source, self._tiler, self._target = source, tiler, tiler.target
        self._repack, self._certain = repack, certain

    async def make(self, block: Block) -> Encoded:
        work = runtime.current().work
        if self._tiler.rechunks:
            return await work(self.cut, await self.assemble(block), block.chunks)
        chunks, pieces = await self._fetch(block.sources)
        if not self._repack:
            return await work(self._recode, chunks, pieces)
        for row, piece in enumerate(pieces):
            if self._looks_cut(piece):
                stored.decode(self._source, chunks[row:], [piece])
        lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
        return Encoded(stored.cells_of(self._target, chunks), pieces, lengths)

    async def check(self, block: Block) -> None:
        """Raises unless the block's source chunks can be read."""
        fetched = await self._fetch(block.sources)
        await runtime.current().work(lambda: sum(1 for _ in self._decoded(*fetched)))

    async def _fetch(self, chunks: Ints) -> tuple[Ints, list[Buffer]]:
        present, pieces = await stored.read_encoded(self._source, chunks)
        if self._certain and len(present) < len(chunks):
            gone = min({*map(tuple, chunks.tolist())} - {*map(tuple, present.tolist())})
            raise ConflictError(f"{self._source.url}: chunk {gone} went during the conversion")
        return present, pieces

    def _looks_cut(self, piece: Buffer) -> bool:
        """What can be told without decoding. Other damage is copied as it is."""
        codec = self._source._metadata.codec
        if codec.chain.exact and not codec.stored.hasobject:
            return len(piece) != codec.chain.encoded_size
        if codec.chain.steps and isinstance(codec.chain.steps[-1], Blosc):
            return len(piece) < 16 or struct.unpack_from("<I", piece, 12)[0] != len(piece)
        return not len(piece)

    def _decoded(self, chunks: Ints, pieces: list[Buffer]) -> Iterator[tuple[Ints, Values]]:
        step = max(1, AT_ONCE // self._source._metadata.codec.nbytes)
        for at in range(0, len(chunks), step):
            some = chunks[at : at + step]
            yield some, stored.decode(self._source, some, pieces[at : at + step])

    def _recode(self, chunks: Ints, pieces: list[Buffer]) -> Encoded:
        return _joined([self._encode(*some) for some in self._decoded(chunks, pieces)])

    async def assemble(self, block: Block) -> Decoded:
        """The values of the smallest box that holds the block's new chunks."""
        work, shape, corner = runtime.current().work, self._target.chunks, block.chunks.min(axis=0)
        grid = tuple((block.chunks.max(axis=0) + 1 - corner).tolist())
        values = await work(np.full, grids.times(grid, shape), self._source._metadata.fill)
        origin, sides = corner * shape, np.array(self._source.chunks)
        ends = np.minimum(values.shape, self._target.shape - origin)

        def paste(chunks: Ints, pieces: list[Buffer]) -> None:
            for some, stack in self._decoded(chunks, pieces):
                at = some * sides - origin
                low, high = np.maximum(at, 0), np.minimum(at + sides, ends)
                bounds = np.stack([low, high, low - at, high - at], axis=1).tolist()
                for row, (start, stop, first, last) in enumerate(bounds):
                    part = stack[row, ...][tuple(map(slice, first, last))]
                    values[tuple(map(slice, start, stop))] = part

        async def load(at: int) -> None:
            await work(paste, *await self._fetch(block.sources[at : at + self._tiler.per_load]))

        await each(load, range(0, len(block.sources), self._tiler.per_load), lambda: LOADS)
        split = values.reshape([n for pair in zip(grid, shape) for n in pair])
        return Decoded(corner, split.transpose(*range(0, split.ndim, 2), *range(1, split.ndim, 2)))

    def cut(self, decoded: Decoded, chunks: Ints) -> Encoded:
        step = max(1, AT_ONCE // self._target.codec.nbytes)
        starts, made = range(0, len(chunks), step), {}

        def encode(at: int) -> None:
            some = chunks[at : at + step]
            rows = np.zeros(len(some), np.intp)  # so that it is a stack with no axes, too
            stack = decoded.values[None][rows, *(some - decoded.corner).T]
            if (empty := all_fill(stack, self._target.fill)).any():
                some, stack = some[~empty], stack[~empty]
            made[at] = self._encode(some, stack)

        runtime.current().spread(encode, starts)
        return _joined([made[at] for at in starts])

    def _encode(self, chunks: Ints, stack: Values) -> Encoded:
        if not len(chunks):
            return _joined([])
        return Encoded(stored.cells_of(self._target, chunks), *self._target.codec.encode(stack))


def _joined(parts: list[Encoded]) -> Encoded:
    none = np.zeros(0, np.int64)
    return Encoded(
        np.concatenate([none, *(part.cells for part in parts)]),
        [buffer for part in parts for buffer in part.buffers],
        np.concatenate([none, *(part.lengths for part in parts)]),
    )
