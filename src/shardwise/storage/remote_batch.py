"""From a call's ranges to requests: near ones are merged and long ones split, as suits the link."""

import asyncio
import contextlib
import functools
import hashlib
import math
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Use
from shardwise.concurrency.coalescing import Coalescer
from shardwise.concurrency.semaphore import Lease, Semaphore
from shardwise.concurrency.tuning import Rule
from shardwise.concurrency.waiting import cancel_all
from shardwise.errors import ConflictError, NotFoundError
from shardwise.format.chunk import Ints
from shardwise.plan.ranges import Located, Span, merge, split, widest_gap
from shardwise.storage.batch import Batch, Consume, Fetched, OnHeaders
from shardwise.storage.spool import Spool
from shardwise.storage.versions import ObjectState, Timestamp, Versions, now
from shardwise.store.blocking import BufferReader, ObjectReader
from shardwise.store.contract import Buffer, ObjectInfo, Ranges, is_settled
from shardwise.store.features import Features
from shardwise.store.remote import changed
from shardwise.store.suffixes import WORTH_A_REQUEST
from shardwise.traffic.driver import Driver
from shardwise.traffic.link import BYTE_PRICE, FASTEST_RATE, SHORTEST_SPLIT
from shardwise.traffic.request import Kind, Request, Route
from shardwise.traffic.warming import warm, warming_pays

T = TypeVar("T")

FREE_INDEX = 64 << 10  # bytes of an index that waits for no memory; the request limit bounds those
LARGEST_WHOLE = 16 << 20  # past it, one stream takes many times the round trip that it saves
# Needless bytes that a call may risk on a link whose rate is not yet known: enough to measure it,
# and a tenth of a second on a link of 60 Mbit/s.
TRIAL_BYTES = 768 << 10
LONGEST_UNSEEN = 1 << 30  # a longer range may be far past the end, so is cut to the size first
STREAMS = 32  # for one long range; at 80 MB/s each, they fill a link of 20 Gbit/s
SPOOLING_STREAMS = 8
TINY_WORK = 16 << 10  # bytes that are decoded as quickly as they are handed over
MOST_DELAY = 1.0  # seconds that a request lets later ones go first


class _LargerError(Exception):
    """An object is larger than its request allowed for. The argument is its size."""


class _Reservation:
    """Memory for replies, within the budget and the endpoint's share of it."""

    __slots__ = ("_fetch", "_share", "_shared", "size")

    def __init__(self, share: Semaphore, fetch: Semaphore, size: int) -> None:
        self._share, self._fetch, self._shared, self.size = share, fetch, size, size

    def grow_to(self, size: int) -> bool:
        if size > self.size:
            if not self._fetch.try_acquire(size - self.size, self.size):
                return False
            self.size = size
        return True

    def release(self) -> None:
        self._fetch.release(self.size)
        self._share.release(self._shared)


class RemoteBatch(Batch):
    """The later requests of a long call queue behind those of shorter ones."""

    def __init__(
        self, route: Route, features: Features, folder: str, versions: Versions, delay: float
    ) -> None:
        self._route, self._features, self._folder = route, features, folder
        self._versions, self._options, self._driver = versions, versions.options, Driver()
        self._link, self._limiter = route.endpoint.link, route.endpoint.limiter
        current, budget = runtime.current(), versions.budget
        self._tuning, self._limits = current.tuning, budget.limits
        shares = route.endpoint.shares
        self._share = shares.get(budget) or shares.setdefault(budget, Semaphore(0))
        self._share.capacity, self._fetch = self._limits.in_flight, budget.uses[Use.FETCH]
        self._ends: Coalescer[tuple[Request | None, ObjectState]]
        self._ends = current.shared(RemoteBatch, Coalescer)
        self._delay, self._has_priorities = delay + 0.01, self._link.uses(Rule.PRIORITY)
        self._trial_bytes, self._expected_requests, self._reading = 0.0, 0, 0
        self._warming: list[asyncio.Task[None]] = []
        self._per_item, self._began = 1, now()
        self._refused_whole: object = None
        self._replanning = Semaphore(0)

    async def run(self, work: Callable[[Batch], Coroutine[Any, Any, T]]) -> T:
        try:
            return await self._driver.run(work(self))
        finally:
            if self._warming:
                await cancel_all(self._warming)

    async def each(
        self, function: Callable[[T], Coroutine[Any, Any, object]], items: Iterable[T], most: int
    ) -> None:
        await self._driver.each(function, items, self._objects_at_once)

    def _objects_at_once(self) -> int:
        """More than the request limit, so that a slot that comes free finds a request waiting."""
        limit = int(min(self._limiter.limit, self._route.cap))
        if self._per_item > 1:  # a tile stays open until its last reply has come
            return 4 * limit // self._per_item + 2
        return limit + 4 if self._limiter.throttled else 2 * limit

    async def compute(self, work: float, function: Callable[..., T], *args: Any) -> T:
        if work > self._tuning.inline_work:
            return await runtime.current().work(function, *args)
        if work < TINY_WORK:
            return function(*args)
        return await self._driver.compute(work, function, *args)

    def _next_delay(self, requests: int = 1) -> float:
        self._delay = min(self._delay + 0.002 * requests, MOST_DELAY + 0.01)
        return self._delay if self._has_priorities else 0.0

    async def reserve(self, size: int) -> _Reservation:
        """Memory for bytes that are about to come."""
        if not self._share.try_acquire(size):
            await self._share.acquire(size, self._delay)
        if not self._fetch.try_acquire(size):
            try:
                await self._fetch.acquire(size, self._delay)
            except BaseException:
                self._share.release(size)
                raise
        return _Reservation(self._share, self._fetch, size)

    # An object's index

    def takes_whole(self, size: int, needed: float) -> bool:
        # Hundreds of shards ask alike, and a "no" holds until the link is known better.
        question = size >> 12, int(needed) >> 10, self._link.samples >> 3, self._limiter.throttled
        if question == self._refused_whole:
            return False
        if not (pays := self._whole_pays(size, needed)):
            self._refused_whole = question
        return pays

    def _whole_pays(self, size: int, needed: float) -> bool:
        """Whether one request beats two round trips, with its needless bytes at their price."""
        link, count, waste = self._link, self.count, size - needed
        # Without its index, nobody knows how large the chunks are that would come unasked.
        is_capped = waste > 0 and self._options.max_overfetch < math.inf
        if size > LARGEST_WHOLE or is_capped or not link.uses(Rule.WHOLE_SHARD):
            return False
        rate = link.rate
        if not link.rate_is_measured and waste > needed / 4:
            # A few shards go whole to measure the rate. On a slow link, more would take too long.
            allowed = TRIAL_BYTES * (1 if self._trial_bytes or count < 16 else 4)
            if self._trial_bytes + waste > allowed or not link.uses(Rule.TRIAL):
                return False
            rate = FASTEST_RATE
        stream_rate = link.stream_rate
        whole = max(size / stream_rate, count * size / rate)
        if not self._limiter.throttled:  # then it is requests that the store has asked us to save
            whole += (BYTE_PRICE - 1) * count * waste / rate
        longest = min(needed, link.longest(count * needed))
        each_more = needed / rate + link.request_cost(self._route.bottleneck)
        if whole > link.latency + max(longest / stream_rate, count * each_more):
            return False
        self._trial_bytes += waste
        return True

    def expect(self, key: str, requests: Callable[[int], int]) -> None:
        is_free = self._options.max_overfetch == self._route.cap == math.inf
        if is_free and warming_pays(self._route.endpoint):
            self._expected_requests += requests(self._link.gap(self._limiter.limit))
            if not self._warming:
                warming = warm(self._route, self._folder + key, lambda: self._expected_requests)
                self._warming.append(asyncio.create_task(warming))

    def replanning(self) -> Lease:
        self._replanning.capacity = self._limiter.limit + 4
        return Lease(self._replanning, 1)

    async def get_end(
        self, key: str, at_start: bool, length: int, least: int, replans: bool = False
    ) -> Fetched:
        memory = await self.reserve(length) if length > min(least, FREE_INDEX) else None
        try:
            versions = self._versions
            readers = versions.namespace, versions.scope, versions.takes_tokens
            name = readers, self._folder + key, at_start, least
            fetch = functools.partial(
                self._fetch_end, self._folder + key, at_start, length, least, replans
            )
            while True:  # an earlier call's answer will do only if it can be checked, or trusted
                reply, state = await self._ends.get((name, replans), fetch)
                if state.validated_at.tick > self._began.tick or versions.is_usable(state):
                    break
        except BaseException:
            if memory:
                memory.release()
            raise
        if reply is None:
            return Fetched(state, memory=memory)
        if reply.start < 0:  # the store cannot tell where the bytes lie
            return Fetched(state, BufferReader(reply.data), memory=memory)
        data = BufferReader(reply.data, reply.info.version, reply.start)
        return Fetched(state, data, (data.start, data.size), memory)

    async def _fetch_end(
        self, key: str, at_start: bool, length: int, least: int, replans: bool
    ) -> tuple[Request | None, ObjectState]:
        sent = now()

        def request_for(start: int, stop: int | None) -> Request:
            request = Request(self._route, key, start, stop, None, (length + least) // 2)
            request.is_urgent = True
            # Under a throttle, one request for the whole shard may be quicker.
            request.replans = replans and length == least and self._link.uses(Rule.REPLAN)
            return request

        try:
            if at_start:
                reply = await request_for(0, length)
            elif self._features.suffix_ranges:
                reply = await request_for(-length, None)
            else:
                reply = await self._fetch_tail(request_for, length)
        except NotFoundError:
            return None, self._versions.state_of(None, sent, now())
        info = reply.info
        if info.size is None and not at_start and reply.start >= 0:
            info = info._replace(size=reply.start + len(reply.data))
        return reply, self._versions.state_of(info, sent, now())

    async def _fetch_tail(
        self, request_for: Callable[[int, int | None], Request], length: int
    ) -> Request:
        """For a store without suffix ranges. The first bytes tell the size, and may be all."""

        def stop_if_longer(size: int | None) -> None:
            if size and size > length:
                raise _LargerError(size)

        first = request_for(0, length)
        if length > WORTH_A_REQUEST:
            first.check = stop_if_longer
        try:
            if (size := (await first).info.size or 0) <= length:
                return first
        except _LargerError as error:
            size = error.args[0]
        if (last := await request_for(size - length, size)).info.size != size:
            raise changed(self._route.store.locate(last.key))
        return last

    # Whole objects

    @contextlib.asynccontextmanager
    async def get_small(
        self, keys: Sequence[str], most: int
    ) -> AsyncIterator[list[Buffer | None] | None]:
        def check(size: int | None) -> None:
            if size and size >= most:
                raise _LargerError(size)

        self._per_item, route, folder = len(keys), self._route, self._folder
        memory = await self.reserve(2 * len(keys) * most)  # they are joined
        try:
            delay = self._next_delay(len(keys))
            requests = [Request(route, folder + key, 0, None, None, most, delay) for key in keys]
            for request in requests:
                request.check = check
            await self._driver.all_of(requests)
            errors = [it.error for it in requests if not isinstance(it.error, NotFoundError | None)]
            if errors and not isinstance(errors[0], _LargerError):
                raise errors[0]
            yield None if errors else [None if it.error else it.data for it in requests]
        finally:
            memory.release()

    async def get_whole(
        self,
        key: str,
        expected: int,
        on_headers: OnHeaders,
        extra: int = 0,
        may_spool: bool = False,
        at_once: bool = False,
    ) -> Fetched:
        most = self._most_held(may_spool)
        while True:
            memory = await self.reserve(min(expected, most) + extra)
            try:
                fetched = await self._fetch_whole(
                    self._folder + key, expected, on_headers, most, at_once, memory, extra
                )
            except _LargerError as error:
                memory.release()
                expected = max(error.args[0], 2 * expected)
            except BaseException:
                memory.release()
                raise
            else:
                fetched.memory = memory
                return fetched

    async def get_to_rewrite(
        self, key: str, expected: int, on_headers: OnHeaders, lease: Lease, may_spool: bool
    ) -> ObjectReader | None:
        def grow(size: int | None) -> None:
            on_headers(size)
            lease.grow_to(lease.size - min(expected, most) + min(size or 0, most))

        most = self._most_held(may_spool)
        return (await self._fetch_whole(self._folder + key, expected, grow, most, False)).data

    def _most_held(self, may_spool: bool) -> int:
        return max(self._limits.whole_object, self._tuning.least_spooled) if may_spool else 2**62

    async def _fetch_whole(
        self,
        key: str,
        expected: int,
        on_headers: OnHeaders,
        most: int,
        at_once: bool,
        memory: _Reservation | None = None,
        extra: int = 0,
    ) -> Fetched:
        """An object of more than `most` bytes goes to a file."""
        sent, seen, is_too_large = now(), list[Timestamp](), expected > most

        def check(size: int | None) -> None:
            nonlocal is_too_large
            seen[:] = seen or [now()]
            on_headers(size)
            if size and size > most and not is_too_large:
                is_too_large = True
                raise _LargerError(size)
            if size and memory and not is_too_large and not memory.grow_to(size + extra):
                raise _LargerError(size)

        data: ObjectReader | None = None
        try:
            try:
                if not is_too_large:
                    data = await self._fetch_to_memory(key, 0 if at_once else expected, check)
            except _LargerError:
                if not is_too_large:
                    raise
            if data is None:
                seen.clear()
                data = await self._fetch_to_file(key, at_once, most, check)
        except NotFoundError:
            return Fetched(self._versions.state_of(None, sent, now()))
        info = ObjectInfo(data.size, data.version)
        return Fetched(self._versions.state_of(info, sent, seen[0]), data, (0, data.size))

    async def _fetch_to_memory(self, key: str, expected: int, check: OnHeaders) -> ObjectReader:
        longest, delay = self._link.longest(expected), self._next_delay()
        if expected > 2 * longest:
            first = Request(self._route, key, 0, longest, None, longest, delay)
            first.check = check
            size, version = (await first).info
            if len(first.data) < longest or len(first.data) == size:
                return BufferReader(first.data, version)
            if size is not None and is_settled(version):
                whole = await _fetch_long(
                    self._driver, self._route, key, 0, size, first.info, delay, first.data
                )
                return BufferReader(whole, version)
        request = Request(self._route, key, 0, None, None, expected, delay)
        request.check = check
        return BufferReader((await request).data, request.info.version)

    async def _fetch_to_file(self, key: str, at_once: bool, most: int, check: OnHeaders) -> Spool:
        async def fetch(piece: tuple[int, int]) -> None:
            data = await _fetch_exactly(self._route, key, *piece, info, self._delay)
            await runtime.current().work(file.write_at, piece[0], [data])

        with contextlib.ExitStack() as unless_done:
            file = unless_done.enter_context(Spool("a large shard"))
            if not at_once and is_settled((info := await _head(self._route, key)).version):
                check(info.size)
                pieces = split(0, info.size or 0, max(1, most // (2 * SPOOLING_STREAMS)))
                await self._driver.each(fetch, pieces, lambda: SPOOLING_STREAMS)
            else:
                info = await self._stream_to_file(key, file, check)
            file.version = info.version
            unless_done.pop_all()
        return file

    async def _stream_to_file(self, key: str, file: Spool, check: OnHeaders) -> ObjectInfo:
        """In one request, which is sent again if its body breaks off."""
        request = Request(self._route, key)
        request.check, request.sink, request.size = check, file.take, 2**62
        return (await request).info

    # Ranges of one version

    def spans(self, found: Located) -> Iterable[Span]:
        widest = widest_gap(found.starts, found.stops, self._options.max_overfetch)
        limits = self._limits.request, widest, self._options.byte_price
        return _spans(self._route, found.starts, found.stops, self.count, *limits)

    async def get_ranges(
        self, key: str, state: ObjectState, found: Located, consume: Consume
    ) -> Timestamp | None:
        key, pinned, sent, is_single = self._folder + key, state.info, now(), len(found.entries) < 2
        unsplit = self._tuning.longest or SHORTEST_SPLIT
        assert pinned
        # Where no version pins the requests, only reading again shows that they met one object.
        digests: dict[tuple[int, int], bytes] | None = None
        if state.label is None and not self._features.immutable:
            digests = {}

        def fetch(start: int, stop: int, may_split: bool) -> Coroutine[Any, Any, Buffer]:
            delay = self._next_delay()
            if may_split and digests is None:
                return _fetch_long(self._driver, self._route, key, start, stop, pinned, delay)
            return _fetch_exactly(self._route, key, start, stop, pinned, delay)

        async def read_span(span: Span) -> None:
            start, stop, which = span
            memory = await self.reserve(stop - start)
            try:
                some = found if is_single else found.pick(which)
                # Only a single chunk can be too long, since `spans` cuts between chunks.
                is_long = stop - start > unsplit and some.starts[0] == some.starts[-1]
                data = await fetch(start, stop, is_long)
                if digests is not None:
                    digests[start, stop] = hashlib.sha256(data).digest()
                await consume(some, BufferReader(data, pinned.version, start))
            finally:
                memory.release()

        async def read_again(span: tuple[int, int]) -> None:
            memory = await self.reserve(span[1] - span[0])
            try:
                if digests and hashlib.sha256(await fetch(*span, False)).digest() != digests[span]:
                    raise changed(self._route.store.locate(key))
            finally:
                memory.release()

        self._reading += 1
        try:
            await self._driver.each(read_span, self.spans(found), self._spans_at_once)
            if digests and len(digests) > 1:
                await self._driver.each(read_again, digests, self._spans_at_once)
        finally:
            self._reading -= 1
        return sent

    def _spans_at_once(self) -> int:
        """For one object: its part of enough to keep requests waiting for every slot."""
        return -(-4 * self._limiter.limit // self._reading)

    async def head(self, key: str) -> ObjectInfo | None:
        try:
            return await _head(self._route, self._folder + key)
        except NotFoundError:
            return None

    async def validate(self, key: str, state: ObjectState, asked: Timestamp | None) -> None:
        if asked is None:
            asked, info = now(), await self.head(key)
            if not (info and info.version and state.info and info.version == state.info.version):
                raise changed(self._route.store.locate(self._folder + key))
        if self._options.max_age:
            self._versions.put(key, state._replace(validated_at=asked, scope=self._versions.scope))


async def _head(route: Route, key: str) -> ObjectInfo:
    request = Request(route, key)
    request.kind, request.is_urgent = Kind.HEAD, True
    return (await request).info


def _spans(
    route: Route,
    starts: Ints,
    stops: Ints,
    alike: int = 1,
    largest: int = 2**62,
    widest: int = 2**62,
    price: float = BYTE_PRICE,
) -> Iterator[Span]:
    """Requests for ranges that are sorted by start, of one of `alike` objects being read.

    Those not yet taken are planned anew as the link gets known.
    """
    if len(starts) == 1:
        yield Span(int(starts[0]), int(stops[0]), slice(0, 1))
        return
    link = route.endpoint.link
    total, done = alike * float((stops - starts).sum(dtype=float)), 0
    while (first := done) < len(starts):
        gap, longest = link.gap(route.bottleneck, price), min(link.longest(total), largest)
        planned = merge(starts[first:], stops[first:], min(gap, widest), longest)
        for number, (start, stop, ranges) in enumerate(planned, 1):
            yield Span(start, stop, slice(done, done := first + ranges.stop))
            if not number % 16 and not gap / 2 <= link.gap(route.bottleneck, price) <= gap * 2:
                break


async def _fetch_exactly(
    route: Route, key: str, start: int, stop: int, pinned: ObjectInfo, delay: float
) -> Buffer:
    """A range in one request. Raises `ConflictError` unless the object is the `pinned` one."""
    if stop == start:
        return b""
    with contextlib.suppress(NotFoundError):
        reply = await Request(route, key, start, stop, pinned.version, stop - start, delay)
        size = reply.info.size  # on a host without versions, that may betray a change
        if len(reply.data) == stop - start and (size == pinned.size or None in (size, pinned.size)):
            return reply.data
    raise ConflictError(f"{route.store.locate(key)}: changed while it was read")


async def _fetch_long(
    driver: Driver,
    route: Route,
    key: str,
    start: int,
    stop: int,
    pinned: ObjectInfo,
    delay: float,
    first: Buffer = b"",
) -> Buffer:
    """As `_fetch_exactly`, over as many streams as pay. The `first` bytes are at hand."""
    longest = route.endpoint.link.longest(stop - start)
    if not first and stop - start <= 2 * longest:
        return await _fetch_exactly(route, key, start, stop, pinned, delay)
    whole = np.empty(stop - start, np.uint8)

    async def fetch_piece(piece: tuple[int, int]) -> None:
        data = await _fetch_exactly(route, key, *piece, pinned, delay)
        whole[piece[0] - start : piece[1] - start] = np.frombuffer(data, np.uint8)

    whole[: len(first)] = np.frombuffer(first, np.uint8)
    await driver.each(fetch_piece, split(start + len(first), stop, longest), lambda: STREAMS)
    return whole.data


async def read_ranges(
    driver: Driver, route: Route, key: str, ranges: Ranges, pinned: ObjectInfo | None
) -> list[bytes]:
    """The bytes of each range, all from one version: the `pinned` one, or any.

    Without `pinned`, all requests go at once, and that they met one version is checked afterwards.
    """
    starts, stops = np.array([slice(*it).indices(2**62)[:2] for it in ranges]).T
    order = starts.argsort(kind="stable")
    starts, stops = starts[order], stops[order]
    found, seen = [b""] * len(ranges), list[ObjectInfo]()

    async def fetch(span: Span) -> None:
        if pinned:
            data = await _fetch_long(driver, route, key, span.start, span.stop, pinned, 0.01)
        else:
            reply = await Request(route, key, span.start, span.stop, None, span.stop - span.start)
            data = reply.data
        seen.append(pinned or reply.info)
        view = memoryview(data)
        for at in range(span.ranges.start, span.ranges.stop):
            found[order[at]] = bytes(view[starts[at] - span.start : stops[at] - span.start])

    before = None
    for _ in range(runtime.current().tuning.pinned_attempts):
        seen.clear()
        size = 2**62
        if len(ranges) > 1 and (stops - starts).max() > LONGEST_UNSEEN:
            seen.append(info := pinned or await _head(route, key))
            if (size := info.size or 0) == 0:
                break
        await driver.each(
            fetch, _spans(route, starts.clip(max=size), stops.clip(max=size)), lambda: 64
        )
        is_one_version = len({*seen}) == 1 and is_settled(seen[0].version)
        if len(seen) == 1 or is_one_version or found == before:
            return found
        before = [*found]
    await fetch(Span(int(starts[0]), int(stops.max()), slice(0, len(ranges))))
    return found
