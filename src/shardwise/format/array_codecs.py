"""Compressors that take values rather than bytes: pcodec, zfp and image formats."""

import math
import struct
import zlib
from abc import abstractmethod
from typing import Any

import numpy as np

from shardwise.errors import MetadataError
from shardwise.format.compressors import Buffer, CodecStep, check_inflated, unsuited
from shardwise.format.documents import Document
from shardwise.format.dtypes import Array, DType
from shardwise.format.extras import library
from shardwise.format.filters import flat_bytes
from shardwise.format.layout import Shape

_ZFP_PADDINGS, _JPEG_PADDINGS = (b"\0", b"\xff"), (b"\0", b"\xaa")


class ArrayCodec(CodecStep):
    """Compresses a chunk as an array of that `shape` and `dtype`."""

    _codec: Any
    """The library's codec, which has the interface of numcodecs."""

    def __init__(self, name: str, options: Document, shape: Shape, dtype: DType) -> None:
        if dtype.kind not in "biufMm" or not dtype.isnative:
            raise MetadataError(f"codec {name} cannot work on {dtype}")
        self._name, self._options, self._shape = name, options, shape
        self._dtype = np.dtype(np.int64) if dtype.kind in "Mm" else dtype
        with unsuited(name):
            self._codec = self._kind().from_config(dict(options))

    @abstractmethod
    def _kind(self) -> Any: ...

    @abstractmethod
    def _decode(self, data: Buffer, limit: int) -> Array: ...

    @property
    def identity(self) -> object:
        return self._codec.get_config()

    def encoded_size(self, size: int) -> int:
        # These codecs pad a chunk to whole blocks, of up to 16 values along an axis.
        padded = math.prod(-(-side // 16) * 16 if side > 4 else 4 for side in self._shape[-4:])
        return 2 * max(size, padded * self._dtype.itemsize) + 4096

    def encode(self, data: Buffer) -> Buffer:
        values = np.frombuffer(data, self._dtype)
        if values.size == math.prod(self._shape):  # unless a filter has changed that
            values = values.reshape(self._shape or 1)
        with unsuited(self._name):
            return bytes(self._codec.encode(values))

    def decode(self, data: Buffer, limit: int) -> Buffer:
        if (values := self._decode(data, limit)).dtype != self._dtype:
            raise ValueError(f"it holds {values.dtype}, not {self._dtype}")
        return flat_bytes(values)


class Pcodec(ArrayCodec):
    def _kind(self) -> Any:
        self._library = library("pcodec", "codecs", "codec pcodec").standalone
        return library("numcodecs.pcodec", "codecs", "codec pcodec").PCodec

    def _decode(self, data: Buffer, limit: int) -> Array:
        values = np.empty(limit // self._dtype.itemsize, self._dtype)
        progress = self._library.simple_decompress_into(bytes(data), values)
        check_inflated(limit + (not progress.finished), limit)
        return values[: progress.n_processed]


class Zfp(ArrayCodec):
    def _kind(self) -> Any:
        self._library = library("zfpy", "codecs", "codec zfpy")
        return library("numcodecs.zfpy", "codecs", "codec zfpy").ZFPY

    def _decode(self, data: Buffer, limit: int) -> Array:
        header, other = (self._library.header(bytes(data[:32]) + pad * 32) for pad in _ZFP_PADDINGS)
        sides = [header[axis] for axis in ("nx", "ny", "nz", "nw") if header[axis]]
        check_inflated(math.prod(sides) * np.dtype(header["type"]).itemsize, limit)
        blocks = math.prod(-(-side // 4) for side in sides)
        if header != other or blocks * header["config"]["expert"]["minbits"] > 8 * len(data):
            raise ValueError("the zfp stream is cut short")

        def decoded(padding: bytes) -> Array:
            """The library reads on past the end of a stream that is cut short, so give it room."""
            padded = bytes(data) + padding * (17 * blocks * 4 ** len(sides) + 1024)
            return self._library.decompress_numpy(padded)  # type: ignore[no-any-return]

        return _same_with_any_padding("zfp", *map(decoded, _ZFP_PADDINGS))


def _same_with_any_padding(name: str, values: Array, others: Array) -> Array:
    """For streams without an end mark. One that is cut short takes its last bits from padding."""
    if not np.array_equal(np.frombuffer(values, np.uint8), np.frombuffer(others, np.uint8)):
        raise ValueError(f"the {name} stream is cut short")
    return values


class Image(ArrayCodec):
    def _kind(self) -> Any:
        codecs = library("imagecodecs.numcodecs", "images", f"codec {self._name}")
        return getattr(codecs, self._name.removeprefix("imagecodecs_").capitalize())

    def _decode(self, data: Buffer, limit: int) -> Array:
        data = bytes(data)
        if self._name == "imagecodecs_jpeg":  # libjpeg makes up the pixels that a stream lacks
            if self._options.get("header"):  # then the end mark is not stored either
                padded = (data + padding * 64 for padding in _JPEG_PADDINGS)
                both = (self._codec.decode(it, bytearray(limit)) for it in padded)
                return _same_with_any_padding("JPEG", *both)
            if not data.rstrip(b"\0").endswith(b"\xff\xd9"):
                raise ValueError("the JPEG stream is cut short")
        # OpenJPEG checks the size of the output only after decoding, so read the SIZ marker first.
        if self._name == "imagecodecs_jpeg2k" and (at := data.find(b"\xff\x4f\xff\x51")) >= 0:
            right, bottom, left, top, *_, bands = struct.unpack_from(">8IH", data, at + 8)
            check_inflated((right - left) * (bottom - top) * bands, limit)
        return self._codec.decode(data, bytearray(limit))  # type: ignore[no-any-return]


class Png(Image):
    """imagecodecs 2026.3, the last for Python 3.11, frees its output twice when libpng fails."""

    def _decode(self, data: Buffer, limit: int) -> Array:
        data, at, kind = bytes(data), len(b"\x89PNG\r\n\x1a\n"), b""
        while kind != b"IEND":
            length, kind = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8]
            body, at = data[at + 4 : at + 8 + length], at + 12 + length
            if data[at - 4 : at] != zlib.crc32(body).to_bytes(4):
                raise ValueError("the PNG stream is cut short, or fails its checksum")
        check_inflated(math.prod(struct.unpack_from(">II", data, 16)), limit)  # its pixels
        check_inflated((values := self._codec.decode(data)).nbytes, limit)
        return values  # type: ignore[no-any-return]


ARRAY_CODECS: dict[str, type[ArrayCodec]] = {
    "pcodec": Pcodec,
    "zfpy": Zfp,
    "imagecodecs_png": Png,
    **{f"imagecodecs_{name}": Image for name in ("jpeg", "jpeg2k", "jpegxl", "lerc", "webp")},
}
