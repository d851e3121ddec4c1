"""One member of a zip file, and the checks of its header and its checksum.

See PKWARE's APPNOTE.TXT, section 4.3.7.
"""

import array
import bisect
import struct
import zipfile

from isal.isal_zlib import crc32, crc32_combine

from shardwise.errors import CorruptDataError
from shardwise.store.contract import Buffer

_HEADER = struct.Struct("<4s4xH4x3I2H")
_LONGEST_EXTRA = 0xFFFF
_GIVEN_ELSEWHERE = 0, 0xFFFFFFFF  # after the data, or in a ZIP64 field
_ENCRYPTED_FLAG, _UTF8_FLAG = 1, 0x800


class Member:
    """A member as the directory lists it. `end` is the offset of whatever follows it."""

    def __init__(self, zip_name: str, listed: zipfile.ZipInfo, end: int) -> None:
        encoding = "utf-8" if listed.flag_bits & _UTF8_FLAG else "cp437"
        self._zip_name, self.spelled = zip_name, listed.orig_filename.encode(encoding)
        self.header, self._end = listed.header_offset, end
        self.packed, self.size, self.crc = listed.compress_size, listed.file_size, listed.CRC
        self.method = listed.compress_type
        self.is_encrypted = bool(listed.flag_bits & _ENCRYPTED_FLAG)
        self.start: int | None = None
        """The offset of its data, once its own header has been checked."""
        self.is_sound: bool | None = None
        """Whether its checksum is right, once all its bytes have gone through `note`."""
        self._unread: array.array[int] | None = None  # the starts and stops of ranges, in turn
        self._crc_so_far = 0

    @property
    def name_end(self) -> int:
        """The offset at which the name in its header ends."""
        return self.header + _HEADER.size + len(self.spelled)

    @property
    def latest_start(self) -> int:
        """A bound on `start`. The directory does not give the length of the header."""
        return self.name_end + min(max(self._end - self.packed - self.name_end, 0), _LONGEST_EXTRA)

    def damaged(self, why: object) -> CorruptDataError:
        name = self.spelled.decode(errors="replace")
        return CorruptDataError(f"{self._zip_name}/{name}: damaged member of a zip: {why}")

    def check_header(self, data: Buffer) -> None:
        """Compares the bytes from `header` on with the directory, and sets `start`."""
        mark, method, *numbers, name_length, extra_length = _HEADER.unpack_from(data)
        name = bytes(data[_HEADER.size : self.name_end - self.header])
        listed = self.crc, self.packed, self.size
        if not (
            (mark, method, name_length) == (b"PK\3\4", self.method, len(self.spelled))
            and name.replace(b"\\", b"/") == self.spelled.replace(b"\\", b"/")
            and all(own in (other, *_GIVEN_ELSEWHERE) for own, other in zip(numbers, listed))
            and self.name_end + extra_length + self.packed <= self._end
        ):
            raise self.damaged("its header does not match the list of members")
        if self.method == zipfile.ZIP_STORED and self.packed != self.size and not self.is_encrypted:
            raise self.damaged("it has two sizes")
        self.start = self.name_end + extra_length

    def note(self, start: int, data: memoryview) -> None:
        """Adds bytes of a stored member to its checksum. They may overlap, in any order."""
        if self.is_sound is None and len(data):
            stop = start + len(data)
            unread = self._unread = self._unread or array.array("q", [0, self.size])
            first, last = bisect.bisect_left(unread, start), bisect.bisect_right(unread, stop)
            before, after = [start] * (first % 2), [stop] * (last % 2)
            new = [*before, *unread[first:last], *after]
            for a, b in zip(new[::2], new[1::2]):
                # The CRC of the whole is the XOR of its parts' CRCs, each shifted to its place.
                part = crc32(data[a - start : b - start])
                self._crc_so_far ^= crc32_combine(part, 0, self.size - b)
            unread[first:last] = array.array("q", before + after)
            if not unread:
                self.is_sound, self._unread = self._crc_so_far == self.crc, None
        if self.is_sound is False:
            raise self.damaged("wrong checksum")
