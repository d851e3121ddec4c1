"""Reading over a link: index, ranges, requests and decoding, each shard at its own pace."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise import runtime
from shardwise.aio.cache import Cache, ShardIndex
from shardwise.aio.demands import Demand
from shardwise.aio.objects import Located, Objects, locate
from shardwise.errors import ConflictError, CorruptDataError, NotFoundError
from shardwise.format.chunk import Ints
from shardwise.plan.ranges import Span, merge
from shardwise.plan.tiling import Position
from shardwise.store.contract import ObjectInfo
from shardwise.store.direct import BufferHandle, Handle
from shardwise.traffic.channel import Fetched
from shardwise.traffic.gate import Gate
from shardwise.traffic.link import FASTEST_RATE
from shardwise.traffic.opened import PINNED_ATTEMPTS
from shardwise.traffic.tasks import each

INLINE_WORK = 256 << 10  # bytes that decode in about the time of a hop to a worker and back
LARGEST_WHOLE = 16 << 20
WAGER = 768 << 10  # needless bytes that a call may risk on a link whose rate is not yet known


@dataclass
class _Call:
    began: int
    shards: int
    window: Gate
    """Bytes in flight. More would only crowd out other calls, and touch fresh memory."""
    active: int = 0
    requests: int = 0
    wagered: float = 0

    def next_patience(self) -> float:
        """The more a call has asked for, the more it gives way to a small one, and to indexes."""
        self.requests += 1
        return min(0.01 + self.requests * 0.002, 1.0)


class RemoteReader:
    """Runs on the runtime's loop."""

    def __init__(
        self, objects: Objects, indexes: Cache[ShardIndex], budget: Gate, caching: bool
    ) -> None:
        self._objects, self._indexes, self._budget = objects, indexes, budget
        self._metadata, self._channel = objects.metadata, objects.channel
        self._link, self._limiter = self._channel.endpoint.link, self._channel.endpoint.limiter
        self._keeps_indexes = objects.ranged or (caching and not objects.sharding)
        self._asked: dict[Position, asyncio.Event] = {}
        self._ticks = itertools.count(1)
        self._size_guess: float | None = None

    async def read(self, demands: Iterable[Demand], count: int) -> None:
        call = _Call(next(self._ticks), count, Gate(self._budget.capacity // 3))
        serve = functools.partial(self._read_shard, call)
        await each(serve, [*demands] if count == 1 else demands, lambda: self._limiter.limit)

    async def _read_shard(self, call: _Call, demand: Demand) -> None:
        call.active += 1
        try:
            for _ in range(PINNED_ATTEMPTS):
                try:
                    return await self._read_pinned(call, demand)
                except ConflictError:
                    self._indexes.drop(demand.tile)
            await self._read_whole(call, demand, at_once=True)
        finally:
            call.active -= 1

    @contextlib.asynccontextmanager
    async def _reserve(self, call: _Call, size: int, patience: float) -> AsyncIterator[None]:
        await call.window.acquire(size, patience)
        try:
            await self._budget.acquire(size, patience)
            try:
                yield
            finally:
                self._budget.release(size)
        finally:
            call.window.release(size)

    async def _read_pinned(self, call: _Call, demand: Demand) -> None:
        position = demand.tile
        while (asked := self._asked.get(position)) and not asked.is_set():
            await asked.wait()  # if that fetch fails or is cancelled, one waiter takes over
        if index := self._indexes.get(position):
            self._channel.counts.cache_hits += 1
            try:
                found = await self._sort_out(demand, index.rows, index.size, index.version)
            except CorruptDataError:
                raise ConflictError from None  # look again: the shard may have been repaired
        elif not self._objects.ranged:
            return await self._read_whole(call, demand)
        elif first := await self._read_index(call, demand):
            index, found = first
        else:
            return
        if len(found.entries):
            await self._read_chunks(call, demand, index, found)
        elif index.asked_at < call.began:
            await self._confirm(position, index)

    async def _confirm(self, position: Position, index: ShardIndex) -> None:
        """No data request has vouched for the version of a remembered index, so ask."""
        with contextlib.suppress(NotFoundError):
            if (await self._channel.head(self._objects.key(position))).version == index.version:
                return
        raise ConflictError

    async def _sort_out(
        self, demand: Demand, index: Ints, size: int | None, version: str | None
    ) -> Located:
        """Settle the entries that need no request, and return the others."""
        rows = self._objects.rows(demand.tile, index, demand.cells, size)
        found, absent = locate(np.arange(len(rows)), rows)
        if len(absent):
            await _run(len(absent) * demand.work // 8, demand.absent, absent)
        return demand.reduce(found, version)

    async def _all_absent(self, demand: Demand) -> None:
        count = len(demand.cells)
        await _run(count * demand.work // 8, demand.absent, np.arange(count))

    async def _read_whole(self, call: _Call, demand: Demand, at_once: bool = False) -> None:
        position, key, size = demand.tile, self._objects.key(demand.tile), int(self._expected_size)
        check, patience = (
            functools.partial(self._objects.check_size, position),
            call.next_patience(),
        )
        async with self._reserve(call, size, patience):
            asked_at = next(self._ticks)
            try:
                fetched = await self._channel.fetch_object(
                    key, 0 if at_once else size, patience, check
                )
            except NotFoundError:
                return await self._all_absent(demand)
            self._note_size(len(fetched.data))
            source: Handle = BufferHandle(fetched.data, fetched.info.version)
            if self._objects.sharding:
                source, rows = await _run(source.size, self._objects.open_up, position, source)
            else:
                rows = np.array([[0, source.size]])
            self._remember(position, ShardIndex(rows, source.size, source.version, asked_at))
            found = await self._sort_out(demand, rows, source.size, source.version)
            await _deliver(demand, found, source)

    async def _read_index(self, call: _Call, demand: Demand) -> tuple[ShardIndex, Located] | None:
        """Fetch the index, with the rest of the shard if that pays, and use what came."""
        sharding, position = self._objects.sharding, demand.tile
        assert sharding
        length = self._first_length(call, demand)
        self._asked[position] = asked = asyncio.Event()
        try:
            # An index alone waits for nothing: the limit on requests bounds its memory.
            weight = length if length > min(sharding.index_size, 1 << 16) else 0
            async with self._reserve(call, weight, 0) if weight else contextlib.nullcontext():
                try:
                    index, fetched = await self._fetch_index(position, length)
                except NotFoundError:
                    await self._all_absent(demand)
                    return None
                asked.set()
                found = await self._sort_out(demand, index.rows, index.size, index.version)
                if len(fetched.data) > sharding.index_size:
                    start = fetched.start
                    here = (found.starts >= start) & (found.stops <= start + len(fetched.data))
                    source = BufferHandle(fetched.data, index.version)
                    await _deliver(demand, found.pick(here), source, start)
                    found = found.pick(~here)
                return index, found
        finally:
            asked.set()
            if self._asked.get(position) is asked:
                del self._asked[position]

    async def _fetch_index(self, position: Position, length: int) -> tuple[ShardIndex, Fetched]:
        sharding, asked_at = self._objects.sharding, next(self._ticks)
        assert sharding
        bounds = (0, length) if sharding.at_start else (-length, None)
        fetched = await self._channel.fetch(self._objects.key(position), *bounds)
        size, version = fetched.info
        if size is None and not sharding.at_start:
            size = fetched.start + len(fetched.data)
        _, rows = self._objects.open_up(position, BufferHandle(fetched.data))
        self._note_size(size or len(fetched.data))
        index = ShardIndex(rows, size, version, asked_at)
        self._remember(position, index)
        return index, fetched

    async def index(self, position: Position) -> ShardIndex | None:
        """A shard's present index. Only for `ranged` objects."""
        assert self._objects.sharding
        try:
            return (await self._fetch_index(position, self._objects.sharding.index_size))[0]
        except NotFoundError:
            return None

    def _remember(self, position: Position, index: ShardIndex) -> None:
        if self._keeps_indexes and index.version is not None:
            # A view would keep the whole shard alive.
            self._indexes.put(position, index._replace(rows=index.rows.copy()), index.rows.nbytes)

    def _note_size(self, size: int) -> None:
        self._objects.any_found = True
        self._size_guess = size if self._size_guess is None else (3 * self._size_guess + size) / 4

    @property
    def _expected_size(self) -> float:
        if self._size_guess is not None:
            return self._size_guess
        return self._metadata.object_bytes / (1 if self._metadata.codec.chain.exact else 2)

    def _first_length(self, call: _Call, demand: Demand) -> int:
        """Just the index; or enough for the whole shard, where that beats two round trips."""
        sharding, link, size = self._objects.sharding, self._link, self._expected_size
        assert sharding
        needed = size * min(1, len(demand.cells) / self._metadata.cells_in_bounds(demand.tile))
        waste, shards, rate = size - needed, call.shards, link.rate
        if not link.rate_is_measured and waste > needed / 4:
            # A few shards go whole to find out; on a thin link, more would cost dearly.
            if call.wagered + waste > WAGER * (1 if call.wagered or shards < 16 else 4):
                return sharding.index_size
            rate = FASTEST_RATE
        whole = max(size / link.stream_rate, shards * size / rate)
        split = min(needed, link.longest(shards * needed))
        each_more = needed / rate + link.request_cost(self._limiter.bottleneck)
        in_two = link.latency + max(split / link.stream_rate, shards * each_more)
        if whole > in_two or size > LARGEST_WHOLE:
            return sharding.index_size
        call.wagered += waste
        return int(min(sharding.largest, 2 * size + sharding.index_size + (1 << 16)))

    def spans(self, found: Located, shards: int) -> Iterator[tuple[Span, Located]]:
        """Requests for the chunks. Those not yet sent are planned anew as the link gets known."""
        total = shards * float((found.stops - found.starts).sum())
        while len(found.entries):
            gap = self._link.gap(self._limiter.bottleneck)
            longest = min(self._link.longest(total), int(self._budget.capacity) // 8)
            for span in merge(found.starts, found.stops, gap, longest):
                yield span, found.pick(span.ranges)
                if not gap / 2 <= self._link.gap(self._limiter.bottleneck) <= gap * 2:
                    break
            found = found.pick(slice(span.ranges.stop, None))

    async def _read_chunks(
        self, call: _Call, demand: Demand, index: ShardIndex, found: Located
    ) -> None:
        key, pinned = self._objects.key(demand.tile), ObjectInfo(index.size, index.version)

        async def read_span(planned: tuple[Span, Located]) -> None:
            (start, stop, _), some = planned
            patience = call.next_patience()
            async with self._reserve(call, stop - start, patience):
                one_chunk = some.starts[0] == some.starts[-1]  # only that can be too long
                fetch = self._channel.fetch_long if one_chunk else self._channel.fetch_exactly
                data = await fetch(key, start, stop, pinned, patience)
                await _deliver(demand, some, BufferHandle(data, index.version), start)

        spans = self.spans(found, call.shards)
        await each(
            read_span,
            [*spans] if len(found.entries) == 1 else spans,
            lambda: -(-self._limiter.limit // call.active),
        )


async def _deliver(demand: Demand, found: Located, source: Handle, start: int = 0) -> None:
    """`source` holds the object from `start` on."""
    if len(found.entries):
        shifted = Located(found.entries, found.starts - start, found.stops - start)
        await _run(len(found.entries) * demand.work, demand.present, shifted, source)


async def _run(work: int, function: Callable[..., Any], *args: Any) -> Any:
    if work <= INLINE_WORK:
        return function(*args)
    return await runtime.current().work(function, *args)
