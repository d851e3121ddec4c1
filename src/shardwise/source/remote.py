"""Objects behind a link: index, ranges and requests, each shard at its own pace."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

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
from shardwise.plan.ranges import Span, widest_gap
from shardwise.plan.tiling import Position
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
from shardwise.source.objects import Objects, ShardIndex
from shardwise.source.source import Source
from shardwise.store.blocking import BufferHandle, Handle
from shardwise.store.contract import ObjectInfo
from shardwise.traffic import batching
from shardwise.traffic.channel import RefusedError

FREE_INDEX = 64 << 10  # bytes of an index that waits for no memory; the request limit bounds those
SHORTEST_SPLIT = 64 << 10  # however small the budget
BUSY = 4  # requests in flight; with fewer, the loop would only wait for the worker
BUSY_INLINE_WORK = 16 << 10  # bytes that a busy loop decodes as quickly as it hands them over


class _Call:
    """One read, of `count` objects."""

    def __init__(self, began: int, count: int, budget: Budget) -> None:
        self.began, self.count, self.budget = began, count, budget
        # A third of the budget in flight. More would crowd out others, and touch fresh memory.
        self.share = Gate(budget.capacity // 3)
        self.active = self.requests = 0
        self.wagered = 0.0
        self.foreseen = 0
        """The requests that the indexes under way may lead to."""
        self.warming: list[asyncio.Task[None]] = []
        self.refused = Gate(0)
        """Where objects wait to be planned anew, once a throttle has shown itself."""


class _Room:
    """Memory for one request. The more a call has asked for, the longer it gives way to others."""

    def __init__(self, call: _Call, size: int) -> None:
        call.requests += 1
        self.patience = min(0.01 + call.requests * 0.002, 1.0)
        self._share, self.lease = call.share, Lease(call.budget, Use.FETCH, size, self.patience)

    async def __aenter__(self) -> "_Room":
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


class RemoteSource(Source):
    """`keeps_versions` remembers those of unsharded chunks too, for a cache of their values."""

    def __init__(
        self, objects: Objects, budget: Budget, keeps_versions: bool, max_overfetch: float
    ) -> None:
        super().__init__(objects, budget)
        self._limiter, self._max_overfetch = self._channel.endpoint.limiter, max_overfetch
        self._link, self._warmer = self._channel.endpoint.link, self._channel.endpoint.warmer
        self._keeps_indexes = objects.ranged or (keeps_versions and not objects.sharding)
        self._first_request = FirstRequest(objects, self._channel.endpoint, max_overfetch)
        self._index_fetches = SharedFetches[tuple[ShardIndex | None, int]]()
        self._ticks = itertools.count(1)

    @property
    def width(self) -> int:
        return self._limiter.limit

    def read_blocking(self, demands: Iterable[Demand], count: int) -> None:
        runtime.current().block(self.read(demands, count))

    async def read(self, demands: Iterable[Demand], count: int) -> None:
        call = _Call(next(self._ticks), count, self._budget)
        try:
            await each(functools.partial(self._read_object, call), demands, self._objects_at_once)
        finally:
            await cancel_all(call.warming)

    def _objects_at_once(self) -> int:
        """More than there are slots, or the last few indexes would add round trips of their own."""
        ahead = self.objects.ranged and not self._limiter.throttled
        return self._limiter.limit * (2 if ahead else 1)

    async def _read_object(self, call: _Call, demand: Demand, insist: bool = False) -> None:
        call.active += 1
        try:
            for _ in range(batching.PINNED_ATTEMPTS):
                try:
                    return await self._read_pinned(call, demand, insist)
                except ConflictError:
                    self._budget.uncache((self._cache_name, demand.tile))
            return await self._read_whole(call, demand, at_once=True)
        except RefusedError:
            call.refused.capacity = self.width
        finally:
            call.active -= 1
        # Requests are dear now, so the whole shard may pay. Decide that when its turn has come.
        await call.refused.acquire()
        try:
            await self._read_object(call, demand, insist=True)
        finally:
            call.refused.capacity = self.width
            call.refused.release()

    async def _read_pinned(self, call: _Call, demand: Demand, insist: bool) -> None:
        """Raises `ConflictError` if the object is not the one that its index came from."""
        position, found = demand.tile, None
        if index := self._known_index(position):
            self._channel.counts.cache_hits += 1
        elif not self.objects.ranged:
            return await self._read_whole(call, demand)
        else:
            index, found = await self._share_index(call, demand, insist)
        if index is None:
            return await self._deliver(demand, NOTHING, np.arange(len(demand.cells)), None)
        if found is None:
            try:
                found, absent = self._locate(demand, index)
            except CorruptDataError:
                if index.asked_at < call.began:
                    raise ConflictError from None  # look again: the shard may have been repaired
                raise
            if len(absent):
                await self._deliver(demand, NOTHING, absent, None)
        pinned, trusted = ObjectInfo(index.size, index.version), index.asked_at > call.began
        del index  # it may be large, and is no longer paid for
        if len(found.entries):
            await self._read_chunks(call, demand, pinned, found)
        elif not trusted:  # no data request has vouched for the version, so ask
            with contextlib.suppress(NotFoundError):
                if (await self._channel.head(self.objects.key(position))).version == pinned.version:
                    return
            raise ConflictError

    def _locate(self, demand: Demand, index: ShardIndex) -> tuple[Located, Ints]:
        rows = self.objects.rows(demand.tile, index, demand.cells)
        return locate(demand, np.arange(len(rows)), rows, index.version)

    async def _share_index(
        self, call: _Call, demand: Demand, insist: bool
    ) -> tuple[ShardIndex | None, Located | None]:
        """The index, from our request or another call's; and what is left if ours brought more."""
        position, sharding, left = demand.tile, self.objects.sharding, None
        own_errors: list[Exception] = []  # not for those who share the index
        assert sharding

        async def fetch() -> tuple[ShardIndex | None, int]:
            nonlocal left
            length, wager = self._first_request.length(demand, call.count, call.wagered)
            call.wagered += wager
            if length <= sharding.index_size and self._warmer.pays:
                self._foresee(call, demand)
            if length <= min(sharding.index_size, FREE_INDEX):
                return (await self._fetch_index(position, length, insist))[:2]
            async with _Room(call, length):
                index, asked_at, held = await self._fetch_index(position, length)
                if index and held and len(held.data) > sharding.index_size:
                    try:
                        left = await self._deliver_what_came(demand, index, held)
                    except Exception as error:
                        own_errors.append(error)
            return index, asked_at

        while True:
            try:
                index, asked_at = await self._index_fetches.get(position, fetch)
            except RefusedError:
                if insist:  # it was the request of another call
                    continue
                raise
            if own_errors:
                raise own_errors.pop()
            # An older answer does only if a version can show that it still holds.
            if asked_at > call.began or (index and index.version):
                return index, left

    async def _deliver_what_came(
        self, demand: Demand, index: ShardIndex, held: BufferHandle
    ) -> Located:
        """Returns the rest."""
        found, absent = self._locate(demand, index)
        here = (found.starts >= held.start) & (found.stops <= held.size)
        await self._deliver(demand, found.pick(here), absent, held)
        return found.pick(~here)

    def _foresee(self, call: _Call, demand: Demand) -> None:
        async def warm() -> None:  # by now, the call has asked for its other indexes too
            await self._channel.open_connections(self.objects.key(demand.tile), call.foreseen)

        call.foreseen += self._first_request.requests_after_index(demand)
        if not call.warming:
            call.warming.append(asyncio.create_task(warm()))

    async def _fetch_index(
        self, position: Position, length: int, insist: bool = True
    ) -> tuple[ShardIndex | None, int, BufferHandle | None]:
        sharding, asked_at = self.objects.sharding, next(self._ticks)
        assert sharding
        key = self.objects.key(position)
        start, stop = (0, length) if sharding.at_start else (-length, None)
        try:
            data, start, info = await self._channel.fetch(key, start, stop, insist=insist)
        except NotFoundError:
            return None, asked_at, None
        size = start + len(data) if info.size is None and not sharding.at_start else info.size
        rows = self.objects.open_up(position, BufferHandle(data))[1].rows
        self._note(position, index := ShardIndex(rows, size, info.version, asked_at), len(data))
        return index, asked_at, BufferHandle(data, info.version, start)

    def _note(self, position: Position, index: ShardIndex, fetched: int) -> None:
        self.any_found = True
        self._first_request.note_size(fetched if self.objects.wrapped else index.size or fetched)
        if self._keeps_indexes:
            self._remember(position, index)

    async def index(self, position: Position) -> ShardIndex | None:
        sharding, key = self.objects.sharding, self.objects.key(position)
        if sharding and self.objects.ranged:
            return (await self._fetch_index(position, sharding.index_size))[0]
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
        widest = widest_gap(found.starts, found.stops, self._max_overfetch)
        return batching.spans(self._channel, found.starts, found.stops, count, largest, widest)

    async def _read_chunks(
        self, call: _Call, demand: Demand, pinned: ObjectInfo, found: Located
    ) -> None:
        key = self.objects.key(demand.tile)

        async def read_span(span: Span) -> None:
            start, stop, ranges = span
            some = found if len(found.entries) == 1 else found.pick(ranges)
            one_chunk = some.starts[0] == some.starts[-1]  # only that can be too long
            fetch = batching.fetch_long if one_chunk else batching.fetch_exactly
            async with _Room(call, stop - start) as room:
                data = await fetch(self._channel, key, start, stop, pinned, room.patience)
                await self._deliver(
                    demand, some, NO_ENTRIES, BufferHandle(data, pinned.version, start)
                )

        await each(read_span, self.spans(found, call.count), lambda: -(-self.width // call.active))

    async def _read_whole(self, call: _Call, demand: Demand, at_once: bool = False) -> None:
        """`at_once` takes it in one request, which no writer can come between."""
        position, size = demand.tile, self._first_request.expected_size
        unwrapped = self._metadata.object_bytes * self.objects.wrapped
        while True:
            async with _Room(call, size + unwrapped) as room:
                asked_at = next(self._ticks)
                try:
                    held = await self._fetch_whole(
                        position, size, room.lease, room.patience, at_once
                    )
                except _LargerThanGuessedError as error:
                    size = max(error.args[0], 2 * size)
                    continue
                if held is None:
                    return await self._deliver(demand, NOTHING, np.arange(len(demand.cells)), None)
                size, work = held.size, unwrapped
                held, index = await self._run(work, self.objects.open_up, position, held)
                self._note(position, index := index._replace(asked_at=asked_at), size)
                return await self._deliver(demand, *self._locate(demand, index), held)

    async def open_whole(self, position: Position, size: int, lease: Lease) -> Handle | None:
        return await self._fetch_whole(position, size, lease, 0.1, at_once=False, insist=True)

    async def _fetch_whole(
        self,
        position: Position,
        size: int,
        lease: Lease,
        patience: float,
        at_once: bool,
        insist: bool = False,
    ) -> Handle | None:
        """The lease, which allows for `size`, grows to the real size before the body is taken."""

        def check(real: int) -> None:
            self.objects.check_size(position, real)
            if not lease.grow_to(lease.size - size + real) and not insist:
                raise _LargerThanGuessedError(real)

        key, expected = self.objects.key(position), 0 if at_once else size
        try:
            data, _, info = await batching.fetch_object(
                self._channel, key, expected, patience, check
            )
        except NotFoundError:
            return None
        return BufferHandle(data, info.version)

    async def _deliver(
        self, demand: Demand, found: Located, absent: Ints, held: Handle | None
    ) -> None:
        work = (len(found.entries) + len(absent) / 8) * demand.work  # filling is quick
        await self._run(work, deliver, demand, found, absent, held)

    async def _run(self, work: float, function: Callable[..., Any], *args: Any) -> Any:
        """The loop is the one thread that all requests need, so it is spared when it has others."""
        spare = CORES > 2 and self._limiter.used > BUSY  # the loop and the client fill two cores
        if work <= (BUSY_INLINE_WORK if spare else INLINE_WORK):
            return self._link.uncosted(function, *args)
        return await runtime.current().work(function, *args)
