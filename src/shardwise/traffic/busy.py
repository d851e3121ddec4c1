"""The lag that our own loop adds to a reply, which must not be blamed on the link."""

import asyncio
from collections.abc import Callable


class BusyClock:
    """It runs from when it is read until the loop has come round again.

    That covers the loop's other work, and its waits for the GIL or for a core. The process's CPU
    time would also count threads that delay nothing.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._total = clock, 0.0
        self._since: float | None = None

    def read(self, now: float) -> float:
        if self._since is None:
            self._since = now
            asyncio.get_running_loop().call_soon(self._stop, now)
        return self._total + now - self._since

    def _stop(self, since: float) -> None:
        self._total, self._since = self._total + self._clock() - since, None
