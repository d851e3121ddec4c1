"""Many concurrent calls over one socket between a forked child and its helper.

aiohttp could carry them, but it takes three times as long to start, and more for each small read.
"""

import asyncio
import contextlib
import pickle
import socket
import struct
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from enum import IntEnum
from typing import Any, Self

from shardwise.errors import StoreError
from shardwise.store.bucket.upload import Streamed
from shardwise.store.contract import Buffer

_FRAME = struct.Struct("<QBQ")  # call, kind, length
_WINDOW = 4
"""Items of a stream that may be sent and not yet taken."""
_PIECE = 1 << 20


class Kind(IntEnum):
    VALUE = 0
    BYTES = 1
    END = 2
    """Of a stream."""
    TAKEN = 3
    CANCEL = 4
    CLOSED = 5


class Wire:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.calls: dict[int, Call] = {}
        self.ended = False

    @classmethod
    async def over(cls, sock: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=sock, limit=_PIECE))

    def send(self, number: int, kind: Kind, data: Buffer = b"") -> None:
        if not self._writer.is_closing():
            self._writer.writelines([_FRAME.pack(number, kind, len(data)), data])

    async def listen(self, on_call: Callable[["Call"], None] | None = None) -> None:
        """Hand frames to their calls until the other side has gone."""
        newest = -1
        try:
            while True:
                number, kind, length = _FRAME.unpack(await self._reader.readexactly(_FRAME.size))
                data = await self._reader.readexactly(length)
                if on_call and number > newest:
                    newest = number
                    on_call(Call(self, number, "helper"))
                if call := self.calls.get(number):
                    call.deliver(kind, data)
        except (asyncio.IncompleteReadError, OSError):
            pass
        finally:
            self.ended = True
            self._writer.close()
            for call in [*self.calls.values()]:
                call.deliver(Kind.CLOSED, b"")


class Call:
    """One call, as either side sees it."""

    def __init__(self, wire: Wire, number: int, name: str) -> None:
        self._wire, self._number, self._name = wire, number, name
        self._inbox: asyncio.Queue[tuple[int, bytes]] = asyncio.Queue()
        self._window = asyncio.Semaphore(_WINDOW)
        self._abandoned = asyncio.Event()
        self.on_cancel: Callable[[], object] = lambda: None
        wire.calls[number] = self

    def deliver(self, kind: int, data: bytes) -> None:
        if kind in (Kind.CANCEL, Kind.CLOSED):
            self.on_cancel()
            self.on_cancel = lambda: None
        if kind == Kind.CLOSED:
            self._abandoned.set()
        if kind in (Kind.TAKEN, Kind.CLOSED):
            self._window.release()
        if kind not in (Kind.TAKEN, Kind.CANCEL):
            self._inbox.put_nowait((kind, data))

    def post(self, value: object) -> None:
        """An exception is raised where it is received."""
        if isinstance(value, Buffer):
            self._wire.send(self._number, Kind.BYTES, value)
        else:
            self._wire.send(self._number, Kind.VALUE, pickle.dumps(value))

    async def receive(self) -> Any:
        kind, data = await self._inbox.get()
        if kind == Kind.CLOSED:
            raise StoreError(f"{self._name}: the helper process of this forked process has died")
        if kind == Kind.END:
            return Kind.END
        value = data if kind == Kind.BYTES else pickle.loads(data)
        if isinstance(value, Exception):
            raise value
        return value

    async def send_item(self, item: object) -> bool:
        """Send the next item of a stream when there is room. False if nobody listens."""
        await self._window.acquire()
        if self._abandoned.is_set():
            self._window.release()
            return False
        self.post(item)
        return True

    async def send_buffers(self, buffers: Sequence[Buffer] | AsyncIterable[Buffer]) -> None:
        async for buffer in buffers if isinstance(buffers, AsyncIterable) else Streamed(buffers):
            for start in range(0, len(buffer), _PIECE):
                if not await self.send_item(memoryview(buffer)[start : start + _PIECE]):
                    return
        self.end_stream()

    def end_stream(self) -> None:
        self._wire.send(self._number, Kind.END)

    async def items(self) -> AsyncIterator[Any]:
        while (item := await self.receive()) is not Kind.END:
            if not self._abandoned.is_set():
                self._wire.send(self._number, Kind.TAKEN)
            yield item

    async def cancel(self) -> None:
        """Have the other side stop, and wait until it has."""
        self._wire.send(self._number, Kind.CANCEL)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._abandoned.wait(), 30)

    def close(self) -> None:
        if self._wire.calls.pop(self._number, None) and not self._abandoned.is_set():
            self._wire.send(self._number, Kind.CLOSED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
