"""A folder as one zip file, laid out as OME's RFC-9 asks, and streamed to any store.

`zipfile` would put each checksum after its member, as it cannot seek in a stream. Some readers
refuse that for stored members, and the others need one more request to find them.
"""

import contextlib
import json
import posixpath
import struct
import time
from collections.abc import AsyncGenerator

from isal.isal_zlib import crc32

from shardwise.concurrency.tasks import ahead
from shardwise.conversion.survey import is_leftover
from shardwise.engine.inventory import vanished
from shardwise.format.documents import METADATA_NAMES
from shardwise.nodes.claim import MARKER
from shardwise.storage.base import Storage
from shardwise.storage.streams import COPY_MEMORY
from shardwise.store.contract import Buffer, Entry

HELD = 2 << 20  # a larger member is read twice: for its checksum, and then to be sent
AHEAD = 8  # members
# Sizes and offsets from here on are in a ZIP64 field. See PKWARE's APPNOTE.TXT, sections 4.3, 4.5.
WIDE = _IN_ZIP64 = 0xFFFFFFFF
_VERSION, _UNIX, _UTF8, _READABLE_FILE = 45, 3 << 8, 0x800, 0o100644 << 16


async def pack(folder: Storage, file: Storage, ome_version: object) -> None:
    """Stores a folder as the zip `file`, which appears whole or not at all."""

    def rank(entry: Entry) -> tuple[bool, int, str]:
        is_metadata = posixpath.basename(entry.key) in METADATA_NAMES
        return not is_metadata, entry.key.count("/") * is_metadata, entry.key

    listed = [it async for it in folder.list() if it.key != MARKER and not is_leftover(it.key)]
    about = {"version": ome_version, "zipFile": {"centralDirectory": {"jsonFirst": True}}}
    comment = json.dumps({"ome": about}).encode() if ome_version else b""
    body = _Zip(folder, sorted(listed, key=rank), comment)
    folder, name = file.as_object()
    await folder.put_stream(name, body)


class _Zip:
    """The body of a write, which a retry can iterate again."""

    memory = 2 * COPY_MEMORY

    def __init__(self, folder: Storage, entries: list[Entry], comment: bytes) -> None:
        self._folder = folder
        self._entries = entries
        self._comment = comment
        self.size_hint = sum(size + 2 * len(key.encode()) + 128 for key, size in entries)
        year, month, day, hour, minute, second, *_ = time.localtime()
        self._time = hour << 11 | minute << 5 | second // 2
        self._date = max(year - 1980, 0) << 9 | month << 5 | day

    async def __aiter__(self) -> AsyncGenerator[Buffer, None]:
        at = 0
        directory = bytearray()
        async with contextlib.aclosing(ahead(self._read, self._entries, lambda: AHEAD)) as members:
            async for entry, crc, buffered in members:
                header, record = self._headers(entry, crc, at)
                at += len(header) + entry.size
                directory += record
                yield header + b"".join(buffered)
                if entry.size > HELD:
                    async for piece in (await self._folder.read(entry.key)).stream():
                        yield piece
        yield directory + self._end(at, len(directory))

    async def _read(self, entry: Entry) -> tuple[Entry, int, list[Buffer]]:
        """A member's checksum, and if it is small, its bytes."""
        crc = size = 0
        buffered = []
        async for piece in (await self._folder.read(entry.key)).stream():
            crc = crc32(piece, crc)
            size += len(piece)
            if entry.size <= HELD:
                buffered.append(piece)
        if size != entry.size:
            raise vanished(self._folder.locate(entry.key))
        return entry, crc, buffered

    def _headers(self, entry: Entry, crc: int, at: int) -> tuple[bytes, bytes]:
        """A member's local header, and its record in the central directory."""
        name = entry.key.encode()
        sizes = [entry.size] * 2

        def fields(numbers: list[int]) -> tuple[bytes, bytes]:
            wide = [number for number in numbers if number >= WIDE]
            extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
            fixed = _VERSION, _UTF8, 0, self._time, self._date, crc, *map(_narrow, sizes)
            return struct.pack("<5H3I2H", *fixed, len(name), len(extra)), name + extra

        shared, rest = fields([*sizes, at])
        record = struct.pack("<4sH", b"PK\1\2", _UNIX | _VERSION) + shared
        record += struct.pack("<3H2I", 0, 0, 0, _READABLE_FILE, _narrow(at)) + rest
        return b"".join([b"PK\3\4", *fields(sizes)]), record

    def _end(self, start: int, size: int) -> bytes:
        """The end records: ZIP64's, however small the file is, and then the classic one."""
        counts = [len(self._entries)] * 2
        wide = b"PK\6\6", 44, _UNIX | _VERSION, _VERSION, 0, 0, *counts, size, start
        old = *(min(n, 0xFFFF) for n in counts), _narrow(size), _narrow(start), len(self._comment)
        return (
            struct.pack("<4sQ2H2I4Q", *wide)
            + struct.pack("<4sIQI", b"PK\6\7", 0, start + size, 1)
            + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, *old)
            + self._comment
        )


def _narrow(number: int) -> int:
    return number if number < WIDE else _IN_ZIP64
