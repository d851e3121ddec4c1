"""Stores with no link to wait for. Their plain methods let a thread skip the event loop."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from itertools import islice
from typing import Self

import numpy as np

from shardwise import runtime
from shardwise.errors import ConflictError, NotFoundError
from shardwise.store.contract import Body, Buffer, Entry, ObjectInfo, Reply, Store

STREAM_PIECE = 256 << 10
WRITE_PIECE = 1 << 20


class Handle(ABC):
    """One version of an object, which stays readable however the key changes."""

    size: int
    version: str | None

    @abstractmethod
    def read(self, start: int, stop: int) -> Buffer:
        """Exactly those bytes, which must lie within `size`."""

    @abstractmethod
    def read_into(self, start: int, target: memoryview) -> None: ...

    def close(self) -> None:  # noqa: B027
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class BufferHandle(Handle):
    """An object that is held in memory."""

    def __init__(self, data: Buffer, version: str | None = None) -> None:
        self.data = memoryview(data)
        self.size, self.version = len(data), version

    def read(self, start: int, stop: int) -> Buffer:
        return self.data[start:stop]

    def read_into(self, start: int, target: memoryview) -> None:
        # NumPy lets go of the GIL while it copies.
        np.frombuffer(target, np.uint8)[:] = np.frombuffer(self.data, np.uint8, len(target), start)


class Draft(ABC):
    """An object being written, which no reader sees before `commit`."""

    @abstractmethod
    def append(self, buffers: Sequence[Buffer]) -> None: ...

    @abstractmethod
    def commit(self, if_absent: bool = False, version: str | None = None) -> str | None:
        """As `Store.write`."""

    @abstractmethod
    def close(self) -> None:
        """Release everything; what was not committed is dropped."""


class DirectStore(Store):
    """The async contract on top of blocking methods, which any thread may call.

    The blocking methods are hot, so they trust their keys.
    """

    @abstractmethod
    def open(self, key: str) -> Handle | None:
        """None if there is no such object."""

    @abstractmethod
    def draft(self, key: str) -> Draft: ...

    @abstractmethod
    def remove(self, key: str, version: str | None = None) -> None:
        """Raises `ConflictError` if the object is not at a given `version`."""

    @abstractmethod
    def scan(self, prefix: str, recursive: bool) -> Iterator[Entry]: ...

    @abstractmethod
    def get_many(self, folder: str, keys: Iterable[str], most: int) -> list[bytes | None]:
        """The first `most` bytes of each `folder + key`: for small objects, cheaper than `open`."""

    def put_many(self, folder: str, bodies: Iterable[tuple[str, Sequence[Buffer]]]) -> None:
        """Replace each `folder + key`."""
        for key, buffers in bodies:
            self.put(folder + key, buffers)

    def check_absent(self, folder: str, keys: Iterable[str]) -> None:
        """Each `folder + key` was not found. Raise if that may not mean "never written"."""

    def check_folder(self, folder: str) -> None:
        """Raise if the folder of an open node has gone: a write would make it anew, unseen."""

    def put(
        self,
        key: str,
        buffers: Sequence[Buffer],
        if_absent: bool = False,
        version: str | None = None,
    ) -> str | None:
        draft = self.draft(key)
        try:
            draft.append(buffers)
            return draft.commit(if_absent, version)
        finally:
            draft.close()

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        handle = self.open(key)
        if handle is not None and version in (None, handle.version):
            return _HandleReply(handle, start, stop)
        if handle is not None:
            handle.close()
        if version is None:
            raise NotFoundError(f"{self.locate(key)}: not found")
        raise ConflictError(f"{self.locate(key)}: changed since version {version}")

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
        draft = self.draft(key)
        try:
            waiting, size = [], 0
            async for buffer in body:
                waiting.append(buffer)
                size += len(buffer)
                if size >= WRITE_PIECE:
                    await work(draft.append, waiting)
                    waiting, size = [], 0
            await work(draft.append, waiting)
            return await work(draft.commit, if_absent, version)
        finally:
            draft.close()

    async def delete(self, key: str) -> None:
        await runtime.current().work(self.remove, key)

    async def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        entries = self.scan(prefix, recursive)
        while page := await runtime.current().work(lambda: [*islice(entries, 1000)]):
            for entry in page:
                yield entry


class _HandleReply(Reply):
    def __init__(self, handle: Handle, start: int, stop: int | None) -> None:
        self._handle = handle
        self.info = ObjectInfo(handle.size, handle.version)
        self.start, stop, _ = slice(start, stop).indices(handle.size)
        self._stop = max(self.start, stop)

    async def _take(self, start: int, stop: int) -> Buffer:
        if stop - start <= STREAM_PIECE:  # a thread hop would cost many times the read
            return self._handle.read(start, stop)
        return await runtime.current().work(self._handle.read, start, stop)

    async def read(self) -> Buffer:
        with self._handle:
            return await self._take(self.start, self._stop)

    async def stream(self) -> AsyncIterator[Buffer]:
        with self._handle:
            for start in range(self.start, self._stop, STREAM_PIECE):
                yield await self._take(start, min(start + STREAM_PIECE, self._stop))

    def close(self) -> None:
        self._handle.close()
