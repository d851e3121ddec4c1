"""All that the simulation knows of shardwise's insides, besides `Upload` in the faulty store."""

import asyncio
import contextlib
import contextvars
import tempfile
import threading
import types
from unittest import mock

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.gate import Gate
from shardwise.nodes.files import read_file
from shardwise.traffic.channel import Endpoint
from shardwise.traffic.link import Link
from tests.trust.medium import Process, process
from tests.trust.virtual_time import VirtualPool, pause

_runtime = contextvars.ContextVar("runtime")


async def _nothing(*_, **__):
    pass


GUARDS = {
    "checks": {"shardwise.nodes.checks.ArrayCheck.judge": lambda *_: None},
    "last checks": {"shardwise.traffic.channel.Channel.guarded": lambda channel, _: channel},
    "claims": {"shardwise.nodes.claim.Claim._is_free": lambda *_: True},
    "takeovers": {"shardwise.nodes.claim.ClaimCheck.judge": lambda *_: None},
    "withdrawal": {"shardwise.nodes.replacing.withdraw": _nothing},
    "withdrawal of copies": {"shardwise.nodes.replacing.withdraw_from_ancestors": _nothing},
    "grace": {"shardwise.nodes.replacing.GRACE": 0},
    "recovery": {"shardwise.nodes.recovery.recover": _nothing},
    "erasing": {
        "shardwise.nodes.growth.erase_beyond": _nothing,
        "shardwise.nodes.recovery.erase_beyond": _nothing,
    },
    "fence": {"shardwise.nodes.recovery.rewrite_unchanged": lambda *it, **_: read_file(*it)},
}
"""How to switch off each of the guards of whole arrays."""


class SmallLink(Link):
    """Merges and splits requests at the scale of these tiny shards."""

    def __init__(self, dice):
        super().__init__(asyncio.get_running_loop().time, cpu_clock=float)
        self._gap, self._longest = dice.choice([0, 40, 1 << 20]), dice.choice([48, 200, 1 << 20])
        self._rate = dice.choice([1e3, 1e9])

    rate_is_measured = True
    rate = property(lambda self: self._rate)

    def gap(self, limit, price=None):
        return self._gap

    def longest(self, total):
        return self._longest


class _WorkerLock:
    """For a worker that waits for memory. All of them run on one real thread."""

    locked = False

    def acquire(self):
        while self.locked:
            pause(0.001)
        self.locked = True

    def release(self):
        self.locked = False


class Internals:
    def __init__(self, dice, without):
        self._without = GUARDS.get(without, {})
        self._dice, self._gates, self._spools = dice, [], []

    def become_a_process(self):
        """This task, and those that it starts, get a link, budget and turns of their own."""
        _runtime.set(own := runtime.Runtime(asyncio.get_running_loop()))
        own.pool = VirtualPool(self._dice)
        process.set(Process())

    def held(self):
        return {
            "slots or memory": sum(gate.used for gate in self._gates),
            "spools": sum(not spool.closed for spool in self._spools),
        }

    @staticmethod
    def reads_ahead(task):
        return task.get_coro().__qualname__ == "StrideReader._fetch"

    def _endpoint(self, link):
        endpoint = Endpoint(SmallLink(self._dice))
        endpoint.retry.uniform = self._dice.uniform
        endpoint.limiter._most = self._dice.choice([2, 512])
        endpoint.limiter._set(endpoint.limiter.capacity)
        return endpoint

    @contextlib.contextmanager
    def patched(self):
        pick, make_spool = self._dice.choice, tempfile.TemporaryFile

        def spool():
            self._spools.append(make_spool())
            return self._spools[-1]

        def watched(kind):
            make = kind.__init__

            def init(new, capacity):
                make(new, capacity)
                self._gates.append(new)

            return init

        def put_async(store, *args, **options):
            return store.put_async(*args, **options)

        patches = {
            "shardwise.concurrency.runtime.current": _runtime.get,
            "shardwise.concurrency.pool.CORES": 1,  # or a worker would block on its helpers
            "shardwise.traffic.channel.Endpoint": self._endpoint,
            "shardwise.concurrency.gate.Gate.__init__": watched(Gate),
            "shardwise.concurrency.budget.Budget.__init__": watched(Budget),
            "shardwise.concurrency.budget.threading": types.SimpleNamespace(
                Lock=_WorkerLock, RLock=threading.RLock
            ),
            "shardwise.store.bucket.extension.obstore.put_async": put_async,
            "tempfile.TemporaryFile": spool,
            "secrets.token_hex": lambda count: self._dice.randbytes(count).hex(),
            "shardwise.nodes.claim._machine": pick([lambda: None, lambda: "the same for all"]),
            "shardwise.source.changes.time": lambda: 1e9 + asyncio.get_running_loop().time(),
            # Thresholds that let tiny shards take the paths of large ones.
            "shardwise.engine.writing.object_writer.AHEAD": 3,
            "shardwise.engine.writing.object_writer.BUFFERED": pick([0, 1 << 20]),
            "shardwise.plan.edit.BATCH_BYTES": pick([40, 1 << 20]),
            "shardwise.engine.writing.shard_stream.BATCH_BYTES": 64,
            "shardwise.source.remote.CORES": 1,
            "shardwise.source.remote.LEAST_SPOOLED": pick([160, 1 << 20]),
            "shardwise.source.remote.SPOOLING_STREAMS": 2,
            "shardwise.engine.decoding.CORES": 1,
            "shardwise.source.remote.INLINE_WORK": pick([0, 1 << 20]),
            "shardwise.store.bucket.upload._WORTH_A_HOP": 64,
        }
        with contextlib.ExitStack() as stack:
            for name, value in (patches | self._without).items():
                stack.enter_context(mock.patch(name, value))
            yield
