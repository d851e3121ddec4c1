"""The inside of a shard: its index, and the order of its chunks.

A *cell* is the number of an inner chunk: its row in the index. An index is an int64 array of
rows (offset, length), with -1 in both for an absent chunk.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from shardwise.errors import MetadataError
from shardwise.format import limits
from shardwise.format.chunk import ChunkCodec, CodecSteps, DamagedChunkError, Ints, Packed
from shardwise.format.compressors import Buffer, CodecStep

WriteOrder: TypeAlias = Literal["morton", "lexicographic", "colexicographic", "unordered"]

FEW_ROWS = 24


class DamagedShardError(Exception):
    """A shard's index cannot be right. The caller knows its name."""


class Encoded(NamedTuple):
    """Chunks on their way into a shard. The buffers hold them end to end."""

    cells: Ints
    buffers: list[Buffer]
    lengths: Ints


class Sharding:
    """`grid` counts a shard's chunks along the array's axes, which the index has in order `axes`.

    `wrappers` are the codecs around the whole shard, which leave no part of it readable alone.
    """

    def __init__(
        self,
        grid: tuple[int, ...],
        axes: tuple[int, ...],
        chunk_codec: ChunkCodec,
        index_codec: ChunkCodec,
        at_start: bool,
        wrappers: Sequence[CodecStep],
    ) -> None:
        self.grid, self.count, self.at_start = grid, math.prod(grid), at_start
        self._axes = axes
        self.strides = self.strides_for(grid)
        if not index_codec.chain.exact:
            raise MetadataError("index_codecs must give an index of fixed size, so not compress")
        self._index_codec, self.index_size = index_codec, index_codec.chain.encoded_size
        self.largest = self.count * chunk_codec.chain.encoded_size + self.index_size
        self._longest = min(limits.stored_bytes(chunk_codec.chain.encoded_size), 2**62)
        self.wrappers = CodecSteps(wrappers, self.largest) if wrappers else None

    def strides_for(self, grid: tuple[int, ...]) -> tuple[int, ...]:
        """The steps in a cell's number along each axis, in a shard of that many chunks."""
        return tuple(
            math.prod(grid[later] for later in self._axes[self._axes.index(axis) + 1 :])
            for axis in range(len(grid))
        )

    @property
    def identity(self) -> object:
        """Equal where the indexes and wrappers of shards are read in the same way."""
        wrappers = self.wrappers and [step.identity for step in self.wrappers.steps]
        return self.strides, self.at_start, self._index_codec.identity, wrappers

    @staticmethod
    def check_grid(grid: tuple[int, ...]) -> None:
        if 16 * math.prod(grid) > limits.INDEX_BYTES:
            raise MetadataError(
                f"the index of a shard of {math.prod(grid)} chunks is past the limit of "
                f"{limits.INDEX_BYTES >> 20} MiB"
            )

    def unwrap(self, data: Buffer) -> Buffer:
        try:
            return self.wrappers.decode(data) if self.wrappers else data
        except MemoryError:
            raise
        except Exception as error:
            raise DamagedShardError(error) from error

    def index_range(self, size: int) -> tuple[int, int]:
        if size < self.index_size:
            raise DamagedShardError(f"its {size} bytes cannot hold an index of {self.index_size}")
        return (0, self.index_size) if self.at_start else (size - self.index_size, size)

    def decode_indexes(self, indexes: Packed) -> Ints:
        """Indexes of several shards, as `(shard, cell, 2)`."""
        return self._as_rows(self._index_codec.decode, indexes).reshape(-1, self.count, 2)

    def decode_index(self, data: Buffer) -> Ints:
        """The index of one shard, which may be a view of `data`."""
        return self._as_rows(self._index_codec.decode_one, data)

    @staticmethod
    def _as_rows(decode: Callable[[Any], Any], data: Packed | Buffer) -> Ints:
        try:
            return np.ascontiguousarray(decode(data), np.uint64).view(np.int64).reshape(-1, 2)
        except DamagedChunkError as error:
            raise DamagedShardError(f"its index is unreadable: {error}") from error

    def encode_indexes(self, indexes: Ints) -> list[memoryview]:
        stack = indexes.view(np.uint64).reshape(-1, *self._index_codec.shape)
        data, size = memoryview(b"".join(self._index_codec.encode(stack)[0])), self.index_size
        return [data[at : at + size] for at in range(0, len(data), size)]

    def check(self, rows: Ints, size: int | Ints) -> None:
        """Each chunk must be absent, or lie within the shard's data and have a plausible size."""
        first = self.index_size if self.at_start else 0
        end = size - self.index_size + first
        if isinstance(end, int) and len(rows) <= FEW_ROWS:  # plain integers are quicker
            for offset, length in rows.tolist():
                is_inside = first <= offset <= end - length and 0 <= length <= self._longest
                if not (is_inside or offset == length == -1):
                    break
            else:
                return
        elif isinstance(end, int) and not first and rows.view(np.uint64).max() <= end:
            offsets, lengths = rows.T  # none is absent, so the extremes tell
            if (offsets - (end - lengths)).max() <= 0 and lengths.max() <= self._longest:
                return
        offsets, lengths = rows.T
        wrong = (offsets < first) | (lengths < 0) | (lengths > end - offsets)
        wrong = (wrong | (lengths > self._longest)) & ((offsets & lengths) != -1)  # not absent
        if wrong.any():
            offset, length = rows[np.argmax(wrong)].view(np.uint64).tolist()
            inside = first <= offset <= int(np.max(size)) - self.index_size + first - length
            where = "to far more than a chunk can need" if inside else "outside its data"
            raise DamagedShardError(f"its index points {where}: {length} bytes at offset {offset}")


class ShardBuilder:
    """Builds the indexes of `count` shards. Cell numbers run on from one shard to the next."""

    def __init__(self, sharding: Sharding, count: int = 1) -> None:
        self._sharding, self._rows = sharding, np.full((count * sharding.count, 2), -1)
        self._offset = 0

    def add(self, chunks: Encoded) -> None:
        """Chunks must be added in the order in which they are stored, shard after shard."""
        self._rows[chunks.cells, 0] = self._offset + chunks.lengths.cumsum() - chunks.lengths
        self._rows[chunks.cells, 1] = chunks.lengths
        self._offset += int(chunks.lengths.sum())

    def finish(self) -> list[memoryview]:
        """The encoded index of each shard."""
        indexes = self._rows.reshape(-1, self._sharding.count, 2)
        sizes = np.maximum(indexes[..., 1], 0).sum(axis=1, keepdims=True)
        lead = self._sharding.index_size if self._sharding.at_start else 0
        indexes[..., 0] += (indexes[..., 0] >= 0) * (lead + sizes - sizes.cumsum(axis=0))
        return self._sharding.encode_indexes(indexes)


def assemble(
    sharding: Sharding | None, batches: Sequence[Encoded], count: int = 1, empty_too: bool = False
) -> list[list[Buffer] | None]:
    """The buffers of `count` whole objects; None for one without chunks, unless `empty_too`."""
    bodies = [[buffer for batch in batches for buffer in batch.buffers]]
    filled = [any(len(batch.cells) for batch in batches)]
    if count > 1:
        (cells, _, lengths), data = batches[0], memoryview(b"".join(bodies[0]))
        firsts = (cells // (sharding.count if sharding else 1)).searchsorted(np.arange(count + 1))
        edges = np.concatenate([[0], lengths.cumsum()])[firsts].tolist()
        bodies = [[data[start:stop]] for start, stop in itertools.pairwise(edges)]
        filled = (np.diff(firsts) > 0).tolist()
    if sharding and (empty_too or any(filled)):
        builder = ShardBuilder(sharding, count)
        for batch in batches:
            builder.add(batch)
        for body, index in zip(bodies, builder.finish()):
            body.insert(0 if sharding.at_start else len(body), index)
            if sharding.wrappers:
                body[:] = [sharding.wrappers.encode(b"".join(body))]
    return [body if kept or empty_too else None for body, kept in zip(bodies, filled)]


@functools.lru_cache(8)
def cells_in_order(grid: tuple[int, ...], strides: tuple[int, ...], order: WriteOrder) -> Ints:
    """Every cell of a shard, in the order of writing."""
    positions = np.indices(grid, sparse=True)
    cells = sum((p * stride for p, stride in zip(positions, strides)), np.zeros(grid, np.int64))
    if order != "morton" or sum(length > 1 for length in grid) < 2:
        return np.ravel(cells, "F" if order == "colexicographic" else "C")
    codes, shift = np.zeros(grid, np.int64), 0
    for bit in range((max(grid) - 1).bit_length()):
        for position, length in zip(positions, grid):
            if length > 1 << bit:  # a bit that is always 0 would change no order
                codes |= (position >> bit & 1) << shift
                shift += 1
    return np.ravel(cells)[codes.ravel().argsort()]
