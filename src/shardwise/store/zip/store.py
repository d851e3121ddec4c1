"""A store in which one key, if it is a zip file, is a folder of its members."""

import contextlib
import dataclasses
import functools
import struct
import zipfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.cache import Cache
from shardwise.concurrency.coalescing import Coalescer
from shardwise.concurrency.tasks import each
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
from shardwise.plan.ranges import Span, merge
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
    Versioned,
    is_settled,
)
from shardwise.store.features import DeclaringStore, Features, features_of
from shardwise.store.remote import changed, empty_reply, missing
from shardwise.store.sharing import ClientRef
from shardwise.store.zip.directory import Directory, EarlierBytesError, digest
from shardwise.store.zip.inflating import IN_MEMORY, Inflated
from shardwise.store.zip.member import Member

TAIL = 128 << 10  # holds the end record behind the longest comment, and a small list too
LARGEST_DIRECTORY = 512 << 20  # bytes; about five million members
CHECKED_WHOLE = 128 << 10  # bytes; up to here, a member's first read fetches all of it
_HEADER_GAP = 16 << 10  # bytes between two headers that cost less than a request
_KEPT_MEMBERS = 32
_PIECE = 256 << 10
_OTHER_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "Zstandard", 95: "XZ", 98: "PPMd"}


class _Archive:
    """What a process knows of one zip file."""

    def __init__(self) -> None:
        self.directory: Directory | None = None
        self.inflated = Cache[Inflated](_KEPT_MEMBERS * IN_MEMORY)
        self.fetches = Coalescer[Any]()


class ZipStore(DeclaringStore):
    """The members of a zip file.

    If `key` turns out to be a folder, all calls go to `inner`. Runs on the runtime's loop.
    """

    def __init__(self, inner: Store, key: str, is_zip: bool | None = None) -> None:
        self._inner, self._key, self._is_zip, self._name = inner, key, is_zip, inner.locate(key)
        self.url, self.writable = inner.url, inner.writable and not is_zip
        self._is_local = features_of(inner).blocking is not None
        self._ref = ClientRef(_Archive, (features_of(inner).identity, key))

    def __reduce__(self) -> tuple[Any, ...]:
        return ZipStore, (self._inner, self._key, self._is_zip), {"writable": self.writable}

    @property
    def endpoint(self) -> str:
        return self._inner.endpoint

    def locate(self, key: str) -> str:
        return self._inner.locate(key)

    @property
    def is_zipped(self) -> bool:
        """Whether it, or a store around it, has turned out to be a zip file and not a folder."""
        return bool(self._is_zip) or (isinstance(self._inner, ZipStore) and self._inner.is_zipped)

    def outside(self, key: str) -> Store:
        """The store in which `key` names the zip file itself, and not a folder of its members."""
        return self._inner if key == self._key else self

    def features(self) -> Features:
        inner = features_of(self._inner)
        container = inner.container or (self._inner, self._key)
        return dataclasses.replace(
            inner, blocking=None, disk=None, direct=None, container=container
        )

    async def _directory(self, key: str, afresh: bool = False) -> Directory | None:
        """Returns the directory of the zip that a key lies in, if any. `afresh` revalidates it."""
        if self._is_zip is False or not f"{key}/".startswith(f"{self._key}/"):
            return None
        archive = self._ref.get()
        if afresh or archive.directory is None:
            await archive.fetches.get(
                None, self._renew_directory, fresh=afresh and bool(archive.directory)
            )
        if archive.directory is None and self._is_zip:
            raise StoreError(f"{self._name}: the zip file is not there, or is no longer to be had")
        self._is_zip = archive.directory is not None
        return archive.directory

    async def _renew_directory(self) -> None:
        archive = self._ref.get()
        try:
            if not (archive.directory and await self._is_current(archive.directory)):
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

    async def _is_current(self, directory: Directory) -> bool:
        if directory.info.version:
            return directory.info == await self._inner.head(self._key)
        tail, info = await self._tail(directory.length)
        return (info, digest(tail)) == (directory.info, directory.version)

    async def _tail(self, length: int) -> tuple[bytes, ObjectInfo]:
        read = functools.partial(self._inner.read, self._key)
        if features_of(self._inner).suffix_ranges:
            reply = await read(-length)
        else:
            reply = await suffixes.read_tail(self._name, read, length)
        tail, (size, version) = bytes(await reply.read()), reply.info
        return tail, ObjectInfo(reply.start + len(tail) if size is None else size, version)

    async def _load(self) -> Directory:
        tail, info = await self._tail(TAIL)
        size = info.size or 0
        while True:
            try:
                return await runtime.current().work(Directory, self._name, tail, info)
            except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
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
            with self._retried_if_changed():
                tail = bytes(await (await self._range(info, start, size - len(tail))).read()) + tail

    @contextlib.contextmanager
    def _retried_if_changed(self) -> Iterator[None]:
        try:
            yield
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

    async def _listed_range(self, directory: Directory, start: int, stop: int) -> Reply:
        """As `_range`. Without a version, only the directory can show that the file is the same."""
        with contextlib.ExitStack() as unless_proven:
            reply = await self._range(directory.info, start, stop)
            unless_proven.callback(reply.close)
            if not directory.info.version:
                await self._confirm(directory)
            unless_proven.pop_all()
        return reply

    async def _confirm(self, directory: Directory) -> None:
        if await self._directory(self._key, afresh=True) is not directory:
            raise changed(self._name)

    async def _check_headers(self, directory: Directory, members: Iterable[Member]) -> None:
        """Raises unless the members' own headers agree with the directory. Each is read once."""
        new = sorted((it for it in members if it.start is None), key=lambda it: it.header)
        if not new:
            return
        if new[0].header < 0 or new[-1].name_end > (directory.info.size or 0):
            raise CorruptDataError(f"{self._name}: lists a member that lies outside it")

        async def check(span: Span) -> None:
            reply = await self._listed_range(directory, span.start, span.stop)
            data = memoryview(await reply.read())
            for member in new[span.ranges]:
                member.check_header(data[member.header - span.start :])

        starts, stops = np.array([(it.header, it.name_end) for it in new]).T
        await each(check, merge(starts, stops, _HEADER_GAP, _PIECE))

    async def _missing(self, key: str, directory: Directory, pinned: bool) -> StoreError:
        """The error for an absent member. Raises if its name in the directory is damaged."""
        with self._retried_if_changed():
            await self._check_headers(directory, directory.lookalikes(self._path(key)))
        return missing(self.locate(key), pinned)

    def _path(self, key: str) -> str:
        return key[len(self._key) + 1 :]

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        kept, path = self._ref.get().directory, self._path(key)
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
        raise await self._missing(key, directory, version is not None)

    async def _read_member(
        self, key: str, directory: Directory, member: Member, start: int, stop: int | None
    ) -> Reply:
        name, info, archive = self.locate(key), _info(directory, member), self._ref.get()
        _check_readable(name, member)
        if self._is_local or directory.has_repeats:  # a damaged name may hide a later entry
            await self._check_headers(directory, directory.lookalikes(self._path(key)))
        start, stop, _ = slice(start, stop).indices(member.size)
        place = directory.version, member.header
        kept = archive.inflated.get(place)
        if kept or stop <= start:  # no range is fetched that would show a replaced zip file
            await self._confirm(directory)
            await self._check_headers(directory, [member])
            if stop <= start:
                return empty_reply(name, info, start, None)
        if member.method == zipfile.ZIP_STORED:
            return await self._read_packed(directory, member, start, stop)
        packed = None if kept else await self._read_packed(directory, member, 0, member.packed)

        async def inflate() -> Inflated:
            if not (found := kept or archive.inflated.get(place)):
                assert packed
                found = await Inflated(member).fill(packed)
                if stop - start < member.size:  # others will want the rest
                    archive.inflated.put(place, found, IN_MEMORY)
            return found

        shared = functools.partial(archive.fetches.get, place, inflate)
        return _InflatedReply(packed, shared, info, start, stop)

    async def _read_packed(
        self, directory: Directory, member: Member, start: int, stop: int
    ) -> Reply:
        """A range of a member's bytes as they lie in the zip file."""
        is_cheap_to_check = member.packed <= CHECKED_WHOLE and not member.is_sound
        first, last = (0, member.packed) if is_cheap_to_check else (start, stop)
        if first:
            await self._check_headers(directory, [member])
        if member.start is None:  # its header comes in the same request
            first, last = member.header, member.latest_start + last
        else:
            first, last = member.start + first, member.start + last
        reply = await self._listed_range(directory, first, last)
        return _PackedReply(reply, first, member, _info(directory, member), start, stop)

    async def head(self, key: str) -> ObjectInfo:
        if (directory := await self._directory(key, afresh=True)) is None or key == self._key:
            return await self._inner.head(key)
        if (member := directory.member(self._path(key))) is None:
            raise await self._missing(key, directory, False)
        return _info(directory, member)

    async def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        if (directory := await self._directory(prefix, afresh=True)) is None:
            async with contextlib.aclosing(self._inner.list(prefix, recursive=recursive)) as listed:  # type: ignore[type-var]
                async for entry in listed:
                    yield entry
            return
        if recursive:  # callers take what is not listed for absent, and never ask for it
            with self._retried_if_changed():
                await self._ref.get().fetches.get(directory, lambda: self._check_all(directory))
        version = directory.version if is_settled(directory.version) else None
        for path, size in directory.entries(self._path(prefix).strip("/"), recursive):
            yield Versioned(f"{self._key}/{path}", size, version)

    async def _check_all(self, directory: Directory) -> None:
        await self._check_headers(directory, directory.unchecked)
        directory.unchecked = []

    async def _check_outside(self, key: str) -> None:
        if await self._directory(key):
            raise ReadOnlyError(
                f"{self._name}: a zip file can only be read; `convert` unpacks one, and makes one"
            )

    async def write(
        self, key: str, body: Body, *, if_absent: bool = False, version: str | None = None
    ) -> str | None:
        await self._check_outside(key)
        return await self._inner.write(key, body, if_absent=if_absent, version=version)

    async def delete(self, key: str) -> None:
        await self._check_outside(key)
        await self._inner.delete(key)


def _check_readable(name: str, member: Member) -> None:
    if member.is_encrypted:
        how = "encrypted"
    elif member.method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        how = f"packed with {_OTHER_METHODS.get(member.method, 'a codec')} (method {member.method})"
    else:
        return
    raise UnreadableObjectError(
        f"{name}: is {how}, and only stored and deflated members are read; unpack the zip file, "
        "as with 7-Zip, and open the folder"
    )


def _info(directory: Directory, member: Member) -> ObjectInfo:
    """A member's size and version. The version has no quotes, so it can go into an ETag."""
    return ObjectInfo(member.size, f"{directory.version}-{member.header}")


class _PackedReply(Reply):
    """A member's bytes `start:stop`, out of a reply that begins at `at` in the zip file.

    The member's header and its other bytes are checked on the way, as far as the reply has them.
    """

    def __init__(
        self, reply: Reply, at: int, member: Member, info: ObjectInfo, start: int, stop: int
    ) -> None:
        self._reply, self._at, self._member, self._held = reply, at, member, b""
        self.info, self.start, self._stop = info, start, stop

    async def stream(self) -> AsyncIterator[Buffer]:
        with contextlib.closing(self):
            async for piece in self._reply.stream():
                if wanted := self._take(piece):
                    yield wanted

    async def read(self) -> Buffer:
        return self._take(await self._reply.read())

    def _take(self, piece: Buffer) -> Buffer:
        member, view = self._member, memoryview(self._held + piece if self._held else piece)
        if self._at == member.header:
            self._held = bytes(view) if len(view) < member.name_end - member.header else b""
            if self._held or not view:
                return b""
            member.check_header(view)
        assert member.start is not None
        at, self._at = self._at - member.start, self._at + len(view)
        if member.method == zipfile.ZIP_STORED:
            member.note(max(at, 0), view[max(-at, 0) : max(member.size - at, 0)])
        return view[max(self.start - at, 0) : max(self._stop - at, 0)]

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
