"""Any store of zarr-python behind our contract. It has no versions, and so no conditions."""

import asyncio
import contextlib
import errno
import os
from collections.abc import AsyncIterable, AsyncIterator, Coroutine
from typing import Any, TypeVar

import zarr
from zarr.abc import store as theirs
from zarr.core.buffer.cpu import buffer_prototype
from zarr.core.sync import _get_loop

from shardwise.concurrency.runtime import Job
from shardwise.concurrency.tasks import gather
from shardwise.errors import NotFoundError, NotListableError, StoreError
from shardwise.format.documents import NODE_NAMES
from shardwise.store.contract import (
    Body,
    Buffer,
    Entry,
    NoConditionsError,
    ObjectInfo,
    Reply,
    as_folder,
)
from shardwise.store.features import DeclaringStore, Features, SameObject
from shardwise.store.remote import HeldReply, empty_reply, missing, without_secrets
from shardwise.store.zarr.file_caches import changing, forget
from shardwise.store.zarr.listing import has_members, keys_below, members
from shardwise.store.zarr.reading import get, get_size
from shardwise.store.zarr.references import unwrapped

T = TypeVar("T")

_IS_BEFORE_3_4 = tuple(map(int, zarr.__version__.split(".")[:2])) < (3, 4)


class ZarrAdapter(DeclaringStore):
    """A store's connections belong to one loop: `loop`, or else that of zarr's blocking API."""

    def __init__(self, store: theirs.Store, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._store, self._loop, self._is_open = store, loop, False
        self.url = f"<{type(store).__name__}>"  # its own repr may show a secret
        self._is_icechunk = type(store).__module__.partition(".")[0] == "icechunk"
        self._process = os.getpid()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _process=os.getpid())

    def __getstate__(self) -> dict[str, Any]:
        # dask makes a copy just to name a task, and older zarr then opens the file anew, empty.
        if isinstance(unwrapped(self._store), zarr.storage.ZipStore) and not self._store.read_only:
            raise TypeError(f"{self.url}: a zip file that is being written cannot be pickled")
        return vars(self) | {"_loop": None, "_is_open": False}

    def features(self) -> Features:
        # Each thread that opens a URL gets a store of its own, around one file system.
        fs, path = getattr(self._store, "fs", None), getattr(self._store, "path", None)
        identity = (SameObject(fs), str(path)) if fs and path else SameObject(self._store)
        return Features(
            identity,
            deletes=self._store.supports_deletes,
            transactional=self._is_icechunk,
            immutable=self._is_icechunk and self._store.read_only,
            adapted=True,
            process_local=True,
            check_conditions=self._refuse_conditions,
            forget=lambda key: forget(self._store, key),
        )

    async def _refuse_conditions(self, key: str) -> None:
        raise NoConditionsError.because(
            f"{self.locate(key)}: this store has no compare-and-swap, so changing part of an "
            "object could lose an update"
        )

    async def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a call on the store's own loop, opening the store first if need be."""
        if self._is_icechunk and self._process != os.getpid():
            coroutine.close()
            raise StoreError(
                f"{self.url}: a session would hang in a forked process; open the repository by "
                "its URL, or start processes with the spawn method"
            )
        loop = self._loop or _get_loop()
        if not self._is_open:
            try:
                await Job(self._store._ensure_open(), loop).finish()  # noqa: SLF001
            except BaseException:
                coroutine.close()
                raise
            self._is_open = True
        try:
            return await Job(coroutine, loop).finish()
        except Exception as error:  # fsspec's errors show the URL as it was given
            text = "; ".join(f"{type(it).__name__}: {it}" for it in (error, error.__cause__) if it)
            if (safe := without_secrets(text)) == text:
                raise
            kind = NotFoundError if isinstance(error, FileNotFoundError) else StoreError
        raise kind(f"{self.url}: {safe}")

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        span: theirs.ByteRequest | None = None
        if stop is not None and stop <= start:
            return empty_reply(self.locate(key), await self.head(key), start, version)
        if stop is not None:
            span = theirs.RangeByteRequest(start, stop)
        elif start:
            span = (
                theirs.OffsetByteRequest(start) if start > 0 else theirs.SuffixByteRequest(-start)
            )
        try:
            found = await self._run(get(self._store, key, span))
        except Exception as error:  # some, as icechunk, refuse a range that leaves the object
            if span is None:
                raise
            if isinstance(error, NotImplementedError):  # and tifffile refuses any
                whole = memoryview(await (await self.read(key)).read())
                first = slice(start, stop).indices(len(whole))[0]
                return HeldReply(ObjectInfo(len(whole), None), first, whole[start:stop])
            try:
                length = (await self.head(key)).size or 0
            except NotFoundError:  # only a read that succeeds may say that a chunk is absent
                raise error from error.__cause__
            if start < 0 and isinstance(error, OSError) and error.errno == errno.EINVAL:
                return await self.read(key, max(length + start, 0))  # as in fsspec's file caches
            if max(-start, stop or 0) <= length:
                raise
            return await self.read(key, min(max(start, 0), length))
        if found is None:
            raise missing(self.locate(key), version is not None)
        data = found.as_numpy_array().view("B").data
        if start < 0 and len(data) != -start:
            if _IS_BEFORE_3_4:  # its memory store misreads a suffix that is longer than the object
                return await self.read(key)
            start = 0
        reaches_end = start >= 0 and (stop is None or start + len(data) < stop)
        size = start + len(data) if reaches_end and (len(data) or not start) else None
        return HeldReply(ObjectInfo(size, None), start, data)

    async def head(self, key: str) -> ObjectInfo:
        try:
            return ObjectInfo(await self._run(get_size(self._store, key)), None)
        except FileNotFoundError:
            raise missing(self.locate(key), False) from None

    async def write(
        self, key: str, body: Body, *, if_absent: bool = False, version: str | None = None
    ) -> str | None:
        if if_absent or version:
            await self._refuse_conditions(key)
        if isinstance(body, AsyncIterable):
            body = [bytes(piece) async for piece in body]
        data = bytes(body) if isinstance(body, Buffer) else b"".join(body)
        async with changing(self._store, key):
            await self._run(self._store.set(key, buffer_prototype.buffer.from_bytes(data)))
        return None

    async def delete(self, key: str) -> None:
        async with changing(self._store, key):
            await self._run(self._store.delete(key))

    async def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        try:
            if not self._store.supports_listing:
                raise NotImplementedError
            entries = await self._run(self._entries(as_folder(prefix), recursive))
        except NotImplementedError as error:
            where = self.locate(prefix)
            raise NotListableError(f"{where}: this store cannot list its keys") from error
        for entry in entries:
            yield entry

    async def _entries(self, folder: str, recursive: bool) -> tuple[Entry, ...]:
        """zarr's listings give only names, so each entry's size and kind take further calls."""
        store = self._store

        async def may_exist(key: str) -> bool:
            with contextlib.suppress(NotImplementedError):
                return await store.exists(key)
            return True

        async def describe(key: str) -> Entry:
            if recursive:
                return Entry(key, await store.getsize(key))
            if not await has_members(store, key) and await may_exist(key):
                with contextlib.suppress(FileNotFoundError):  # a folder may "exist" too
                    if (size := await store.getsize(key)) or await get(store, key) is not None:
                        return Entry(key, size)
            return Entry(f"{key}/", 0)

        listing = keys_below if recursive else members
        keys = await listing(store, folder)
        # A false "empty" would make a copy of nothing. Asking again rules out a new node.
        if not keys and await self._is_node(folder):
            keys = await listing(store, folder)
            if not keys:
                raise NotListableError(f"{self.locate(folder)}: is there, but lists nothing")
        return tuple(await gather(describe, dict.fromkeys(keys)))

    async def _is_node(self, folder: str) -> bool:
        files = await gather(lambda name: get(self._store, folder + name), NODE_NAMES)
        return any(file is not None for file in files)
