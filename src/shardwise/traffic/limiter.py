"""How many requests may be in flight to one endpoint."""

import math
import resource
import statistics

from shardwise.concurrency.gate import Gate
from shardwise.traffic.link import LOOP_SHARE, Link

FEWEST = 2  # so that one straggler does not stop everything
FEWEST_UNTHROTTLED = 16  # a server that is slow at this many would be slow at fewer
FIRST = 64  # at the least; few servers refuse that many
USUAL_LATENCY = 0.03  # of a bucket; it stands in where another library has read the metadata
WIDEST_START = 384  # connections; opening more at once takes longer than a distant round trip
# Seconds of CPU that a new connection adds to each of the first few requests on it. A handshake
# takes about 1 ms.
PLAIN_CONNECTING, TLS_CONNECTING = 0.00002, 0.00025
TLS_STEP = 1 / 8  # of growth for each prompt answer: a handshake costs as much as several requests
CAUTION = 3.0  # seconds after a refusal in which the limit creeps and nothing is hedged


def _most() -> int:
    """Each request holds a socket, and the program needs descriptors too."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 512 if descriptors < 0 else min(512, descriptors // 2)


class Limiter(Gate):
    def __init__(self, link: Link) -> None:
        self._link, self._most = link, _most()
        self._connecting = TLS_CONNECTING if link.tls else PLAIN_CONNECTING
        super().__init__(min(self._first_limit(USUAL_LATENCY), self._most))
        self._refused_at = -math.inf
        self._round: list[float] = []
        self._round_began, self._slow_rounds = link.clock(), 0

    @property
    def limit(self) -> int:
        return int(self.capacity)

    @property
    def reached(self) -> bool:
        return self.used >= self.capacity * 0.75

    @property
    def bottleneck(self) -> float:
        """The limit, if it is holding requests back."""
        return self.capacity if self.reached or self.throttled else math.inf

    @property
    def throttled(self) -> bool:
        return self._link.clock() - self._refused_at < CAUTION

    def _first_limit(self, latency: float) -> float:
        """Most reads are too short to ramp up, so begin with as many as the loop can keep busy."""
        each = LOOP_SHARE * self._link.request_cpu + self._connecting
        return min(max(latency / each, FIRST), WIDEST_START)

    def _set(self, limit: float) -> None:
        self.capacity = min(max(limit, FEWEST), self._most)
        self.admit()

    def note_first_byte(self, seconds: float, busy: float) -> None:
        """`busy` is how much of that time our own loop caused, which is not the link's fault."""
        latency = self._link.latency
        if self._link.samples == 1 and not self.throttled:
            self._set(self._first_limit(latency))
        if not self.reached:
            return  # a limit that is not reached teaches nothing
        if seconds < 1.25 * latency:
            self._grow()
        self._round.append(seconds - busy)
        if len(self._round) >= 8 and self._link.clock() - self._round_began > seconds:
            slow = statistics.median(self._round) > 2 * latency + 0.002
            self._slow_rounds = self._slow_rounds + 1 if slow else 0
            if self._slow_rounds > 1:  # one slow round may be new connections
                self._set(max(self.capacity * 0.8, min(self.capacity, FEWEST_UNTHROTTLED)))
            self._round, self._round_began = [], self._link.clock()

    def note_write(self, seconds: float) -> None:
        """A write has no first byte to time, but one that took about a round trip met no queue."""
        if self.reached and seconds < 1.5 * self._link.latency:
            self._grow()

    def _grow(self) -> None:
        step = TLS_STEP if self._link.tls else 1
        self._set(self.capacity + (1 / self.capacity if self.throttled else step))

    def note_refusal(self) -> None:
        """Over a round trip the limit falls to the number of requests that were accepted.

        A fixed factor would take many rounds to fall far, and overreact to a stray 503.
        """
        if not self.throttled and self.used > FEWEST_UNTHROTTLED:
            self.capacity = min(self.capacity, self.used)
        self._refused_at = self._link.clock()
        self._set(self.capacity - 1)
