"""What is known about the way to one endpoint, and what follows for the size of requests."""

import math
from typing import NamedTuple

from shardwise.concurrency.runtime import Runtime
from shardwise.concurrency.tuning import Rule

# Seconds of CPU for a request, whatever its size.
LEAN_REQUEST_CPU, GENERAL_REQUEST_CPU = 0.00012, 0.0003
GENERAL_TLS_CPU = 0.0009  # with its share of the handshakes, of which that client makes many
# Needless bytes cost money, so they must save this many times the time that they take.
BYTE_PRICE = 3
# Seconds to a first byte. A store answers well within this, so the rest is distance, which
# connecting crosses twice more.
FAR = 0.08
FASTEST_RATE = 1e9  # bytes a second; past it, copying is what a needless byte costs
FLOOR_MEMORY = 10.0  # seconds after which the least latency is learned anew
SHORTEST_SPLIT = 512 << 10
LONGEST_LAG = 0.03  # seconds of a body's time that may be put down to our own busy loop
TIMED_BODY = 16 << 10  # a smaller body comes with its headers, and says nothing of the rate


class Body(NamedTuple):
    size: int
    under_way: int
    """The bytes of all bodies that were under way when it began."""
    began: float
    cpu: float


class Link:
    """Until replies have been timed, it assumes little bandwidth, which is the cheaper mistake."""

    def __init__(self, runtime: Runtime, tls: bool) -> None:
        self._runtime, self.tls, self.clock = runtime, tls, runtime.clock.monotonic
        self.general_cpu = GENERAL_TLS_CPU if tls else GENERAL_REQUEST_CPU
        self.request_cpu = self.general_cpu
        """Of the transport that small reads take."""
        self.samples = 0
        self._latency, self._typical, self._spread = 0.05, 0.05, 0.0
        self._floor = self._earlier_floor = math.inf
        self._floor_since = self.clock()
        self._stream_rate: float | None = None
        self._carried, self._waited = 250e3, 0.002
        self._under_way = self._timed_bytes = 0

    def uses(self, rule: Rule) -> bool:
        without = self._runtime.tuning.without
        return not without or rule not in without

    def note_first_byte(self, seconds: float, now: float) -> None:
        if now - self._floor_since > FLOOR_MEMORY:
            self._floor, self._earlier_floor, self._floor_since = math.inf, self._floor, now
        self._floor = min(self._floor, seconds)
        self.samples += 1
        if self.samples == 1 or seconds < self._typical / 4:
            self._typical = seconds
        # A straggler counts for little, or it would hide the next one.
        error = min(seconds - self._typical, self._typical)
        self._typical += max(0.1, 1 / self.samples) * error
        self._spread += 0.1 * (abs(error) - self._spread)
        self._latency = max(
            min(self._typical, 1.25 * self._floor, 1.25 * self._earlier_floor), 1e-5
        )
        if self.samples == 1 and self.tls:  # the handshake took about as long as the request
            self._latency /= 2

    def begin_body(self, size: int, now: float) -> Body | None:
        """Starts to time a body, if that can tell anything."""
        if size < TIMED_BODY or not self.uses(Rule.MEASURE_RATE):
            return None
        self._under_way += size
        return Body(size, self._under_way, now, self._runtime.clock.cpu())

    def end_body(self, body: Body, complete: bool) -> None:
        """Learns from a body, which takes as long as the link needs for all that was under way."""
        self._under_way -= body.size
        if not complete:
            return
        seconds = self.clock() - body.began
        own_lag = min(self._runtime.clock.cpu() - body.cpu, LONGEST_LAG)
        one_stream = min(body.size / 50e6, 0.003)  # what it may take even on an empty link
        self._carried = 0.95 * self._carried + body.under_way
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
        return self._runtime.tuning.latency or self._latency

    @property
    def is_far(self) -> bool:
        """Whether a new connection takes longer than waiting for one that is in use."""
        return self.latency > FAR

    @property
    def late_after(self) -> float:
        """When a first byte is overdue. Our loop's lag is in the samples, and so postpones it."""
        if not self.samples:
            return 2.0
        return max(1.6 * self._typical, self._typical + 4 * self._spread) + 0.005

    @property
    def rate(self) -> float:
        """Bytes a second over all streams."""
        fixed = self._runtime.tuning.rate
        return fixed or min(self._carried / max(self._waited, 1e-6), FASTEST_RATE)

    @property
    def rate_is_measured(self) -> bool:
        return self._timed_bytes > 200e3 or self._runtime.tuning.rate is not None

    @property
    def stream_rate(self) -> float:
        """Bytes a second on one connection; at first, a TCP window each round trip."""
        known = self._runtime.tuning.stream_rate or self._stream_rate
        return known or min(2e6 / self.latency, 100e6)

    def request_cost(self, limit: float) -> float:
        """Seconds that one more request adds to a long read."""
        return max(self.request_cpu, self.latency / limit)

    def gap(self, limit: float, price: float = BYTE_PRICE) -> int:
        """The most needless bytes that cost less than a request."""
        if (fixed := self._runtime.tuning.gap) is not None or not self.uses(Rule.MERGE):
            return fixed or 0
        cold = 0 if self.rate_is_measured else GENERAL_REQUEST_CPU  # each needs a new connection
        worth = max(self.request_cost(limit), cold) * self.rate / price
        return int(min(worth, self.latency * self.stream_rate))

    def longest(self, total: float) -> int:
        """The size of request for reading `total` bytes: enough streams to fill a fast link."""
        if (fixed := self._runtime.tuning.longest) or not self.uses(Rule.SPLIT):
            return fixed or 2**60
        round_trip = self.stream_rate * max(self.latency, 0.01)
        wanted = max(total / 32, round_trip / 2, SHORTEST_SPLIT)
        return int(min(wanted, max(2 * round_trip, 2 << 20), 8e6))
