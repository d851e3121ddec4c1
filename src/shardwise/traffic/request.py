"""One read, from the queue through its attempts to its outcome. Runs on the runtime's loop.

A request is a state machine that callbacks drive, so it needs no task and no timer of its own.
"""

import asyncio
import enum
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from typing import NamedTuple, Self

from shardwise.concurrency.semaphore import Lease, Semaphore
from shardwise.errors import ConflictError, NotFoundError, ThrottledError, TransientError
from shardwise.store.contract import Buffer, ObjectInfo, Reply, Store
from shardwise.traffic.endpoint import Endpoint
from shardwise.traffic.link import Body
from shardwise.traffic.retry import Failures
from shardwise.traffic.stats import Stats

MOST_HEDGES = 2  # for one request; among hundreds of requests, a hedge is often late as well


class Kind(enum.Enum):
    BODY = enum.auto()
    HEAD = enum.auto()
    STREAM = enum.auto()
    """It ends at the headers, with a `Reply` that its consumer paces."""


class Route(NamedTuple):
    """The way that a caller's requests take."""

    store: Store
    endpoint: Endpoint
    transport: "Callable[[Attempt], None]"
    """Sends an attempt, and later reports to it. It never reports before it has returned."""
    gates: tuple[Semaphore, ...]
    """A request holds one of each while it is in flight."""
    counts: Stats
    hedges: bool
    cap: float = math.inf
    """The most requests in flight that the user allows."""

    @property
    def bottleneck(self) -> float:
        """The number of requests in flight, if that is what holds them back."""
        return min(self.endpoint.limiter.bottleneck, self.cap)


class ReplanError(Exception):
    """A request was throttled and has paused. Its sender asked to plan again, not to retry."""


class Request:
    """Awaited in a `Driver`. Afterwards it has the reply's `info`, `start` and `data`."""

    kind = Kind.BODY
    check: Callable[[int | None], object] | None = None
    """Sees the object's size before the body is taken, and may raise."""
    sink: Callable[[AsyncIterator[Buffer]], Awaitable[None]] | None = None
    """Takes each attempt's body from its start, in place of `data`."""
    is_urgent = False
    """Whether its reply leads to further requests, and so is handled first."""
    replans = False
    retries = True

    info: ObjectInfo
    data: Buffer = b""
    reply: Reply
    modified: float | None = None

    is_overdue = False
    last_sent = 0.0
    error: BaseException | None = None
    _failures: Failures | None = None
    _queued: Lease | None = None
    _pause: asyncio.TimerHandle | None = None
    _gates_held = 0
    _attempts: "tuple[Attempt, ...]" = ()
    _wake: Callable[[], object] | None = None

    def __init__(
        self,
        route: Route,
        key: str,
        start: int = 0,
        stop: int | None = None,
        version: str | None = None,
        size: int = 0,
        delay: float = 0.0,
    ) -> None:
        """`size` is what the body is likely to have. It queues as if `delay` seconds later."""
        self.route, self.key, self.start, self.stop = route, key, start, stop
        self.version, self.size, self._delay = version, size, delay

    def __await__(self) -> Generator[Self, None, Self]:
        yield self
        if self.error:
            try:
                raise self.error
            finally:
                self.error = None  # its traceback would hold itself
        return self

    @property
    def is_pending(self) -> bool:
        return self._wake is not None

    def submit(self, wake: Callable[[], object]) -> None:
        """Queues it. `wake` is called when it has ended, unless it is cancelled."""
        self._wake = wake
        self._pass_gates()

    def cancel(self) -> None:
        """Gives up whatever it holds, at once."""
        self._wake = self.check = None
        if self._pause:
            self._pause.cancel()
        self._leave()
        if reply := vars(self).pop("reply", None):
            reply.close()

    def _pass_gates(self) -> None:
        gates = self.route.gates
        while self._gates_held < len(gates):
            if not (gate := gates[self._gates_held]).try_acquire(1):
                self._queued = Lease(gate, 1)
                rank = asyncio.get_running_loop().time() + self._delay
                return gate.enqueue(self._queued, rank, self._on_admission)
            self._gates_held += 1
        self._send(is_hedge=False)

    def _on_admission(self) -> None:
        assert self._queued
        self._queued.detach()
        self._queued = None
        self._gates_held += 1
        self._pass_gates()

    def _send(self, is_hedge: bool) -> None:
        route = self.route
        route.counts.requests += 1
        self.last_sent, self.is_overdue = route.endpoint.link.clock(), False
        self._attempts += (attempt := Attempt(self, is_hedge),)
        if route.hedges and len(self._attempts) <= MOST_HEDGES:
            route.endpoint.watch(self, earns=not is_hedge)
        route.transport(attempt)

    def hedge(self) -> None:
        self.route.counts.hedges += 1
        self._send(is_hedge=True)

    def choose(self, winner: "Attempt | None") -> None:
        """Drops every other attempt."""
        self.route.endpoint.unwatch(self)
        for attempt in self._attempts:
            if attempt is not winner:
                attempt.drop()
        self._attempts = (winner,) if winner else ()

    def _leave(self) -> None:
        self.choose(None)
        if self._queued:
            self._queued.release()
            self._queued = None
        while self._gates_held:
            self._gates_held -= 1
            self.route.gates[self._gates_held].release(1)

    def end(self, error: BaseException | None = None) -> None:
        self._leave()
        wake, self._wake, self.error, self.check = self._wake, None, error, None
        if wake:
            wake()

    def fail(self, error: BaseException) -> None:
        """Tries again after a pause if the error may pass, and else ends with it."""
        if not (isinstance(error, TransientError) and self.retries):
            return self.end(error)
        self._failures = self._failures or Failures()
        try:
            seconds = self.route.endpoint.pause_after(error, self._failures)
        except TransientError as last:
            return self.end(last)
        self.route.counts.retries += 1
        self._leave()
        call_later = asyncio.get_running_loop().call_later
        if self.replans and isinstance(error, ThrottledError):
            self._pause = call_later(seconds, self.end, ReplanError())
        else:
            self._pause = call_later(seconds, self._pass_gates)


class Attempt:
    """One sending of a request. Its transport reports `on_headers` and `on_body`, or `on_error`."""

    __slots__ = ("_body", "_is_hedge", "abort", "is_answered", "is_live", "request", "sent_at")

    def __init__(self, request: Request, is_hedge: bool) -> None:
        self.request, self._is_hedge, self.sent_at = request, is_hedge, request.last_sent
        self.is_live, self.is_answered = True, False
        self.abort: Callable[[], object] | None = None
        """Set by the transport for as long as it has something to stop."""
        self._body: Body | None = None

    def drop(self) -> None:
        abort, self.abort, self.is_live = self.abort, None, False
        if self._body:
            self.request.route.endpoint.link.end_body(self._body, complete=False)
            self._body = None
        if abort:
            abort()

    def _note_answer(self) -> float:
        """Makes this the attempt that counts. Returns the time."""
        endpoint, self.is_answered = self.request.route.endpoint, True
        self.request.choose(self)
        now = endpoint.link.clock()
        endpoint.link.note_first_byte(now - self.sent_at, now)
        endpoint.limiter.note_first_byte(now - self.sent_at)
        return now

    def on_headers(self, info: ObjectInfo, length: int, modified: float | None) -> bool:
        """False if the body is not wanted. `length` is the body's, or 0 if that is not known."""
        if not self.is_live:
            return False
        request, now = self.request, self._note_answer()
        request.info, request.modified = info, modified
        if request.check:
            try:
                request.check(info.size)
            except Exception as error:
                request.end(error)
                return False
        self._body = request.route.endpoint.link.begin_body(length, now)
        return True

    def on_body(self, data: Buffer, start: int) -> None:
        """`start` is where in the object the body begins."""
        if self.is_live:
            request, self.abort = self.request, None
            if self._body:
                request.route.endpoint.link.end_body(self._body, len(data) == self._body.size)
                self._body = None
            request.route.counts.bytes += len(data)
            request.data, request.start = data, start
            request.end()

    def on_error(self, error: BaseException) -> None:
        if not self.is_live:
            return
        self.abort = None
        # "Not found" would read as the fill value, so only the first attempt may say that.
        if self._is_hedge and not (self.is_answered or isinstance(error, ConflictError)):
            if isinstance(error, ThrottledError):
                self.request.route.endpoint.limiter.note_refusal()
            return self.drop()
        if isinstance(error, NotFoundError | ConflictError) and not self.is_answered:
            self._note_answer()
        self.request.fail(error)
