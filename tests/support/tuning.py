"""Gives the process another tuning or clock for a while.

Run as a script, this is the `shardwise` command without hedging.
"""

import contextlib
import dataclasses

from shardwise.concurrency import runtime
from shardwise.concurrency.tuning import Rule


def tune(without=(), **changes):
    """Changes the tuning from now on. The fixture `restore_runtime` ends that with the test."""
    current = runtime.current()
    without = current.tuning.without | {*without}
    current.tuning = dataclasses.replace(current.tuning, without=without, **changes)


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
