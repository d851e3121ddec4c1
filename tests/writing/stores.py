"""A store of a user's own, which can misbehave in front of any backend."""

import random

import shardwise
from shardwise.errors import ThrottledError, TransientError
from shardwise.store.registry import open_backend


class Wrapped(shardwise.Store):
    """Of the writes, the share `faults` is throttled, and as many lose their reply."""

    def __init__(self, url, options=None, *, versions=True, faults=0.0, seed=0):
        self._inner, prefix = open_backend(url, options)
        self._folder, self._versions = f"{prefix}/", versions
        self._faults, self._dice = faults, random.Random(seed)

    async def read(self, key, start=0, stop=None, *, version=None):
        reply = await self._inner.read(self._folder + key, start, stop, version=version)
        if not self._versions:
            reply.info = reply.info._replace(version=None)
        return reply

    async def head(self, key):
        return await self._inner.head(self._folder + key)

    async def write(self, key, body, **conditions):
        if self._dice.random() < self._faults:
            raise ThrottledError("503")
        version = await self._inner.write(self._folder + key, body, **conditions)
        if self._dice.random() < self._faults:
            raise TransientError("the reply was lost")
        return version

    async def delete(self, key):
        await self._inner.delete(self._folder + key)

    async def list(self, prefix="", *, recursive=True):
        async for key, size in self._inner.list(self._folder + prefix, recursive=recursive):
            yield shardwise.Entry(key.removeprefix(self._folder), size)
