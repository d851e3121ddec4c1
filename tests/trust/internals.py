"""All that the simulation knows of shardwise's insides, besides `Upload` in the faulty store."""

import asyncio
import contextlib
import tempfile
from unittest import mock

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.tuning import Clock, Tuning
from shardwise.nodes import claim, growth, recovery, replacing
from shardwise.nodes.checks import ArrayCheck
from shardwise.nodes.files import read_file
from shardwise.storage import check
from shardwise.storage.base import Storage
from shardwise.storage.local import LocalStorage
from shardwise.storage.remote import RemoteStorage
from shardwise.traffic.endpoint import Endpoint
from tests.trust.medium import Process, process
from tests.trust.virtual_time import VirtualPool, pause


async def _nothing(*_, **__):
    pass


GUARDS = {
    "checks": [(ArrayCheck, "judge", lambda *_: None)],
    "last checks": [(kind, "guarded", lambda it, _: it) for kind in (Storage, LocalStorage)],
    "gaps": [(check.Check, "unchanged_since", check.NEVER)],
    "claims": [(claim.Claim, "_is_free", lambda *_: True)],
    "takeovers": [(claim.ClaimCheck, "judge", lambda *_: None)],
    "withdrawal": [(replacing, "withdraw", _nothing)],
    "withdrawal of copies": [(replacing, "withdraw_from_ancestors", _nothing)],
    "grace": [(RemoteStorage, "let_readers_notice", _nothing)],
    "recovery": [(recovery, "recover", _nothing)],
    "erasing": [(growth, "erase_beyond", _nothing), (recovery, "erase_beyond", _nothing)],
    "fence": [(recovery, "rewrite_unchanged", lambda *it, **_: read_file(*it))],
}
"""How to switch off each of the guards of whole arrays. No tuning does that."""


class _WorkerLock:
    """For a worker that waits for memory. All of them run on one real thread."""

    locked = False

    def acquire(self):
        while self.locked:
            pause(0.001)
        self.locked = True

    def release(self):
        self.locked = False


class _Runtime(runtime.Runtime):
    """That of one simulated process. It remembers all that can be held."""

    def __init__(self, dice, tuning):
        loop, self.held = asyncio.get_running_loop(), []
        super().__init__(
            loop, tuning=tuning, clock=Clock(lambda: 1e9 + loop.time(), loop.time, float)
        )
        self.pool, self.random = VirtualPool(dice), dice

    def new_budget(self, memory):
        self.held.append(budget := Budget(memory, _WorkerLock))
        return budget

    def shared(self, key, make):
        found = super().shared(key, make)
        if isinstance(found, Endpoint) and found.limiter not in self.held:
            self.held.append(found.limiter)
        return found


class Internals:
    def __init__(self, dice, without):
        self._without = GUARDS.get(without, [])
        self._dice, self._runtimes, self._spools = dice, [], []

    def become_a_process(self):
        """This task, and those that it starts, get a link, budget and turns of their own."""
        pick = self._dice.choice
        tuning = Tuning(
            cores=1,  # or a worker would block on its helpers
            most_requests=pick([2, 512]),
            looks_for_holder=pick([True, False]),
            # Thresholds that let tiny shards take the paths of large ones.
            gap=pick([0, 40, 1 << 20]),
            longest=pick([48, 200, 1 << 20]),
            rate=pick([1e3, 1e9]),
            buffered_shard=pick([0, 1 << 20]),
            batch_bytes=pick([40, 1 << 20]),
            least_spooled=pick([160, 1 << 20]),
            inline_work=pick([0, 1 << 20]),
        )
        self._runtimes.append(own := _Runtime(self._dice, tuning))
        runtime.in_this_context.set(own)
        process.set(Process())

    async def idle(self):
        for own in self._runtimes:
            await own.idle()

    def held(self):
        return {
            "slots or memory": sum(it.used for own in self._runtimes for it in own.held),
            "spools": sum(not spool.closed for spool in self._spools),
        }

    @contextlib.contextmanager
    def watching(self):
        """Counts temporary files, and switches off the guard that this run is to do without."""
        make_spool = tempfile.TemporaryFile

        def spool():
            self._spools.append(make_spool())
            return self._spools[-1]

        with contextlib.ExitStack() as stack:
            for replacement in (tempfile, "TemporaryFile", spool), *self._without:
                stack.enter_context(mock.patch.object(*replacement))
            yield
