"""Steps that rearrange or requantize values, and the allow-list of numcodecs' own."""

import numcodecs
import numpy as np
from numcodecs.compat import ensure_ndarray

from shardwise.errors import MetadataError
from shardwise.format import dtypes
from shardwise.format.compressors import Buffer, CodecStep, unsuited
from shardwise.format.documents import Document, expect
from shardwise.format.dtypes import Array, DType

# Nothing else of numcodecs is ever built from metadata: its `pickle` codec runs code.
VALUE_FILTERS = ("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize")
CHECKSUMS = ("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3")


def flat_bytes(array: Array) -> memoryview:
    """An array's bytes in C order; copied only if it is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class Rearrange(CodecStep):
    """Changes the order of axes or of bytes."""

    exact = True

    def __init__(self, shape: tuple[int, ...], axes: tuple[int, ...], dtype: DType, stored: DType):
        self._shape, self._axes, self._dtype, self._stored = shape, axes, dtype, stored

    @property
    def identity(self) -> object:
        return self._axes, self._stored

    def encoded_size(self, size: int) -> int:
        return size

    def encode(self, data: Buffer) -> Buffer:
        values = np.frombuffer(data, self._dtype).reshape(self._shape)
        return flat_bytes(values.transpose(self._axes).astype(self._stored, order="C"))

    def decode(self, data: Buffer, limit: int) -> Buffer:
        values = np.frombuffer(data, self._stored).reshape([self._shape[a] for a in self._axes])
        stored = values.transpose(np.argsort(self._axes).tolist())
        return flat_bytes(stored.astype(self._dtype, order="C"))


def _check_type(name: str, text: object) -> None:
    """Numbers and times only: bytes must never be taken for object pointers."""
    with unsuited(name):
        if not isinstance(text, str) or dtypes.from_v2(np.dtype(text).str).kind in "SUV":
            raise MetadataError(f"codec {name} cannot work on {text!r:.80}")


class Numcodec(CodecStep):
    """A filter or checksum of numcodecs, which turns values of `dtype` into those of `encoded`."""

    exact = True

    def __init__(self, name: str, options: Document, dtype: DType) -> None:
        self._name, self._dtype, self.encoded = name, dtype, dtype
        if name in ("delta", "fixedscaleoffset", "quantize"):
            options = {"dtype": dtype.str} | options
        elif name == "astype":
            options = {"decode_dtype": dtype.str} | options
        for field in ("dtype", "astype", "decode_dtype", "encode_dtype"):
            if options.get(field) is not None:
                _check_type(name, options[field])
        with unsuited(name):
            self._codec = numcodecs.get_codec(options | {"id": name})
        if name == "packbits":
            self.encoded = np.dtype(np.uint8)
        elif name == "astype":
            self._dtype, self.encoded = self._codec.decode_dtype, self._codec.encode_dtype
        elif hasattr(self._codec, "astype"):
            self._dtype, self.encoded = self._codec.dtype, self._codec.astype

    @property
    def identity(self) -> object:
        return self._codec.get_config()

    def encoded_size(self, size: int) -> int:
        if self._name in CHECKSUMS:
            return size + 4
        if self._name == "packbits":
            return 1 + -(-size // 8)
        return size // self._dtype.itemsize * self.encoded.itemsize

    def encode(self, data: Buffer) -> Buffer:
        with unsuited(self._name):
            return flat_bytes(ensure_ndarray(self._codec.encode(np.frombuffer(data, self._dtype))))

    def decode(self, data: Buffer, limit: int) -> Buffer:
        if len(data) > self.encoded_size(limit) or (self._name in CHECKSUMS and len(data) <= 4):
            raise ValueError(f"{len(data)} bytes is the wrong size for {self._name}")
        return flat_bytes(ensure_ndarray(self._codec.decode(np.frombuffer(data, self.encoded))))


class Shuffle(Numcodec):
    """HDF5 leaves bytes that fill no whole element, such as a checksum, unshuffled at the end.

    Such chunks are read but never written, as other readers of Zarr refuse them.
    """

    def __init__(self, options: Document, itemsize: int) -> None:
        size = expect(options.get("elementsize", 4), int, "elementsize")
        size = size or itemsize  # netCDF means the type's own size by 0
        super().__init__("shuffle", options | {"elementsize": size}, np.dtype(np.uint8))
        self._size = max(size, 1)

    def decode(self, data: Buffer, limit: int) -> Buffer:
        view = memoryview(data)
        if not (rest := len(view) % self._size):
            return super().decode(data, limit)
        return b"".join((super().decode(view[:-rest], limit), view[-rest:]))
