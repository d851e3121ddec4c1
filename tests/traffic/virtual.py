"""A loop whose clock jumps to the next timer, and a store behind a modelled link."""

import asyncio
import selectors

from shardwise.concurrency import runtime
from shardwise.errors import ThrottledError
from shardwise.store.contract import ObjectInfo, Reply, Store
from shardwise.traffic.channel import Channel, Endpoint
from shardwise.traffic.link import Link


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: nothing is left that could happen"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.clock, self.computed = _Selector(), 0.0
        super().__init__(self.clock)

    def time(self):
        return self.clock.now

    def compute(self, seconds):
        """As if the loop were busy."""
        self.clock.now += seconds
        self.computed += seconds


class _Zeros(Reply):
    def __init__(self, store, start, stop):
        self._store, self.start, self._size = store, start, stop - start
        self.info = ObjectInfo(1 << 40, "1")

    async def stream(self):
        store, now = self._store, asyncio.get_running_loop().time()
        store.free_at = max(store.free_at, now) + self._size / store.rate
        await asyncio.sleep(store.free_at - now)
        yield bytes(self._size)


class ModelStore(Store):
    """`delay(store)` gives the time to each first byte, or raises."""

    head = write = delete = list = None

    def __init__(self, delay, rate=1e12, capacity=10**6):
        self.delay, self.rate, self.capacity = delay, rate, capacity
        self.keys, self.in_flight, self.peak, self.refused, self.free_at = [], 0, 0, 0, 0.0

    async def read(self, key, start=0, stop=None, *, version=None):
        self.keys.append(key)
        if self.in_flight >= self.capacity:
            self.refused += 1
            await asyncio.sleep(self.delay(self))
            raise ThrottledError("slow down")
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            await asyncio.sleep(self.delay(self))
        finally:
            self.in_flight -= 1
        return _Zeros(self, start, stop or 1)


def simulate(store, scenario, tls=False):
    """Run `scenario(channel, loop)` in virtual time; return the channel's stats and the time."""

    async def main():
        loop = asyncio.get_running_loop()
        async with runtime.lend_loop():
            endpoint = Endpoint(Link(loop.time, lambda: loop.computed, tls))
            endpoint.retry.uniform = lambda low, high: (low + high) / 2
            runtime.current().shared(("endpoint", store.endpoint), lambda: endpoint)
            channel = Channel(store)
            await scenario(channel, loop)
            assert endpoint.limiter.used == 0
            return channel.stats, loop.time()

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main())
