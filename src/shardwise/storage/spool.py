"""A temporary file, for what has to wait and does not fit in the budget."""

import asyncio
import contextlib
import math
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.waiting import cancel_all
from shardwise.errors import StoreError
from shardwise.format.dtypes import Array, DType
from shardwise.store.blocking import ObjectReader
from shardwise.store.contract import Buffer

WRITTEN_AT_ONCE = 1 << 20
UNLOAD_EVERY = 0.02  # seconds, in which a fast link takes some 20 MB


class Spool(ObjectReader):
    """It is never written through its memory map, where a full disk would kill the process.

    `owner` is for messages. The first `mapped` bytes can be viewed as arrays.
    """

    def __init__(self, owner: str, mapped: int = 0) -> None:
        self._owner, self.size, self.version, self.mapped = owner, 0, None, mapped
        self._writing = threading.Lock()
        with self._naming():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._close = weakref.finalize(self, self._file.close)
            if mapped:
                self._file.truncate(mapped)
                self._map = mmap.mmap(self._file.fileno(), mapped, access=mmap.ACCESS_READ)

    @contextlib.contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = tempfile.gettempdir()
            message = f"{where}: {self._owner} cannot keep its values there (see TMPDIR): {error}"
            raise StoreError(*filter(None, (error.errno, message))) from error

    def write_at(self, start: int, buffers: Iterable[Buffer]) -> None:
        with self._naming(), self._writing:
            self._file.seek(start)
            self._file.writelines(buffers)
            self._file.flush()
            self.size = max(self.size, self._file.tell())

    async def take(self, body: AsyncIterable[Buffer]) -> None:
        """Writes a stream, from the start of the file."""
        waiting, start, size, self.size = list[Buffer](), 0, 0, 0
        async for buffer in body:
            waiting.append(buffer)
            if (size := size + len(buffer)) >= WRITTEN_AT_ONCE:
                await runtime.current().work(self.write_at, start, waiting)
                waiting, start, size = [], start + size, 0
        await runtime.current().work(self.write_at, start, waiting)

    def view(self, start: int, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.frombuffer(self._map, dtype, math.prod(shape), start).reshape(shape)

    def whole(self) -> memoryview:
        """All that has been written. Its memory map lasts for as long as the view does."""
        with self._naming():
            self._map = mmap.mmap(self._file.fileno(), self.size, access=mmap.ACCESS_READ)
        return memoryview(self._map)

    def unload(self) -> None:
        """Drops the pages that were read through views, which count as the process's memory."""
        self._map.madvise(mmap.MADV_DONTNEED)

    def read(self, start: int, stop: int) -> Buffer:
        self.read_into(start, data := np.empty(stop - start, np.uint8).data)
        return data

    def read_into(self, start: int, target: memoryview) -> None:
        while len(target):
            with self._naming():
                if not (count := os.preadv(self._file.fileno(), [target], start)):
                    raise OSError("the file was cut short")
            start, target = start + count, target[count:]

    def close(self) -> None:
        with contextlib.suppress(OSError):  # what could not be written has been reported
            self._close()


@contextlib.asynccontextmanager
async def spooled(body: AsyncIterable[Buffer]) -> AsyncIterator[memoryview]:
    """A whole body as one buffer, of which little is in memory at a time while it is sent."""

    async def keep_unloading() -> None:
        while True:
            await asyncio.sleep(UNLOAD_EVERY)
            spool.unload()

    with Spool("a large shard") as spool:
        await spool.take(body)
        whole, unloading = spool.whole(), asyncio.create_task(keep_unloading())
        try:
            yield whole
        finally:
            await cancel_all([unloading])
