"""The policy that all requests to one endpoint share: limit, hedge and retry. Runs on the loop."""

import asyncio
import itertools
from typing import Protocol
from weakref import WeakKeyDictionary

from shardwise.concurrency.budget import Budget
from shardwise.concurrency.runtime import Runtime
from shardwise.concurrency.semaphore import Semaphore
from shardwise.errors import ThrottledError, TransientError
from shardwise.traffic.limiter import Limiter
from shardwise.traffic.link import Link
from shardwise.traffic.retry import Failures, policy

HEDGE_SHARE = 0.05  # of requests; AWS suggests sending the slowest 1 to 5% again
FIRST_HEDGES = 5.0  # before any request has earned its share
MOST_HEDGES_SAVED = 32.0  # a large wave of requests earns its share before it needs any
SETTLING = 0.002  # seconds; a reply that seems late may be waiting for our own loop to get to it
LONGEST_LAG = 0.01  # seconds by which the timer may be late, and still hedge


class Hedgeable(Protocol):
    last_sent: float
    is_overdue: bool

    def hedge(self) -> None: ...


class Endpoint:
    def __init__(self, runtime: Runtime, name: str, most_requests: int | None = None) -> None:
        self.link = Link(runtime, tls=name.startswith(("https://", "s3://", "gs://")))
        most = most_requests or runtime.budget.limits.requests
        self.limiter = Limiter(self.link, min(most, runtime.tuning.most_requests))
        self.avoids_lean: dict[str, tuple[float, str]] = {}
        """By kind of request: until when it takes the general path, and why."""
        self.small_reads = 0
        """Those that the lean path could have taken, if the endpoint has TLS."""
        self.warmed, self.warming_failed = (0, 0.0), False
        """How many connections were opened ahead of need, and when they were last needed."""
        self.shares = WeakKeyDictionary[Budget, Semaphore]()
        """The bytes that it has in flight, of each budget."""
        self._hedges_saved = FIRST_HEDGES
        self._watched: dict[Hedgeable, None] = {}  # the oldest first
        self._timer: asyncio.TimerHandle | None = None

    def pause_after(self, error: TransientError, failed: Failures) -> float:
        """The seconds before another attempt. Raises if there is to be none."""
        if isinstance(error, ThrottledError):
            self.limiter.note_refusal()
        return policy().pause(error, failed, self.link.clock(), self.link.samples > 0)

    def watch(self, request: Hedgeable, earns: bool = True) -> None:
        """Has a request hedged if its first byte is late. One timer serves them all."""
        if earns and self._hedges_saved < MOST_HEDGES_SAVED:
            self._hedges_saved += HEDGE_SHARE
        self._watched[request] = None
        if self._timer is None:
            self._look_in(self.link.late_after)

    def unwatch(self, request: Hedgeable) -> None:
        self._watched.pop(request, None)

    def _look_in(self, seconds: float) -> None:
        soon = 2 * self.link.latency + 0.005  # the estimate may fall meanwhile
        seconds = min(seconds, soon)
        loop, time = asyncio.get_running_loop(), self.link.clock() + seconds
        self._timer = loop.call_later(seconds, self._look, time)

    def _look(self, time: float) -> None:
        """Hedges what is overdue, unless the loop has come so late that it may be the cause."""
        if self.link.clock() - time > LONGEST_LAG:
            return self._look_in(SETTLING)
        due = self.link.clock() - self.link.late_after
        for request in [*itertools.takewhile(lambda it: it.last_sent <= due + 1e-3, self._watched)]:
            if not request.is_overdue:
                request.is_overdue = True
                continue
            del self._watched[request]
            if self._hedges_saved >= 1 and not self.limiter.throttled:
                self._hedges_saved -= 1
                request.hedge()
        self._timer = None
        if oldest := next(iter(self._watched), None):
            self._look_in(max(oldest.last_sent - due, SETTLING))
