"""Opening connections to a distant endpoint ahead of the requests that will need them."""

import math
from collections.abc import Awaitable, Callable

from shardwise.concurrency.tasks import each
from shardwise.errors import NotFoundError, ShardwiseError, ThrottledError
from shardwise.traffic.limiter import Limiter
from shardwise.traffic.link import Link

# Seconds to a first byte. A store answers well within this, so the rest is distance, which
# connecting crosses twice more. Nearer, the added requests take longer than they save.
FAR = 0.08
KEPT = 15.0  # seconds that an idle connection is likely to last; S3 closes it after about 20
FEW = 32  # connections, which are not worth requests of their own


class Warmer:
    """No HTTP client of ours connects without a request, so each costs a one-byte read."""

    def __init__(self, link: Link, limiter: Limiter) -> None:
        self._link, self._limiter = link, limiter
        self._opened, self._needed_at = 0, -math.inf
        self._has_failed = False

    @property
    def pays(self) -> bool:
        return self._link.latency > FAR and not (self._limiter.throttled or self._has_failed)

    async def open(self, wanted: int, touch: Callable[[], Awaitable[object]]) -> None:
        """Open connections until there are `wanted`. A failure only turns this off."""
        now, wanted = self._link.clock(), min(wanted, self._limiter.limit)
        if now - self._needed_at > KEPT:
            self._opened = 0
        self._needed_at, in_use = now, self._limiter.used
        if wanted - max(self._opened, in_use) < FEW:
            return
        self._opened = wanted

        async def connect(_: int) -> None:
            await self._limiter.acquire()  # or later requests would open yet more
            try:
                await touch()
            except NotFoundError:
                pass
            except ShardwiseError as error:
                self._has_failed = True
                if isinstance(error, ThrottledError):
                    self._limiter.note_refusal()
            finally:
                self._limiter.release()

        await each(connect, range(wanted - in_use), lambda: wanted)
