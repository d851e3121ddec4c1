"""The thresholds and traffic rules of a process. Tests and benchmarks give it others."""

import enum
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwise.concurrency.cores import usable_cores


class Rule(enum.Enum):
    """The traffic rules, each with a case that is at least 5% slower without it.

    `python -m benchmarks.rules` switches them off one at a time.
    """

    MERGE = "plane", "fetch the gap between two ranges if that is quicker than another request"
    SPLIT = "scan", "fetch a long range over several connections"
    WHOLE_SHARD = "throttle-series", "fetch a small shard with its index, in one request"
    TRIAL = "throttle-series", "fetch a few shards whole before the rate is known"
    MEASURE_RATE = "plane", "learn the link's rate from the replies"
    WIDE_START = "series", "begin with as many requests as one round trip takes to send"
    GROW = "tls-long", "allow more requests while the answers are prompt"
    THROTTLE = "throttle-series", "allow only as many requests as a throttling server accepts"
    REPLAN = "throttle-series", "plan a shard anew after a throttle"
    PRIORITY = "beside-scan", "let indexes and short reads pass a long read"
    WARM = "wan-patches", "open connections to a distant store while the indexes are under way"
    HEDGE = "tail-tiles", "send a late request again"
    LEAN = "near-unsharded", "send small reads over our own connections"
    ARENA = "plane", "keep decoded chunks side by side, in huge pages"
    READ_AHEAD = "steps-still", "fetch the next steps of a loop"
    GATHER = "steps-still", "read a loop's steps within one layer of chunks as one"

    @property
    def case(self) -> str:
        return self.value[0]


class Clock(NamedTuple):
    wall: Callable[[], float] = time.time
    """For ages, since other clocks stand still while a laptop sleeps, or differ by process."""
    monotonic: Callable[[], float] = time.perf_counter
    cpu: Callable[[], float] = time.thread_time


@dataclass(frozen=True, kw_only=True)
class Tuning:
    without: frozenset[Rule] = frozenset()
    cores: int = field(default_factory=usable_cores)

    # In place of what is measured of a link, and of what follows from that.
    latency: float | None = None
    rate: float | None = None
    stream_rate: float | None = None
    gap: int | None = None
    longest: int | None = None

    most_requests: int = 512
    """In flight to one endpoint."""
    pinned_attempts: int = 3
    """Before a reader stops racing a writer, and takes a whole object in one request."""
    first_pause: float = 0.05
    """Seconds before a first retry."""
    grace: float = 1.0
    """Seconds between changing remote metadata and touching the objects that it described.

    Requests that left before the change have landed by then, and the next metadata has another
    Last-Modified, even if its bytes are the same.
    """
    lease: float = 5.0
    """Seconds for which a claim's marker must stay as it is before another writer takes over."""
    looks_for_holder: bool = True
    """Whether a claim is taken over at once if its holder was a process here, and has ended."""
    inline_work: int = 256 << 10
    """Bytes that decode in about the time of a hop to a worker and back."""
    batch_bytes: int = 2 << 20
    """Decoded bytes that one worker encodes at a time."""
    buffered_shard: int = 8 << 20
    """Decoded bytes. A larger shard is streamed while it is written."""
    least_spooled: int = 4 << 20
    """Bytes. A smaller shard is held in memory, however small the budget."""
