"""Objects behind a link: index, ranges and requests, each shard at its own pace."""

import asyncio
import contextlib
import functools
import math
import secrets
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Lease, Use
from shardwise.concurrency.gate import Gate
from shardwise.concurrency.pool import CORES
from shardwise.concurrency.sharing import SharedFetches
from shardwise.concurrency.tasks import each
from shardwise.concurrency.waiting import cancel_all
from shardwise.errors import ConflictError, CorruptDataError, NotFoundError
from shardwise.format.chunk import Ints
from shardwise.plan.ranges import Span, split, widest_gap
from shardwise.plan.tiling import Position
from shardwise.source.changes import note_change, now
from shardwise.source.check import Check
from shardwise.source.demand import (
    INLINE_WORK,
    NO_ENTRIES,
    NOTHING,
    Demand,
    Located,
    deliver,
    locate,
)
from shardwise.source.first_request import FirstRequest
from shardwise.source.objects import Moment, Objects, ShardIndex
from shardwise.source.options import SourceOptions
from shardwise.source.read_check import ReadCheck
from shardwise.source.source import Source
from shardwise.source.spool import Spool
from shardwise.store.blocking import BufferHandle, Handle
from shardwise.store.contract import ObjectInfo, is_settled
from shardwise.traffic import batching
from shardwise.traffic.channel import RefusedError

FREE_INDEX = 64 << 10  # bytes of an index that waits for no memory; the request limit bounds those
SHORTEST_SPLIT = 64 << 10  # however small the budget
LEAST_SPOOLED = 4 << 20  # bytes; a smaller shard is held in memory, however small the budget
SPOOLING_STREAMS = 8
BUSY = 4  # requests in flight; with fewer, the loop would only wait for the worker
BUSY_INLINE_WORK = 16 << 10  # bytes that a busy loop decodes as quickly as it hands them over
MOST_PATIENCE = 1.0  # seconds that a request lets later ones go first
# Round trips that a read ahead begins early: two for an index and its chunks, and as many in hand.
TRIPS_AHEAD = 4

_NO_ROWS = np.zeros((0, 2), np.int64)


class _Call:
    """One read, of `count` objects."""

    def __init__(
        self, count: int, budget: Budget, share: Gate, ahead: bool, check: ReadCheck
    ) -> None:
        self.as_of, self.check = now(), check
        """When the oldest cached index that this read used was last checked."""
        self.began, self.count, self.budget, self.ahead = self.as_of.tick, count, budget, ahead
        self.share = share
        self.active = self.requests = 0
        self.trial_bytes = 0.0
        self.foreseen = 0
        """The requests that the indexes under way may lead to."""
        self.warming: list[asyncio.Task[None]] = []
        self.refused = Gate(0)
        """Where objects wait to be planned anew, once a throttle has shown itself."""


class _RequestMemory:
    """Memory for one request. A read's later requests queue behind those of smaller reads."""

    def __init__(self, call: _Call, size: int) -> None:
        call.requests += 1
        self.patience = min(0.01 + call.requests * 0.002 + call.ahead, MOST_PATIENCE)
        self._share, self.lease = call.share, Lease(call.budget, Use.FETCH, size, self.patience)

    async def __aenter__(self) -> "_RequestMemory":
        await self._share.acquire(self.lease.size, self.patience)
        try:
            await self.lease.__aenter__()
        except BaseException:
            self._share.release(self.lease.size)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.lease.release()
        self._share.release(self.lease.size)


class _LargerThanGuessedError(Exception):
    """Its argument is the memory that the object needs at least."""


class _TooLargeToHoldError(Exception):
    pass


class RemoteSource(Source):
    """The methods named `_recall_` and `_keep_` are where a cache on disk comes in."""

    is_remote = True

    def __init__(
        self, objects: Objects, budget: Budget, options: SourceOptions, check: Check | None
    ) -> None:
        super().__init__(objects, budget, options)
        self._limiter, self._options = self._channel.endpoint.limiter, options
        self._link, self._warmer = self._channel.endpoint.link, self._channel.endpoint.warmer
        self._channel.spends_bytes = math.isinf(options.max_overfetch)
        self._keeps_all_indexes, self._uncacheable = objects.ranged, False
        self._first_request = FirstRequest(objects, self._channel.endpoint, options.max_overfetch)
        self._index_fetches, self._check = SharedFetches[ShardIndex](), check

    @property
    def width(self) -> int:
        return self._limiter.limit

    def read_blocking(self, demands: Iterable[Demand], count: int) -> None:
        runtime.current().block(self.read(demands, count))

    async def read(self, demands: Iterable[Demand], count: int) -> None:
        await self._read(demands, count, ahead=False)

    async def read_dated(self, demands: Iterable[Demand], count: int) -> Moment:
        """As `read`. Returns a moment at which the store had nothing newer."""
        return (await self._read(demands, count, ahead=False)).as_of

    async def read_ahead(self, demands: Iterable[Demand], count: int) -> None:
        """As `read`, but giving way to other reads, and with no proof that nothing has changed."""
        await self._read(demands, count, ahead=True)

    @property
    def bridges_chunks(self) -> bool:
        """Whether a chunk that lies between two wanted ones is likely to be fetched with them."""
        chunk = self._first_request.expected_size / self._metadata.cells
        return self.objects.ranged and self._link.gap(self._limiter.bottleneck) >= chunk

    def seconds_ahead(self, size: int) -> float:
        """How long before it is needed a read of that size should begin; 0 for not at all."""
        # What a loop fetches in vain at its end can be as much again as it needed.
        if self._limiter.throttled or self._options.max_overfetch < 2 or self._uncacheable:
            return 0.0
        return TRIPS_AHEAD * self._link.latency + size / self._link.rate

    def distrust(self) -> None:
        note_change(self.objects.store)

    async def _read(self, demands: Iterable[Demand], count: int, ahead: bool) -> _Call:
        check = ReadCheck(None if ahead else self._check, self.known, count)
        call = _Call(count, self._budget, self._share(), ahead, check)
        async with check.around():
            try:
                read = functools.partial(self._read_object, call)
                await each(read, demands, self._objects_at_once)
            finally:
                await cancel_all(call.warming)
        return call

    def _share(self) -> Gate:
        """A third of the budget, for all replies of one endpoint. More would crowd out others."""
        shares = runtime.current().shared(self._link, WeakKeyDictionary[Budget, Gate])
        share = shares.get(self._budget) or shares.setdefault(self._budget, Gate(0))
        share.capacity = self._budget.capacity // 3
        return share

    def _objects_at_once(self) -> int:
        """More than the request limit, or the last few indexes would need a round trip more."""
        ahead = self.objects.ranged and not self._limiter.throttled
        return self._limiter.limit * (2 if ahead else 1)

    async def _read_object(self, call: _Call, demand: Demand, insist: bool = False) -> None:
        call.active += 1
        try:
            for attempt in range(batching.PINNED_ATTEMPTS):
                try:
                    return await self._read_pinned(call, demand, insist, again=attempt > 0)
                except ConflictError:
                    self.known.drop(demand.tile)
            return await self._read_whole(call, demand, at_once=True)
        except RefusedError:
            call.refused.capacity = self.width
        finally:
            call.active -= 1
        # Under a throttle, one request for the whole shard may be quicker. Decide after queueing.
        await call.refused.acquire()
        try:
            await self._read_object(call, demand, insist=True)
        finally:
            call.refused.capacity = self.width
            call.refused.release()

    async def _read_pinned(self, call: _Call, demand: Demand, insist: bool, again: bool) -> None:
        """Raises `ConflictError` if the object is not the one that its index came from."""
        position, found, counts = demand.tile, None, self._channel.counts
        # An index on disk that has just proved outdated is still there.
        index = self.known.get(position) if again else await self._recall_index(position)
        call.check.begins(bool(index and self.known.is_trusted(index.asked)))
        if index:
            counts.cache_hits += 1
        elif not self.objects.ranged:
            return await self._read_whole(call, demand)
        else:
            index, found = await self._share_index(call, demand, insist)
        fresh = index.asked.tick > call.began
        trusted = fresh or call.ahead or self.known.is_trusted(index.asked)
        if trusted and not fresh:
            call.as_of = Moment(*map(min, call.as_of, index.asked))  # type: ignore[arg-type]
        if found is None:
            try:
                found, absent = self._locate(demand, index)
            except CorruptDataError:
                if not fresh:
                    raise ConflictError from None  # look again: the shard may have been repaired
                raise
            if len(absent) or demand.at_hand:
                await self._deliver(demand, NOTHING, absent, None)
        pinned, label, seen = ObjectInfo(index.size, index.version), index.label, index.seen
        self.any_found |= index.exists
        unproven = None if label or not self.objects.ranged else hash(index.rows.tobytes())
        del index  # it may be large, and no lease covers it now
        if len(found.entries) and label:
            found = await self._recall_chunks(demand, label, found)
        if self.objects.ranged or not len(found.entries):
            call.check.has_seen(seen, more_follows=len(found.entries) > 0)
        asked = None if trusted else now()
        if len(found.entries):
            if not self.objects.ranged:
                return await self._read_whole(call, demand)
            await self._read_chunks(call, demand, pinned, label, found)
            if unproven is not None:  # no version would have shown that the chunks have moved
                await self._check_index_again(position, unproven)
        elif trusted:
            counts.checks_saved += not (fresh or call.ahead)
        else:  # no request for data has confirmed the version, so ask
            version = await self._channel.version_now(self.objects.key(position))
            if version is None or version != pinned.version:
                raise ConflictError
        if asked and self._options.max_age:
            await self._renew(position, label, asked)

    async def _check_index_again(self, position: Position, digest: int) -> None:
        if not (index := await self.index(position)) or hash(index.rows.tobytes()) != digest:
            raise ConflictError

    async def _renew(self, position: Position, label: str | None, asked: Moment) -> None:
        if (index := self.known.get(position)) and index.label == label:
            await self._keep_index(position, index._replace(asked=asked))

    async def _recall_index(self, position: Position) -> ShardIndex | None:
        return self.known.get(position)

    async def _keep_index(self, position: Position, index: ShardIndex) -> None:
        self.known.put(position, index)

    async def _recall_chunks(self, demand: Demand, label: str, found: Located) -> Located:
        """Delivers what needs no request, and returns the rest."""
        return found

    async def _keep_chunks(
        self, position: Position, label: str, starts: Ints, stops: Ints, held: BufferHandle
    ) -> None:
        """The ranges are sorted by start."""

    async def _keep_all_chunks(
        self, position: Position, index: ShardIndex, held: BufferHandle
    ) -> None:
        """Every chunk in a reply, wanted or not, since it has been paid for."""

    def _locate(self, demand: Demand, index: ShardIndex) -> tuple[Located, Ints]:
        entries = np.arange(len(demand.cells))
        if not index.exists:
            demand.lacks([demand.tile])
            return NOTHING, entries
        rows = self.objects.rows(demand.tile, index, demand.cells)
        return locate(demand, entries, rows, index.label)

    async def _share_index(
        self, call: _Call, demand: Demand, insist: bool
    ) -> tuple[ShardIndex, Located | None]:
        """The index, which concurrent reads fetch once. If chunks came too, also those left."""
        position, sharding, left = demand.tile, self.objects.sharding, None
        own_errors: list[Exception] = []  # not for those who share the index
        assert sharding

        async def fetch() -> ShardIndex:
            nonlocal left
            length, waste = self._first_request.length(demand, call.count, call.trial_bytes)
            call.trial_bytes += waste
            if length <= sharding.index_size and self._warmer.pays:
                self._foresee(call, demand)
            if length <= min(sharding.index_size, FREE_INDEX):
                return (await self._fetch_index(position, length, insist))[0]
            async with _RequestMemory(call, length):
                index, held = await self._fetch_index(position, length)
                if held and len(held.data) > sharding.index_size:
                    try:
                        left = await self._deliver_what_came(demand, index, held)
                    except Exception as error:
                        own_errors.append(error)
            return index

        while True:
            try:
                index = await self._index_fetches.get(position, fetch)
            except RefusedError:
                if insist:  # it was the request of another call
                    continue
                raise
            if own_errors:
                raise own_errors.pop()
            if index.asked.tick > call.began or self.known.is_usable(index):
                return index, left

    async def _deliver_what_came(
        self, demand: Demand, index: ShardIndex, held: BufferHandle
    ) -> Located:
        """Deliver the wanted chunks that came with the index, and return those still to fetch."""
        found, absent = self._locate(demand, index)
        left = NOTHING
        if held.start or held.size != index.size:
            here = (found.starts >= held.start) & (found.stops <= held.size)
            found, left = found.pick(here), found.pick(~here)
        await self._deliver(demand, found, absent, held)
        await self._keep_all_chunks(demand.tile, index, held)
        return left

    def _foresee(self, call: _Call, demand: Demand) -> None:
        async def warm() -> None:  # by now, the call has asked for its other indexes too
            await self._channel.open_connections(self.objects.key(demand.tile), call.foreseen)

        call.foreseen += self._first_request.requests_after_index(demand)
        if not call.warming:
            call.warming.append(asyncio.create_task(warm()))

    async def _fetch_index(
        self, position: Position, length: int, insist: bool = True
    ) -> tuple[ShardIndex, BufferHandle | None]:
        sharding, asked, replies = self.objects.sharding, now(), list[Moment]()
        assert sharding
        key = self.objects.key(position)
        start, stop = (0, length) if sharding.at_start else (-length, None)
        try:
            data, start, info = await self._channel.fetch(
                key, start, stop, check=lambda _: replies.append(now()), insist=insist
            )
        except NotFoundError:
            return await self._note_absence(position, asked, now()), None
        at_end = not sharding.at_start and start >= 0
        size = start + len(data) if info.size is None and at_end else info.size
        rows = self.objects.open_up(position, BufferHandle(data))[1].rows
        about = size or int(rows[:, 1].clip(0).sum()) + sharding.index_size
        index = self._noted(
            ShardIndex(rows, size, info.version), asked, max(replies or [now()]), about
        )
        await self._keep_index(position, index)
        return index, BufferHandle(data, info.version, start) if start >= 0 else None

    def _noted(self, index: ShardIndex, asked: Moment, seen: Moment, fetched: int) -> ShardIndex:
        self.any_found = True
        self._first_request.note_size(fetched if self.objects.wrapped else index.size or fetched)
        label = index.version if is_settled(index.version) else None
        index = ShardIndex(index.rows, index.size, index.version, asked, label, seen)
        if label is None and self.known.is_usable(index):
            index = index._replace(label=secrets.token_hex(16))
        self._uncacheable = index.label is None
        return index

    async def _note_absence(self, position: Position, asked: Moment, seen: Moment) -> ShardIndex:
        index = ShardIndex(_NO_ROWS, None, None, asked, seen=seen)
        await self._keep_index(position, index)
        return index

    async def index(self, position: Position) -> ShardIndex | None:
        sharding, key = self.objects.sharding, self.objects.key(position)
        if sharding and self.objects.ranged:
            index, _ = await self._fetch_index(position, sharding.index_size)
            return index if index.exists else None
        with contextlib.suppress(NotFoundError):
            if not sharding:
                size, version = await self._channel.head(key)
                return ShardIndex(np.array([[0, size or 0]]), size, version)
            check = functools.partial(self.objects.check_size, position)
            data = (await self._channel.fetch(key, check=check)).data
            return self.objects.open_up(position, BufferHandle(data))[1]
        return None

    def spans(self, found: Located, count: int) -> Iterable[Span]:
        largest = max(self._budget.capacity // 8, SHORTEST_SPLIT)
        widest = widest_gap(found.starts, found.stops, self._options.max_overfetch)
        limits = largest, widest, self._options.byte_price
        return batching.spans(self._channel, found.starts, found.stops, count, *limits)

    async def _read_chunks(
        self, call: _Call, demand: Demand, pinned: ObjectInfo, label: str | None, found: Located
    ) -> None:
        key = self.objects.key(demand.tile)

        async def read_span(span: Span) -> None:
            start, stop, ranges = span
            some = found if len(found.entries) == 1 else found.pick(ranges)
            one_chunk = some.starts[0] == some.starts[-1]  # only that can be too long
            fetch = batching.fetch_long if one_chunk else batching.fetch_exactly
            async with _RequestMemory(call, stop - start) as room:
                data = await fetch(self._channel, key, start, stop, pinned, room.patience)
                held = BufferHandle(data, pinned.version, start)
                await self._deliver(demand, some, NO_ENTRIES, held)
                if label:
                    await self._keep_chunks(demand.tile, label, some.starts, some.stops, held)

        await each(read_span, self.spans(found, call.count), lambda: -(-self.width // call.active))

    async def _read_whole(self, call: _Call, demand: Demand, at_once: bool = False) -> None:
        """Fetch a whole object; with `at_once` in one request, so that no writer can interfere."""
        position, size = demand.tile, self._first_request.expected_size
        unwrapped = self._metadata.object_bytes * self.objects.wrapped
        while True:
            async with _RequestMemory(call, self.memory_for(size) + unwrapped) as room:
                asked, replies = now(), list[Moment]()

                def note_reply(replies: list[Moment] = replies) -> None:
                    replies.append(now())
                    call.check.has_seen(replies[-1], more_follows=False)

                try:
                    held = await self._fetch_whole(
                        position, size, room.lease, room.patience, at_once, note_reply
                    )
                except _LargerThanGuessedError as error:
                    size = max(error.args[0], 2 * size)
                    continue
                if isinstance(held, Spool):
                    with held:
                        return await self._deliver_from_file(demand, held)
                if held is None or not replies:
                    note_reply()
                if held is None:
                    index = await self._note_absence(position, asked, replies[-1])
                    return await self._deliver(demand, *self._locate(demand, index), None)
                size, work = held.size, unwrapped
                held, index = await self._run(work, self.objects.open_up, position, held)
                index = self._noted(index, asked, replies[-1], size)
                if self._keeps_all_indexes or demand.keeps:
                    await self._keep_index(position, index)
                await self._deliver_what_came(demand, index, held)
                return

    async def _deliver_from_file(self, demand: Demand, file: Spool) -> None:
        def work() -> None:
            index = self.objects.open_up(demand.tile, file)[1]
            deliver(demand, *self._locate(demand, index), file)

        self.any_found = True
        await runtime.current().work(work)

    def memory_for(self, size: int) -> int:
        most = max(self._budget.capacity // 4, LEAST_SPOOLED)
        return min(size, most) if self.objects.ranged else size

    async def _fetch_to_file(
        self, key: str, at_once: bool, on_reply: Callable[[], object]
    ) -> Spool:
        """For a shard that is too large to hold."""
        store, file = self.objects.store, Spool("a large shard")
        name = key.removeprefix(store.folder)

        async def fetch(piece: tuple[int, int]) -> None:
            data = await batching.fetch_exactly(self._channel, key, *piece, info, 0.1)
            await runtime.current().work(file.write_at, piece[0], [data])

        with contextlib.ExitStack() as stack:
            stack.enter_context(file)
            if at_once:
                info = (reply := await store.read(name)).info
                on_reply()
                await file.take(reply.stream())
            else:
                info = await self._channel.head(key)
                on_reply()
                length = self.memory_for(2**62) // (2 * SPOOLING_STREAMS)  # the client copies once
                await each(fetch, split(0, info.size or 0, length), lambda: SPOOLING_STREAMS)
            file.version = info.version
            stack.pop_all()
        return file

    async def open_whole(self, position: Position, size: int, lease: Lease) -> Handle | None:
        return await self._fetch_whole(position, size, lease, 0.1, False, bool, insist=True)

    async def _fetch_whole(
        self,
        position: Position,
        size: int,
        lease: Lease,
        patience: float,
        at_once: bool,
        on_reply: Callable[[], object],
        insist: bool = False,
    ) -> Handle | None:
        """The lease, which allows for `size`, grows to the real size before the body is taken."""

        def check(real: int) -> None:
            on_reply()
            self.objects.check_size(position, real)
            if self.memory_for(real) < real:
                raise _TooLargeToHoldError
            if not lease.grow_to(lease.size - self.memory_for(size) + real) and not insist:
                raise _LargerThanGuessedError(real)

        key, expected = self.objects.key(position), 0 if at_once else size
        with contextlib.suppress(NotFoundError):
            with contextlib.suppress(_TooLargeToHoldError):
                if self.memory_for(size) == size:
                    data, _, info = await batching.fetch_object(
                        self._channel, key, expected, patience, check
                    )
                    return BufferHandle(data, info.version)
            return await self._fetch_to_file(key, at_once, on_reply)
        return None

    async def _deliver(
        self, demand: Demand, found: Located, absent: Ints, held: Handle | None
    ) -> None:
        work = (len(found.entries) + len(absent) / 8) * demand.work  # filling is quick
        work += demand.at_hand
        await self._run(work, deliver, demand, found, absent, held)

    async def _run(self, work: float, function: Callable[..., Any], *args: Any) -> Any:
        """Small work runs inline. Every request needs the loop, so a busy one hands over more."""
        spare = CORES > 2 and self._limiter.used > BUSY  # the loop and the client fill two cores
        if work <= (BUSY_INLINE_WORK if spare else INLINE_WORK):
            return self._link.outside_request_cost(function, *args)
        return await runtime.current().work(function, *args)
