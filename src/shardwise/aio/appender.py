"""The asynchronous appender."""

import asyncio
import weakref
from typing import Self

from numpy.typing import ArrayLike

from shardwise.aio.node import call
from shardwise.handles.appender import AppenderHandle


class Appender:
    """Takes frames for the end of an array, and stores them in the background."""

    def __init__(self, handle: AppenderHandle) -> None:
        self._handle, self._turn = handle, asyncio.Lock()
        weakref.finalize(self, handle.close_soon).atexit = False

    async def __aenter__(self) -> Self:
        self._handle.check_usable()
        await call(self._handle.begin())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def append(self, values: ArrayLike) -> None:
        """Values as for `Array.append`. They are copied, so their array may be used again."""
        async with self._turn:
            for step in self._handle.append(values):
                await call(step)

    async def flush(self) -> None:
        """Return once all frames so far are stored, and the shape covers them."""
        async with self._turn:
            self._handle.check_usable()
            await call(self._handle.flush())

    async def close(self) -> None:
        """Flush, and take no more."""
        self._handle.check_not_forked()
        async with self._turn:
            await call(self._handle.close())
