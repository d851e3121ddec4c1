"""A zip file's central directory, which lists its members."""

import contextlib
import hashlib
import io
import posixpath
import re
import struct
import zipfile
from collections import defaultdict
from collections.abc import Iterator

from shardwise.format.documents import METADATA_NAMES
from shardwise.store.contract import Buffer, Entry, ObjectInfo
from shardwise.store.zip.member import Member

_RECORD = struct.Struct(
    "<28x3H12x"
)  # of a member: the lengths of its name, extra field and comment
_LEAD = re.compile(rb"^(?:\.?[/\\])?")


class EarlierBytesError(Exception):
    """The directory begins at `start`, before the bytes that have been fetched."""

    def __init__(self, start: int) -> None:
        self.start = start


class _Tail(io.BytesIO):
    """A file of which only the end has been fetched."""

    def __init__(self, data: bytes, size: int) -> None:
        super().__init__(data)
        self._skipped, self._size, self._at = size - len(data), size, 0

    def seek(self, offset: int, whence: int = 0, /) -> int:
        if (at := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError("before the start of the file")
        self._at = at
        return at

    def tell(self) -> int:
        return self._at

    def read(self, size: int | None = -1, /) -> bytes:
        if self._at < self._skipped:
            raise EarlierBytesError(self._at)
        super().seek(self._at - self._skipped)
        self._at += len(data := super().read(size))
        return data


class Directory:
    """A zip file's list of members.

    Making one raises `zipfile.BadZipFile` or `EarlierBytesError`, and may take seconds.
    """

    def __init__(self, zip_name: str, tail: bytes, info: ObjectInfo) -> None:
        with zipfile.ZipFile(_Tail(tail, info.size or 0)) as archive:
            listed, start = archive.infolist(), archive.start_dir
        self.info, self.length = info, (info.size or 0) - start
        _check_count(own_bytes := memoryview(tail)[-self.length :], len(listed))
        self.version = info.version.strip('"') if info.version else digest(own_bytes)
        """The zip file's version or, if its store gives none, a digest of this directory."""
        headers = sorted(it.header_offset for it in listed)
        ends = dict(zip(headers, [*headers[1:], start]))
        self.unchecked = [Member(zip_name, it, ends[it.header_offset]) for it in listed]
        """All members, until all their headers have been checked."""
        members, self._by_bits = dict[str, Member](), dict[int, list[Member]]()
        self._styles = set[tuple[bytes, bytes]]()  # what names begin with, and their separator
        for member in self.unchecked:  # of two with one name, the later counts
            bits = int.from_bytes(spelled := member.spelled)
            self._by_bits.setdefault(bits, []).append(member)
            self._styles.add((_LEAD.findall(spelled)[0], b"\\" if b"\\" in spelled else b"/"))
            if name := _key(spelled):
                members[name] = member
        self.has_repeats = len(self._by_bits) < len(listed)
        self._top = _top_folder(members)
        self._members = {
            name.removeprefix(self._top): member
            for name, member in members.items()
            if name.startswith(self._top)
        }
        self._folders = defaultdict[str, dict[str, None]](dict)
        for key in self._members:
            while key and key not in (inside := self._folders[posixpath.dirname(key)]):
                inside[key], key = None, posixpath.dirname(key)

    def _inner(self, path: str) -> str:
        """The path below the top folder, which a user may name or leave out."""
        first = self._top.partition("/")[0]
        if first in self._folders or first in self._members:
            return path
        return f"{path}/".removeprefix(self._top).removesuffix("/")

    def member(self, path: str) -> Member | None:
        return self._members.get(self._inner(path))

    def lookalikes(self, path: str) -> Iterator[Member]:
        """The members that would be at this path, but for one flipped bit in their listed name."""
        name = (self._top + self._inner(path)).encode(errors="replace")
        for lead, separator in self._styles:
            bits = int.from_bytes(spelled := lead + name.replace(b"/", separator))
            for bit in range(8 * len(spelled)):
                yield from self._by_bits.get(bits ^ 1 << bit, ())

    def entries(self, path: str, recursive: bool) -> Iterator[Entry]:
        """List a folder. The keys begin with `path`, whether or not it names the top folder."""
        for key in self._folders.get(self._inner(path), ()):
            spelled = posixpath.join(path, posixpath.basename(key))
            if member := self._members.get(key):
                yield Entry(spelled, member.size)
            if key in self._folders:
                yield from self.entries(spelled, True) if recursive else [Entry(f"{spelled}/", 0)]


def digest(directory: Buffer) -> str:
    return hashlib.sha256(directory).hexdigest()[:32]


def _check_count(directory: memoryview, count: int) -> None:
    """Raises unless the end record follows that many records, and gives that count.

    `zipfile` checks neither, so a damaged length could hide members.
    """
    at = 0
    for _ in range(count):
        at += _RECORD.size + sum(_RECORD.unpack_from(directory, at))
    if bytes(directory[at : at + 4]) == b"PK\6\6":
        agrees = struct.unpack_from("<Q", directory, at + 32)[0] == count
    else:  # without ZIP64, a large count wraps or stops at the highest
        mark, stated = struct.unpack_from("<4s6xH", directory, at)
        agrees = mark == b"PK\5\6" and stated in (count & 0xFFFF, min(count, 0xFFFF))
    if not agrees:
        raise zipfile.BadZipFile("its list of members does not match its end record")


def _key(spelled: bytes) -> str | None:
    """A member's name as a key. None for a folder, a name with "..", and what macOS adds."""
    name = spelled.decode("cp437")
    with contextlib.suppress(UnicodeError):  # many makers write UTF-8 without saying so
        name = spelled.decode()
    parts = name.replace("\\", "/").split("/")
    if parts[-1] in ("", ".DS_Store") or "__MACOSX" in parts or ".." in parts:
        return None
    return "/".join(part for part in parts if part not in ("", "."))


def _top_folder(members: dict[str, Member]) -> str:
    """The folder that holds the whole hierarchy, with its slash. Empty if that is the root."""
    nodes = {folder for folder, name in map(posixpath.split, members) if name in METADATA_NAMES}
    top = min(nodes, key=len, default="")
    return f"{top}/" if top and all(f"{node}/".startswith(f"{top}/") for node in nodes) else ""
