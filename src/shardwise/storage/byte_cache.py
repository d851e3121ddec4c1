"""The cache of stored bytes, in memory and in `cache_dir`. It wraps a batch, and knows no arrays.

It keeps *pieces*: ranges of one version of an object. Any range that pieces cover can be read.
"""

import bisect
import functools
import hashlib
import json
import re
from collections.abc import Callable, Hashable
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.coalescing import Coalescer
from shardwise.errors import InvalidArgumentError
from shardwise.plan.ranges import Located, Span, merge, split
from shardwise.storage.base import Storage
from shardwise.storage.batch import Batch, Consume, Fetched, OnHeaders, Source
from shardwise.storage.cache_folder import CacheFolder
from shardwise.storage.remote_batch import RemoteBatch
from shardwise.storage.versions import NEVER, ObjectState, Timestamp, Versions, now
from shardwise.store.blocking import BufferReader, ObjectReader
from shardwise.store.contract import Buffer, ObjectInfo
from shardwise.store.features import features_of, outermost

T = TypeVar("T")

FORMAT = 2  # part of every name, so files of another format are never found, and age out
PIECE = 256 << 10  # bytes in a file; one chunk is had by reading and checking its whole piece
LOADED_AT_ONCE = 4 << 20
LONGEST_STATE = 8192
_PIECE_NAME = re.compile(r"([0-9]{1,18})-([0-9]{1,18})")

Pieces = list[tuple[int, int]]
"""Sorted, and none within another."""


class _Tier(Protocol):
    counter: str
    """The field of `Stats` that counts what it gives."""

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Calls one of its methods, on the thread that suits it."""

    def pieces(self, key: str, label: str) -> Pieces: ...

    def read(self, key: str, label: str, piece: tuple[int, int]) -> Buffer | None: ...

    def write(self, key: str, label: str, data: BufferReader) -> None: ...


class _Memory:
    counter = "bytes_from_memory"

    def __init__(self, budget: Budget, namespace: Hashable, folder: str) -> None:
        self._budget, self._namespace, self._folder = budget, namespace, folder

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    def pieces(self, key: str, label: str) -> Pieces:
        return self._budget.chunks.get((self._namespace, self._folder + key, label)) or []

    def read(self, key: str, label: str, piece: tuple[int, int]) -> Buffer | None:
        data = self._budget.chunks.get((self._namespace, self._folder + key, label, piece))
        if data is None and piece in (pieces := self.pieces(key, label)):
            pieces.remove(piece)
        return data

    def write(self, key: str, label: str, data: BufferReader) -> None:
        cache, name = self._budget.chunks, (self._namespace, self._folder + key, label)
        if len(data.data) <= cache.capacity // 8:
            _insert(pieces := self.pieces(key, label), piece := (data.start, data.size))
            cache.put((*name, piece), data.data, len(data.data) + len(key))
            cache.put(name, pieces, 128 * len(pieces) + len(key))
            self._budget.make_room()


class _Disk:
    """Each version of an object has a folder, with a file for each piece."""

    counter = "bytes_from_disk"

    def __init__(self, files: CacheFolder, address: str, folder: str) -> None:
        self.files, self._address, self._folder = files, address, folder

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        return await runtime.current().work(function, *args)

    def _folder_of(self, key: str, label: str) -> str:
        digest = _digest(self._address, self._folder + key, label)
        return f"{digest[:1]}/{digest[1:]}"

    def pieces(self, key: str, label: str) -> Pieces:
        names = map(_PIECE_NAME.fullmatch, self.files.names(self._folder_of(key, label)))
        found: Pieces = []
        listed = ((int(name[1]), int(name[2])) for name in names if name)
        for piece in sorted(listed, key=lambda it: it[1] - it[0]):
            _insert(found, piece)
        return found

    def read(self, key: str, label: str, piece: tuple[int, int]) -> Buffer | None:
        start, stop = piece
        data = self.files.read(f"{self._folder_of(key, label)}/{start}-{stop}", stop - start)
        return data if data is not None and len(data) == stop - start else None

    def write(self, key: str, label: str, data: BufferReader) -> None:
        folder = self._folder_of(key, label)
        for start, stop in split(data.start, data.size, PIECE):
            self.files.write(f"{folder}/{start}-{stop}", data.read(start, stop))


def _digest(*parts: object) -> str:
    return hashlib.blake2s(repr((FORMAT, *parts)).encode(), digest_size=16).hexdigest()


def _insert(pieces: Pieces, new: tuple[int, int]) -> None:
    """Adds a piece, in place of those that lie within it or around it."""
    first = last = bisect.bisect_left(pieces, new[:1])
    while first and pieces[first - 1][1] >= new[1]:
        first -= 1
    while last < len(pieces) and (pieces[last][1] <= new[1] or pieces[last][0] == new[0]):
        last += 1
    pieces[first:last] = [new]


def _assemble(
    tier: _Tier, key: str, label: str, pieces: Pieces, start: int, stop: int
) -> Buffer | None:
    """A range, from as many pieces as it takes. None unless they are all there."""
    wanted, at = list[tuple[int, int]](), start
    while at < stop:
        number = bisect.bisect_left(pieces, (at + 1,)) - 1
        if number < 0 or pieces[number][1] <= at:
            return None
        wanted.append(pieces[number])
        at = pieces[number][1]
    parts, at = [], start
    for first, last in wanted:
        if (data := tier.read(key, label, (first, last))) is None:
            return None
        parts.append(memoryview(data)[at - first : stop - first])
        at = last
    return parts[0] if len(parts) == 1 else b"".join(parts)


class ByteCache:
    """For the objects of one folder. With a `cache_dir`, their versions are kept there too."""

    def __init__(
        self, storage: Storage, versions: Versions, memory: _Memory | None, disk: _Disk | None
    ) -> None:
        self._counts, self._versions = storage.counts, versions
        self._memory, self._disk = memory, disk
        self._tiers: list[_Tier] = [tier for tier in (memory, disk) if tier]
        self._states = _digest(storage.features.address, storage.prefix)
        self.under_way: Coalescer[None] = runtime.current().shared(ByteCache, Coalescer)
        self.name = versions.namespace, storage.folder

    @classmethod
    def of(cls, storage: Storage, versions: Versions) -> Self | None:
        """None if the options ask for none, or if the bytes are on a local disk already."""
        options, features, memory, disk = versions.options, storage.features, None, None
        if features.blocking:
            return None
        if options.has_many_readers and options.cache_bytes:
            memory = _Memory(versions.budget, versions.namespace, storage.folder)
        if options.cache_dir and not features_of(outermost(storage.backend)).blocking:
            if features.address is None:
                raise InvalidArgumentError(
                    "cache_dir needs a name for the store that holds in every process: open it by "
                    "its URL or, if you wrote its class, give that a url of its own"
                )
            settings = options.cache_dir, options.cache_dir_bytes
            make = functools.partial(CacheFolder, *settings)
            files = runtime.current().shared((CacheFolder, settings), make)
            disk = _Disk(files, features.address, storage.folder)
        return cls(storage, versions, memory, disk) if memory or disk else None

    def around(self, batch: Batch, may_read: bool = True) -> Source:
        assert isinstance(batch, RemoteBatch)
        return _CachingSource(self, batch, self._versions, may_read)

    # Versions

    async def recall(self, key: str) -> ObjectState | None:
        """An object's last state, as this or another process has seen it."""
        if (state := self._versions.get(key)) or not self._disk:
            return state
        if not (state := await self._disk.call(self._load_state, self._disk.files, key)):
            return None
        self._versions.put(key, state)
        return state if self._versions.is_usable(state) else None

    def _load_state(self, files: CacheFolder, key: str) -> ObjectState | None:
        if (data := files.read(f"{self._states}/{_digest(key)}", LONGEST_STATE)) is None:
            return None
        info, label, time, scope = json.loads(bytes(data))
        validated_at = Timestamp(0, time) if time > files.marked(self._states) else NEVER
        return ObjectState(info and ObjectInfo(*info), label, validated_at, NEVER, scope)

    async def remember(self, key: str, state: ObjectState) -> None:
        self._versions.put(key, state)
        if self._disk and self._versions.is_usable(state):
            data = json.dumps([state.info, state.label, state.validated_at.time, state.scope])
            name = f"{self._states}/{_digest(key)}"
            await self._disk.call(self._disk.files.write, name, data.encode())

    def note_change(self) -> None:
        """Ends the trust of other processes in what they have saved of this folder."""
        if self._disk:
            self._disk.files.mark(self._states, now().time)

    # Bytes

    def peek(self, key: str, label: str, start: int, stop: int) -> Buffer | None:
        """A range, if it is in memory."""
        if not (memory := self._memory):
            return None
        return _assemble(memory, key, label, memory.pieces(key, label), start, stop)

    async def read(self, key: str, label: str, start: int, stop: int) -> tuple[Buffer, str] | None:
        """A range if it is cached, and the counter for where it was."""
        for tier in self._tiers:
            pieces = await tier.call(tier.pieces, key, label)
            if (data := await self._load(tier, key, label, pieces, start, stop)) is not None:
                return data, tier.counter
        return None

    async def _load(
        self, tier: _Tier, key: str, label: str, pieces: Pieces, start: int, stop: int
    ) -> Buffer | None:
        data = await tier.call(_assemble, tier, key, label, pieces, start, stop) if pieces else None
        if data is not None and self._memory and tier is not self._memory:
            self._memory.write(key, label, BufferReader(bytes(data), start=start))
        return data

    def count(self, counter: str, size: int) -> None:
        setattr(self._counts, counter, getattr(self._counts, counter) + size)

    async def write(self, key: str, label: str | None, data: ObjectReader | None) -> None:
        if label and isinstance(data, BufferReader) and len(data.data):
            for tier in self._tiers:
                await tier.call(tier.write, key, label, data)

    async def read_ranges(
        self, batch: RemoteBatch, key: str, label: str, found: Located, consume: Consume
    ) -> Located:
        """Hands over the ranges that are cached, and returns the others."""
        for tier in self._tiers:
            if len(found.entries) and (pieces := await tier.call(tier.pieces, key, label)):
                found = await self._read_from(tier, batch, key, label, pieces, found, consume)
        return found

    async def _read_from(
        self,
        tier: _Tier,
        batch: RemoteBatch,
        key: str,
        label: str,
        pieces: Pieces,
        found: Located,
        consume: Consume,
    ) -> Located:
        async def load(item: tuple[Any, Span]) -> None:
            rows, (start, stop, which) = item
            memory = await batch.reserve(2 * (stop - start))
            try:
                if (data := await self._load(tier, key, label, pieces, start, stop)) is not None:
                    missed[rows[which]] = False
                    self.count(tier.counter, (some := found.pick(rows[which])).size)
                    await consume(some, BufferReader(data, start=start))
            finally:
                memory.release()

        missed, spans = np.ones(len(found.entries), bool), list[tuple[Any, Span]]()
        for first, last in _covered(pieces, int(found.starts[0]), int(found.stops.max())):
            low, high = found.starts.searchsorted([first, last])
            rows = low + np.flatnonzero(found.stops[low:high] <= last)
            merged = merge(found.starts[rows], found.stops[rows], PIECE, LOADED_AT_ONCE)
            spans += [(rows, span) for span in merged]
        await batch.each(load, spans, 0)
        return found.pick(missed)


def _covered(pieces: Pieces, start: int, stop: int) -> Pieces:
    """The stretches that pieces cover without a hole, as far as they meet a range."""
    stretches: Pieces = []
    for first, last in pieces[max(0, bisect.bisect_left(pieces, (start + 1,)) - 1) :]:
        if first >= stop:
            break
        is_joined = stretches and first <= stretches[-1][1]
        stretches.append((stretches.pop()[0] if is_joined else first, last))
    return stretches


class _CachingSource:
    """A `Source` that looks in the cache first, unless what is there has proved wrong."""

    def __init__(
        self, cache: ByteCache, batch: RemoteBatch, versions: Versions, may_read: bool
    ) -> None:
        self._cache, self._batch, self._versions, self._may_read = cache, batch, versions, may_read

    async def _cached(self, key: str, span: slice, extra: int) -> tuple[Fetched, str] | None:
        state = self._versions.get(key) if self._may_read else None
        if not (state and state.label and state.info and state.info.size):
            return None
        start, stop, _ = span.indices(state.info.size)
        memory = await self._batch.reserve(2 * (stop - start) + extra)
        try:
            if found := await self._cache.read(key, state.label, start, stop):
                data, held, memory = BufferReader(found[0], state.info.version, start), memory, None  # type: ignore[assignment]
                return Fetched(state, data, (start, stop), held), found[1]
        finally:
            if memory:
                memory.release()
        return None

    async def _keep(self, key: str, fetched: Fetched) -> Fetched:
        try:
            if fetched.holds[1]:
                await self._cache.write(key, fetched.state.label, fetched.data)
            await self._cache.remember(key, fetched.state)
        except BaseException:
            fetched.__exit__()
            raise
        return fetched

    async def get_end(
        self, key: str, at_start: bool, length: int, least: int, replans: bool = False
    ) -> Fetched:
        if found := await self._cached(key, slice(least) if at_start else slice(-least, None), 0):
            self._cache.count("cache_hits", 1)
            return found[0]
        return await self._keep(
            key, await self._batch.get_end(key, at_start, length, least, replans)
        )

    async def get_whole(
        self,
        key: str,
        expected: int,
        on_headers: OnHeaders,
        extra: int = 0,
        may_spool: bool = False,
        at_once: bool = False,
    ) -> Fetched:
        names = [(self._cache.name, key)]
        found = await self._cached(key, slice(None), extra)
        if not found and await self._cache.under_way.wait_for(names):
            found = await self._cached(key, slice(None), extra)
        if found:
            self._cache.count(found[1], found[0].holds[1])
            return found[0]
        with self._cache.under_way.leading(names):
            get = self._batch.get_whole
            return await self._keep(
                key, await get(key, expected, on_headers, extra, may_spool, at_once)
            )

    async def get_ranges(
        self, key: str, state: ObjectState, found: Located, consume: Consume
    ) -> Timestamp | None:
        cache, label = self._cache, state.label

        async def keep_and_consume(some: Located, data: ObjectReader) -> None:
            await consume(some, data)
            await cache.write(key, label, data)

        def names() -> list[Hashable]:
            return [(cache.name, key, label, start) for start in found.starts.tolist()]

        if label and self._may_read:
            found = await cache.read_ranges(self._batch, key, label, found, consume)
            if await cache.under_way.wait_for(names()):
                found = await cache.read_ranges(self._batch, key, label, found, consume)
        if not len(found.entries):
            return None
        with cache.under_way.leading(names()):
            return await self._batch.get_ranges(key, state, found, keep_and_consume)

    async def validate(self, key: str, state: ObjectState, asked: Timestamp | None) -> None:
        await self._batch.validate(key, state, asked)
        if self._versions.options.max_age and (renewed := self._versions.get(key)):
            await self._cache.remember(key, renewed)
