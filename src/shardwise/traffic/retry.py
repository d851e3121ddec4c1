"""When to try again, and when to give up."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from shardwise.errors import StoreError, ThrottledError, TransientError


@dataclass
class RetryPolicy:
    attempts: int = 10
    attempts_unreached: int = 4  # an endpoint that has never answered is likely mistyped
    first_pause: float = 0.05
    longest_pause: float = 4.0
    throttled_for: float = 30.0
    conflicts_for: float = 300.0
    uniform: Callable[[float, float], float] = random.SystemRandom().uniform

    def pause(self, error: TransientError, failures: int, elapsed: float, reached: bool) -> float:
        """Seconds before the next attempt. Raises if there is to be none."""
        pause = min(self.first_pause * 2 ** min(failures - 1, 20), self.longest_pause)
        if not isinstance(error, ThrottledError):
            if failures < (self.attempts if reached else self.attempts_unreached):
                return self.uniform(pause / 2, pause)
        elif elapsed + (error.retry_after or 0) < self.throttled_for:
            # The lowered limit does the pacing at first.
            return (error.retry_after or 0) + self.uniform(0, min(pause / 2, 1.0))
        raise StoreError(f"{error} (gave up after {failures} attempts)") from error
