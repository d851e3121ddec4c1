"""The store that `open_store` gives: a folder of a backend, with the traffic layer on."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from shardwise import runtime
from shardwise.errors import ConflictError, InvalidArgumentError, ReadOnlyError, TransientError
from shardwise.plan.ranges import Span, merge
from shardwise.store.contract import (
    Body,
    Buffer,
    Entry,
    ObjectInfo,
    Reply,
    Store,
    check_key,
    check_ranges,
)
from shardwise.store.urls import open_backend
from shardwise.traffic.channel import Channel, Stats
from shardwise.traffic.streams import Hinted, send_stream
from shardwise.traffic.tasks import each

T = TypeVar("T")
StoreLike: TypeAlias = str | os.PathLike[str] | Store

PINNED_ATTEMPTS = 3  # before a reader stops racing a writer, and takes one request's version


class OpenedStore(Store):
    """May be used from any event loop."""

    def __init__(self, backend: Store, prefix: str, single_writer: bool = False) -> None:
        self.backend, self.prefix = backend, prefix
        self.url = backend.locate(prefix) if prefix else backend.url
        self.writable = backend.writable
        self.channel = Channel(backend, single_writer)
        self.folder = f"{prefix}/" if prefix else ""

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenedStore, (self.backend, self.prefix, self.channel.single_writer)

    def __repr__(self) -> str:
        return f"<shardwise.Store {self.url}>"

    @property
    def stats(self) -> Stats:
        return self.channel.stats

    def child(self, path: str) -> "OpenedStore":
        return self._at(self.folder + check_key(path))

    def parent(self) -> "OpenedStore | None":
        return self._at(self.prefix.rpartition("/")[0]) if self.prefix else None

    def _at(self, prefix: str) -> "OpenedStore":
        return OpenedStore(self.backend, prefix, self.channel.single_writer)

    def check_writable(self) -> None:
        if not self.writable:
            raise ReadOnlyError(f"{self.url}: this store can only be read")

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        key = self.folder + check_key(key)
        if self.channel.direct:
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
        async for key, size in _pull(self.channel.list(below, recursive)):
            yield Entry(key.removeprefix(self.folder), size)

    async def read_ranges(self, key: str, ranges: Sequence[tuple[int, int]]) -> Sequence[bytes]:
        check_ranges(ranges)
        if not len(ranges):
            return []
        return await runtime.current().call(self._read_ranges(self.folder + check_key(key), ranges))

    async def _read_ranges(self, key: str, ranges: Sequence[tuple[int, int]]) -> Sequence[bytes]:
        """All requests go at once, unpinned; that they met one version is checked afterwards."""
        link, limiter = self.channel.endpoint.link, self.channel.endpoint.limiter
        starts, stops = np.array([(min(a, 2**62), min(b, 2**62)) for a, b in ranges]).T
        order = starts.argsort(kind="stable")
        starts, stops = starts[order], stops[order]
        found, seen = [b""] * len(ranges), set()

        async def fetch(span: Span) -> None:
            fetched = await self.channel.fetch(key, span.start, span.stop)
            seen.add(fetched.info)
            data = memoryview(fetched.data)
            for at in range(span.ranges.start, span.ranges.stop):
                found[order[at]] = bytes(data[starts[at] - span.start : stops[at] - span.start])

        longest = link.longest(float((stops - starts).sum(dtype=float)))
        for _ in range(PINNED_ATTEMPTS):
            seen.clear()
            await each(fetch, merge(starts, stops, link.gap(limiter.bottleneck), longest))
            if len(seen) == 1:
                return found
        await fetch(Span(int(starts[0]), int(stops.max()), slice(0, len(ranges))))
        return found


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
) -> OpenedStore:
    if not isinstance(url, Store):
        return OpenedStore(*open_backend(url, storage_options, fsync=fsync), single_writer)
    if storage_options or fsync:
        raise InvalidArgumentError("storage_options and fsync go with a URL, not with a Store")
    if isinstance(url, OpenedStore):
        return OpenedStore(url.backend, url.prefix, single_writer)
    return OpenedStore(url, "", single_writer)


class _ResumingReply(Reply):
    """A body that breaks off is taken up again where it ended, at the same version."""

    def __init__(self, channel: Channel, key: str, stop: int | None, reply: Reply) -> None:
        self._channel, self._key, self._stop, self._reply = channel, key, stop, reply
        self.info, self.start = reply.info, reply.start

    def stream(self) -> AsyncIterator[Buffer]:
        return _pull(self._pieces())

    async def _pieces(self) -> AsyncIterator[Buffer]:
        at, failures, channel = self.start, 0, self._channel
        while True:
            try:
                async for piece in self._reply.stream():
                    at += len(piece)
                    channel.counts.bytes += len(piece)
                    yield piece
                return
            except TransientError:
                failures += 1
                if self.info.version is None or failures >= channel.endpoint.retry.attempts:
                    raise
            finally:
                self._reply.close()
            channel.counts.retries += 1
            self._reply = await channel.open(self._key, at, self._stop, self.info.version)
            if self._reply.info.version != self.info.version:
                raise ConflictError(f"{channel.store.locate(self._key)}: changed during the read")

    def close(self) -> None:
        runtime.current().loop.call_soon_threadsafe(lambda: self._reply.close())


async def _next(items: AsyncIterator[T]) -> list[T]:
    async for item in items:
        return [item]
    return []


async def _pull(items: Any) -> AsyncIterator[Any]:
    """Iterate, from this loop, an async generator that runs on the runtime's."""
    call = runtime.current().call
    try:
        while found := await call(_next(items)):
            yield found[0]
    finally:
        await call(items.aclose())


def _here(body: AsyncIterable[Buffer]) -> AsyncIterator[Buffer]:
    """The reverse of `_pull`: the caller's body goes on running on the caller's loop."""
    loop, items = asyncio.get_running_loop(), aiter(body)

    async def pieces() -> AsyncIterator[Buffer]:
        while found := await runtime.Job(_next(items), loop).finish():
            yield found[0]

    return pieces()
