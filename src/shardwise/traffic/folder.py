"""The store that `open_store` gives: a folder of a backend, with the traffic layer on."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from shardwise.concurrency import runtime
from shardwise.errors import ConflictError, InvalidArgumentError, ReadOnlyError, TransientError
from shardwise.store.blocking import Guard
from shardwise.store.contract import (
    Body,
    Buffer,
    Entry,
    ObjectInfo,
    Ranges,
    Reply,
    Store,
    as_folder,
    check_key,
    check_ranges,
)
from shardwise.store.registry import open_backend
from shardwise.traffic.batching import fetch_ranges
from shardwise.traffic.channel import Channel, Stats
from shardwise.traffic.retry import Failures
from shardwise.traffic.streams import Hinted, send_stream

T = TypeVar("T")


class ZarrStore(Protocol):
    """A `Store` or a `StorePath` of zarr-python, which need not be installed."""

    @property
    def read_only(self) -> bool: ...


StoreLike: TypeAlias = str | os.PathLike[str] | Store | ZarrStore


class StoreFolder(Store):
    """May be used from any event loop. `top` is the prefix that the user opened."""

    def __init__(
        self, backend: Store, prefix: str, single_writer: bool = False, top: str | None = None
    ) -> None:
        self.backend, self.prefix, self.top = backend, prefix, prefix if top is None else top
        self.url = backend.locate(prefix) if prefix else backend.url
        self.writable = backend.writable
        self.channel = Channel(backend, single_writer)
        self.features, self.folder = self.channel.features, as_folder(prefix)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoreFolder, (self.backend, self.prefix, self.channel.single_writer, self.top)

    def __repr__(self) -> str:
        return f"<shardwise.Store {self.url}>"

    @property
    def stats(self) -> Stats:
        return self.channel.stats

    def child(self, path: str) -> "StoreFolder":
        return self._at(self.folder + check_key(path))

    def below(self, path: str) -> "StoreFolder":
        """The folder of a node in this hierarchy. The root's path is empty."""
        return self.child(path) if path else self

    def parent(self) -> "StoreFolder | None":
        return self._at(self.prefix.rpartition("/")[0]) if self.prefix else None

    def _at(self, prefix: str) -> "StoreFolder":
        return self._copy(prefix, self.channel.guard)

    def guarded(self, guard: Guard) -> "StoreFolder":
        """The same folder. Changes in it, and below it, are made only while the guard passes."""
        return self._copy(self.prefix, guard)

    def _copy(self, prefix: str, guard: Guard | None) -> "StoreFolder":
        other = StoreFolder(self.backend, prefix, self.channel.single_writer, self.top)
        if guard:
            other.channel = other.channel.guarded(guard)
            other.features = other.channel.features
        return other

    def check_writable(self) -> None:
        if not self.writable:
            raise ReadOnlyError(f"{self.url}: this store can only be read")

    def check_still_there(self) -> None:
        """Raise if the folder of an open node has gone, where the store can tell at no cost."""
        if blocking := self.features.blocking:
            blocking.check_folder(self.folder)

    def block(self, finding: Coroutine[Any, Any, T], may_write: bool = False) -> T:
        """Run what fetches files. On disk and in memory that needs no loop, unless it may write."""
        is_inline = self.features.blocking and not may_write
        return (runtime.inline if is_inline else runtime.current().block)(finding)

    async def call(self, finding: Coroutine[Any, Any, T], may_write: bool = False) -> T:
        """As `block`, from any loop."""
        is_inline = self.features.blocking and not may_write
        return await (finding if is_inline else runtime.current().call(finding))

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        key = self.folder + check_key(key)
        if self.features.blocking:
            return await self.channel.open(key, start, stop, version)
        reply = await runtime.current().call(self.channel.open(key, start, stop, version))
        return _ResumingReply(self.channel, key, stop, reply)

    async def head(self, key: str) -> ObjectInfo:
        return await runtime.current().call(self.channel.head(self.folder + check_key(key)))

    async def write(
        self, key: str, body: Body, *, if_absent: bool = False, version: str | None = None
    ) -> str | None:
        self.check_writable()
        key = self.folder + check_key(key)
        if isinstance(body, AsyncIterable):  # it can be taken only once, so there is no retry
            write = send_stream(self.backend, key, Hinted(_here(body), body), if_absent, version)
        else:
            buffers = [body] if isinstance(body, Buffer) else body
            flat = [memoryview(buffer).cast("B") for buffer in buffers if len(buffer)]
            write = self.channel.write(key, flat, if_absent, version)
        return await runtime.current().call(write)

    async def delete(self, key: str) -> None:
        self.check_writable()
        await runtime.current().call(self.channel.delete(self.folder + check_key(key)))

    async def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        below = self.folder + check_key(prefix.removesuffix("/")) if prefix else self.prefix
        async for key, size in _pull(runtime.current(), self.channel.list(below, recursive)):
            yield Entry(key.removeprefix(self.folder), size)

    async def holds_objects(self, prefix: str = "") -> bool:
        """False for a folder with nothing but folders in it, which some stores keep and list."""
        async with contextlib.aclosing(self.list(prefix)) as entries:  # type: ignore[type-var]
            return await anext(entries, None) is not None

    async def read_ranges(self, key: str, ranges: Ranges) -> Sequence[bytes]:
        check_ranges(ranges)
        if not len(ranges):
            return []
        key = self.folder + check_key(key)
        return await runtime.current().call(fetch_ranges(self.channel, key, ranges))


def open_store(
    url: StoreLike, *, storage_options: Mapping[str, Any] | None = None, fsync: bool = False
) -> Store:
    """The objects below a URL, with batching, retries, hedging and the adaptive limit on."""
    return resolve(url, storage_options, fsync)


def resolve(
    url: StoreLike,
    storage_options: Mapping[str, Any] | None = None,
    fsync: bool = False,
    single_writer: bool = False,
) -> StoreFolder:
    if not (isinstance(url, Store) or is_zarrs(url)):
        return StoreFolder(*open_backend(url, storage_options, fsync=fsync), single_writer)
    if storage_options or fsync:
        raise InvalidArgumentError("storage_options and fsync go with a URL, not with a Store")
    if not isinstance(url, Store):
        from shardwise.store.zarr.translation import open_zarr_store

        return StoreFolder(*open_zarr_store(url), single_writer)
    if isinstance(url, StoreFolder):
        return StoreFolder(url.backend, url.prefix, single_writer, url.top)
    return StoreFolder(url, "", single_writer)


def is_zarrs(url: object) -> bool:
    """Whether it is a store of zarr-python's, or a path in one."""
    storage = sys.modules.get("zarr.storage")
    return storage is not None and isinstance(
        url, (sys.modules["zarr.abc.store"].Store, storage.StorePath)
    )


class _ResumingReply(Reply):
    """A body that breaks off is taken up again where it ended, at the same version."""

    def __init__(self, channel: Channel, key: str, stop: int | None, reply: Reply) -> None:
        self._channel, self._key, self._stop, self._reply = channel, key, stop, reply
        self.info, self.start, self._runtime = reply.info, reply.start, runtime.current()

    def stream(self) -> AsyncIterator[Buffer]:
        return _pull(self._runtime, self._pieces())

    async def _pieces(self) -> AsyncIterator[Buffer]:
        at, failed, channel = self.start, Failures(), self._channel
        while True:
            try:
                async for piece in self._reply.stream():
                    at += len(piece)
                    channel.counts.bytes += len(piece)
                    yield piece
                return
            except TransientError as error:
                if self.info.version is None:
                    raise
                pause = channel.pause_after(error, failed)
            finally:
                self._reply.close()
            await asyncio.sleep(pause)
            self._reply = await channel.open(self._key, at, self._stop, self.info.version)
            if self._reply.info.version != self.info.version:
                raise ConflictError(f"{channel.store.locate(self._key)}: changed during the read")

    def close(self) -> None:
        self._runtime.loop.call_soon_threadsafe(lambda: self._reply.close())


async def _next(items: AsyncIterator[T]) -> list[T]:
    async for item in items:
        return [item]
    return []


async def _pull(owner: runtime.Runtime, items: Any) -> AsyncIterator[Any]:
    """Iterate, from this loop, an async generator that runs on the runtime's."""

    async def call(step: Callable[[], Coroutine[Any, Any, T]]) -> T:
        owner.check_not_forked("this stream")
        return await owner.call(step())

    try:
        while found := await call(lambda: _next(items)):
            yield found[0]
    finally:
        await call(items.aclose)


def _here(body: AsyncIterable[Buffer]) -> AsyncIterator[Buffer]:
    """The reverse of `_pull`: the caller's body goes on running on the caller's loop."""
    loop, items = asyncio.get_running_loop(), aiter(body)

    async def pieces() -> AsyncIterator[Buffer]:
        while found := await runtime.Job(_next(items), loop).finish():
            yield found[0]

    return pieces()
