"""When to try again, and when to give up."""

from dataclasses import dataclass

from shardwise.concurrency import runtime
from shardwise.errors import ThrottledError, TransientError
from shardwise.store.remote import GaveUpError


@dataclass
class Failures:
    """The failed attempts of one request."""

    all: int = 0
    errors: int = 0
    """Those other than throttling, whose retries are limited by time instead of by number."""
    since: float = 0.0


@dataclass
class RetryPolicy:
    attempts: int = 10
    attempts_unreached: int = 4  # an endpoint that has never answered is likely mistyped
    longest_pause: float = 4.0
    throttled_for: float = 30.0
    conflicts_for: float = 300.0

    @staticmethod
    def uniform(low: float, high: float) -> float:
        return runtime.current().random.uniform(low, high)

    def pause(self, error: TransientError, failed: Failures, now: float, reached: bool) -> float:
        """Seconds before the next attempt. Raises if there is to be none."""
        if isinstance(error, GaveUpError):
            raise error
        if not failed.all:
            failed.since = now
        failed.all += 1
        first = runtime.current().tuning.first_pause
        pause = min(first * 2 ** min(failed.all - 1, 20), self.longest_pause)
        ending = f"gave up after {failed.all} attempts"
        if not isinstance(error, ThrottledError):
            failed.errors += 1
            if failed.errors < (self.attempts if reached else self.attempts_unreached):
                return self.uniform(pause / 2, pause)
            raise GaveUpError(f"{error} ({ending})") from error
        if now - failed.since + (error.retry_after or 0) < self.throttled_for:
            # The lowered limit does the pacing at first.
            return (error.retry_after or 0) + self.uniform(0, min(pause / 2, 1.0))
        if error.retry_after:
            ending += f"; the host's Retry-After asks for a wait of {error.retry_after:.0f} s"
        last = _StillThrottledError(f"{error} ({ending})")
        last.retry_after = error.retry_after
        raise last from error


def policy() -> RetryPolicy:
    return runtime.current().shared(RetryPolicy, RetryPolicy)


class _StillThrottledError(GaveUpError, ThrottledError):
    pass
