"""Keeping what a file or a branch says, and checking beside each use that it still does."""

import asyncio
import functools
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from shardwise.concurrency import runtime
from shardwise.concurrency.coalescing import Coalescer
from shardwise.concurrency.waiting import cancel_all
from shardwise.errors import MetadataError, NotFoundError, ShardwiseError
from shardwise.store.contract import ObjectInfo, Reply, Store, is_settled

T = TypeVar("T")
R = TypeVar("R")

LARGEST_FILE = 1 << 30


class Revalidated(Generic[T]):
    """A value that calls share. Runs on the runtime's loop."""

    def __init__(self) -> None:
        self._value: T | None = None
        self._renewals = Coalescer[T]()

    async def use(
        self, renew: Callable[[T | None], Awaitable[T]], function: Callable[[T], Awaitable[R]]
    ) -> R:
        """Calls a function with the value as it is now. `renew` returns the old one if it holds.

        The two run side by side, so that costs no round trip unless the value has changed.
        """

        async def renew_and_keep() -> T:
            self._value = await renew(self._value)
            return self._value

        renewing = self._renewals.get(None, renew_and_keep, fresh=True)
        if (known := self._value) is None:
            return await function(await renewing)
        renewal, unwanted = asyncio.ensure_future(renewing), None
        try:
            try:
                unwanted = result = await function(known)
            except ShardwiseError:
                if await renewal is known:
                    raise
            else:
                if await renewal is known:
                    unwanted = None
                    return result
        finally:
            if isinstance(unwanted, Reply):
                unwanted.close()
            await cancel_all([renewal])
        return await function(renewal.result())


@dataclass
class _Parsed(Generic[T]):
    """What a file says. Its `content` is None if there is no such file."""

    info: ObjectInfo | None
    digest: bytes
    content: T | None


class ParsedFile(Generic[T]):
    """A file that is parsed again only when it has changed. Runs on the runtime's loop."""

    def __init__(self, store: Store, key: str, parse: Callable[[bytes], T]) -> None:
        self._renew = functools.partial(_parsed, store, key, parse)
        self._kept = Revalidated[_Parsed[T]]()

    async def use(self, function: Callable[[T], Awaitable[R]], if_absent: Callable[[], T]) -> R:
        """As `Revalidated.use`. Without a file, `if_absent` gives the content, or raises."""
        return await self._kept.use(
            self._renew,
            lambda file: function(if_absent() if file.content is None else file.content),
        )


async def _parsed(
    store: Store, key: str, parse: Callable[[bytes], T], old: _Parsed[T] | None
) -> _Parsed[T]:
    """Reads a file and parses it, unless it is still the `old` one."""
    data = bytearray()
    try:
        if old and old.info and is_settled(old.info.version) and await store.head(key) == old.info:
            return old
        reply = await store.read(key)
    except NotFoundError:
        return old if old and not old.info else _Parsed(None, b"", None)
    try:
        async for piece in reply.stream():
            data += piece
            if max(len(data), reply.info.size or 0) > LARGEST_FILE:
                raise MetadataError(
                    f"{store.locate(key)}: is past the limit of {LARGEST_FILE >> 30} GiB for a "
                    "file of references; Parquet references come in many small ones"
                )
    finally:
        reply.close()
    work = runtime.current().work
    digest = await work(lambda: hashlib.sha256(data).digest())
    if old and old.digest == digest:
        old.info = reply.info
        return old
    return _Parsed(reply.info, digest, await work(parse, bytes(data)))
