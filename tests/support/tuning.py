"""Gives the process another tuning or clock for a while.

Run as a script, this is the `shardwise` command without hedging.
"""

import contextlib
import dataclasses

from shardwise.concurrency import runtime
from shardwise.concurrency.tuning import Rule

# Keeps the machine's load out of which requests are made, so that tests may count them. A slow
# answer is otherwise asked for twice, and makes the link seem far, which changes the ranges.
STEADY = {"without": {Rule.HEDGE, Rule.MEASURE_RATE}, "latency": 0.001, "grace": 0.4}


def tune(without=(), **changes):
    """Changes the tuning from now on. The fixture `restore_runtime` ends that with the test."""
    current = runtime.current()
    without = current.tuning.without | {*without}
    current.tuning = dataclasses.replace(current.tuning, without=without, **changes)


def unsteady():
    """Undoes `STEADY`."""
    current = runtime.current()
    without = current.tuning.without - STEADY["without"]
    current.tuning = dataclasses.replace(current.tuning, without=without, latency=None)


def set_wall_clock(read):
    runtime.current().clock = runtime.current().clock._replace(wall=read)


@contextlib.contextmanager
def restoring():
    current = runtime.current()
    before = current.tuning, current.clock
    try:
        yield
    finally:
        current.tuning, current.clock = before


if __name__ == "__main__":
    from shardwise.cli import main

    tune(without={Rule.HEDGE})
    main()
