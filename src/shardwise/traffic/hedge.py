"""Sending a read again when its first byte is late."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from typing import Any

from shardwise.store.contract import Reply
from shardwise.traffic.limiter import Limiter
from shardwise.traffic.link import Link

SHARE = 0.05  # of requests; AWS suggests sending the slowest 1 to 5% again
BURST = 10.0  # hedges that may be saved up: stragglers come in groups
SETTLING = 0.002  # seconds; a reply that seems late may be waiting for our own loop to get to it

Send = Callable[..., Coroutine[Any, Any, Reply]]


class _Race:
    """The first attempt runs in the caller's task, and a second that wins cancels that."""

    overdue = overtaken = over = False
    second: "asyncio.Task[Reply] | None" = None

    def __init__(self, began: float, send: Send, arguments: tuple[Any, ...]) -> None:
        self.began, self._send, self._arguments = began, send, arguments
        self.task: asyncio.Task[Any] = asyncio.current_task()  # type: ignore[assignment]
        self.cancellations = self.task.cancelling()

    def hedge(self) -> None:
        self.second = asyncio.create_task(self._send(*self._arguments, hedge=True))
        self.second.add_done_callback(self._overtake)

    def _overtake(self, second: "asyncio.Task[Reply]") -> None:
        if not (self.over or second.cancelled() or second.exception()):
            self.overtaken = True
            self.task.cancel()


class Hedger:
    """One timer watches all requests to an endpoint."""

    def __init__(self, link: Link, limiter: Limiter) -> None:
        self._link, self._limiter = link, limiter
        self._allowance = BURST / 2
        self._watched: dict[_Race, None] = {}  # the oldest first
        self._timer: asyncio.TimerHandle | None = None

    async def race(self, send: Send, *arguments: Any) -> Reply:
        """`send(*arguments)`, or if that is late `send(*arguments, hedge=True)`."""
        self._allowance = min(self._allowance + SHARE, BURST)
        self._watched[race := _Race(self._link.clock(), send, arguments)] = None
        if self._timer is None:
            self._look_in(self._link.late_after)
        try:
            return await send(*arguments)
        except asyncio.CancelledError:
            if not (race.second and race.overtaken) or race.task.uncancel() > race.cancellations:
                raise
            winner, race.second = race.second.result(), None
            return winner
        finally:
            race.over = True
            self._watched.pop(race, None)
            if self._timer and not self._watched:
                self._timer.cancel()
                self._timer = None
            if race.second:
                race.second.cancel()
                race.second.add_done_callback(_discard)

    def _look_in(self, seconds: float) -> None:
        soon = 2 * self._link.latency + 0.005  # the estimate may fall meanwhile
        self._timer = asyncio.get_running_loop().call_later(min(seconds, soon), self._look)

    def _look(self) -> None:
        self._timer, due = None, self._link.clock() - self._link.late_after
        for race in [*itertools.takewhile(lambda it: it.began <= due + 0.001, self._watched)]:
            if race.overdue:
                del self._watched[race]
                if self._allowance >= 1 and not self._limiter.throttled:
                    self._allowance -= 1
                    race.hedge()
            race.overdue = True
        if oldest := next(iter(self._watched), None):
            self._look_in(max(oldest.began - due, SETTLING))


def _discard(task: "asyncio.Task[Reply]") -> None:
    if not task.cancelled() and not task.exception():
        task.result().close()
