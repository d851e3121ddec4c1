"""How many requests may be in flight to one endpoint."""

import math

from shardwise.concurrency.semaphore import Semaphore
from shardwise.concurrency.tuning import Rule
from shardwise.traffic.link import Link

FEWEST = 2  # so that one straggler does not stop everything
FEW = 16  # a refusal with fewer in flight says little about how many the server takes
FIRST = 64  # at the least; few servers refuse that many
USUAL_LATENCY = 0.03  # of a bucket; it stands in where another library has read the metadata
WIDEST_START = 384  # connections; opening more at once takes longer than a distant round trip
# Seconds of the loop's time for each of the first few requests on a new connection. A handshake
# takes about 1 ms.
PLAIN_START, TLS_START = 0.00012, 0.0003
TLS_STEP = 1 / 8  # of growth for each prompt answer: a handshake costs as much as several requests
CAUTION = 3.0  # seconds after a refusal in which the limit creeps and nothing is hedged


class Limiter(Semaphore):
    def __init__(self, link: Link, most: int) -> None:
        self._link, self._most = link, most
        super().__init__(min(self._first_limit(USUAL_LATENCY), most))
        self._refused_at = -math.inf
        self._peak, self._peak_at = 0, -math.inf
        """The most in flight at an answer of the last round trip or two, and when that was."""

    @property
    def limit(self) -> int:
        return int(self.capacity)

    @property
    def reached(self) -> bool:
        return self.used >= self.limit * 0.75

    @property
    def bottleneck(self) -> float:
        """The limit, if it is holding requests back."""
        return self.capacity if self.reached or self.throttled else math.inf

    @property
    def throttled(self) -> bool:
        return self._link.clock() - self._refused_at < CAUTION

    def _first_limit(self, latency: float) -> float:
        """As many as the loop can keep busy, since most reads are too short to ramp up."""
        each = TLS_START if self._link.tls else PLAIN_START
        widest = WIDEST_START if self._link.uses(Rule.WIDE_START) else FIRST
        return min(max(latency / each, FIRST), widest)

    def _set(self, limit: float) -> None:
        self.capacity = min(max(limit, FEWEST), self._most)
        self.admit()

    def _note_answer(self) -> None:
        now = self._link.clock()
        if self.used >= self._peak or now - self._peak_at > 2 * self._link.latency:
            self._peak, self._peak_at = self.used, now

    def note_first_byte(self, seconds: float) -> None:
        link = self._link
        self._note_answer()
        if link.samples == 1 and not self.throttled:
            self._set(self._first_limit(link.latency))
        is_prompt = self.reached and seconds < 1.25 * link.latency  # else it teaches nothing
        if is_prompt and (not link.is_far or len(self.queue) > 2 * self.capacity):
            self._grow()

    def note_write(self, seconds: float) -> None:
        """Learns from a write. One that took about a round trip has met no queue."""
        self._note_answer()
        if self.reached and seconds < 1.5 * self._link.latency:
            self._grow()

    def _grow(self) -> None:
        if self._link.uses(Rule.GROW):
            step = TLS_STEP if self._link.tls else 1
            self._set(self.capacity + (1 / self.capacity if self.throttled else step))

    def note_refusal(self) -> None:
        """Lowers the limit by one, so that a round trip leaves it at the number accepted.

        A fixed factor would take many rounds to fall far, and overreact to a stray 503.
        """
        if not self._link.uses(Rule.THROTTLE):
            return
        self._note_answer()
        if not self.throttled and self._peak > FEW:  # those accepted may have been answered first
            self.capacity = min(self.capacity, self._peak)
        self._refused_at = self._link.clock()
        self._set(self.capacity - 1)
