"""Compressors that take values rather than bytes: pcodec, zfp and image formats."""

import math
import struct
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
        return self._name, repr(self._options)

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
        header = self._library.header(bytes(data[:32]).ljust(32, b"\0"))
        sides = [header[axis] for axis in ("nx", "ny", "nz", "nw") if header[axis]]
        check_inflated(math.prod(sides) * np.dtype(header["type"]).itemsize, limit)
        blocks = math.prod(-(-side // 4) for side in sides)
        if blocks * header["config"]["expert"]["minbits"] > 8 * len(data):
            raise ValueError("the zfp stream is cut short")

        def decoded(padding: int) -> Array:
            """The library reads on past the end of a stream that is cut short, so give it room."""
            padded = np.full(len(data) + 17 * blocks * 4 ** len(sides) + 1024, padding, np.uint8)
            padded[: len(data)] = np.frombuffer(data, np.uint8)
            return self._library.decompress_numpy(padded)  # type: ignore[no-any-return]

        # A stream has no end mark. If it is cut short, its last values come from the padding: so
        # if the last one is zero, see whether other padding changes the result.
        values = decoded(0)
        if not values.flat[-1] and values.tobytes() != decoded(0xFF).tobytes():
            raise ValueError("the zfp stream is cut short")
        return values


class Image(ArrayCodec):
    def _kind(self) -> Any:
        codecs = library("imagecodecs.numcodecs", "images", f"codec {self._name}")
        return getattr(codecs, self._name.removeprefix("imagecodecs_").capitalize())

    def _decode(self, data: Buffer, limit: int) -> Array:
        data = bytes(data)
        # libjpeg makes up the pixels of a stream that is cut short.
        is_whole_jpeg = self._name == "imagecodecs_jpeg" and not self._options.get("header")
        if is_whole_jpeg and not data.rstrip(b"\0").endswith(b"\xff\xd9"):
            raise ValueError("the JPEG stream is cut short")
        # OpenJPEG checks the size of the output only after decoding, so read the SIZ marker first.
        if self._name == "imagecodecs_jpeg2k" and (at := data.find(b"\xff\x4f\xff\x51")) >= 0:
            right, bottom, left, top, *_, bands = struct.unpack_from(">8IH", data, at + 8)
            check_inflated((right - left) * (bottom - top) * bands, limit)
        return self._codec.decode(data, bytearray(limit))  # type: ignore[no-any-return]


ARRAY_CODECS: dict[str, type[ArrayCodec]] = {
    "pcodec": Pcodec,
    "zfpy": Zfp,
    **{f"imagecodecs_{name}": Image for name in ("jpeg", "jpeg2k", "jpegxl")},
}
