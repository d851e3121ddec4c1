"""What the simulated bucket and the simulated disk share."""

import itertools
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
        self.tick = itertools.count(1).__next__

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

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
