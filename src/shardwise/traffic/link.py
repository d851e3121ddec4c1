"""What is known about the way to one endpoint, and what follows for the size of requests."""

import math
import time
from collections.abc import Callable

REQUEST_CPU = 0.0005  # seconds of our own time that a request costs, whatever its size
FASTEST_RATE = 1e9  # bytes a second; past it, copying is what a needless byte costs
FLOOR_MEMORY = 10.0  # seconds after which the least latency is learned anew


class Link:
    """Until bodies have been timed the link is taken for thin, as that mistake is the cheaper."""

    def __init__(
        self,
        clock: Callable[[], float] = time.perf_counter,
        cpu_clock: Callable[[], float] = time.process_time,
    ) -> None:
        self.clock, self.cpu_clock = clock, cpu_clock
        self.samples = 0
        self._typical, self._spread = 0.05, 0.0
        self._floors, self._floors_since = [math.inf, math.inf], clock()
        self._stream_rate: float | None = None
        self._bytes, self._idle = 250e3, 0.002
        self._bodies, self._marks = 0, (0.0, 0.0)

    def note_first_byte(self, seconds: float) -> None:
        if (now := self.clock()) - self._floors_since > FLOOR_MEMORY:
            self._floors, self._floors_since = [math.inf, self._floors[0]], now
        self._floors[0] = min(self._floors[0], seconds)
        self.samples += 1
        if self.samples == 1 or seconds < self._typical / 4:
            self._typical = min(seconds, self._typical) if self.samples > 1 else seconds
        # A straggler counts for little, or it would hide the next one.
        error, weight = min(seconds - self._typical, self._typical), max(0.1, 1 / self.samples)
        self._typical += weight * error
        self._spread += 0.1 * (abs(error) - self._spread)

    def begin_body(self) -> float:
        self._count_idle_time()
        self._bodies += 1
        return self._marks[0]

    def end_body(self, size: int, began: float) -> None:
        self._count_idle_time()
        self._bodies -= 1
        self._bytes += size
        if self._bytes > 32e6 or self._idle > 2:
            self._bytes, self._idle = self._bytes / 2, self._idle / 2
        if size >= 1 << 19:
            rate = size / max(self._marks[0] - began, 1e-4)
            known = self._stream_rate or rate
            # A slow body may only have shared the link, so it says less than a quick one.
            self._stream_rate = known + (0.3 if rate > known else 0.03) * (rate - known)

    def _count_idle_time(self) -> None:
        """Only time spent waiting for bodies is the link's; time spent computing is ours."""
        wall, cpu = self._marks
        self._marks = self.clock(), self.cpu_clock()
        if self._bodies:
            self._idle += max(0.0, self._marks[0] - wall - (self._marks[1] - cpu))

    @property
    def latency(self) -> float:
        """Seconds to the first byte, without the queueing that our own load adds."""
        return min(self._typical, 1.25 * min(self._floors))

    @property
    def late_after(self) -> float:
        """When a first byte is overdue. Our loop's lag is in the samples, and so postpones it."""
        if not self.samples:
            return 2.0
        return max(1.6 * self._typical, self._typical + 4 * self._spread) + 0.005

    @property
    def rate(self) -> float:
        """Bytes a second over all streams."""
        return min(self._bytes / self._idle, FASTEST_RATE)

    @property
    def rate_is_measured(self) -> bool:
        return self._bytes > 1e6

    @property
    def stream_rate(self) -> float:
        """Bytes a second on one connection; at first, a TCP window each round trip."""
        return self._stream_rate or min(2e6 / self.latency, 100e6)

    def request_cost(self, limit: int) -> float:
        """Seconds that one more request adds to a long read."""
        return max(REQUEST_CPU, self.latency / limit)

    def gap(self, limit: int) -> int:
        """The most needless bytes that cost less than a request."""
        return int(min(self.request_cost(limit) * self.rate, self.latency * self.stream_rate))

    def longest(self, total: float) -> int:
        """The size of request for reading `total` bytes: enough streams to fill a fat link."""
        round_trip = self.stream_rate * max(self.latency, 0.01)
        return int(min(max(total / 32, round_trip / 2, 1 << 19), max(2 * round_trip, 2 << 20), 8e6))
