import asyncio
import random

from shardwise.store.registry import open_backend

DATA = random.Random(0).randbytes(1000)
MIB = 1 << 20


def backend(place, **more_options):
    """The store of a place, and a key in it."""
    url, options = place
    store, prefix = open_backend(url, {**(options or {}), **more_options})
    return store, f"{prefix}/k"


async def fetch(store, key, *span, **options):
    return bytes(await (await store.read(key, *span, **options)).read())


class Stream:
    """A streamed body that may end in an error, or stall."""

    def __init__(self, data, piece=MIB, then=None, **hints):
        self.data, self.piece, self.then, self.taken = data, piece, then, 0
        self.exhausted = asyncio.Event()
        vars(self).update(hints)

    async def __aiter__(self):
        for start in range(0, len(self.data), self.piece):
            self.taken = start + self.piece
            yield memoryview(self.data)[start : start + self.piece]
        self.exhausted.set()
        if self.then == "stall":
            await asyncio.Event().wait()
        elif self.then:
            raise self.then


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)
