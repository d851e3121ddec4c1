"""For the tests of the two transports."""

import contextlib
import functools
import random

import shardwise
from shardwise.concurrency import runtime

DATA = random.Random(0).randbytes(1000)


def on_the_loop(test):
    """Runs an async test on the runtime's loop, so that it decides what happens in each turn."""

    @functools.wraps(test)
    def blocking(**fixtures):
        runtime.current().block(test(**fixtures))

    return blocking


def opened(place, **more):
    url, options = place
    return shardwise.open_store(url, storage_options={**(options or {}), **more})


async def fetch(store, key="k", start=0, stop=2000, **pin):
    """By default all of `DATA`, as a range that is small enough for the lean transport."""
    with contextlib.closing(await store.read(key, start, stop, **pin)) as reply:
        return bytes(await reply.read())


def paths(user):
    """Which ways the requests of a store or an array took: "lean", and the reasons for others."""
    stats = user.stats
    return {*stats.general_requests, *["lean"] * bool(stats.lean_requests)}


def raw(status, body=b"", **headers):
    """A reply as bytes, with just these headers."""
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
    return f"HTTP/1.1 {status} -\r\n{''.join(lines)}\r\n".encode("latin-1") + body
