"""Noticing a loop that rewrites one shard again and again."""

import inspect
import warnings
from collections import Counter
from collections.abc import Iterable

from shardwise.plan.tiling import Position

TOO_OFTEN = 10  # by then, a shard that is being filled has cost ten times its bytes in traffic
MOST_COUNTED = 4096  # shards


class Rewrites:
    def __init__(self) -> None:
        self._counts, self._due, self._warned = Counter[Position](), False, False

    def note(self, positions: Iterable[Position]) -> None:
        if len(self._counts) > MOST_COUNTED:
            self._counts.clear()
        for position in positions:
            self._counts[position] += 1
            self._due |= self._counts[position] >= TOO_OFTEN

    def warn_once(self, url: str, what: str) -> None:
        """Warns if that is due. Call it on the caller's thread, before a write."""
        if self._due and not self._warned:
            self._warned = True
            warnings.warn(
                f"{url}: one {what} has been read and written again {TOO_OFTEN} times, once for "
                "each small write. Put the writes in `with a.batch():`, or add frames through "
                "`with a.appender() as frames:`",
                stacklevel=_first_outside(),
            )


def _first_outside() -> int:
    """The `stacklevel` of the user's own line."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith("shardwise."):
        frame, level = frame.f_back, level + 1
    return level
