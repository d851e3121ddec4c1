"""Steps that work on the bits of each value: `bitround`, `packbits`, and spare bits.

https://github.com/zarr-developers/zarr-extensions/tree/main/codecs
"""

import math
import re

import numpy as np

from shardwise.errors import MetadataError
from shardwise.format import dtypes
from shardwise.format.compressors import Buffer, CodecStep
from shardwise.format.documents import Document, expect
from shardwise.format.dtypes import Array, DType
from shardwise.format.filters import flat_bytes

_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
_PACKED_AT_ONCE = 1 << 16  # values; a multiple of 8, so that they fill whole bytes
# The specification's text and its schema spell these differently.
_PADDING_PLACES = {"none": None, "first_byte": 0, "start_byte": 0, "last_byte": -1, "end_byte": -1}


def _component(dtype: DType) -> DType:
    """The type of the real part, if it is complex."""
    return np.empty(0, dtype).real.dtype


def _width(dtype: DType) -> int:
    """The bits that a value of a real type needs."""
    if dtypes.is_low_precision(dtype):
        return int(re.findall("[0-9]+", dtype.name)[0])
    return 1 if dtype.kind == "b" else 8 * dtype.itemsize


def _is_narrow(dtype: DType) -> bool:
    return dtype.itemsize == 1 and dtypes.is_low_precision(dtype) and _width(dtype) < 8


class ClearSpareBits(CodecStep):
    """Zarr says to ignore the upper bits of a narrow type's byte, which ml_dtypes does not."""

    exact = True

    def __init__(self, dtype: DType) -> None:
        self._mask = np.frombuffer(self._used_bits(dtype), np.uint8)

    @classmethod
    def is_needed(cls, dtype: DType) -> bool:
        return _is_narrow(dtype) or any(cls.is_needed(dtype[it].base) for it in dtype.names or ())

    @classmethod
    def _used_bits(cls, dtype: DType) -> bytes:
        if fields := [dtype[name] for name in dtype.names or ()]:
            return b"".join(cls._used_bits(it.base) * math.prod(it.shape) for it in fields)
        return bytes([2 ** _width(dtype) - 1]) if _is_narrow(dtype) else b"\xff" * dtype.itemsize

    def encoded_size(self, size: int) -> int:
        return size

    def encode(self, data: Buffer) -> Buffer:
        return data

    def decode(self, data: Buffer, limit: int) -> Buffer:
        return flat_bytes(np.frombuffer(data, np.uint8).reshape(-1, len(self._mask)) & self._mask)


class BitRound(CodecStep):
    """Rounds when writing, to the nearest and then to even. There is nothing to undo."""

    exact = True

    def __init__(self, options: Document, dtype: DType) -> None:
        self._keep, self._dtype = expect(options.get("keepbits"), int, "keepbits"), dtype

    def encoded_size(self, size: int) -> int:
        return size

    def encode(self, data: Buffer) -> Buffer:
        stored = _component(self._dtype)
        values = np.frombuffer(data, stored)
        values = values if stored.isnative else values.astype(stored.newbyteorder("="))
        if stored.name in _MANTISSA_BITS and self._keep >= 0:
            rounded = self._floats(values)
        elif stored.kind in "iuMm" and self._keep >= 1:
            rounded = self._integers(values)
        else:
            raise MetadataError(f"bitround cannot keep {self._keep} bits of {self._dtype}")
        return flat_bytes(rounded.view(values.dtype).astype(stored, copy=False))

    def _floats(self, values: Array) -> Array:
        bits = values.view(f"u{values.itemsize}")
        dropped = bits.dtype.type(2 ** max(_MANTISSA_BITS[values.dtype.name] - self._keep, 0) - 1)
        return np.where(np.isfinite(values), _rounded(bits, dropped), bits)

    def _integers(self, values: Array) -> Array:
        """Rounds the magnitude, and down where it would not fit otherwise."""
        bits, width = values.view(f"u{values.itemsize}"), 8 * values.itemsize
        is_signed = values.dtype.kind != "u"
        negative = (bits >> width - 1 == 1) & is_signed
        size = np.where(negative, -bits, bits)
        dropped = size >> min(self._keep, width)
        for shift in 1, 2, 4, 8, 16, 32:  # set every bit below the highest
            dropped |= dropped >> shift
        nearest, down = _rounded(size, dropped), size & ~dropped
        most = bits.dtype.type(2 ** (width - is_signed) - 1) + negative
        size = np.where((down <= nearest) & (nearest <= most), nearest, down)
        return np.where(negative, -size, size)

    def decode(self, data: Buffer, limit: int) -> Buffer:
        return data


def _rounded(bits: Array, dropped: Array | np.generic) -> Array:
    """Unsigned integers, rounded so that the low bits in the mask `dropped` are zero."""
    mask = np.asarray(dropped)
    is_odd = bits & mask + 1 != 0
    return (bits + (mask >> 1) + (is_odd & mask)) & ~mask  # type: ignore[no-any-return]


class PackBits(CodecStep):
    """The `packbits` of Zarr v3, which stores some bits of each value end to end, lowest first."""

    exact = True

    def __init__(self, options: Document, dtype: DType) -> None:
        if dtypes.kind_of(dtype) not in "biufc":
            raise MetadataError(f"codec packbits cannot work on {dtype}")
        self._dtype = _component(dtype)
        self._word, width = np.dtype(f"<u{self._dtype.itemsize}"), _width(self._dtype)
        first = options.get("first_bit", options.get("start_bit"))
        last = options.get("last_bit", options.get("end_bit"))
        self._first = 0 if first is None else expect(first, int, "first_bit")
        self._stop = width if last is None else expect(last, int, "last_bit") + 1
        padding = expect(options.get("padding_encoding") or "none", str, "padding_encoding")
        if not 0 <= self._first < self._stop <= width or padding not in _PADDING_PLACES:
            raise MetadataError(f"codec packbits cannot have {options!r:.200} for {dtype}")
        self._kept, self._padding_at = self._stop - self._first, _PADDING_PLACES[padding]

    @property
    def identity(self) -> object:
        return PackBits, self._first, self._stop, self._padding_at

    def encoded_size(self, size: int) -> int:
        return -(-self._bit_count(size) // 8) + (self._padding_at is not None)

    def _bit_count(self, size: int) -> int:
        return size // self._word.itemsize * self._kept

    def encode(self, data: Buffer) -> Buffer:
        words = np.frombuffer(data, self._word.newbyteorder("=")).astype(self._word, copy=False)
        words = words.clip(0, 1) if self._dtype.kind == "b" else words
        pieces = []
        for at in range(0, len(words), _PACKED_AT_ONCE):
            some = words[at : at + _PACKED_AT_ONCE, None].view(np.uint8)
            bits = np.unpackbits(some, 1, self._stop, "little")[:, self._first :]
            pieces.append(np.packbits(bits, bitorder="little").tobytes())
        if self._padding_at is not None:
            padding = bytes([-self._bit_count(len(data)) % 8])
            pieces.insert(len(pieces) if self._padding_at else 0, padding)
        return b"".join(pieces)

    def decode(self, data: Buffer, limit: int) -> Buffer:
        if len(data) != self.encoded_size(limit):
            raise ValueError(f"{len(data)} bytes is the wrong size for packbits")
        if self._padding_at is not None and data[self._padding_at] != -self._bit_count(limit) % 8:
            raise ValueError("packbits has the wrong number of padding bits")
        packed = np.frombuffer(data, np.uint8)[self._padding_at == 0 :]
        words = np.empty(limit // self._word.itemsize, self._word.newbyteorder("="))
        for at in range(0, len(words), _PACKED_AT_ONCE):
            count = min(_PACKED_AT_ONCE, len(words) - at)
            some = packed[at * self._kept // 8 :][: -(-count * self._kept // 8)]
            kept = np.unpackbits(some, None, count * self._kept, "little").reshape(count, -1)
            bits = np.zeros((count, 8 * self._word.itemsize), np.uint8)
            bits[:, self._first : self._stop] = kept
            if dtypes.kind_of(self._dtype) == "i":
                bits[:, self._stop :] = kept[:, -1:]
            words[at : at + count] = np.packbits(bits, bitorder="little").view(self._word)
        return flat_bytes(words)
