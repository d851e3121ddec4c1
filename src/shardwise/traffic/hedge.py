"""Sending a read again when its first byte is late."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from typing import Any

from shardwise.errors import ConflictError, NotFoundError
from shardwise.store.contract import Reply
from shardwise.traffic.limiter import Limiter
from shardwise.traffic.link import Link

SHARE = 0.05  # of requests; AWS suggests sending the slowest 1 to 5% again
FIRST_ALLOWANCE = 5.0  # hedges, before any request has earned its share
MOST_SAVED = 32.0  # hedges; a large wave of requests earns its share before it needs any
MOST_PER_REQUEST = 2  # among hundreds of requests, a hedge is often late as well
SETTLING = 0.002  # seconds; a reply that seems late may be waiting for our own loop to get to it

ANSWERS = (NotFoundError, ConflictError)  # errors that another attempt would only repeat

Send = Callable[..., Coroutine[Any, Any, Reply]]


class _Race:
    """The first attempt runs in the caller's task, and a hedge that wins cancels that."""

    overdue = over = False
    hedges: "tuple[asyncio.Task[Reply], ...]" = ()
    winner: "asyncio.Task[Reply] | None" = None

    def __init__(self, now: float, send: Send, arguments: tuple[Any, ...]) -> None:
        self.last_sent, self._send, self._arguments = now, send, arguments
        self.task: asyncio.Task[Any] = asyncio.current_task()  # type: ignore[assignment]
        self.cancellations = self.task.cancelling()

    def hedge(self, now: float) -> None:
        hedge = asyncio.create_task(self._send(*self._arguments, hedge=True))
        hedge.add_done_callback(self._overtake)
        self.hedges += (hedge,)
        self.last_sent, self.overdue = now, False

    def _overtake(self, hedge: "asyncio.Task[Reply]") -> None:
        if self.over or self.winner or hedge.cancelled():
            return
        # "Not found" would read as the fill value, so only the first request may say that.
        if (error := hedge.exception()) is None or isinstance(error, ConflictError):
            self.winner = hedge
            self.task.cancel()


class Hedger:
    """One timer watches all requests to an endpoint."""

    def __init__(self, link: Link, limiter: Limiter) -> None:
        self._link, self._limiter = link, limiter
        self._allowance = FIRST_ALLOWANCE
        self._watched: dict[_Race, None] = {}  # the oldest first
        self._timer: asyncio.TimerHandle | None = None

    async def race(self, send: Send, *arguments: Any) -> Reply:
        """The first answer to `send(*arguments)` or, while none comes, to it with `hedge=True`."""
        self._allowance = min(self._allowance + SHARE, MOST_SAVED)
        self._watched[race := _Race(self._link.clock(), send, arguments)] = None
        if self._timer is None:
            self._look_in(self._link.late_after)
        try:
            return await send(*arguments)
        except asyncio.CancelledError:
            if not race.winner or race.task.uncancel() > race.cancellations:
                raise
            race.hedges = tuple(it for it in race.hedges if it is not race.winner)
            return race.winner.result()
        finally:
            race.over = True
            self._watched.pop(race, None)
            if self._timer and not self._watched:
                self._timer.cancel()
                self._timer = None
            for loser in race.hedges:
                loser.cancel()
                loser.add_done_callback(_discard)

    def _look_in(self, seconds: float) -> None:
        soon = 2 * self._link.latency + 0.005  # the estimate may fall meanwhile
        self._timer = asyncio.get_running_loop().call_later(min(seconds, soon), self._look)

    def _look(self) -> None:
        self._timer, now = None, self._link.clock()
        due = now - self._link.late_after
        for race in [*itertools.takewhile(lambda it: it.last_sent <= due + 0.001, self._watched)]:
            if not race.overdue:
                race.overdue = True
                continue
            del self._watched[race]
            if self._allowance >= 1 and not self._limiter.throttled:
                self._allowance -= 1
                race.hedge(now)
                if len(race.hedges) < MOST_PER_REQUEST:
                    self._watched[race] = None
        if oldest := next(iter(self._watched), None):
            self._look_in(max(oldest.last_sent - due, SETTLING))


def _discard(task: "asyncio.Task[Reply]") -> None:
    if not task.cancelled() and not task.exception():
        task.result().close()
