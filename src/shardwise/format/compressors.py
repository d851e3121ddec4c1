"""Compressors and checksums. None of them inflates its input past the limit it is given."""

import bz2
import contextlib
import lzma
import struct
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import deflate
import google_crc32c
import numpy as np
import zstandard
from isal import igzip_lib, isal_zlib
from numcodecs import LZ4, blosc

from shardwise.errors import MetadataError
from shardwise.format import limits
from shardwise.format.documents import Document, expect

Buffer: TypeAlias = bytes | bytearray | memoryview
Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]

BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_per_thread = threading.local()  # a zstd context is slow to make, and not thread-safe


class CodecStep(ABC):
    """A link in a codec chain, from flat bytes to flat bytes."""

    exact = False
    """Whether `encoded_size` is the size, rather than a bound."""

    @property
    def identity(self) -> object:
        """Equal for steps that read each other's output, whatever their levels."""
        return type(self)

    def encoded_size(self, size: int) -> int:
        return size + size // 16 + 1024

    @abstractmethod
    def encode(self, data: Buffer) -> Buffer: ...

    @abstractmethod
    def decode(self, data: Buffer, limit: int) -> Buffer:
        """Decode to at most `limit` bytes. Damaged data may raise an exception of any type."""


def check_inflated(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"it decodes to more than {limit} bytes")


@contextlib.contextmanager
def unsuited(name: str) -> Iterator[None]:
    """Turn a library's errors into `MetadataError`: many check their settings only on use."""
    try:
        yield
    except (MemoryError, MetadataError):
        raise
    except Exception as error:
        raise MetadataError(f"codec {name} cannot work as it is set: {error!s:.200}") from error


def _level(options: Document, name: str, default: int, lowest: int, highest: int) -> int:
    level = default if options.get(name) is None else expect(options[name], int, name)
    if not lowest <= level <= highest:
        raise MetadataError(f"{name} must be from {lowest} to {highest}, not {level}")
    return level


class Zstd(CodecStep):
    def __init__(self, options: Document) -> None:
        self._settings = _level(options, "level", 0, -131072, 22), bool(options.get("checksum"))

    def _compressor(self) -> zstandard.ZstdCompressor:
        contexts: dict[Any, zstandard.ZstdCompressor] = _per_thread.__dict__
        if self._settings not in contexts:
            level, checksum = self._settings
            contexts[self._settings] = zstandard.ZstdCompressor(level, write_checksum=checksum)
        return contexts[self._settings]

    def encode_many(self, chunks: Sequence[Buffer]) -> list[Buffer]:
        """In one call, so that threads need the GIL once for all of them."""
        if "multi_compress_to_buffer" not in zstandard.backend_features:  # as in conda's build
            return [*map(self.encode, chunks)]
        frames: Any = self._compressor().multi_compress_to_buffer([*chunks])
        return [memoryview(frames[at]) for at in range(len(frames))]

    def encode(self, data: Buffer) -> Buffer:
        frame = self._compressor().compress(data)
        # The library shortens its result but keeps the room for the worst case. A copy frees it.
        return bytes(memoryview(frame)) if 4 * len(frame) < 3 * len(data) else frame

    @staticmethod
    def _decompressor() -> zstandard.ZstdDecompressor:
        if not hasattr(_per_thread, "decompressor"):
            _per_thread.decompressor = zstandard.ZstdDecompressor()
        return _per_thread.decompressor  # type: ignore[no-any-return]

    def decode(self, data: Buffer, limit: int) -> Buffer:
        if (declared := zstandard.get_frame_parameters(data).content_size) == limit:
            try:
                return self._decompressor().decompress(data, allow_extra_data=False)
            except zstandard.ZstdError:
                pass  # more frames may follow, such as a table for seeking
        if not _ends_with_a_frame(data):
            raise ValueError("the zstd stream is cut short, or followed by other bytes")
        reader = self._decompressor().stream_reader(data, read_across_frames=True)
        # Each read allocates all that it asks for, and the limit on strings is far above most.
        pieces, size, at_once = [], 0, min(limit + 1, max(declared, 1 << 17), 1 << 22)
        while piece := reader.read(at_once):
            pieces.append(piece)
            check_inflated(size := size + len(piece), limit)
        return b"".join(pieces)

    def decode_into(self, frames: list[memoryview], joined: Buffer, target: memoryview) -> bool:
        """Decode equal chunks in one call. False if they need `decode`, or are damaged."""
        try:
            # Else a short chunk and a long one could make up for each other.
            if set(map(zstandard.frame_content_size, frames)) != {len(target) // len(frames)}:
                return False
            if not _ends_with_a_frame(frames[-1]):  # after any other, the next frame would fail
                return False
            reader = self._decompressor().stream_reader(joined, read_across_frames=True)
            return reader.readinto(target) == len(target) and not reader.read(1)
        except zstandard.ZstdError:
            return False


def _ends_with_a_frame(data: Buffer) -> bool:
    """Whether the last frame is complete (RFC 8878), which zstd's stream reader does not check."""
    view, at = memoryview(data), 0
    while at + 8 <= len(view):
        magic, length = struct.unpack_from("<II", view, at)
        if magic >> 4 == 0x184D2A5:  # a frame to skip
            at += 8 + length
            continue
        if magic != zstandard.MAGIC_NUMBER:
            return False
        checksum, last = view[at + 4] & 4, 0  # the flag's value is also the checksum's size
        at += zstandard.frame_header_size(view[at:])
        while not last:
            if at + 3 > len(view):
                return False
            header = int.from_bytes(view[at : at + 3], "little")
            last, repeated = header & 1, header & 6 == 2
            at += 3 + (1 if repeated else header >> 3)
        at += checksum
    return at == len(view)


def _inflate(make: Callable[[], Any], data: Buffer, limit: int) -> Buffer:
    """Decode one or more streams in a row, as gzip, bz2 and xz allow, then any padding."""
    pieces, size = list[bytes](), 0
    while len(pieces) <= 64 + size // 4096:  # each stream costs a copy of all that follows it
        stream = make()
        pieces.append(stream.decompress(data, limit + 1 - size))
        check_inflated(size := size + len(pieces[-1]), limit)
        if not stream.eof:
            raise ValueError("the compressed stream is cut short")
        if not (data := stream.unused_data.lstrip(b"\0")):
            return b"".join(pieces)
    raise ValueError("it is a long row of tiny compressed streams")


class Deflate(CodecStep):
    def __init__(self, options: Document, window: int) -> None:
        self._level, self._window = _level(options, "level", 1, -1, 9), window

    @property
    def identity(self) -> object:
        return Deflate, self._window

    def encode(self, data: Buffer) -> Buffer:
        # ISA-L is several times quicker, but stops at level 3.
        library = isal_zlib if 1 <= self._level <= 3 else zlib
        return library.compress(data, self._level, self._window)  # type: ignore[no-any-return]

    def decode(self, data: Buffer, limit: int) -> Buffer:
        if self._window > 15 and data[-4:] == (limit % 2**32).to_bytes(4, "little"):
            # libdeflate is the quickest, but takes one stream and ignores whatever follows it.
            with contextlib.suppress(deflate.DeflateError):
                whole: bytearray = deflate.gzip_decompress(data, limit)
                trailer = struct.pack("<II", deflate.crc32(whole), len(whole) % 2**32)
                if bytes(data).find(trailer) == len(data) - len(trailer):
                    return whole
        if limit <= 2048:  # ISA-L takes longer to set up
            return _inflate(lambda: zlib.decompressobj(self._window), data, limit)
        # This reader makes its output in one piece, where `decompressobj` keeps doubling it.
        container = igzip_lib.DECOMP_GZIP if self._window > 15 else igzip_lib.DECOMP_ZLIB
        return _inflate(lambda: igzip_lib.IgzipDecompressor(container), data, limit)


class Bz2(CodecStep):
    def __init__(self, options: Document) -> None:
        self._level = _level(options, "level", 1, 1, 9)

    def encode(self, data: Buffer) -> Buffer:
        return bz2.compress(data, self._level)

    def decode(self, data: Buffer, limit: int) -> Buffer:
        return _inflate(bz2.BZ2Decompressor, data, limit)


class Lzma(CodecStep):
    def __init__(self, options: Document) -> None:
        self._format = _level(options, "format", lzma.FORMAT_XZ, 0, 3)
        self._preset, self._filters = options.get("preset"), options.get("filters")
        for settings in expect(self._filters or [], list, "lzma's filters"):
            _level(expect(settings, dict, "a filter"), "dict_size", 0, 0, limits.LZMA_BYTES)

    @property
    def identity(self) -> object:
        return Lzma, self._format, self._filters if self._format == lzma.FORMAT_RAW else None

    def encode(self, data: Buffer) -> Buffer:
        with unsuited("lzma"):
            return lzma.compress(data, self._format, preset=self._preset, filters=self._filters)

    def decode(self, data: Buffer, limit: int) -> Buffer:
        raw = self._format == lzma.FORMAT_RAW
        memory, filters = (None, self._filters) if raw else (limits.LZMA_BYTES + (1 << 20), None)
        return _inflate(lambda: lzma.LZMADecompressor(self._format, memory, filters), data, limit)


class Lz4(CodecStep):
    def __init__(self, options: Document) -> None:
        self._codec = LZ4(_level(options, "acceleration", 1, 0, 65537))

    def encode(self, data: Buffer) -> Buffer:
        with unsuited("lz4"):  # it takes at most 2 GiB
            return self._codec.encode(data)  # type: ignore[no-any-return]

    def decode(self, data: Buffer, limit: int) -> Buffer:
        check_inflated(int.from_bytes(data[:4], "little"), limit)
        return self._codec.decode(data)  # type: ignore[no-any-return]


class Blosc(CodecStep):
    def __init__(self, options: Document, itemsize: int) -> None:
        name = expect(options.get("cname", "lz4"), str, "cname")
        if name not in blosc.list_compressors():
            raise MetadataError(f"blosc has no compressor {name!r:.80}")
        typesize = _level(options, "typesize", itemsize, 0, 2**31 - 1) or 1
        self._settings = (
            name.encode(),
            _level(options, "clevel", 5, 0, 9),
            BLOSC_SHUFFLES.index(blosc_shuffle(options.get("shuffle", 1), typesize)),
            _level(options, "blocksize", 0, 0, 2**31 - 1),
            typesize,
        )

    def encode(self, data: Buffer) -> Buffer:
        try:
            return blosc.compress(data, *self._settings)  # type: ignore[no-any-return]
        except (RuntimeError, OverflowError) as error:
            raise MetadataError(f"blosc cannot compress {len(data)} bytes: {error}") from error

    def decode(self, data: Buffer, limit: int) -> Buffer:
        # The library trusts the header's lengths. Some writers leave bytes after the frame.
        if len(data) < 16 or struct.unpack_from("<I", data, 12)[0] > len(data):
            raise ValueError("the blosc frame is cut short")
        check_inflated(struct.unpack_from("<I", data, 4)[0], limit)
        return blosc.decompress(data)  # type: ignore[no-any-return]


def blosc_shuffle(shuffle: object, typesize: int) -> str:
    """The v3 name of a shuffle mode. In v2 it is a number, and -1 chooses by type size."""
    if shuffle == -1:
        return "bitshuffle" if typesize == 1 else "shuffle"
    for number, name in enumerate(BLOSC_SHUFFLES):
        if shuffle in (number, name):
            return name
    raise MetadataError(f"blosc has no shuffle mode {shuffle!r:.80}")


class Crc32c(CodecStep):
    exact = True

    def encoded_size(self, size: int) -> int:
        return size + 4

    @staticmethod
    def _checksum(data: Buffer) -> bytes:
        # The library takes bytes and arrays, but no memoryview.
        block = bytes(data) if len(data) < 8192 else np.frombuffer(data, np.uint8)
        return int(google_crc32c.value(block)).to_bytes(4, "little")

    def encode(self, data: Buffer) -> Buffer:
        return b"".join((data, self._checksum(data)))

    def decode(self, data: Buffer, limit: int) -> Buffer:
        body = memoryview(data)[:-4]
        if self._checksum(body) != data[-4:]:
            raise ValueError("its crc32c checksum does not match")
        return body

    @staticmethod
    def encode_rows(rows: Bytes) -> Bytes:
        """As `encode`, for each row."""
        checksums = np.array(_checksums(rows), "<u4").view(np.uint8)
        return np.concatenate([rows, checksums.reshape(-1, 4)], axis=1)

    @staticmethod
    def are_sound(rows: Bytes) -> bool:
        """Whether `decode` would take each row."""
        return {*_checksums(rows)} == {0x48674BC7}  # that of any bytes which end in their own


def _checksums(rows: Bytes) -> list[int]:
    return [*map(google_crc32c.value, rows.view((np.void, rows.shape[1])).ravel().tolist())]
