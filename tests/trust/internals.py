"""All that the simulation knows of shardwise's insides, besides `Upload` in the faulty store."""

import asyncio
import contextlib
import contextvars
import tempfile
import types
from unittest import mock

from shardwise import runtime
from shardwise.traffic.channel import Endpoint
from shardwise.traffic.gate import Gate
from shardwise.traffic.link import Link
from tests.trust.virtual_time import VirtualPool

_runtime = contextvars.ContextVar("runtime")


class SmallLink(Link):
    """Merges and splits requests at the scale of these tiny shards."""

    def __init__(self, dice):
        super().__init__(asyncio.get_running_loop().time, lambda: 0.0)
        self._gap, self._longest = dice.choice([0, 40, 1 << 20]), dice.choice([48, 200, 1 << 20])
        self._rate = dice.choice([1e3, 1e9])

    rate_is_measured = True
    rate = property(lambda self: self._rate)

    def gap(self, limit):
        return self._gap

    def longest(self, total):
        return self._longest


class Internals:
    def __init__(self, dice):
        self._dice, self._gates, self._spools = dice, [], []

    def become_a_process(self):
        """This task, and those that it starts, get a link, budget and turns of their own."""
        _runtime.set(own := runtime.Runtime())
        own._loop, own._pool = asyncio.get_running_loop(), VirtualPool(self._dice)

    def held(self):
        return {
            "slots or memory": sum(gate.used for gate in self._gates),
            "spools": sum(not spool.closed for spool in self._spools),
        }

    def _endpoint(self):
        endpoint = Endpoint(SmallLink(self._dice))
        endpoint.retry.uniform = self._dice.uniform
        endpoint.limiter._most = self._dice.choice([2, 512])
        endpoint.limiter._set(endpoint.limiter.capacity)
        return endpoint

    @contextlib.contextmanager
    def patched(self):
        pick, make_spool, make_gate = self._dice.choice, tempfile.TemporaryFile, Gate.__init__

        def spool():
            self._spools.append(make_spool())
            return self._spools[-1]

        def gate(new, capacity):
            make_gate(new, capacity)
            self._gates.append(new)

        def put_async(store, *args, **options):
            return store.put_async(*args, **options)

        patches = {
            "shardwise.runtime.current": _runtime.get,
            "shardwise.runtime.CORES": 1,  # with more, a worker blocks until its helpers end
            "shardwise.traffic.channel.Endpoint": self._endpoint,
            "shardwise.traffic.gate.Gate.__init__": gate,
            "shardwise.store.upload.obstore": types.SimpleNamespace(put_async=put_async),
            "tempfile.TemporaryFile": spool,
            # Thresholds that let tiny shards take the paths of large ones.
            "shardwise.aio.writer.AHEAD": 3,
            "shardwise.aio.writer.BUFFERED": pick([0, 1 << 20]),
            "shardwise.plan.edit.BATCH_BYTES": pick([40, 1 << 20]),
            "shardwise.aio.shard_stream.BATCH_BYTES": 64,
            "shardwise.aio.remote_reader.INLINE_WORK": pick([0, 1 << 20]),
            "shardwise.store.upload._WORTH_A_HOP": 64,
        }
        with contextlib.ExitStack() as stack:
            for name, value in patches.items():
                stack.enter_context(mock.patch(name, value))
            yield
