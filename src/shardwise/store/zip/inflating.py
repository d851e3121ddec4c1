"""Deflated members. They can only be read from their start, so the last few are kept unpacked."""

import tempfile
import threading
import weakref
import zlib

from shardwise.concurrency import runtime
from shardwise.store.contract import Buffer, Reply
from shardwise.store.zip.member import Member

IN_MEMORY = 1 << 20  # bytes of a member; a larger one goes to a temporary file
_AT_ONCE = 1 << 20


class Inflated:
    def __init__(self, member: Member) -> None:
        self._member, self._lock = member, threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._stream, self._crc = zlib.decompressobj(-zlib.MAX_WBITS), 0

    async def fill(self, packed: Reply) -> "Inflated":
        try:
            async for piece in packed.stream():
                if self._member.size <= IN_MEMORY:
                    self._add(piece)
                else:
                    await runtime.current().work(self._add, piece)
            if (self._file.tell(), self._crc) != (self._member.size, self._member.crc):
                raise zlib.error("its size or its checksum is not the one that is listed")
        except zlib.error as error:
            raise self._member.damaged(error) from None
        return self

    def _add(self, piece: Buffer) -> None:
        while True:
            room = self._member.size - self._file.tell()
            if len(data := self._stream.decompress(piece, min(room + 1, _AT_ONCE))) > room:
                raise zlib.error(f"it inflates to more than {self._member.size} bytes")
            if not data:
                return
            self._file.write(data)
            self._crc, piece = zlib.crc32(data, self._crc), self._stream.unconsumed_tail

    def read(self, start: int, stop: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(stop - start)
