"""Seeded runs of readers and writers in several "processes", over a faulty store.

python -m tests.trust.simulation FIRST_SEED STOP_SEED
"""

import asyncio
import contextlib
import functools
import json
import random
import sys
import tempfile
import types
from collections import Counter
from unittest import mock

import numpy as np

from shardwise import aio, runtime
from shardwise.errors import StoreError
from shardwise.traffic.channel import Channel, Endpoint
from shardwise.traffic.link import Link
from tests.trust.faulty_store import Bucket, FaultyStore
from tests.trust.model import NEVER, Call, Layout, judge
from tests.trust.virtual_time import VirtualLoop, VirtualPool

POISON = 999_999_999
ORDERS = "morton", "lexicographic", "colexicographic", "unordered"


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


class Simulation:
    def __init__(self, seed, swaps, pins):
        self.dice = dice = random.Random(seed)
        self.bucket = Bucket(dice, swaps, pins)
        chunks = dice.choice([(2, 2), (1, 3), (3, 2)])
        location = dice.choice(["end", "end", "end", "start", "start", None])
        objects = (2 * chunks[0], dice.choice([2, 3]) * chunks[1]) if location else (4, 6)
        self.layout = Layout(
            (dice.choice([objects[0], 2 * objects[0] - 1]), 2 * objects[1] - dice.randrange(2)),
            chunks if location else objects,
            objects,
            location,
            dice.choice([None, None, "zstd", "gzip"]),
            "gzip" if location and dice.random() < 0.1 else None,
        )
        self.cells = np.arange(np.prod(self.layout.shape)).reshape(self.layout.shape)
        self.writes, self.reads, self.outputs = [], [], []
        self.gates, self.spools, self.complaints = [], [], []

    def scaled_down(self):
        """Thresholds that let tiny shards take the paths of large ones."""
        pick, make_spool = self.dice.choice, tempfile.TemporaryFile

        def spool():
            self.spools.append(make_spool())
            return self.spools[-1]

        def put_async(store, *args, **options):
            return store.put_async(*args, **options)

        return {
            "shardwise.aio.writer.BUFFERED": pick([0, 1 << 20]),
            "shardwise.plan.edit.BATCH_BYTES": pick([40, 1 << 20]),
            "shardwise.aio.shard_stream.BATCH_BYTES": 64,
            "shardwise.aio.remote_reader.INLINE_WORK": pick([0, 1 << 20]),
            "shardwise.store.upload._WORTH_A_HOP": 64,
            "shardwise.store.upload.obstore": types.SimpleNamespace(put_async=put_async),
            "tempfile.TemporaryFile": spool,
        }

    async def start_process(self, number):
        """A URL of its own gives it its own link, limiter and turns at writing."""
        dice, store = self.dice, FaultyStore(self.bucket, number)
        endpoint = Endpoint(SmallLink(dice))
        endpoint.retry.uniform = dice.uniform
        endpoint.limiter._most = dice.choice([2, 512])
        endpoint.limiter._set(endpoint.limiter.capacity)
        runtime.current().shared(Channel(store)._name, lambda: endpoint)
        array = await aio.open_array(
            store,
            "r+",
            cache_bytes=dice.choice([0, 0, 1500, 1 << 20]),
            max_memory=dice.choice([None, 64, 600]),
            subchunk_write_order=dice.choice(ORDERS),
        )
        self.gates += [endpoint.limiter, array._engine.budget]
        return array

    def selection(self):
        dice, shape = self.dice, self.layout.shape
        if (kind := dice.random()) < 0.25:
            return dice.choice([*self.layout.boxes().values()])
        if kind < 0.35:
            return np.s_[:, :]
        if kind < 0.45:
            return np.unravel_index(dice.sample(range(self.cells.size), 3), shape)
        return tuple(
            slice(*sorted(dice.sample(range(n + 1), 2)), dice.choice([1, 1, 2])) for n in shape
        )

    def call(self, began, ended, *selected):
        whole = np.full(self.layout.shape, -1, np.int32)
        for selection, values in selected:
            whole[selection] = values
        return Call(began, ended, whole)

    async def write(self, array):
        selection, began = self.selection(), self.bucket.tick()
        values = (self.cells[selection] + 1000 * began).astype(np.int32)
        values *= self.dice.random() > 0.2  # the fill value empties chunks and deletes shards
        self.writes.append(call := self.call(began, NEVER, (selection, values)))
        at = len(self.writes) - 1
        try:
            await array.write(selection, values)
        finally:
            values[...] = POISON  # the caller may use its array again at once
        self.writes[at] = call._replace(ended=self.bucket.tick())

    async def read(self, array):
        selection, began = self.selection(), self.bucket.tick()
        self.outputs.append(out := np.full(self.cells[selection].shape, POISON, np.int32))
        try:
            await array.read(selection, out=out)
            self.reads.append(self.call(began, self.bucket.tick(), (selection, out)))
        finally:
            out[...] = -POISON

    async def read_many(self, array):
        selections, began = [self.selection(), self.selection()], self.bucket.tick()
        results = await array.read_many(selections)
        self.reads.append(self.call(began, self.bucket.tick(), *zip(selections, results)))

    async def client(self, array):
        dice, seen = self.dice, self.bucket.seen
        for _ in range(3):
            await asyncio.sleep(dice.choice([0, 0.01, 0.1]) * dice.random())
            act = dice.choice([self.write] * 3 + [self.read] * 2 + [self.read_many])
            task = asyncio.create_task(act(array))
            if doomed := dice.random() < 0.15:
                delay = dice.choice([0.005, 0.03, 0.2]) * dice.random()
                for again in range(dice.choice([1, 1, 3])):
                    asyncio.get_running_loop().call_later(delay + 0.001 * again, task.cancel)
            await asyncio.wait([task])
            if task.cancelled():
                assert doomed, "another caller's cancellation reached this one"
                seen["cancelled"] += 1
            elif error := task.exception():
                injected = "refused" in str(error) or "gave up after" in str(error)
                if not (isinstance(error, StoreError) and injected):
                    raise error
                seen["failed"] += 1
            else:
                seen["writes" if act == self.write else "reads"] += 1

    async def run(self):
        dice, bucket = self.dice, self.bucket
        asyncio.get_running_loop().set_exception_handler(lambda _, c: self.complaints.append(c))
        async with runtime.lend_loop():
            runtime.current()._pool = VirtualPool(dice)
            bucket.put("zarr.json", json.dumps(self.layout.document()).encode())
            arrays = [await self.start_process(number) for number in range(dice.choice([2, 2, 3]))]
            bucket.fault_rate = dice.choice([0, 0.02, 0.05, 0.1])
            await asyncio.gather(*map(self.client, [*arrays, arrays[0]]))
            await asyncio.sleep(1e-6)  # a cancelled hedge ends on the loop's next turns
            self.check_nothing_is_held()
            bucket.fault_rate = 0
            await asyncio.sleep(1)
            for array in arrays:  # whatever each has cached by now
                began, values = bucket.tick(), await array.read()
                self.reads.append(self.call(began, bucket.tick(), (..., values)))
                bucket.seen.update(hedges=array.stats.hedges, cached=array.stats.cache_hits)
        assert all((out == -POISON).all() for out in self.outputs), "wrote to a returned array"
        assert not self.complaints
        judge(self.layout, bucket.history, self.writes, self.reads)

    def check_nothing_is_held(self):
        held = {
            "tasks": asyncio.all_tasks() - {asyncio.current_task()},
            "slots or memory": sum(gate.used for gate in self.gates),
            "replies": self.bucket.replies,
            "uploads": self.bucket.uploads,
            "files": sum(not spool.closed for spool in self.spools),
        }
        assert not any(held.values()), f"leaked: {held}"


def simulate(seed, swaps=True, pins=True):
    """Returns how often each event happened. `swaps` and `pins` switch the store's checks."""
    simulation = Simulation(seed, swaps, pins)
    with contextlib.ExitStack() as stack:
        for name, value in simulation.scaled_down().items():
            stack.enter_context(mock.patch(name, value))
        loop = stack.enter_context(contextlib.closing(VirtualLoop()))
        stack.enter_context(mock.patch.object(runtime, "_current", runtime.current()))  # on a hang
        try:
            loop.run_until_complete(simulation.run())
        except Exception as error:
            error.add_note(f"seed {seed}: {simulation.layout}")
            raise
    return simulation.bucket.seen


def simulate_all(seeds):
    return functools.reduce(Counter.__iadd__, map(simulate, seeds), Counter())


if __name__ == "__main__":
    print(dict(simulate_all(range(*map(int, sys.argv[1:])))))
