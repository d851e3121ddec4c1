"""An icechunk repository at a branch, a tag or a snapshot. Runs on the runtime's loop.

The package icechunk does the reading, with the credentials that our own store has found.
"""

import contextlib
import dataclasses
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from shardwise.concurrency import runtime
from shardwise.errors import (
    InvalidArgumentError,
    MetadataError,
    MissingExtraError,
    NotFoundError,
    ShardwiseError,
    StoreError,
)
from shardwise.store.contract import Entry, ObjectInfo, Reply, Store, Versioned, as_folder
from shardwise.store.features import Features, features_of
from shardwise.store.references.grants import HOW_TO_GRANT, Grants, NotGrantedError
from shardwise.store.references.revalidated import Revalidated
from shardwise.store.references.store import View
from shardwise.store.remote import changed, without_secrets
from shardwise.store.sharing import ClientRef

T = TypeVar("T")

ICECHUNK_FILES = "repo", "refs/branch.main/ref.json"  # one is in a repository of format 2, or 1
LOGIN_SECONDS = 30  # after which credentials that can expire are asked for again

_users: list[int] = []  # the first process that has used icechunk


class _Snapshot(NamedTuple):
    repository: Any
    renew_at: float
    session: Any
    store: Store
    version: str | None
    """None if there may be virtual chunks, whose files can change by themselves."""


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
            cause = without_secrets(" ".join(str(error).partition("context:")[0].split()))
            if "authorize" in cause:
                raise NotGrantedError(
                    f"{self.url}: has virtual chunks that it may not open; {HOW_TO_GRANT}. "
                    f"icechunk says: {cause:.200}"
                ) from None
            raise StoreError(f"{self.url}: {cause}") from None

    async def _renew(self, old: _Snapshot | None) -> _Snapshot:
        if old and time.monotonic() < old.renew_at:
            repository, renew_at = old.repository, old.renew_at
        else:
            (repository, renew_at), old = await self._open(), None
        kind, _, name = self._revision.partition(".")
        with self._explaining():
            if old and (self._frozen_at or kind != "branch"):
                return old
            wanted = self._frozen_at or await self._look_up(repository, kind, name)
            if old and old.session.snapshot_id == wanted:
                return old
            session = await repository.readonly_session_async(snapshot_id=wanted)
            if self._grants.confine:
                await self._check_confined(session)
        from shardwise.store.zarr.adapter import ZarrAdapter

        (store := ZarrAdapter(session.store, runtime.current().loop)).url = self.url
        version = None if repository.config.virtual_chunk_containers else wanted
        return _Snapshot(repository, renew_at, session, store, version)

    async def _look_up(self, repository: Any, kind: str, name: str) -> str:
        if kind not in ("branch", "tag"):
            return self._revision
        try:
            return str(await getattr(repository, f"lookup_{kind}_async")(name))
        except Exception:
            listing = (
                repository.list_branches_async if kind == "branch" else repository.list_tags_async
            )
            if name in (names := await listing()):
                raise
        there = ", ".join(sorted(names)) or "none"
        raise MetadataError(f"{self._place}: has no {kind} {name!r}; there are {there:.300}")

    async def _open(self) -> tuple[Any, float]:
        """Returns the repository, and when to open it again."""
        if not await self._is_there():
            raise MetadataError(f"{self._place}: no icechunk repository is there")
        try:
            icechunk = await runtime.current().work(__import__, "icechunk")
        except ImportError as error:
            raise MissingExtraError(
                f"{self._place}: is an icechunk repository: pip install icechunk"
            ) from error
        _users[:] = _users or [os.getpid()]
        if _users != [os.getpid()]:
            raise InvalidArgumentError(
                f"{self._place}: icechunk hangs in a process that was forked after it was used; "
                'start workers with the method "spawn" or "forkserver"'
            )
        from shardwise.store.references.icechunk_access import Access  # aiohttp is slow to import

        access = Access(icechunk, self._targets)
        with self._explaining():
            storage = await access.storage(self._home, self._key)
            config = await icechunk.Repository.fetch_config_async(storage)
            config, credentials = await access.virtual_chunks(config)
            repository = await icechunk.Repository.open_async(storage, config, credentials)
        return repository, time.monotonic() + (LOGIN_SECONDS if access.may_expire else 1e9)

    async def _is_there(self) -> bool:
        for name in ICECHUNK_FILES:
            with contextlib.suppress(NotFoundError):
                return bool(await self._home.head(as_folder(self._key) + name))
        return False

    async def _check_confined(self, session: Any) -> None:
        """Raises for a symbolic link that leads outside, as icechunk follows them all."""

        def check(urls: set[str]) -> None:
            for url in urls:
                if ".." in unquote(url).split("/"):  # it may begin with a prefix that is granted
                    raise NotGrantedError(f"{self.url}: a virtual chunk's path holds '..'")
                with contextlib.suppress(NotGrantedError):  # which icechunk will not open
                    store, key, _ = self._targets.open(url)
                    if (disk := features_of(store).disk) and (file := disk.open(key)):
                        file.close()
            for folder, folders, files in os.walk(self._place) if is_local else ():
                if any(os.path.islink(os.path.join(folder, it)) for it in (*folders, *files)):
                    raise NotGrantedError(f"{folder}: a repository may hold no symbolic link")

        is_local = features_of(self._home).disk is not None
        urls = await session.all_virtual_chunk_locations_async() if self._grants.places else ()
        await runtime.current().work(check, {*urls})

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
            reply = await snapshot.store.read(key, start, stop)
            if reply.info.size is None:
                reply.info = await snapshot.store.head(key)
            reply.info = ObjectInfo(size := reply.info.size or 0, snapshot.version)
            reply.start = slice(reply.start, None).indices(size)[0]
            return reply

        return await self._with_snapshot(read)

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
