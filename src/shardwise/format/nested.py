"""A shard as one step of a chain: inside another shard, or after a filter that changes values."""

import numpy as np

from shardwise.format.chunk import ChunkCodec, Packed
from shardwise.format.compressors import Buffer, CodecStep
from shardwise.format.dtypes import Array
from shardwise.format.filters import flat_bytes
from shardwise.format.shard import Encoded, Sharding, assemble


class NestedShard(CodecStep):
    def __init__(self, sharding: Sharding, codec: ChunkCodec, fill: Array) -> None:
        self._sharding, self._codec, self._fill = sharding, codec, fill
        rank = len(codec.shape)
        self._split = [n for pair in zip(sharding.grid, codec.shape) for n in pair]
        self._by_chunk = [*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)]

    @property
    def identity(self) -> object:
        return self._sharding.identity, self._codec.identity

    def encoded_size(self, size: int) -> int:
        return self._sharding.largest

    def encode(self, data: Buffer) -> Buffer:
        values = np.frombuffer(data, self._fill.dtype).reshape(self._split)
        stack = values.transpose(self._by_chunk).reshape(-1, *self._codec.shape)
        chunks = Encoded(np.arange(len(stack)), *self._codec.encode(stack))
        return b"".join(assemble(self._sharding, [chunks])[0] or ())

    def decode(self, data: Buffer, limit: int) -> Buffer:
        start, stop = self._sharding.index_range(len(data))
        index = self._sharding.decode_index(data[start:stop])
        self._sharding.check(index, len(data))
        stack = np.full((len(index), *self._codec.shape), self._fill)
        if (present := index[:, 0] >= 0).any():
            offsets, lengths = index[present].T
            stack[present] = self._codec.decode(Packed(data, offsets, offsets + lengths))
        by_chunk = stack.reshape(self._sharding.grid + self._codec.shape)
        return flat_bytes(by_chunk.transpose(np.argsort(self._by_chunk)))
