"""A store in which one key, if it is a zip file, is a folder of its members."""

import contextlib
import dataclasses
import functools
import struct
import zipfile
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from isal.isal_zlib import crc32

from shardwise.concurrency import runtime
from shardwise.concurrency.cache import Cache
from shardwise.concurrency.sharing import SharedFetches
from shardwise.errors import (
    AccessDeniedError,
    ConflictError,
    CorruptDataError,
    NotFoundError,
    ReadOnlyError,
    StoreError,
    TransientError,
)
from shardwise.format.documents import NODE_NAMES
from shardwise.store import suffixes
from shardwise.store.contract import (
    Body,
    Buffer,
    Entry,
    ExplainedDenialError,
    ObjectInfo,
    Reply,
    Store,
    UnreadableObjectError,
)
from shardwise.store.features import DeclaringStore, Features, features_of
from shardwise.store.remote import changed, empty_reply, missing
from shardwise.store.sharing import Claim
from shardwise.store.zip.directory import HEADER, Directory, EarlierBytesError, Member
from shardwise.store.zip.inflating import IN_MEMORY, Inflated

TAIL = 128 << 10  # holds the end record behind the longest comment, and a small list too
LARGEST_DIRECTORY = 512 << 20  # bytes; about five million members
_KEPT_MEMBERS = 32
_PIECE = 256 << 10


class _Archive:
    """What a process knows of one zip file."""

    def __init__(self) -> None:
        self.directory: Directory | None = None
        self.inflated = Cache[Inflated](_KEPT_MEMBERS * IN_MEMORY)
        self.fetches = SharedFetches[Any]()


class ZipStore(DeclaringStore):
    """If `key` turns out to be a folder, all calls go to `inner`. Runs on the runtime's loop."""

    def __init__(self, inner: Store, key: str, is_zip: bool | None = None) -> None:
        self._inner, self._key, self._is_zip, self._name = inner, key, is_zip, inner.locate(key)
        self.url, self.writable = inner.url, inner.writable and not is_zip
        self._claim = Claim(_Archive, (features_of(inner).identity, key))

    def __reduce__(self) -> tuple[Any, ...]:
        return ZipStore, (self._inner, self._key, self._is_zip), {"writable": self.writable}

    @property
    def endpoint(self) -> str:
        return self._inner.endpoint

    def locate(self, key: str) -> str:
        return self._inner.locate(key)

    def outside(self, key: str) -> Store:
        """The store in which `key` names the zip file itself, and not a folder of its members."""
        return self._inner if key == self._key else self

    def features(self) -> Features:
        inner = features_of(self._inner)
        container = inner.container or (self._inner, self._key)
        return dataclasses.replace(inner, blocking=None, disk=None, container=container)

    async def _directory(self, key: str, afresh: bool = False) -> Directory | None:
        """None unless the key lies in a zip file. `afresh` revalidates a cached directory."""
        if self._is_zip is False or not f"{key}/".startswith(f"{self._key}/"):
            return None
        archive = self._claim.get()
        if afresh or archive.directory is None:
            await archive.fetches.get(None, self._look, fresh=afresh and bool(archive.directory))
        if archive.directory is None and self._is_zip:
            raise StoreError(f"{self._name}: the zip file has gone, or is no longer to be had")
        self._is_zip = archive.directory is not None
        return archive.directory

    async def _look(self) -> None:
        archive = self._claim.get()
        try:
            if not archive.directory or archive.directory.info != await self._inner.head(self._key):
                archive.directory = await self._load()
        except (TransientError, ExplainedDenialError):
            raise
        except (NotFoundError, AccessDeniedError):
            archive.directory = None
        except (CorruptDataError, StoreError):  # as a web host answers for a folder
            archive.directory = None
            if not await self._holds_a_node():
                raise

    async def _holds_a_node(self) -> bool:
        for name in NODE_NAMES:
            with contextlib.suppress(StoreError):
                return bool(await self._inner.head(f"{self._key}/{name}"))
        return False

    async def _load(self) -> Directory:
        read = functools.partial(self._inner.read, self._key)
        if features_of(self._inner).suffix_ranges:
            reply = await read(-TAIL)
        else:
            reply = await suffixes.read_tail(self._name, read, TAIL)
        tail, info = bytes(await reply.read()), reply.info
        if (size := info.size) is None:
            info = info._replace(size=(size := reply.start + len(tail)))
        while True:
            try:
                return await runtime.current().work(Directory, tail, info)
            except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
                raise CorruptDataError(
                    f"{self._name}: is no zip file, or one that is unfinished or damaged: {error}"
                ) from None
            except EarlierBytesError as earlier:
                start = earlier.start
            if size - start > LARGEST_DIRECTORY:
                raise StoreError(
                    f"{self._name}: its list of members is past the limit of "
                    f"{LARGEST_DIRECTORY >> 20} MiB"
                )
            try:
                tail = bytes(await (await self._range(info, start, size - len(tail))).read()) + tail
            except ConflictError:
                raise TransientError(f"{self._name}: changed while it was being read") from None

    async def _range(self, info: ObjectInfo, start: int, stop: int) -> Reply:
        """A range of the zip file. Raises `ConflictError` if it no longer matches `info`."""
        if not 0 <= start <= stop <= (info.size or 0):
            raise CorruptDataError(f"{self._name}: lists a member that lies outside it")
        reply = await self._inner.read(self._key, start, stop, version=info.version)
        if reply.info.size not in (info.size, None):
            reply.close()
            raise changed(self._name)
        return reply

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        kept, path = self._claim.get().directory, key[len(self._key) + 1 :]
        if (directory := await self._directory(key)) is None or not path:
            return await self._inner.read(key, start, stop, version=version)
        # A cached directory may be stale, so a miss or a conflict gets a second attempt.
        for is_current in directory is not kept, True:
            member = directory.member(path)
            with contextlib.suppress(ConflictError):
                if member and version in (None, _info(directory, member).version):
                    return await self._read_member(key, directory, member, start, stop)
            if not is_current or member:
                directory = await self._directory(key, afresh=True) or directory
        if member and version is None:
            raise TransientError(f"{self._name}: changed while it was being read")
        raise missing(self.locate(key), version is not None)

    async def _read_member(
        self, key: str, directory: Directory, member: Member, start: int, stop: int | None
    ) -> Reply:
        name, info, archive = self.locate(key), _info(directory, member), self._claim.get()
        if member.is_encrypted or member.method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            how = "encrypted" if member.is_encrypted else f"packed by method {member.method}"
            raise UnreadableObjectError(
                f"{name}: is {how}, and only stored and deflated members are read"
            )
        start, stop, _ = slice(start, stop).indices(member.size)
        place = directory.info, member.header
        kept = archive.inflated.get(place)
        if kept or stop <= start:  # no range is fetched that would show a replaced zip file
            if await self._directory(key, afresh=True) is not directory:
                raise changed(name)
            if stop <= start:
                return empty_reply(name, info, start, None)
        if member.start is None:
            reply = await self._range(directory.info, member.header, member.header + HEADER)
            header = await reply.read()
            if header[:4] != b"PK\3\4":
                raise CorruptDataError(f"{name}: damaged member of a zip: it has no header")
            member.start = member.header + HEADER + sum(struct.unpack_from("<HH", header, 26))
        at = member.start
        if member.method == zipfile.ZIP_STORED:
            if member.packed != member.size:
                raise CorruptDataError(f"{name}: damaged member of a zip: it has two sizes")
            reply = await self._range(directory.info, at + start, at + stop)
            whole = (name, member.crc) if stop - start == member.size else None
            return _StoredReply(reply, info, start, whole)
        packed = None if kept else await self._range(directory.info, at, at + member.packed)

        async def inflate() -> Inflated:
            if not (found := kept or archive.inflated.get(place)):
                assert packed
                found = await Inflated(name, member).fill(packed)
                if stop - start < member.size:  # others will want the rest
                    archive.inflated.put(place, found, IN_MEMORY)
            return found

        shared = functools.partial(archive.fetches.get, place, inflate)
        return _InflatedReply(packed, shared, info, start, stop)

    async def head(self, key: str) -> ObjectInfo:
        if (directory := await self._directory(key, afresh=True)) is None or key == self._key:
            return await self._inner.head(key)
        if (member := directory.member(key[len(self._key) + 1 :])) is None:
            raise missing(self.locate(key), False)
        return _info(directory, member)

    async def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        if (directory := await self._directory(prefix, afresh=True)) is None:
            async with contextlib.aclosing(self._inner.list(prefix, recursive=recursive)) as listed:  # type: ignore[type-var]
                async for entry in listed:
                    yield entry
            return
        for path, size in directory.entries(prefix[len(self._key) :].strip("/"), recursive):
            yield Entry(f"{self._key}/{path}", size)

    async def _check_outside(self, key: str) -> None:
        if await self._directory(key):
            raise ReadOnlyError(f"{self._name}: a zip file can only be read")

    async def write(
        self, key: str, body: Body, *, if_absent: bool = False, version: str | None = None
    ) -> str | None:
        await self._check_outside(key)
        return await self._inner.write(key, body, if_absent=if_absent, version=version)

    async def delete(self, key: str) -> None:
        await self._check_outside(key)
        await self._inner.delete(key)


def _info(directory: Directory, member: Member) -> ObjectInfo:
    """A member's size and version. The version has no quotes, so it can go into an ETag."""
    version = directory.info.version
    return ObjectInfo(member.size, version and "-".join((version.strip('"'), str(member.header))))


class _StoredReply(Reply):
    """`whole` is the name and the checksum of a member that is read from end to end."""

    def __init__(
        self, reply: Reply, info: ObjectInfo, start: int, whole: tuple[str, int] | None
    ) -> None:
        self._reply, self.info, self.start, self._whole = reply, info, start, whole

    async def stream(self) -> AsyncIterator[Buffer]:
        crc = 0
        with contextlib.closing(self):
            async for piece in self._reply.stream():
                crc = crc32(piece, crc) if self._whole else 0
                yield piece
        self._check(crc)

    async def read(self) -> Buffer:
        data = await self._reply.read()
        self._check(crc32(data) if self._whole else 0)
        return data

    def _check(self, crc: int) -> None:
        if self._whole and crc != self._whole[1]:
            raise CorruptDataError(f"{self._whole[0]}: damaged member of a zip: wrong checksum")

    def close(self) -> None:
        self._reply.close()


class _InflatedReply(Reply):
    def __init__(
        self,
        packed: Reply | None,
        inflate: Callable[[], Awaitable[Inflated]],
        info: ObjectInfo,
        start: int,
        stop: int,
    ) -> None:
        self._packed, self._inflate = packed, inflate
        self.info, self.start, self._stop = info, start, stop

    async def stream(self) -> AsyncIterator[Buffer]:
        with contextlib.closing(self):
            inflated = await self._inflate()
        for at in range(self.start, self._stop, _PIECE):
            yield inflated.read(at, min(at + _PIECE, self._stop))

    def close(self) -> None:
        if self._packed:
            self._packed.close()
