"""An icechunk repository at a branch, a tag or a snapshot. Runs on the runtime's loop.

The package icechunk does the reading, with the credentials that our own store has found.
"""

import contextlib
import dataclasses
import math
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from shardwise.concurrency import runtime
from shardwise.errors import (
    MetadataError,
    MissingExtraError,
    NotFoundError,
    ShardwiseError,
    StoreError,
)
from shardwise.store.bucket import extension
from shardwise.store.contract import Entry, ObjectInfo, Reply, Store, Versioned, as_folder
from shardwise.store.features import Features
from shardwise.store.references.grants import HOW_TO_GRANT, Grants, NotGrantedError
from shardwise.store.references.revalidated import Revalidated
from shardwise.store.references.store import View
from shardwise.store.remote import changed, without_secrets
from shardwise.store.sharing import ClientRef

if TYPE_CHECKING:
    from shardwise.store.references.virtual_chunks import VirtualChunks

T = TypeVar("T")

ICECHUNK_FILES = "repo", "refs/branch.main/ref.json"  # one is in a repository of format 2, or 1
LOGIN_SECONDS = 30  # after which credentials that can expire are asked for again


class _LeadsOutsideError(NotGrantedError):
    """One of the repository's own files is a link that may not be followed."""


class _Opened(NamedTuple):
    repository: Any
    with_virtual_chunks: Any
    """None unless it is confined. Then `repository` opens no virtual chunk, and we read them."""
    renew_at: float


class _Snapshot(NamedTuple):
    opened: _Opened
    session: Any
    store: Store
    version: str | None
    """None if there may be virtual chunks, whose files can change by themselves."""
    virtual: "VirtualChunks | None"


class IcechunkStore(View):
    """`revision` is "branch.NAME", "tag.NAME" or a snapshot's id. A branch is followed."""

    def __init__(
        self,
        home: Store,
        key: str,
        grants: Grants,
        revision: str = "branch.main",
        frozen_at: str | None = None,
    ) -> None:
        super().__init__(home, key, grants)
        self._revision, self._frozen_at = revision, frozen_at
        self._place, self.url = self.url, f"{self.url}|icechunk://{revision}"
        self._snapshot = ClientRef(Revalidated[_Snapshot], (self._identity, frozen_at))

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._home, self._key, self._grants, self._revision, self._frozen_at
        return IcechunkStore, arguments

    def features(self) -> Features:
        return dataclasses.replace(super().features(), frozen=self._frozen)

    async def _frozen(self) -> Store:
        async def freeze(snapshot: _Snapshot) -> Store:
            arguments = self._home, self._key, self._grants, self._revision
            return IcechunkStore(*arguments, snapshot.session.snapshot_id)

        return await self._with_snapshot(freeze)

    async def _with_snapshot(self, use: Callable[[_Snapshot], Awaitable[T]]) -> T:
        async def use_explained(snapshot: _Snapshot) -> T:
            with self._explaining():
                return await use(snapshot)

        return await self._snapshot.get().use(self._renew, use_explained)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turns icechunk's errors into ours. None of them stands for an absent chunk."""
        try:
            yield
        except ShardwiseError:
            raise
        except Exception as error:
            from shardwise.store.references.relay import LEADS_OUTSIDE  # aiohttp is slow to import

            cause = _cause_of(error)
            if LEADS_OUTSIDE in str(error):
                raise _LeadsOutsideError(f"{self.url}: a symbolic link leads out of it") from None
            if _is_not_authorized(error):
                raise NotGrantedError(
                    f"{self.url}: has virtual chunks that it may not open; {HOW_TO_GRANT}. "
                    f"icechunk says: {cause:.200}"
                ) from None
            raise StoreError(f"{self.url}: {cause}") from None

    async def _renew(self, old: _Snapshot | None) -> _Snapshot:
        last = old
        if old and time.monotonic() < old.opened.renew_at:
            opened = old.opened
        else:
            opened, old = await self._open_repository(), None
        from shardwise.store.references.virtual_chunks import VirtualChunks  # these import zarr
        from shardwise.store.zarr.adapter import ZarrAdapter

        (kind, _, name), repository = self._revision.partition("."), opened.repository
        with self._explaining():
            if old and (self._frozen_at or kind != "branch"):
                return old
            wanted = self._frozen_at or await self._look_up(repository, kind, name)
            if old and old.session.snapshot_id == wanted:
                return old
            session, virtual = await repository.readonly_session_async(snapshot_id=wanted), None
            if other := opened.with_virtual_chunks:
                earlier = last.virtual if last and last.session.snapshot_id == wanted else None
                allowed = await other.readonly_session_async(snapshot_id=wanted)
                virtual = VirtualChunks(allowed, earlier)
        (store := ZarrAdapter(session.store, runtime.current().loop)).url = self.url
        version = None if repository.config.virtual_chunk_containers else wanted
        return _Snapshot(opened, session, store, version, virtual)

    async def _look_up(self, repository: Any, kind: str, name: str) -> str:
        if kind not in ("branch", "tag"):
            return self._revision
        try:
            return str(await getattr(repository, f"lookup_{kind}_async")(name))
        except Exception as error:
            listing = (
                repository.list_branches_async if kind == "branch" else repository.list_tags_async
            )
            try:
                names = await listing()
            except Exception:  # format 1 has a folder for each, and the relay lists none
                raise error from None
            if name in names:
                raise
        there = ", ".join(sorted(names)) or "none"
        raise MetadataError(f"{self._place}: has no {kind} {name!r}; there are {there:.300}")

    async def _open_repository(self) -> _Opened:
        home, key = self._own_folder
        if not await _is_repository(home, key):
            raise MetadataError(f"{self._place}: no icechunk repository is there")
        try:
            icechunk = await runtime.current().work(extension.icechunk, self._place)
        except ImportError as error:
            raise MissingExtraError(
                f"{self._place}: is an icechunk repository: pip install icechunk"
            ) from error
        from shardwise.store.references.icechunk_access import Access  # aiohttp is slow to import

        access, repositories = Access(icechunk, self._targets), icechunk.Repository
        with self._explaining():
            storage = await access.storage(home, key)
            config = await repositories.fetch_config_async(storage)
            config, credentials = await access.virtual_chunks(config)
            repository, other = await repositories.open_async(storage, config, credentials), None
            if self._grants.confine and credentials:
                repository, other = await repositories.open_async(storage, config), repository
        seconds = LOGIN_SECONDS if access.may_expire else math.inf
        return _Opened(repository, other, time.monotonic() + seconds)

    async def _urls(self) -> set[str]:
        return {
            *await self._with_snapshot(lambda it: it.session.all_virtual_chunk_locations_async())
        }

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        async def read(snapshot: _Snapshot) -> Reply:
            if version not in (None, snapshot.version):
                raise changed(self.locate(key))
            try:
                with self._explaining():
                    reply = await snapshot.store.read(key, start, stop)
                    if reply.info.size is None:
                        reply.info = await snapshot.store.head(key)
            except NotGrantedError as error:
                if not snapshot.virtual or isinstance(error, _LeadsOutsideError):
                    raise
                reply = await self._read_virtual(snapshot.virtual, key, start, stop)
            reply.info = ObjectInfo(size := reply.info.size or 0, snapshot.version)
            reply.start = slice(reply.start, None).indices(size)[0]
            return reply

        return await self._snapshot.get().use(self._renew, read)

    async def _read_virtual(
        self, virtual: "VirtualChunks", key: str, start: int, stop: int | None
    ) -> Reply:
        with self._explaining():
            span = await virtual.span_of(key)
        reply = await self._read(key, span, start, stop)
        with contextlib.ExitStack() as unless_unchanged, self._explaining():
            unless_unchanged.callback(reply.close)
            await virtual.check_unchanged(key)
            unless_unchanged.pop_all()
        return reply

    async def head(self, key: str) -> ObjectInfo:
        async def head(snapshot: _Snapshot) -> ObjectInfo:
            if not (size := (await snapshot.store.head(key)).size):  # as it says of an absent one
                (await snapshot.store.read(key)).close()
            return ObjectInfo(size, snapshot.version)

        return await self._with_snapshot(head)

    async def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        async def entries(snapshot: _Snapshot) -> tuple[Entry, ...]:
            found = [it async for it in snapshot.store.list(prefix, recursive=recursive)]
            return tuple(Versioned(*entry, snapshot.version) for entry in found)

        for entry in await self._with_snapshot(entries):
            yield entry


async def _is_repository(home: Store, key: str) -> bool:
    for name in ICECHUNK_FILES:
        with contextlib.suppress(NotFoundError):
            return bool(await home.head(as_folder(key) + name))
    return False


def _cause_of(error: Exception) -> str:
    """One line without the trace. icechunk 1 wraps lines, and puts its causes after the trace."""
    text = re.sub(r"(?s)context:.*?(?=->|▶|\Z)", "", str(error))
    text = re.sub(r"://\S*(\n[ |│]+\S+)*", lambda url: re.sub(r"\n[ |│]+", "", url[0]), text)
    return without_secrets(" ".join(re.sub(r"\n[ |│]*", " ", text).split()))


def _is_not_authorized(error: Exception) -> bool:
    """Whether icechunk may not open a virtual chunk's container. Older errors have no kind."""
    if kind := getattr(error, "kind", None):
        return bool(kind == "unauthorized-virtual-chunk-container")
    return "a virtual chunk in this repository resolves to" in str(error)
