"""Simulated clients that loop: reading with every cache, and appending through an appender."""

import asyncio
import bisect
import math
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np

from shardwise.errors import ConflictError
from tests.trust import model
from tests.trust.scenarios import POISON, Cells, Growth


class Loops(Cells):
    """Strided reads under `max_age` beside writes, while the cache on disk is being damaged."""

    calls_each, on_disk_share = 3, 0.6

    def __init__(self, medium):
        super().__init__(medium)
        self.max_age = {}
        self.fresh_since = defaultdict(int)
        """By process, the tick of its last write or refresh."""

    def choose_shape(self, objects):
        return 3 * objects[0] - self.dice.randrange(2), 2 * objects[1] - self.dice.randrange(2)

    def options(self, name):
        self.max_age[name] = self.dice.choice([0, 0.05, 0.5, math.inf])
        return super().options(name) | {"max_age": self.max_age[name]}

    def acts(self):
        return [self.scroll] * 3 + [self.write] * 3 + [self.read] * 2 + [self.refresh, self.damage]

    def oldest_allowed(self, client):
        process, now = client.name[0], self.tick()
        aged = asyncio.get_running_loop().time() - self.max_age[process]
        if not self.max_age[process] or self.medium.is_local:
            return now
        return max(bisect.bisect_left(self.medium.times, aged) - 1, self.fresh_since[process])

    async def write(self, client):
        await super().write(client)
        self.fresh_since[client.name[0]] = self.tick()

    async def refresh(self, client):
        await client.array.refresh()
        self.fresh_since[client.name[0]] = self.tick()

    async def scroll(self, client):
        axis = self.dice.randrange(2)
        steps = range(self.layout.shape[axis])[:: self.dice.choice([1, 1, 2, -1])]
        for step in steps[: self.dice.randint(3, 9)]:
            await self.read(client, (*[slice(None)] * axis, slice(step, step + 1)))

    async def damage(self, _):
        if self.medium.is_local:
            return
        # Their names follow from the seed, but the order of a listing does not.
        files = sorted(path for path in Path(self.medium.cache_dir).rglob("*") if path.is_file())
        if files and self.dice.random() < 0.2:
            shutil.rmtree(self.medium.cache_dir)
        for path in files[self.dice.randrange(3) :: 3]:
            if path.exists() and path.name != "changed" and (data := path.read_bytes()):
                path.write_bytes(self.dice.choice([data[:-1], bytes([data[0] ^ 1]) + data[1:]]))


class Stream(Growth):
    """Rival appenders, beside writes to the first cells and, in some runs, plain appends."""

    def __init__(self, medium):
        super().__init__(medium)
        self.plain_appends = self.dice.random() < 0.4

    def acts(self):
        acts = [self.stream] * 4 + [self.write] * 2 + [self.read, self.refresh, self.set_attribute]
        return acts + [self.append, self.append_fill] * self.plain_appends

    async def append_fill(self, client):
        await self.append(client, factor=0)

    async def stream(self, client):
        given = []

        def acknowledge():
            if given:
                values = np.concatenate(given, self.axis)
                shape = self.shape(start + values.shape[self.axis])
                self.appends.append(model.Append(values, self.tick(), shape))

        try:
            async with client.array.appender(self.axis) as frames:
                start = client.array.shape[self.axis]
                for _ in range(self.dice.randint(1, 4)):
                    given.append(self.new_values())
                    await frames.append(values := given[-1].copy())
                    values[...] = POISON
                    await asyncio.sleep(self.dice.choice([0, 0, 0.05, 2]))
                    if self.dice.random() < 0.25:
                        await frames.flush()
                        acknowledge()
        except ConflictError as error:
            assert "another writer" in str(error)
            self.medium.seen["met a rival"] += 1
        else:
            acknowledge()

    def judge(self, all_succeeded):
        history = self.medium.history
        model.judge_stream(self.layout, history, self.axis, self.appends, self.plain_appends)
        Cells.judge(self, all_succeeded)

    def last_acts(self):
        return []
