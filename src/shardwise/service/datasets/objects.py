"""A data set's objects as /raw asks for them: by key and range, through the cache of bytes."""

import contextlib
from collections.abc import Callable

from shardwise.concurrency.budget import Budget, Use
from shardwise.concurrency.coalescing import Coalescer
from shardwise.errors import NotFoundError
from shardwise.format.documents import METADATA_NAMES
from shardwise.service.protocol.ranges import Spec
from shardwise.storage.base import Storage
from shardwise.storage.byte_cache import ByteCache
from shardwise.storage.versions import ObjectState, ReadOptions, Timestamp, Versions, now
from shardwise.store.blocking import BufferReader
from shardwise.store.contract import ObjectInfo, Reply
from shardwise.store.remote import HeldReply

LARGEST = 16 << 20  # bytes of a range; a longer one is streamed
# Seconds for which a crowd gathers, to share one request to the store. A larger crowd would be
# answered all at once, ask again all at once, and so keep waiting for each other.
GATHERING = 0.0003
WHOLE: Spec = 0, None


class CachedObjects:
    """A data set's objects, read through the cache of bytes. Runs on the runtime's loop."""

    def __init__(self, store: Storage, options: ReadOptions, budget: Budget) -> None:
        self._store, self._budget = store, budget
        self._versions = Versions(store.features, store.prefix, budget, options)
        self._cache = ByteCache.of(store, self._versions)
        self._largest = LARGEST if options.cache_dir else min(LARGEST, budget.chunks.capacity // 8)
        self._checks = Coalescer[ObjectState]()

    def note_change(self) -> None:
        """Ends all trust: a client that is shown new metadata must get no chunks of the old."""
        self._store.note_change()
        if self._cache:
            self._cache.note_change()

    def forget(self, key: str) -> None:
        """Drops an object's state, once it has turned out to be outdated."""
        self._versions.drop(key)

    def _note(self, key: str, info: ObjectInfo | None, sent: Timestamp) -> ObjectState:
        if key.endswith(METADATA_NAMES) and (old := self._versions.get(key)) and old.info != info:
            self.note_change()
        self._versions.put(key, state := self._versions.state_of(info, sent, now()))
        return state

    def peek(self, key: str, spec: Spec) -> tuple[ObjectInfo, BufferReader] | None:
        """A range, if it is in memory and `max_age` lets it be sent without asking."""
        if not (self._cache and self._versions.options.max_age):
            return None
        state = self._versions.get(key)
        if not (state and state.label and state.info and self._versions.is_fresh(state)):
            return None
        start, stop, _ = slice(*spec).indices(state.info.size or 0)
        if (data := self._cache.peek(key, state.label, start, stop)) is None or not len(data):
            return None
        self._store.counts.checks_saved += 1
        return state.info, BufferReader(data, state.info.version, start)

    async def head(self, key: str, began: Timestamp | None = None) -> ObjectInfo:
        async def ask(_: object) -> ObjectState:
            sent, info = now(), None
            with contextlib.suppress(NotFoundError):
                info = await self._store.stat(key)
            return self._note(key, info, sent)

        state = self._versions.get(key)
        if not (state and self._versions.is_fresh(state, began or now())):
            state = await self._checks.gather(key, None, ask, GATHERING)
        if state.info is None:
            raise NotFoundError
        return state.info

    async def read(self, key: str, spec: Spec, has_room: Callable[[int], bool]) -> Reply:
        """A `HeldReply`, or a stream if the range is long, or there is no room to hold it."""
        if not (cache := self._cache):
            return await self._store.read(key, *spec)
        began, names = now(), [(cache.name, key, spec)]
        cached = await self._from_cache(cache, key, spec, has_room, began)
        if not cached and await cache.under_way.wait_for(names):
            cached = await self._from_cache(cache, key, spec, has_room, began)
        if cached:
            return cached
        with cache.under_way.leading(names):
            return await self._fetch(cache, key, spec, has_room)

    async def _from_cache(
        self,
        cache: ByteCache,
        key: str,
        spec: Spec,
        has_room: Callable[[int], bool],
        began: Timestamp,
    ) -> Reply | None:
        if not (state := await cache.recall(key)):
            return None
        if not state.info and self._versions.is_fresh(state, began):
            raise NotFoundError
        if not (state.info and state.label):
            return None
        start, stop, _ = slice(*spec).indices(state.info.size or 0)
        if not (0 < stop - start <= self._largest and has_room(stop - start)):
            return None
        async with self._budget.lease(Use.FETCH, stop - start):
            found = await cache.read(key, state.label, start, stop)
            if not found or await self.head(key, began) != state.info:
                return None
        cache.count(found[1], stop - start)
        return HeldReply(state.info, start, found[0])

    async def _fetch(
        self, cache: ByteCache, key: str, spec: Spec, has_room: Callable[[int], bool]
    ) -> Reply:
        sent = now()
        try:
            reply = await self._store.read(key, *spec)
        except NotFoundError:
            self._note(key, None, sent)
            raise
        state, length = (
            self._note(key, reply.info, sent),
            len(range(reply.info.size or 0)[slice(*spec)]),
        )
        if not (state.label and 0 < length <= self._largest and has_room(length)):
            return reply
        with contextlib.closing(reply):
            async with self._budget.lease(Use.FETCH, 2 * length):
                data = await reply.read()
                await cache.write(key, state.label, BufferReader(data, start=reply.start))
                await cache.remember(key, state)
        return HeldReply(reply.info, reply.start, data)
