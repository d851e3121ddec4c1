"""What the simulated bucket and the simulated disk share."""

import asyncio
import contextvars
import dataclasses
import functools
import shutil
import tempfile
from collections import Counter, defaultdict


@dataclasses.dataclass
class Process:
    is_killed: bool = False
    """From then on, nothing that it does reaches the medium."""
    stalled_until: float = 0.0
    calls: set = dataclasses.field(default_factory=set)

    def kill(self):
        self.is_killed = True
        for call in self.calls:
            call.cancel()

    def stall(self, seconds):
        self.stalled_until = asyncio.get_running_loop().time() + seconds

    @property
    def stalled_for(self):
        return max(0, self.stalled_until - asyncio.get_running_loop().time())


process = contextvars.ContextVar("process")


def is_hidden(key):
    """Markers, and all that is staged. No reader looks at these."""
    return any(name.startswith(".") and not name.startswith(".z") for name in key.split("/"))


class Medium:
    """`history` has every state of every key as `(tick, bytes or None)`. `seen` counts events.

    A subclass has `put(key, data)` to set a key, `connect()` for a process's URL or store,
    `below(url, path)`, `held()` for how much of each resource is still in use, and `leftovers()`
    for the hidden keys.
    """

    def __init__(self, dice):
        self.dice, self.fault_rate, self.stall_rate = dice, 0.0, 0.0
        self.history, self.seen = defaultdict(list), Counter()
        self._refusals_to_come = 0
        self.times = [0.0]
        """Of each tick."""

    is_local = False
    delays_blind_changes = True
    """Whether a change without a condition can be held up on its way. No client can recall one."""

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
