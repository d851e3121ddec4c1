"""Reading an array's objects: for each, its index and then its chunks, all of one version."""

import errno
import functools
import hashlib
import math
from collections.abc import Awaitable, Callable, Iterable

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.semaphore import Lease
from shardwise.engine.chunk_request import ChunkRequest, deliver, locate
from shardwise.engine.layout import ShardIndex, ShardLayout
from shardwise.engine.small_objects import read_small_objects
from shardwise.errors import (
    ConflictError,
    CorruptDataError,
    NotFoundError,
    ShardwiseError,
    TransientError,
)
from shardwise.format.chunk import Ints
from shardwise.format.nodata import coding_of
from shardwise.plan.ranges import NOTHING, Located
from shardwise.plan.tiling import Position
from shardwise.storage.batch import Batch, Fetched, Source
from shardwise.storage.byte_cache import ByteCache
from shardwise.storage.check import Check, ReadCheck, is_vouched, shows_gap
from shardwise.storage.versions import ALWAYS, ObjectState, ReadOptions, Timestamp, Versions, now
from shardwise.store.blocking import BufferReader, ObjectReader
from shardwise.store.contract import Buffer
from shardwise.traffic.request import ReplanError

Requests = Callable[[], tuple[Iterable[ChunkRequest], int]]
"""Makes the requests of a read, one for each tile, and tells their number."""

MOST_READS = 4  # of an absent object, while its array's metadata keeps changing
MOST_READS_OF_ONE = 32
MOST_ABSENCES_NOTED = 10_000
MOST_TILES_FROM_MEMORY = 256
AHEAD_DELAY = 1.0  # seconds for which a read ahead lets the requests of real reads go first
CACHED_INDEX = 1 << 10  # bytes; a smaller one is as quickly read from an open file


class _Call:
    """The state of one read."""

    def __init__(self, batch: Batch, source: Source, check: ReadCheck, ahead: bool) -> None:
        self.batch, self.source, self.check, self.ahead = batch, source, check, ahead
        self.began = self.as_of = check.began
        self.absent_tiles: set[Position] = set()
        self.first_absence = ALWAYS

    def note_absence(self, tile: Position, asked: Timestamp) -> None:
        if asked.tick:  # another process has vouched for what it saved
            self.first_absence = min(self.first_absence, asked, self.began)
        if len(self.absent_tiles) < MOST_ABSENCES_NOTED:
            self.absent_tiles.add(tile)


class Reader:
    """`check` raises once the array is no longer this one. Coroutines run on the runtime's loop."""

    def __init__(
        self, layout: ShardLayout, budget: Budget, options: ReadOptions, check: Check | None
    ) -> None:
        self.layout, self._budget, self._check = layout, budget, check
        self._metadata, self._storage = layout.metadata, (storage := layout.store)
        facts = layout.identity, self._metadata.shape, coding_of(self._metadata.document)
        scope = hashlib.blake2s(repr(facts).encode()).hexdigest()
        self.versions = Versions(
            storage.features, storage.prefix, budget, options, scope, layout.ranged
        )
        self._bytes = ByteCache.of(storage, self.versions)
        self._index_size = layout.sharding.index_size if layout.sharding else 0
        self._unwrapped = layout.metadata.object_bytes * layout.wrapped
        self._typical_size: float | None = None
        self.any_found = False
        """Whether an object has turned up so far."""
        self.can_cache = True
        """False while the objects have no versions to be cached under."""

    @property
    def expected_size(self) -> int:
        """The likely size of a stored object, in bytes."""
        if self._typical_size is not None:
            return int(self._typical_size)
        return self._metadata.object_bytes // (1 if self._metadata.codec.chain.exact else 2)

    def note_change(self) -> None:
        """Has what is known so far checked before it is used, whatever `max_age` says."""
        self._storage.note_change()
        if self._bytes:
            self._bytes.note_change()

    # Whole calls

    async def read(self, requests: Requests, ahead: bool = False) -> Timestamp:
        """Reads, and returns a moment at which the store had nothing newer.

        A read `ahead` gives way to others, and takes what is cached without asking.
        """
        work = functools.partial(self._read_checked, requests, ahead)
        return await self._storage.run(work, self.versions, AHEAD_DELAY * ahead)

    def read_blocking(self, requests: Requests) -> Timestamp:
        """As `read`, for any thread but the loop's."""
        if self.versions.options.max_age and self._storage.latency:
            made, count = requests()
            if count <= MOST_TILES_FROM_MEMORY:
                if as_of := self._read_from_memory(listed := [*made]):
                    return as_of
                requests = lambda: (listed, count)  # noqa: E731
        work = functools.partial(self._read_checked, requests, False)
        return self._storage.run_blocking(work, self.versions)

    async def _read_checked(self, requests: Requests, ahead: bool, batch: Batch) -> Timestamp:
        """Reads all tiles, and again those that may have been absent only with their array."""
        check = self._check if self.versions.options.max_age or not ahead else None
        doubtful: set[Position] | None = None
        metadata_seen: set[bytes | None] = set()
        as_of = ALWAYS
        for attempt in range(MOST_READS_OF_ONE):
            tiles, batch.count = requests()
            if doubtful and len(doubtful) < MOST_ABSENCES_NOTED:
                tiles, batch.count = (it for it in tiles if it.tile in doubtful), len(doubtful)
            read_check = ReadCheck(check, self.versions, self.layout.identity, batch.count, ahead)
            source = self._bytes.around(batch) if self._bytes else batch
            call = _Call(batch, source, read_check, ahead)
            read = functools.partial(self._read_tile, call, attempt > 0)
            async with read_check.in_use():
                try:
                    await batch.each(read, tiles, self._most_threads)
                except ShardwiseError as error:
                    if check and _may_be_another_array(error):
                        await check.afresh()
                    raise
                await read_check.finish()
            as_of, doubtful = _earlier(as_of, call.as_of), call.absent_tiles
            if not (check and doubtful and shows_gap(check, call.first_absence)):
                return as_of
            metadata_seen.add(check.data)
            if attempt + 1 < MOST_READS:
                continue
            if len(metadata_seen) > 1:  # as under an appender; replacements would keep it the same
                return as_of
            if batch.count > 1:
                return _earlier(as_of, await self._read_halves(requests, doubtful, ahead, batch))
        raise TransientError(
            f"{self._storage.url}: was replaced, or its metadata rewritten, again and again "
            "during a read"
        )

    async def _read_halves(
        self, requests: Requests, tiles: set[Position], ahead: bool, batch: Batch
    ) -> Timestamp:
        """Reads tiles in two shorter reads, which may fit between two changes of the metadata."""
        left = [it for it in requests()[0] if it.tile in tiles or len(tiles) >= MOST_ABSENCES_NOTED]

        def read(half: list[ChunkRequest]) -> Awaitable[Timestamp]:
            return self._read_checked(lambda: (half, len(half)), ahead, batch)

        return _earlier(await read(left[::2]), await read(left[1::2]))

    @functools.cached_property
    def _most_threads(self) -> int:
        # Between the short system calls for small objects, threads would only fight over the GIL.
        if self.layout.objects_per_tile(writing=False) > 1:
            return 1
        each = 2 * (self._metadata.codec.nbytes + (self._unwrapped or self._index_size))
        return self._budget.capacity // each

    def _read_from_memory(self, requests: list[ChunkRequest]) -> Timestamp | None:
        """Does a whole read on this thread, if `max_age` lets the caches answer all of it."""
        absences, as_of = [], now()
        for request in requests:
            state, index = self._trusted(request.tile)
            if not state:
                return None
            try:
                found, absent = self._locate(request, state, index)
            except CorruptDataError:
                return None
            if len(found.entries):
                return None
            absences.append(absent)
            as_of = _earlier(as_of, state.validated_at)
        for request, absent in zip(requests, absences):
            deliver(request, NOTHING, absent, None)
            request.finish()
        counts = self._storage.counts
        counts.cache_hits += len(requests)
        counts.checks_saved += len(requests)
        return as_of

    def _trusted(self, position: Position) -> tuple[ObjectState | None, ShardIndex | None]:
        """An object's state and index, if they may be used with no question at all."""
        key, versions = self._metadata.key(position), self.versions
        if (state := versions.get(key)) and versions.is_fresh(state):
            index = self._cached_index(key, state)
            is_known = index or not state.info
            if is_known and is_vouched(self._check, versions, self.layout.identity, state):
                return state, index
        return None, None

    def peek(self, position: Position, cell: int) -> tuple[Buffer, str] | None:
        """An encoded chunk and its object's label, if they are in memory and may be trusted."""
        state, index = self._trusted(position) if self._bytes else (None, None)
        if not (self._bytes and state and state.label and index):
            return None
        start, length = index.rows[cell].tolist()
        if start < 0 or length <= 0:
            return None
        self.layout.rows(position, ShardIndex(index.rows[cell : cell + 1], index.size))
        data = self._bytes.peek(self._metadata.key(position), state.label, start, start + length)
        return None if data is None else (data, state.label)

    # One tile

    async def _read_tile(self, call: _Call, afresh: bool, request: ChunkRequest) -> None:
        if request.tiling.objects > 1:
            await self._read_small_objects(call, request)
            return request.finish()
        key = self._metadata.key(request.tile)
        for attempt in range(runtime.current().tuning.pinned_attempts):
            try:
                await self._read_version(call, request, key, afresh or attempt > 0)
                break
            except ConflictError:
                request.start_again()
                self.versions.drop(key)
            except ReplanError:
                request.start_again()
                call.check.is_put_off()
                async with call.batch.replanning():
                    return await self._read_tile(call, True, request)
        else:
            await self._read_version(call, request, key, afresh=True, at_once=True)
        request.finish()

    async def _read_small_objects(self, call: _Call, request: ChunkRequest) -> None:
        def on_replies() -> None:
            call.check.has_seen(now(), more_follows=False)

        call.check.begins(is_trusted=False)
        found, absent = await read_small_objects(self.layout, call.batch, request, on_replies)
        self.any_found |= found > 0
        if absent:
            call.note_absence(request.tile, call.began)

    async def _read_version(
        self, call: _Call, request: ChunkRequest, key: str, afresh: bool, at_once: bool = False
    ) -> None:
        """Raises `ConflictError` if the object turns out not to be the one that it began with."""
        versions, source, known = self.versions, call.source, None
        if not afresh:
            known = await self._bytes.recall(key) if self._bytes else versions.get(key)
        elif self._bytes:
            source = self._bytes.around(call.batch, may_read=False)
        is_trusted = known is not None and versions.is_fresh(known)
        call.check.begins(is_trusted)
        try:
            state, index, rest = await self._begin(
                call, request, source, key, known, afresh, at_once
            )
            if state.validated_at is ALWAYS:  # an open file, which held all that was wanted
                return
            is_fresh = call.ahead or (is_trusted and state is known)
            is_fresh = is_fresh or versions.is_fresh(state, call.began)
            asked = None
            if rest is not None:
                digest = None if state.label or not index else hash(index.rows.tobytes())
                del index  # it may be large, and no lease covers it now
                consume = functools.partial(self._consume, call.batch, request)
                asked = await source.get_ranges(key, state, rest, consume)
                if digest is not None:
                    await self._check_index_again(call.batch, request.tile, digest)
        except CorruptDataError:
            if known:  # look again: the object may have been repaired
                raise ConflictError from None
            raise
        if not is_fresh:
            await source.validate(key, state, asked)
        elif not (asked or call.ahead) and state.validated_at.tick < call.began.tick:
            call.as_of = _earlier(call.as_of, state.validated_at)
            self._storage.counts.checks_saved += 1

    async def _begin(
        self,
        call: _Call,
        request: ChunkRequest,
        source: Source,
        key: str,
        known: ObjectState | None,
        afresh: bool,
        at_once: bool,
    ) -> tuple[ObjectState, ShardIndex | None, Located | None]:
        """Gets an object's index, and delivers all that needs no further request.

        Returns the ranges that are left.
        """
        batch, layout, tile = call.batch, self.layout, request.tile
        if known and ((index := self._cached_index(key, known)) or not known.info):
            self._storage.counts.cache_hits += 1
            found, absent = self._locate(request, known, index, call)
            if layout.ranged or not len(found.entries):
                call.check.has_seen(known.seen_at, more_follows=len(found.entries) > 0)
                await self._deliver(batch, request, NOTHING, absent, None)
                return known, index, found if len(found.entries) else None
        is_noted = False

        def on_headers(size: int | None) -> None:
            nonlocal is_noted
            if not is_noted:
                is_noted = True
                call.check.has_seen(now(), more_follows=False)
            layout.check_size(tile, size)

        if layout.ranged and not at_once:
            fetching = self._fetch_index(batch, source, request, key, replans=not afresh)
        else:
            size, extra = self.expected_size, self._unwrapped
            fetching = source.get_whole(key, size, on_headers, extra, layout.ranged, at_once)
        with await fetching as fetched:
            state = fetched.state
            data, index = await self._index_in(batch, fetched, tile, key, request.keeps)
            found, absent = self._locate(request, state, index, call)
            here, rest = fetched.split(found) if len(found.entries) else (NOTHING, None)
            if rest is not None and not state.label:  # nothing would tie the two together
                here, rest = NOTHING, found
            if not is_noted:
                call.check.has_seen(state.seen_at, more_follows=rest is not None)
            await self._deliver(batch, request, here, absent, data)
        return state, index, rest

    async def _fetch_index(
        self, batch: Batch, source: Source, request: ChunkRequest, key: str, replans: bool
    ) -> Fetched:
        """Asks for a shard's index or, where that is quicker, for all of the shard."""
        sharding, size, length = self.layout.sharding, self.expected_size, self._index_size
        assert sharding
        if self._storage.latency:
            cells = self._metadata.cells_in_bounds(request.tile)
            is_capped = self.versions.options.max_overfetch < math.inf
            wanted = len(np.unique(request.cells) if is_capped else request.cells)
            if batch.takes_whole(size, size * min(1, wanted / cells)):
                length = min(sharding.largest, 2 * size + length + (1 << 16))
            else:
                batch.expect(key, functools.partial(self._likely_requests, request.cells))
        return await source.get_end(key, sharding.at_start, length, self._index_size, replans)

    def _likely_requests(self, cells: Ints, gap: int) -> int:
        """A guess: each run of wanted chunks takes one, unless the gaps are short."""
        runs = 1 + int(np.count_nonzero(np.diff(np.sort(self.layout.usual_places[cells])) > 1))
        return min(runs, self.expected_size // max(gap, 1) + 1)

    async def _index_in(
        self, batch: Batch, fetched: Fetched, position: Position, key: str, keeps: bool
    ) -> tuple[ObjectReader | None, ShardIndex | None]:
        """The bytes that an object's index points into, and that index. Remembers what pays."""
        state, data, layout = fetched.state, fetched.data, self.layout
        if not (data and state.info):
            self.versions.put(key, state)
            return None, None
        self.any_found, self.can_cache = True, state.label is not None
        if fetched.is_open_file:
            keeps = layout.ranged and self._index_size >= CACHED_INDEX
            if keeps and (index := self._cached_index(key, state)):
                self._storage.counts.cache_hits += 1
                return data, index
        else:
            keeps |= layout.ranged
        work = self._unwrapped if type(data) is BufferReader else math.inf
        data, index = await batch.compute(work, layout.read_index, position, data, state.info)
        size = state.info.size or int(index.rows[:, 1].clip(0).sum()) + self._index_size
        typical = self._typical_size
        self._typical_size = size if typical is None else (3 * typical + size) / 4
        if keeps and state.label:
            self.versions.put(key, state)
            self._budget.indexes.put(self._index_name(key, state), index, index.rows.nbytes)
            self._budget.make_room()
        return data, index

    def _index_name(self, key: str, state: ObjectState) -> object:
        return self.versions.namespace, self._storage.folder, self.layout.identity, key, state.label

    def _cached_index(self, key: str, state: ObjectState) -> ShardIndex | None:
        return self._budget.indexes.get(self._index_name(key, state)) if state.label else None

    def _locate(
        self,
        request: ChunkRequest,
        state: ObjectState,
        index: ShardIndex | None,
        call: _Call | None = None,
    ) -> tuple[Located, Ints]:
        entries = np.arange(len(request.cells))
        if index:
            self.any_found = True
            rows = self.layout.rows(request.tile, index, request.cells)
            return locate(request, entries, rows, state.label)
        request.on_missing_objects([request.tile])
        if call:
            call.note_absence(request.tile, state.validated_at)
        return NOTHING, entries

    async def _consume(
        self, batch: Batch, request: ChunkRequest, found: Located, data: ObjectReader
    ) -> None:
        await batch.compute(len(found.entries) * request.work, request.on_chunks, found, data)

    async def _deliver(
        self,
        batch: Batch,
        request: ChunkRequest,
        found: Located,
        absent: Ints,
        data: ObjectReader | None,
    ) -> None:
        if len(found.entries) or len(absent) or request.cached_bytes:
            work = (len(found.entries) + len(absent) / 8) * request.work  # filling is quick
            work += request.cached_bytes if type(data) in (BufferReader, type(None)) else math.inf
            await batch.compute(work, deliver, request, found, absent, data)

    async def _check_index_again(self, batch: Batch, position: Position, digest: int) -> None:
        """Where there are no versions, only this shows that the chunks have not moved."""
        if self._storage.features.immutable:
            return
        index = await self.fetch_index(batch, position)
        if not index or hash(index.rows.tobytes()) != digest:
            raise ConflictError

    # Single objects

    async def index(self, position: Position) -> ShardIndex | None:
        """An object's present index; None if there is no such object."""
        work = functools.partial(self.fetch_index, position=position)
        return await self._storage.run(work, self.versions)

    async def fetch_index(self, batch: Batch, position: Position) -> ShardIndex | None:
        """As `index`, within a batch."""
        layout, key, size = self.layout, self._metadata.key(position), self._index_size
        if not layout.sharding:
            info = await batch.head(key)
            return info and ShardIndex(np.array([[0, info.size or 0]]), info.size)
        began = now()
        while True:
            if layout.ranged:
                fetched = await batch.get_end(key, layout.sharding.at_start, size, size)
            else:
                check = functools.partial(self.layout.check_size, position)
                fetched = await batch.get_whole(key, self.expected_size, check, self._unwrapped)
            with fetched:
                if fetched.state.validated_at.tick > began.tick:  # else it is an earlier call's
                    return (await self._index_in(batch, fetched, position, key, False))[1]

    async def open_whole(self, position: Position, size: int, lease: Lease) -> ObjectReader | None:
        """One version of an object, to be rewritten. `lease` allows for the expected `size`."""

        async def work(batch: Batch) -> ObjectReader | None:
            key, check = (
                self._metadata.key(position),
                functools.partial(self.layout.check_size, position),
            )
            opened.append(await batch.get_to_rewrite(key, size, check, lease, self.layout.ranged))
            return opened[0]

        opened: list[ObjectReader | None] = []
        try:
            return await self._storage.run(work, self.versions)
        except BaseException:
            for file in filter(None, opened):
                file.close()
            raise


def _earlier(one: Timestamp, other: Timestamp) -> Timestamp:
    if one is ALWAYS:
        return other
    return Timestamp(min(one.tick, other.tick), min(one.time, other.time))


def _may_be_another_array(error: ShardwiseError) -> bool:
    is_gone = getattr(error, "errno", None) == errno.ENOENT
    return is_gone or isinstance(error, CorruptDataError | ConflictError | NotFoundError)
