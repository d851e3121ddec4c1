"""Encoding and decoding chunks with a codec chain, many at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numcodecs
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shardwise.errors import MetadataError
from shardwise.format import limits
from shardwise.format.bits import ClearSpareBits
from shardwise.format.compressors import Buffer, CodecStep, Crc32c, Zstd
from shardwise.format.dtypes import Array, DType
from shardwise.format.filters import flat_bytes

Ints: TypeAlias = NDArray[np.int64]

MANY = 4  # from this many chunks on, zstd compresses them in one call
TINY = 4096  # below this many bytes, a call costs more than the work on a chunk


class DamagedChunkError(Exception):
    """The chunk in `row` of a batch cannot be decoded. The caller knows its name."""

    def __init__(self, row: int, cause: object) -> None:
        super().__init__(str(cause))
        self.row = row


class Packed(NamedTuple):
    """Encoded chunks: the i-th is `data[starts[i]:stops[i]]`."""

    data: Buffer
    starts: Ints
    stops: Ints

    def pieces(self) -> list[memoryview]:
        view = memoryview(self.data)
        return [view[a:b] for a, b in zip(self.starts.tolist(), self.stops.tolist())]

    def joined(self) -> Buffer:
        """All chunks end to end, without a copy if they are already adjacent."""
        if (self.starts[1:] == self.stops[:-1]).all():
            return memoryview(self.data)[self.starts[0] : self.stops[-1]]
        return b"".join(self.pieces())


class CodecSteps:
    """Steps in a row, each of which knows the most that it may decode to."""

    def __init__(self, steps: Sequence[CodecStep], size: int) -> None:
        self.steps, sizes = steps, [size]
        for step in steps:
            sizes.append(step.encoded_size(sizes[-1]))
        self._undo = [(step.decode, limit) for step, limit in zip(steps, sizes)][::-1]
        self.encoded_size = sizes[-1]
        self.exact = all(step.exact for step in steps)

    def encode(self, data: Buffer) -> Buffer:
        for step in self.steps:
            data = step.encode(data)
        return data

    def decode(self, data: Buffer) -> Buffer:
        for decode, limit in self._undo:
            data = decode(data, limit)
        return data


class ChunkCodec:
    """For types of fixed size. A *stack* is an array of shape `(count, *shape)`.

    A chunk is stored with its axes in the order `axes`, as `stored`, then passed through `steps`.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        axes: tuple[int, ...],
        stored: DType,
        steps: Sequence[CodecStep],
    ) -> None:
        self.shape, self.stored = shape, stored
        self.nbytes = math.prod(shape) * stored.itemsize
        if self.nbytes > limits.CHUNK_BYTES:
            raise MetadataError(
                f"a chunk of {shape} is past the limit of {limits.CHUNK_BYTES >> 30} GiB"
            )
        if ClearSpareBits.is_needed(stored):
            steps = [ClearSpareBits(stored), *steps]
        self.chain = CodecSteps(steps, limits.TEXT_CHUNK_BYTES if stored.hasobject else self.nbytes)
        self._stored_shape = [shape[axis] for axis in axes]
        self._to_stored = (0, *(axis + 1 for axis in axes))
        self._from_stored = (0, *(axes.index(axis) + 1 for axis in range(len(axes))))
        self._zstd = steps[0] if len(steps) == 1 and isinstance(steps[0], Zstd) else None
        # As the indexes of small shards are. Many of them are checked, or made, in one go.
        self._is_tiny_with_checksum = [*map(type, steps)] == [Crc32c] and (
            self.nbytes <= TINY and not stored.hasobject
        )
        # `plain`: the steps decode to the bytes of a native, C-ordered array.
        # `raw`: there are no steps either, so the stored bytes are that array.
        self.plain = list(axes) == sorted(axes) and stored.isnative and not stored.hasobject
        self.raw = self.plain and not steps
        self.decodes_in_place = self.raw or (self.plain and self._zstd is not None)
        self.weight = max(self.nbytes, 256 if steps else 64)
        """What a chunk counts as in a batch. The bookkeeping of a tiny one outweighs its bytes."""

    @property
    def identity(self) -> object:
        """Equal for codecs that can read each other's chunks."""
        steps = [step.identity for step in self.chain.steps]
        return self.shape, self.stored, self._to_stored, steps

    def decode(self, chunks: Packed, into: Array | None = None) -> Array:
        """A stack, which may be read-only. `into` must be C-contiguous, and needs `plain`."""
        count = len(chunks.starts)
        data = self._decode_bytes(chunks, None if into is None else flat_bytes(into))
        stack = np.frombuffer(data, self.stored).reshape(count, *self._stored_shape)
        return stack if self.plain else stack.transpose(self._from_stored)

    def decode_one(self, piece: Buffer) -> Array:
        """One chunk, at less cost than a stack of one."""
        if not self.plain:
            return self.decode(Packed(piece, np.zeros(1, int), np.full(1, len(piece))))[0, ...]
        return np.ndarray(self.shape, self.stored, self._decode_one(0, piece))

    def view_rows(self, piece: Buffer) -> Array:
        """View part of a `raw` chunk: some consecutive rows along its first axis."""
        return np.frombuffer(piece, self.stored).reshape(-1, *self.shape[1:])

    def _decode_bytes(self, chunks: Packed, target: memoryview | None) -> Buffer:
        """The decoded chunks end to end. They are also put in `target`, if there is one."""
        size, count = self.nbytes, len(chunks.starts)
        if not self.chain.steps and (chunks.stops - chunks.starts == size).all():
            data = chunks.joined()
        elif count == 1 and (target is None or not self._zstd):
            data = self._decode_one(0, chunks.pieces()[0])
        elif size <= TINY and not self._zstd:  # one join is quicker than a copy for each
            data = self._checked_together(chunks) or b"".join(
                map(self._decode_one, range(count), chunks.pieces())
            )
        else:
            target = np.empty(count * size, np.uint8).data if target is None else target
            pieces = chunks.pieces()
            if not (self._zstd and self._zstd.decode_into(pieces, chunks.joined(), target)):
                for row, piece in enumerate(pieces):
                    target[row * size : (row + 1) * size] = self._decode_one(row, piece)
            return target
        if target is not None:
            np.frombuffer(target, np.uint8)[:] = np.frombuffer(data, np.uint8)  # frees the GIL
        return data

    def _checked_together(self, chunks: Packed) -> bytes | None:
        """None if they need `_decode_one`, which also names a damaged one."""
        length = self.nbytes + 4
        if not (self._is_tiny_with_checksum and (chunks.stops - chunks.starts == length).all()):
            return None
        rows = sliding_window_view(np.frombuffer(chunks.data, np.uint8), length)[chunks.starts]
        return rows[:, :-4].tobytes() if Crc32c.are_sound(rows) else None

    def _decode_one(self, row: int, piece: Buffer) -> Buffer:
        try:
            data = self.chain.decode(piece)
        except MemoryError:
            raise
        except Exception as error:  # each library has its own
            raise DamagedChunkError(row, error) from error
        if len(data) != self.nbytes and not self.stored.hasobject:
            raise DamagedChunkError(row, f"it decodes to {len(data)} bytes, not {self.nbytes}")
        return data

    def encode(self, stack: Array) -> tuple[list[Buffer], Ints]:
        """Buffers that hold the encoded chunks end to end, and the length of each chunk."""
        count, size = len(stack), self.nbytes
        if count > 1 and stack.strides[0] == 0:  # one chunk, repeated
            (piece,), _ = self.encode(stack[:1])
            repeats: list[Buffer] = (
                [bytes(piece) * count] if len(piece) <= TINY else [piece] * count
            )
            return repeats, np.full(count, len(piece))
        if not self.chain.steps and not self.stored.hasobject:
            return [self._stored_bytes(stack)], np.full(count, size)
        if self._is_tiny_with_checksum and count >= MANY:
            rows = np.frombuffer(self._stored_bytes(stack), np.uint8).reshape(count, size)
            return [flat_bytes(Crc32c.encode_rows(rows))], np.full(count, size + 4)
        if self._zstd and count >= MANY:
            pieces = self._zstd.encode_many(self._serialize(stack))
        else:
            pieces = [self.chain.encode(data) for data in self._serialize(stack)]
        lengths = np.fromiter(map(len, pieces), np.int64, count)
        return [b"".join(pieces)] if size <= TINY else pieces, lengths

    def _stored_bytes(self, stack: Array) -> memoryview:
        return flat_bytes(np.ascontiguousarray(stack.transpose(self._to_stored), self.stored))

    def _serialize(self, stack: Array) -> Sequence[Buffer]:
        data = self._stored_bytes(stack)
        return [data[at : at + self.nbytes] for at in range(0, len(data), self.nbytes)]


class TextCodec(ChunkCodec):
    """For strings and bytes of variable length."""

    def _serializer(self) -> Any:
        return numcodecs.VLenUTF8() if self.stored.kind == "T" else numcodecs.VLenBytes()

    def decode(self, chunks: Packed, into: Array | None = None) -> Array:
        stack = np.empty((len(chunks.starts), math.prod(self.shape)), self.stored)
        for row, piece in enumerate(chunks.pieces()):
            data = self._decode_one(row, piece)
            try:
                if (count := int.from_bytes(data[:4], "little")) != stack.shape[1]:
                    raise ValueError(f"it holds {count} strings, not {stack.shape[1]}")
                stack[row] = self._serializer().decode(data)
            except (ValueError, SystemError) as error:
                raise DamagedChunkError(row, error) from error
        return stack.reshape(len(stack), *self._stored_shape).transpose(self._from_stored)

    def _serialize(self, stack: Array) -> Sequence[Buffer]:
        rows = stack.transpose(self._to_stored).astype(object).reshape(len(stack), -1)
        pieces = [bytes(self._serializer().encode(row)) for row in rows]
        if max(map(len, pieces)) > limits.TEXT_CHUNK_BYTES:
            raise MetadataError("a chunk of strings is past the limit of 1 GiB")
        return pieces
