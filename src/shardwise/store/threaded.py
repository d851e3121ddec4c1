"""The asynchronous contract, built on a store's synchronous methods."""

import contextlib
from collections.abc import AsyncIterable, AsyncIterator
from itertools import islice

from shardwise.concurrency import runtime
from shardwise.store.blocking import BlockingStore, ObjectReader
from shardwise.store.contract import Body, Buffer, Entry, ObjectInfo, Reply
from shardwise.store.features import DeclaringStore
from shardwise.store.remote import missing

STREAM_PIECE = 256 << 10
WRITE_PIECE = 1 << 20


class ThreadedStore(DeclaringStore, BlockingStore):
    """Writes, listings and long reads run on a worker thread; short reads run on the loop."""

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        reader = self.open(key)
        if reader is not None and version in (None, reader.version):
            return _FileReply(reader, start, stop)
        if reader is not None:
            reader.close()
        raise missing(self.locate(key), version is not None)

    async def head(self, key: str) -> ObjectInfo:
        reply = await self.read(key)
        reply.close()
        return reply.info

    async def write(
        self, key: str, body: Body, *, if_absent: bool = False, version: str | None = None
    ) -> str | None:
        work = runtime.current().work
        if not isinstance(body, AsyncIterable):
            buffers = [body] if isinstance(body, Buffer) else body
            return await work(self.put, key, buffers, if_absent, version)
        with contextlib.ExitStack() as stack:
            draft = await work(lambda: stack.enter_context(contextlib.closing(self.draft(key))))
            waiting, size = [], 0
            async for buffer in body:
                waiting.append(buffer)
                size += len(buffer)
                if size >= WRITE_PIECE:
                    await work(draft.append, waiting)
                    waiting, size = [], 0
            await work(draft.append, waiting)
            return await work(draft.commit, if_absent, version)

    async def delete(self, key: str) -> None:
        await runtime.current().work(self.remove, key)

    async def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        entries = self.scan(prefix, recursive)
        while page := await runtime.current().work(lambda: [*islice(entries, 1000)]):
            for entry in page:
                yield entry


class _FileReply(Reply):
    def __init__(self, reader: ObjectReader, start: int, stop: int | None) -> None:
        self._reader = reader
        self.info = ObjectInfo(reader.size, reader.version)
        self.start, stop, _ = slice(start, stop).indices(reader.size)
        self._stop = max(self.start, stop)

    async def _take(self, start: int, stop: int) -> Buffer:
        if stop - start <= STREAM_PIECE:  # a thread hop would cost many times the read
            return self._reader.read(start, stop)
        return await runtime.current().work(self._reader.read, start, stop)

    async def read(self) -> Buffer:
        with self._reader:
            return await self._take(self.start, self._stop)

    async def stream(self) -> AsyncIterator[Buffer]:
        with self._reader:
            for start in range(self.start, self._stop, STREAM_PIECE):
                yield await self._take(start, min(start + STREAM_PIECE, self._stop))

    def close(self) -> None:
        self._reader.close()
