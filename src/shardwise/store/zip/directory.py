"""A zip file's central directory, which lists its members."""

import contextlib
import io
import posixpath
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from shardwise.format.documents import METADATA_NAMES
from shardwise.store.contract import Entry, ObjectInfo

HEADER = 30  # bytes of a member's own header, before its name and its extra field
_UTF8_FLAG = 0x800


@dataclass(slots=True)
class Member:
    header: int
    """The offset of its local header."""
    packed: int
    """Its compressed size."""
    size: int
    method: int
    crc: int
    is_encrypted: bool
    start: int | None = None
    """The offset of its data, once known. The directory does not give the local header's length."""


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
    """Making one raises `zipfile.BadZipFile` or `EarlierBytesError`, and may take seconds."""

    def __init__(self, tail: bytes, info: ObjectInfo) -> None:
        self.info, members = info, dict[str, Member]()
        with zipfile.ZipFile(_Tail(tail, info.size or 0)) as archive:
            listed, end = archive.infolist(), archive.start_dir
        headers = sorted(it.header_offset for it in listed)
        ends = dict(zip(headers, [*headers[1:], end]))
        for it in listed:  # of two with one name, the later counts
            encoding = "utf-8" if it.flag_bits & _UTF8_FLAG else "cp437"
            spelled = it.orig_filename.encode(encoding)
            fields = it.compress_size, it.file_size, it.compress_type, it.CRC
            member = Member(it.header_offset, *fields, bool(it.flag_bits & 1))
            start = member.header + HEADER + len(spelled)
            if start + member.packed == ends[member.header]:  # no room for an extra field
                member.start = start
            if name := _key(spelled):
                members[name] = member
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

    def entries(self, path: str, recursive: bool) -> Iterator[Entry]:
        """List a folder. The keys begin with `path`, whether or not it names the top folder."""
        for key in self._folders.get(self._inner(path), ()):
            spelled = posixpath.join(path, posixpath.basename(key))
            if member := self._members.get(key):
                yield Entry(spelled, member.size)
            if key in self._folders:
                yield from self.entries(spelled, True) if recursive else [Entry(f"{spelled}/", 0)]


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
