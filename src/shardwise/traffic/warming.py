"""Opening connections to a distant store while a call waits for its indexes."""

import asyncio
from collections.abc import Callable

from shardwise.concurrency.tuning import Rule
from shardwise.errors import NotFoundError, ShardwiseError, ThrottledError
from shardwise.traffic.driver import Driver
from shardwise.traffic.endpoint import Endpoint
from shardwise.traffic.lean.pool import KEEP_ALIVE
from shardwise.traffic.request import Request, Route

FEW_CONNECTIONS = 32  # which are not worth requests of their own


def warming_pays(endpoint: Endpoint) -> bool:
    link, is_refused = endpoint.link, endpoint.limiter.throttled or endpoint.warming_failed
    return link.is_far and link.uses(Rule.WARM) and not is_refused


async def warm(route: Route, key: str, expected: Callable[[], int]) -> None:
    """Opens connections for the `expected` requests, each with a read of one byte."""
    route, endpoint, driver = route._replace(hedges=False), route.endpoint, Driver()

    async def touch(_: int) -> None:
        request = Request(route, key, 0, 1)
        request.retries = False
        try:
            await request
        except NotFoundError:
            pass
        except ShardwiseError as error:
            endpoint.warming_failed = True
            if isinstance(error, ThrottledError):
                endpoint.limiter.note_refusal()

    wanted = 0
    while wanted < (wanted := expected()):  # until all indexes are asked for
        await asyncio.sleep(0)
    count = _lacking(endpoint, min(wanted, endpoint.limiter.limit))
    await driver.run(driver.each(touch, range(count), lambda: count))


def _lacking(endpoint: Endpoint, wanted: int) -> int:
    """How many connections to open beside those in use, unless they were opened lately."""
    now, (warmed, warmed_at) = endpoint.link.clock(), endpoint.warmed
    warmed = warmed if now - warmed_at < KEEP_ALIVE else 0
    is_enough = wanted - max(warmed, endpoint.limiter.used) < FEW_CONNECTIONS
    endpoint.warmed = warmed if is_enough else wanted, now
    return 0 if is_enough else wanted - endpoint.limiter.used
