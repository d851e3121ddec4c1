"""A remote data set's objects as /raw asks for them: by key and range, whatever they hold.

The library's sources cache the chunks of arrays. This keeps ranges in the same memory and the same
folder, by the same rule: nothing is used without asking the store, unless `max_age` allows it.
"""

import asyncio
import contextlib
import hashlib
import json
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Use
from shardwise.concurrency.sharing import SharedFetches
from shardwise.engine.options import Options
from shardwise.errors import NotFoundError
from shardwise.format.documents import METADATA_NAMES
from shardwise.service.protocol.ranges import Spec
from shardwise.source.disk_cached import LONGEST_HEADER, cache_folder_of
from shardwise.store.blocking import BufferHandle
from shardwise.store.contract import Buffer, ObjectInfo, Reply
from shardwise.store.remote import HeldReply
from shardwise.traffic.folder import StoreFolder

LARGEST = 16 << 20  # bytes of a range; a longer one is streamed
WINDOW = 0.002  # seconds in which requests gather, to share one question to the store
WHOLE: Spec = 0, None


class _Seen(NamedTuple):
    """What the store said of an object, and when it was asked."""

    info: ObjectInfo | None
    """None if there was no such object."""
    asked: float


class Kept(NamedTuple):
    """A cached range of one version of an object."""

    info: ObjectInfo
    start: int
    data: Buffer

    def handle(self) -> BufferHandle:
        return BufferHandle(self.data, self.info.version, self.start)

    def reply(self, spec: Spec) -> Reply:
        start, stop, _ = slice(*spec).indices(self.info.size or 0)
        return HeldReply(self.info, start, self.handle().read(start, stop))


class CachedObjects:
    """Runs on the runtime's loop."""

    def __init__(self, store: StoreFolder, options: Options, budget: Budget) -> None:
        self._store, self._counts, self._max_age = store, store.channel.counts, options.max_age
        self._budget = budget
        has_folder = options.cache_dir and store.features.address
        self._files = cache_folder_of(options) if has_folder else None
        self._largest = LARGEST if self._files else min(LARGEST, self._budget.chunks.capacity // 8)
        self._fetches = SharedFetches[Kept | None]()
        self._checks, self._windows = SharedFetches[_Seen](), dict[str, object]()
        self._distrusted_at = -math.inf

    def _seen(self, key: str, since: float) -> _Seen | None:
        """What the store last said of an object, if a request that began at `since` may use it."""
        seen: _Seen | None = self._budget.indexes.get((self, key))
        oldest = max(since - self._max_age, min(since, self._distrusted_at))
        return seen if seen and seen.asked > oldest else None

    def _note(self, key: str, seen: _Seen) -> _Seen:
        before: _Seen | None = self._budget.indexes.get((self, key))
        if not before or before.asked <= seen.asked:  # an earlier reply may come later
            self._budget.indexes.put((self, key), seen, len(key))
            if before and before.info != seen.info and key.endswith(METADATA_NAMES):
                self.distrust(seen.asked)
        return seen

    def distrust(self, before: float) -> None:
        """A client that is shown new metadata must not get chunks that were cut by the old."""
        self._distrusted_at = max(self._distrusted_at, math.nextafter(before, -math.inf))

    def forget(self, key: str) -> None:
        """Call this when the object turns out to have another version than the trusted one."""
        self._budget.indexes.drop((self, key))

    def _in_memory(self, key: str, spec: Spec) -> Kept | None:
        chunks = self._budget.chunks
        kept: Kept | None = chunks.get((self, key, spec)) or chunks.get((self, key, WHOLE))
        return kept

    def at_hand(self, key: str, spec: Spec) -> Kept | None:
        """The range, if it is in memory and `max_age` lets it be sent without asking."""
        seen = self._max_age and self._seen(key, time.monotonic())
        if seen and (kept := self._in_memory(key, spec)) and kept.info == seen.info:
            self._counts.checks_saved += 1
            return kept
        return None

    async def head(self, key: str, since: float | None = None) -> ObjectInfo:
        if (seen := self._seen(key, since or time.monotonic())) is None:
            window = self._windows.setdefault(key, object())
            seen = await self._checks.get(window, lambda: self._check(key))
        if seen.info is None:
            raise NotFoundError
        return seen.info

    async def _check(self, key: str) -> _Seen:
        try:
            await asyncio.sleep(WINDOW)
        finally:
            self._windows.pop(key, None)  # a request that comes from now on needs a later answer
        asked, info = time.monotonic(), None
        with contextlib.suppress(NotFoundError):
            info = await self._store.head(key)
        return self._note(key, _Seen(info, asked))

    async def read(self, key: str, spec: Spec, has_room: Callable[[int], bool]) -> Reply:
        """A `HeldReply`, or a stream if the range is long, or there is no room to hold it."""
        began, own = time.monotonic(), list[Reply]()
        if (seen := self._seen(key, began)) and seen.info is None:
            raise NotFoundError

        async def fetch() -> Kept | None:
            asked = time.monotonic()
            try:
                reply = await self._store.read(key, *spec)
            except NotFoundError:
                self._note(key, _Seen(None, asked))
                return None
            own.append(reply)
            self._note(key, _Seen(reply.info, asked))
            size, version = reply.info
            length = len(range(size or 0)[slice(*spec)])
            if size is None or version is None or length > self._largest or not has_room(length):
                return None
            with contextlib.closing(own.pop()):
                return await self._keep(key, spec, reply, length)

        async def is_current(kept: Kept) -> bool:
            return kept.info == await self.head(key, began)

        if (kept := self._in_memory(key, spec)) and await is_current(kept):
            self._counts.bytes_from_memory += len(kept.data)
        elif self._files and (kept := await self._from_disk(key, spec)) and await is_current(kept):
            self._counts.bytes_from_disk += len(kept.data)
            self._remember(key, spec, kept)
        else:
            # Another's fetch may have begun before this request came, so it is checked too.
            kept = self._in_memory(key, spec)
            if not (kept and (seen := self._seen(key, began)) and seen.info == kept.info):
                kept = await self._fetches.get((key, spec), fetch)
            if own:
                return own[0]
            if (seen := self._seen(key, began)) and seen.info is None:
                raise NotFoundError
            if not (kept and await is_current(kept)):
                return await self._store.read(key, *spec)
        return kept.reply(spec) if has_room(len(kept.data)) else await self._store.read(key, *spec)

    async def _keep(self, key: str, spec: Spec, reply: Reply, length: int) -> Kept | None:
        async with self._budget.lease(Use.FETCH, 2 * length):
            kept = Kept(reply.info, reply.start, await reply.read())
            if len(kept.data) != length:  # a host that ignores ranges, or lies
                return None
            self._remember(key, spec, kept)
            if self._files:
                data = b"\n".join([json.dumps([*kept.info, kept.start]).encode(), kept.data])
                await runtime.current().work(self._files.write, self._file_name(key, spec), data)
        return kept

    def _remember(self, key: str, spec: Spec, kept: Kept) -> None:
        self._budget.chunks.put((self, key, spec), kept, len(kept.data) + len(key))
        self._budget.make_room()

    async def _from_disk(self, key: str, spec: Spec) -> Kept | None:
        assert self._files
        name, longest = self._file_name(key, spec), LARGEST + LONGEST_HEADER
        if (data := await runtime.current().work(self._files.read, name, longest)) is None:
            return None
        header = bytes(data[:LONGEST_HEADER]).partition(b"\n")[0]
        size, version, start = json.loads(header)
        return Kept(ObjectInfo(size, version), start, data[len(header) + 1 :])

    def _file_name(self, key: str, spec: Spec) -> str:
        about = self._store.features.address, self._store.folder + key, spec
        digest = hashlib.blake2s(repr(about).encode(), digest_size=16).hexdigest()
        return f"ranges-1/{digest[:2]}/{digest[2:]}"
