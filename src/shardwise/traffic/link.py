"""What is known about the way to one endpoint, and what follows for the size of requests."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from shardwise.traffic.busy import BusyClock

T = TypeVar("T")

# Seconds of CPU for a request, whatever its size, until it is measured. A measurement past three
# times either way would be of something else, such as a server's own work on a lent loop.
REQUEST_CPU, LEAST_REQUEST_CPU, MOST_REQUEST_CPU = 0.0003, 0.0001, 0.001
LOOP_SHARE = 0.5  # of that CPU; the rest is spent by the HTTP client's threads
# Needless bytes cost money, so they must save this many times the time that they take. On a fast
# link that merges across 100 kB; wider gaps fetched half as much again, and were no quicker.
BYTE_PRICE = 3
COST_WINDOW = 256  # requests over which that cost is measured: enough to outweigh a start-up
FASTEST_RATE = 1e9  # bytes a second; past it, copying is what a needless byte costs
FLOOR_MEMORY = 10.0  # seconds after which the least latency is learned anew
LONGEST_LAG = 0.015  # seconds that a finished body may wait for our busy loop


class Body(NamedTuple):
    size: int
    under_way: int
    began: float
    busy: float


class Link:
    """Until replies have been timed, it assumes little bandwidth, which is the cheaper mistake."""

    def __init__(
        self,
        clock: Callable[[], float] = time.perf_counter,
        cpu_clock: Callable[[], float] = time.thread_time,
        tls: bool = False,
    ) -> None:
        self.tls, self._cpu_clock = tls, cpu_clock
        self.clock, self.busy_time = clock, BusyClock(clock).read
        self.request_cpu, self._cost_window_began = REQUEST_CPU, 0.0
        self.samples = 0
        self._latency, self._typical, self._spread = 0.05, 0.05, 0.0
        self._floors, self._floors_since = [math.inf, math.inf], clock()
        self._stream_rate: float | None = None
        self._carried, self._waited = 250e3, 0.002
        self._under_way = self._timed_bytes = 0

    def note_first_byte(self, seconds: float) -> None:
        if (now := self.clock()) - self._floors_since > FLOOR_MEMORY:
            self._floors, self._floors_since = [math.inf, self._floors[0]], now
        self._floors[0] = min(self._floors[0], seconds)
        self.samples += 1
        if self.samples % COST_WINDOW == 1:
            self._note_cost()
        if self.samples == 1 or seconds < self._typical / 4:
            self._typical = min(seconds, self._typical) if self.samples > 1 else seconds
        # A straggler counts for little, or it would hide the next one.
        error, weight = min(seconds - self._typical, self._typical), max(0.1, 1 / self.samples)
        self._typical += weight * error
        self._spread += 0.1 * (abs(error) - self._spread)
        self._latency = max(min(self._typical, 1.25 * min(self._floors)), 1e-5)
        if self.samples == 1 and self.tls:  # the handshake took about as long as the request
            self._latency /= 2

    def _note_cost(self) -> None:
        """Keep the lowest CPU time for a request, since the loop also plans and connects."""
        began, self._cost_window_began = self._cost_window_began, self._cpu_clock()
        if self.samples > 1:
            most = MOST_REQUEST_CPU if self.samples < 2 * COST_WINDOW else self.request_cpu
            cost = (self._cost_window_began - began) / COST_WINDOW / LOOP_SHARE
            self.request_cpu = min(max(cost, LEAST_REQUEST_CPU), most)

    def outside_request_cost(self, function: Callable[..., T], *args: Any) -> T:
        """Do work on the loop that fewer requests would not save, such as decoding."""
        began = self._cpu_clock()
        try:
            return function(*args)
        finally:
            self._cost_window_began += self._cpu_clock() - began

    def begin_body(self, size: int) -> Body:
        self._under_way += size
        now = self.clock()
        return Body(size, self._under_way, now, self.busy_time(now))

    def end_body(self, body: Body, complete: bool) -> None:
        """A body takes as long as the link needs for all the bytes that were under way."""
        self._under_way -= body.size
        if not complete:
            return
        now = self.clock()
        seconds = now - body.began
        # The loop is busiest during the first replies, and too low a first rate would persist.
        longest_lag = LONGEST_LAG * (4 if self._timed_bytes < 2e6 else 1)
        busy = self.busy_time(now) - body.busy
        # If the loop hardly rested, it was the loop that held things up, however long that took.
        own_lag = min(busy, seconds if busy > 0.9 * seconds else longest_lag)
        self._carried = 0.95 * self._carried + body.under_way
        one_stream = min(body.size / 50e6, 0.003)  # what it may take even on an empty link
        self._waited = 0.95 * self._waited + max(seconds - own_lag - one_stream, 0)
        self._timed_bytes += body.size
        if body.size >= 1 << 19:
            rate = body.size / max(seconds, 1e-4)
            known = self._stream_rate or rate
            # A slow body may only have shared the link, so it says less than a quick one.
            self._stream_rate = known + (0.3 if rate > known else 0.03) * (rate - known)

    @property
    def latency(self) -> float:
        """Seconds to the first byte, without the queueing that our own load adds."""
        return self._latency

    @property
    def late_after(self) -> float:
        """When a first byte is overdue. Our loop's lag is in the samples, and so postpones it."""
        if not self.samples:
            return 2.0
        return max(1.6 * self._typical, self._typical + 4 * self._spread) + 0.005

    @property
    def rate(self) -> float:
        """Bytes a second over all streams."""
        return min(self._carried / max(self._waited, 1e-6), FASTEST_RATE)

    @property
    def rate_is_measured(self) -> bool:
        return self._timed_bytes > 200e3

    @property
    def stream_rate(self) -> float:
        """Bytes a second on one connection; at first, a TCP window each round trip."""
        return self._stream_rate or min(2e6 / self.latency, 100e6)

    def request_cost(self, limit: float) -> float:
        """Seconds that one more request adds to a long read."""
        return max(self.request_cpu, self.latency / limit)

    def gap(self, limit: float, price: float = BYTE_PRICE) -> int:
        """The most needless bytes that cost less than a request."""
        worth = self.request_cost(limit) * self.rate / price
        return int(min(worth, self.latency * self.stream_rate))

    def longest(self, total: float) -> int:
        """The size of request for reading `total` bytes: enough streams to fill a fast link."""
        round_trip = self.stream_rate * max(self.latency, 0.01)
        return int(min(max(total / 32, round_trip / 2, 1 << 19), max(2 * round_trip, 2 << 20), 8e6))
