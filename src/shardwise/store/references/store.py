"""A store whose objects are held inline, or are ranges of other files. Runs on the loop."""

import contextlib
import dataclasses
import functools
import hashlib
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar, cast

from shardwise.concurrency.coalescing import Coalescer
from shardwise.concurrency.tasks import each
from shardwise.errors import (
    AccessDeniedError,
    CorruptDataError,
    NotFoundError,
    ReadOnlyError,
    StoreError,
    TransientError,
)
from shardwise.store.contract import (
    Body,
    Buffer,
    Entry,
    ExplainedDenialError,
    ObjectInfo,
    Reply,
    Store,
    Versioned,
    as_folder,
    is_settled,
)
from shardwise.store.features import DeclaringStore, Features, features_of
from shardwise.store.references.grants import HOW_TO_GRANT, Grants, Target, Targets
from shardwise.store.remote import HeldReply, changed, missing
from shardwise.store.sharing import ClientRef

T = TypeVar("T")

KEPT_TARGETS = 4096


class Span(NamedTuple):
    url: str
    offset: int = 0
    length: int | None = None
    """None for the whole file."""


Reference: TypeAlias = bytes | Span


class View(DeclaringStore):
    """The read-only hierarchy that is described at `key` in the store `home`."""

    writable = False

    def __init__(self, home: Store, key: str, grants: Grants) -> None:
        self._home, self._key, self._grants = home, key, grants
        self.url, self._targets = home.locate(key), Targets(home, key, grants)
        self._open = functools.lru_cache(KEPT_TARGETS)(self._targets.open)
        self._heads = ClientRef(Coalescer[ObjectInfo], self._identity)
        confine = features_of(home).disk and grants.confine
        self._own_folder = (confine(self.url), "") if confine else (home, key)
        """Where its own files are read, if it has a folder of them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._home, self._key, self._grants)

    def confined(self, confine: Callable[[str], Store]) -> Store:
        """The same view, with `confine` among its grants."""
        kind, (home, key, grants, *rest) = self.__reduce__()
        return cast(Store, kind(home, key, dataclasses.replace(grants, confine=confine), *rest))

    @property
    def _identity(self) -> tuple[object, ...]:
        return features_of(self._home).identity, self.url, self._grants.identity

    def features(self) -> Features:
        home = features_of(self._home)
        address = repr((home.address, self.url, self._grants.identity))
        return Features(
            self._identity,
            hashlib.blake2s(address.encode()).hexdigest(),
            container=home.container or (self._home, self._key),
            process_local=home.process_local,
            referenced=self._referenced,
        )

    @abstractmethod
    async def _urls(self) -> set[str]:
        """All that the references name."""

    async def _referenced(self) -> list[tuple[Store, str]]:
        return [self._targets.open(url)[:2] for url in await self._urls()]

    @contextlib.contextmanager
    def _following(self, key: str, span: Span) -> Iterator[Target]:
        """Opens a reference's file. One that has gone is an error, and not an absent chunk."""
        name, target = self.locate(key), None
        try:
            yield (target := self._open(span.url))
        except NotFoundError as error:
            raise StoreError(f"{name}: refers to a file that is not there: {error}") from None
        except TransientError:
            raise
        except AccessDeniedError as error:
            kind = type(error) if isinstance(error, ExplainedDenialError) else ExplainedDenialError
            if not (target and target.is_anonymous):
                raise kind(f"{name}: {error}") from None
            raise kind(
                f"{name}: {target.store.locate(target.key)} denies access. It got no credentials, "
                f"as it lies apart from the references; to give it some, {HOW_TO_GRANT}"
            ) from None
        except StoreError as error:
            raise StoreError(f"{name}: {error}") from None

    def _checked_info(self, key: str, span: Span, file: ObjectInfo) -> ObjectInfo:
        if file.size is not None and span.offset + (span.length or 0) > file.size:
            raise CorruptDataError(
                f"{self.locate(key)}: refers to bytes past the end of its file, which has "
                f"{file.size:,}; make the references anew"
            )
        return _info(span, file)

    async def _file_info(self, key: str, span: Span) -> ObjectInfo:
        with self._following(key, span) as target:
            ask = functools.partial(target.store.head, target.key)
            return await self._heads.get().get(span.url, ask, fresh=True)

    async def _info_of(self, key: str, reference: Reference | None) -> ObjectInfo:
        if reference is None:
            raise missing(self.locate(key), False)
        if isinstance(reference, bytes):
            return ObjectInfo(len(reference), _digest(reference))
        return self._checked_info(key, reference, await self._file_info(key, reference))

    async def _read(self, key: str, reference: Reference, start: int, stop: int | None) -> Reply:
        if isinstance(reference, bytes):
            start, stop, _ = slice(start, stop).indices(len(reference))
            return HeldReply(await self._info_of(key, reference), start, reference[start:stop])
        _, offset, length = reference
        if length is None and start < 0:  # not every store takes a suffix range
            length = (await self._info_of(key, reference)).size
        if length is not None:
            start, stop, _ = slice(start, stop).indices(length)
        with self._following(key, reference) as target:
            end = None if stop is None else offset + stop
            reply = await target.store.read(target.key, offset + start, end)
        try:
            return _Shifted(reply, self._checked_info(key, reference, reply.info), offset)
        except CorruptDataError:
            reply.close()
            raise

    async def write(
        self, key: str, body: Body, *, if_absent: bool = False, version: str | None = None
    ) -> str | None:
        raise ReadOnlyError(f"{self.url}: can only be read")

    async def delete(self, key: str) -> None:
        raise ReadOnlyError(f"{self.url}: can only be read")


class ReferenceStore(View):
    """A view that has a reference for each key."""

    @abstractmethod
    async def _with_reference(self, key: str, use: Callable[[Reference | None], Awaitable[T]]) -> T:
        """Calls `use` with the present reference of a key, and maybe first with an older one."""

    @abstractmethod
    async def _references(self, folder: str, recursive: bool) -> dict[str, Reference]:
        """By key. Without `recursive`, a subfolder's key ends in a slash."""

    def _has_gone(self) -> NoReturn:
        raise StoreError(f"{self.url}: the file of references has gone")

    async def _urls(self) -> set[str]:
        found = (await self._references("", recursive=True)).values()
        return {reference.url for reference in found if isinstance(reference, Span)}

    async def head(self, key: str) -> ObjectInfo:
        return await self._with_reference(key, functools.partial(self._info_of, key))

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        async def read(reference: Reference | None) -> Reply:
            if reference is None:
                raise missing(self.locate(key), version is not None)
            reply = await self._read(key, reference, start, stop)
            if version not in (None, reply.info.version):
                reply.close()
                raise changed(self.locate(key))
            return reply

        return await self._with_reference(key, read)

    async def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        found = await self._references(as_folder(prefix), recursive)
        files: dict[str, ObjectInfo] = {}

        async def ask(asked: tuple[str, str]) -> None:
            with contextlib.suppress(StoreError):  # whoever reads its chunks will be told
                files[asked[0]] = await self._file_info(asked[1], Span(asked[0]))

        spans = {it.url: key for key, it in found.items() if isinstance(it, Span)}
        await each(ask, spans.items())
        for key, reference in found.items():
            if isinstance(reference, bytes):
                yield Versioned(key, len(reference), _digest(reference))
            else:
                size, version = _info(reference, files.get(reference.url, ObjectInfo(None, None)))
                yield Versioned(key, size or 0, version)


def _info(span: Span, file: ObjectInfo) -> ObjectInfo:
    """The size and version of a span, in a file that has these."""
    version = _digest(repr((span, file.version)).encode()) if is_settled(file.version) else None
    return ObjectInfo(file.size if span.length is None else span.length, version)


def _digest(data: bytes) -> str:
    return hashlib.blake2s(data, digest_size=16).hexdigest()


class _Shifted(Reply):
    """Part of a file, as the object that begins at `offset` in it."""

    def __init__(self, reply: Reply, info: ObjectInfo, offset: int) -> None:
        self._reply, self.info, self.start = reply, info, reply.start - offset

    def stream(self) -> AsyncIterator[Buffer]:
        return self._reply.stream()

    async def read(self) -> Buffer:
        return await self._reply.read()

    def close(self) -> None:
        self._reply.close()
