"""A streamed body as a multipart upload: bounded in memory, and aborted if it does not finish."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from typing import Any

from shardwise.concurrency import runtime
from shardwise.concurrency.waiting import wait_out
from shardwise.errors import InvalidArgumentError
from shardwise.store.contract import Buffer

MIN_PART = 5 << 20
MAX_PARTS = 10_000
MEMORY = 128 << 20
UNHINTED_SIZE = 100 << 30
_ABORT_WAIT = 10  # seconds, after which an abort goes on unwatched
_WORTH_A_HOP = 256 << 10  # smaller buffers are joined before they cross to obstore's thread


class Upload:
    """Takes a body in the caller's task, and hands it to obstore, which pulls from its own."""

    def __init__(self, body: AsyncIterable[Buffer]) -> None:
        size = getattr(body, "size_hint", None) or UNHINTED_SIZE
        memory = getattr(body, "memory", None) or MEMORY
        self._part = max(MIN_PART, -(-size // MAX_PARTS))
        fitting = max(1, memory // self._part - 1)  # one more is being filled
        self._in_flight = min(fitting, getattr(body, "most_parts", None) or fitting)
        self._source = aiter(body)
        self._queue: asyncio.Queue[Buffer | None] = asyncio.Queue(1)
        self._given_up = self._handed_over = False
        self.taken: list[Buffer] = []

    async def ends_within(self, limit: int) -> bool:
        """Move the body into `taken` until it passes `limit` bytes. True if it ended first."""
        async for buffer in self._source:
            self.taken.append(buffer)
            limit -= len(buffer)
            if limit < 0:
                return False
        return True

    async def send(self, put_async: Callable[..., Any], name: str) -> "asyncio.Future[Any]":
        """Gives the parts to obstore's `put_async`, which knows the key already.

        Raises the body's errors. obstore's are left in the finished future that it returns.
        """
        put: asyncio.Future[Any] = asyncio.ensure_future(
            put_async(self._pull(), chunk_size=self._part, max_concurrency=self._in_flight)
        )
        push = asyncio.ensure_future(self._push(name))
        try:
            await asyncio.wait([put, push], return_when=asyncio.FIRST_COMPLETED)
            if not put.done():
                push.result()
                await asyncio.wait([put])
        except BaseException:
            # An error from the stream aborts the upload, whereas cancelling leaves its parts.
            # But once obstore has seen the stream's end, only cancelling stops the completion.
            self._given_up = True
            if self._handed_over:
                put.cancel()
            with contextlib.suppress(asyncio.QueueFull):
                self._queue.put_nowait(None)
            raise
        finally:
            push.cancel()
            await wait_out(asyncio.create_task(_until_ended(put, push)))
        return put

    async def _push(self, name: str) -> None:
        room, small = self._part * MAX_PARTS, bytearray()
        least = min(_WORTH_A_HOP, runtime.current().tuning.batch_bytes)
        async for buffer in self._buffers():
            if (room := room - len(buffer)) < 0:
                raise InvalidArgumentError(
                    f"{name}: the stream needs over {MAX_PARTS} parts; give it a true size_hint"
                )
            if len(buffer) < least:
                small += buffer
                if len(small) < least:
                    continue
                buffer = b""
            if small:
                await self._queue.put(small)
                small = bytearray()
            for start in range(0, len(buffer), self._part):
                await self._queue.put(memoryview(buffer)[start : start + self._part])
        await self._queue.put(small)
        await self._queue.put(None)

    async def _buffers(self) -> AsyncIterator[Buffer]:
        self.taken.reverse()
        while self.taken:
            yield self.taken.pop()
        async for buffer in self._source:
            yield buffer

    async def _pull(self) -> AsyncIterator[Buffer]:
        while (buffer := await self._queue.get()) is not None and not self._given_up:
            yield buffer
        if self._given_up:
            raise InterruptedError("the upload was given up")
        self._handed_over = True


async def _until_ended(put: "asyncio.Future[Any]", push: "asyncio.Future[None]") -> None:
    ended = asyncio.gather(put, push, return_exceptions=True)
    await asyncio.wait([push])
    await asyncio.wait([ended], timeout=_ABORT_WAIT)


class Streamed:
    """A list of buffers, as a streamed body for `Upload`."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._buffers, self.size_hint = buffers, sum(map(len, buffers))

    async def __aiter__(self) -> AsyncIterator[Buffer]:
        for buffer in self._buffers:
            yield buffer
