"""A loop whose clock jumps to the next timer, and a store behind a modelled link."""

import asyncio
import random
import selectors

from shardwise.concurrency import runtime
from shardwise.concurrency.tuning import Clock, Tuning
from shardwise.errors import ThrottledError
from shardwise.storage.opening import resolve
from shardwise.store.contract import ObjectInfo, Reply, Store
from shardwise.traffic.driver import send_alone
from shardwise.traffic.request import Request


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


class _Middle(random.Random):
    def uniform(self, low, high):
        return (low + high) / 2


class Client:
    def __init__(self, store):
        self.storage = resolve(store)
        self.endpoint = self.storage.route().endpoint

    def fetch(self, key, start=0, stop=None, delay=0.0):
        return send_alone(Request(self.storage.route(), key, start, stop, delay=delay))


def simulate(store, scenario, tls=False):
    """Runs `scenario(client, loop)` in virtual time. Returns the client's stats and the time."""

    async def main():
        loop = asyncio.get_running_loop()
        tuning = Tuning(cores=1, inline_work=1 << 30)  # virtual time does not wait for a worker
        own = runtime.Runtime(
            loop,
            tuning=tuning,
            clock=Clock(lambda: 1e9 + loop.time(), loop.time, lambda: loop.computed),
        )
        own.random = _Middle()
        runtime.in_this_context.set(own)
        store.url = "https://model" if tls else store.url
        await scenario(client := Client(store), loop)
        assert client.endpoint.limiter.used == 0
        return client.storage.stats, loop.time()

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main())
