"""Sending a read again when its first byte is late."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from shardwise.store.contract import Reply
from shardwise.traffic.limiter import Limiter
from shardwise.traffic.link import Link

SHARE = 0.05  # of requests
BURST = 10.0

Send = Callable[[], Coroutine[Any, Any, Reply]]


class Hedger:
    def __init__(self, link: Link, limiter: Limiter) -> None:
        self._link, self._limiter = link, limiter
        self._allowance = BURST / 2

    async def race(self, send: Send, send_again: Send) -> Reply:
        """The first attempt runs in the caller's task, so that the usual case costs one timer."""
        loop, link = asyncio.get_running_loop(), self._link
        self._allowance = min(self._allowance + SHARE, BURST)
        began, racing = link.clock(), True
        second: asyncio.Task[Reply] | None = None
        timer: asyncio.TimerHandle

        def consider(settled: bool = False) -> None:
            nonlocal timer, second
            if (early := began + link.late_after - link.clock()) > 0.001:
                timer = loop.call_later(early, consider)
            elif not settled:  # the reply may be waiting for our own loop to get to it
                timer = loop.call_later(0.002, consider, True)
            elif self._allowance >= 1 and not self._limiter.throttled:
                self._allowance -= 1
                second = loop.create_task(send_again())
                second.add_done_callback(on_second)

        def on_second(task: "asyncio.Task[Reply]") -> None:
            if racing and not task.cancelled() and not task.exception():
                overtaken.reschedule(0)

        # The estimate may fall meanwhile, so look early.
        timer = loop.call_later(min(link.late_after, 2 * link.latency + 0.005), consider)
        try:
            async with asyncio.timeout(None) as overtaken:
                return await send()
        except TimeoutError:
            if second is None or not overtaken.expired():
                raise
            winner, second = second.result(), None
            return winner
        finally:
            racing = False
            timer.cancel()
            if second is not None:
                second.cancel()
                second.add_done_callback(_discard)


def _discard(task: "asyncio.Task[Reply]") -> None:
    if not task.cancelled() and not task.exception():
        task.result().close()
