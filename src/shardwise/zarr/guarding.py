"""Guarding a write that runs on zarr's loop by a check that runs on ours."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any

from shardwise.concurrency import runtime
from shardwise.concurrency.runtime import Job
from shardwise.storage.check import Check

Step = Callable[[], Coroutine[Any, Any, Any]]


class WriteGuard:
    """Each method runs work on the caller's loop, as the check's method of that name would."""

    def __init__(self, check: Check | None) -> None:
        self._check = check if check and not check.is_immediate else None
        self._loop = asyncio.get_running_loop()

    async def writing(self, work: Step) -> None:
        await self._around(work, lambda check, step: _inside(check.writing(), step))

    async def uploading(self, size: float, work: Step) -> None:
        def around(check: Check, step: Step) -> Coroutine[Any, Any, None]:
            return _inside(check.store.guarded(check).uploading(size), step)

        await self._around(work, around)

    async def watch(self, work: Step) -> None:
        await self._around(work, lambda check, step: check.watch(step()))

    async def _around(
        self, work: Step, around: Callable[[Check, Step], Coroutine[Any, Any, None]]
    ) -> None:
        async def step() -> None:
            await Job(work(), self._loop).finish()

        async def on_our_loop(check: Check) -> None:
            await around(check, step)

        await (runtime.current().call(on_our_loop(self._check)) if self._check else work())


async def _inside(context: AbstractAsyncContextManager[None], step: Step) -> None:
    async with context:
        await step()
