"""A block of new chunks: copied as they are, encoded anew, or cut from other chunks."""

import struct
from typing import NamedTuple

import numpy as np

from shardwise import runtime
from shardwise.aio.array import Array
from shardwise.conversion import grids, stored
from shardwise.errors import ConflictError
from shardwise.format.chunk import Ints
from shardwise.format.compressors import Blosc, Buffer
from shardwise.format.dtypes import Array as Values
from shardwise.format.empty import all_fill
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.shard import Encoded

AT_ONCE = 256 << 10  # bytes of small chunks that go through a codec in one call


class Decoded(NamedTuple):
    """Values as `(*grid, *chunk shape)`, from the chunk at `corner` on."""

    corner: Ints
    values: Values


class ChunkMaker:
    """`certain` says that the source chunks asked for were seen in the store."""

    def __init__(self, source: Array, target: ArrayMetadata, repack: bool, certain: bool) -> None:
        self._source, self._target, self._repack, self._certain = source, target, repack, certain

    async def make(self, chunks: Ints) -> Encoded:
        work = runtime.current().work
        if self._source.chunks != self._target.chunks:
            return await work(self.cut, await self.read_around(chunks), chunks)
        found = await stored.read_encoded(self._source, chunks)
        pieces = [piece for piece in found if piece is not None]
        if len(pieces) < len(found):
            present = np.array([piece is not None for piece in found])
            if self._certain:
                gone = tuple(chunks[present.argmin()].tolist())
                raise ConflictError(f"{self._source.url}: chunk {gone} went during the conversion")
            chunks = chunks[present]
        if not self._repack:
            return await work(self._recode, chunks, pieces)
        for row, piece in enumerate(pieces):
            if self._looks_cut(piece):
                stored.decode(self._source, chunks[row:], [piece])
        lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
        return Encoded(stored.cells_of(self._target, chunks), pieces, lengths)

    def _looks_cut(self, piece: Buffer) -> bool:
        """What can be told without decoding. Other damage is copied as it is."""
        codec = self._source._metadata.codec
        if codec.chain.exact and not codec.stored.hasobject:
            return len(piece) != codec.chain.encoded_size
        if codec.chain.steps and isinstance(codec.chain.steps[-1], Blosc):
            return len(piece) < 16 or struct.unpack_from("<I", piece, 12)[0] != len(piece)
        return not len(piece)

    def _recode(self, chunks: Ints, pieces: list[Buffer]) -> Encoded:
        step, made = max(1, AT_ONCE // self._target.codec.nbytes), []
        for at in range(0, len(chunks), step):
            some = chunks[at : at + step]
            made.append(
                self._encode(some, stored.decode(self._source, some, pieces[at : at + step]))
            )
        return _joined(made)

    async def read_around(self, chunks: Ints) -> Decoded:
        """The values of the smallest box that holds these new chunks."""
        shape, corner = self._target.chunks, chunks.min(axis=0)
        grid = tuple((chunks.max(axis=0) + 1 - corner).tolist())
        start, size = grids.times(tuple(corner.tolist()), shape), grids.times(grid, shape)
        inside = tuple(min(n, end - a) for n, end, a in zip(size, self._target.shape, start))
        values = np.empty(size, self._target.dtype)
        for axis, length in enumerate(inside):
            values[(*[slice(None)] * axis, slice(length, None))] = self._target.fill
        box = tuple(slice(a, a + n) for a, n in zip(start, inside))
        await self._source.read(box, out=values[grids.whole(inside).slices])
        split = values.reshape([n for pair in zip(grid, shape) for n in pair])
        return Decoded(corner, split.transpose(*range(0, split.ndim, 2), *range(1, split.ndim, 2)))

    def cut(self, decoded: Decoded, chunks: Ints) -> Encoded:
        step = max(1, AT_ONCE // self._target.codec.nbytes)
        starts, made = range(0, len(chunks), step), {}

        def encode(at: int) -> None:
            some = chunks[at : at + step]
            stack = decoded.values[tuple((some - decoded.corner).T)]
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
