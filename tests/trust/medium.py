"""What the simulated bucket and the simulated disk share."""

import asyncio
import functools
import shutil
import tempfile
from collections import Counter, defaultdict


class Medium:
    """`history` has every state of every key as `(tick, bytes or None)`. `seen` counts events.

    A subclass has `put(key, data)` to set a key, `connect()` for a process's URL or store, and
    `held()` for how much of each resource is still in use.
    """

    def __init__(self, dice):
        self.dice, self.fault_rate = dice, 0.0
        self.history, self.seen = defaultdict(list), Counter()
        self._refusals_to_come = 0
        self.times = [0.0]
        """Of each tick."""

    is_local = False

    def tick(self):
        loop = asyncio._get_running_loop()
        self.times.append(loop.time() if loop else 0.0)
        return len(self.times) - 1

    @functools.cached_property
    def cache_dir(self):
        """Shared by all processes."""
        return tempfile.mkdtemp()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if "cache_dir" in vars(self):
            shutil.rmtree(self.cache_dir, ignore_errors=True)

    def record(self, key, data):
        self.history[key].append((tick := self.tick(), data))
        return tick

    def strikes(self, fault, weight=1.0):
        struck = self.dice.random() < self.fault_rate * weight
        self.seen[fault] += struck
        return struck

    def refuses(self, fault, weight):
        """For a while, as a full disk or an expired token does, so that cleaning up fails too."""
        if self._refusals_to_come and self.fault_rate:
            self._refusals_to_come -= 1
            return True
        if struck := self.strikes(fault, weight):
            self._refusals_to_come = self.dice.choice([0, 0, 1, 2])
        return struck
