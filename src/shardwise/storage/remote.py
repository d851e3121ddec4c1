"""Objects behind a link. Each request is limited, timed, retried and, if it reads, hedged."""

import asyncio
import contextlib
import dataclasses
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from shardwise.concurrency import runtime
from shardwise.concurrency.semaphore import Lease, Semaphore
from shardwise.concurrency.tasks import gather
from shardwise.concurrency.tuning import Rule
from shardwise.concurrency.waiting import shield_with_grace
from shardwise.errors import ConflictError, NotFoundError, StoreError, TransientError
from shardwise.storage.base import SmallFile, Storage, Work
from shardwise.storage.late_writes import heed_notices, own_notice
from shardwise.storage.remote_batch import RemoteBatch, read_ranges
from shardwise.storage.request_cap import RequestCap
from shardwise.storage.streams import from_runtime
from shardwise.storage.versions import Changes, Versions
from shardwise.store.contract import (
    Buffer,
    Entry,
    NoConditionsError,
    ObjectInfo,
    Ranges,
    Reply,
    check_key,
)
from shardwise.store.remote import HeldReply
from shardwise.store.suffixes import read_tail
from shardwise.traffic import general
from shardwise.traffic.driver import Driver, send_alone
from shardwise.traffic.endpoint import Endpoint
from shardwise.traffic.lean.transport import LeanTransport
from shardwise.traffic.request import Attempt, Kind, Request, Route
from shardwise.traffic.retry import Failures
from shardwise.traffic.stats import Stats

T = TypeVar("T")
R = TypeVar("R")

# Round trips that a read ahead begins early: two for an index and its chunks, and as many in hand.
TRIPS_AHEAD = 4
WRITE_DELAY = 0.01  # seconds for which later requests for indexes may go ahead of a write
CHECK_DELAY = -3600.0  # so that a check goes ahead of all that is queued
LARGEST_REFETCHED = 64 << 10  # bytes; of a larger small file, only the version is asked for
LARGEST_HELD = 256 << 10  # bytes of a range that `read` fetches at once, rather than streams
SENT_AT_ONCE = 16 << 10  # bytes that leave in a connection's first round trip, past recall
SMALL_OBJECT = 64 << 10  # decoded bytes; the handling of a larger one is little beside its decoding
MOST_PER_TILE = 32
LEFT_TO_OTHERS = 4  # requests of a quota that one client cannot take

current_client = ContextVar[str | None]("current_client", default=None)
"""Whose share of a quota the requests take."""


class _Quota:
    """An endpoint of its own, even beside others in one bucket, so that it holds up no other."""

    def __init__(self, endpoint: str, requests: int) -> None:
        self.endpoint = Endpoint(runtime.current(), endpoint, requests)
        self._sockets = Semaphore(requests)
        self._shares = weakref.WeakValueDictionary[str | None, _ClientShare]()

    def gates(self, takes_slot: bool) -> tuple[Semaphore, ...]:
        if not takes_slot:
            return (self._sockets,)
        if (share := self._shares.get(client := current_client.get())) is None:
            share = self._shares[client] = _ClientShare(self.endpoint)
        return share, self.endpoint.limiter


class _ClientShare(Semaphore):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(0)
        self._limiter = endpoint.limiter

    def fits(self, more: int, held: int) -> bool:
        limit = self._limiter.limit  # which only grows while it is nearly reached
        return self.used + more <= limit - min(LEFT_TO_OTHERS, limit // 8)


class RemoteStorage(Storage):
    _quota: _Quota | None = None
    _known: tuple[runtime.Runtime, Endpoint, Callable[[Attempt], None] | None] | None = None

    def with_quota(self, requests: int) -> Self:
        quota = _Quota(self.backend.endpoint, requests)
        return self._with(counts=Stats(), _shares_counts=True, _quota=quota, _known=None)

    @property
    def _endpoint(self) -> Endpoint:
        current = runtime.current()  # a forked child has a new one
        if not self._known or self._known[0] is not current:
            name = self.backend.endpoint
            shared = current.shared((Endpoint, name), lambda: Endpoint(current, str(name)))
            direct = self.features.direct
            lean = LeanTransport(direct).send if direct else None
            self._known = current, self._quota.endpoint if self._quota else shared, lean
        return self._known[1]

    def _gates(self, takes_slot: bool) -> tuple[Semaphore, ...]:
        if self._quota:
            return self._quota.gates(takes_slot)
        return (self._endpoint.limiter,) if takes_slot else ()

    def route(
        self, may_hedge: bool = True, takes_slot: bool = True, is_awaited: bool = False
    ) -> Route:
        """The way for requests, whose keys are the backend's own.

        A change that is under way may wait for one that `is_awaited`, or that takes no slot.
        """
        endpoint, lean = self._endpoint, self._known and self._known[2]
        transport = lean if lean and endpoint.link.uses(Rule.LEAN) else _send_generally
        hedges = may_hedge and endpoint.link.uses(Rule.HEDGE)
        gates = self._gates(takes_slot)
        if not (cap := self.cap):
            return Route(self.backend, endpoint, transport, gates, self.counts, hedges)
        gates = *cap.for_read(is_awaited or not takes_slot), *gates
        return Route(self.backend, endpoint, transport, gates, self.counts, False, cap.most)

    @property
    def stats(self) -> Stats:
        return dataclasses.replace(super().stats, limit=self.width)

    @property
    def latency(self) -> float:
        return self._endpoint.link.latency

    @property
    def width(self) -> int:
        limit = self._endpoint.limiter.limit
        return min(limit, self.cap.most) if self.cap else limit

    def objects_per_tile(self, size: int, writing: bool) -> int:
        return 1 if writing or size > SMALL_OBJECT else min(MOST_PER_TILE, (1 << 19) // size)

    def memory_for(self, size: int, most: int) -> int:
        return min(size, most)

    def seconds_ahead(self, size: int) -> float:
        link = (endpoint := self._endpoint).link
        return 0.0 if endpoint.limiter.throttled else TRIPS_AHEAD * link.latency + size / link.rate

    def gap(self) -> int:
        return self._endpoint.link.gap(self.route().bottleneck)

    async def run(self, work: Work[T], versions: Versions, delay: float = 0.0) -> T:
        route = self.route(may_hedge=versions.options.max_overfetch == float("inf"))
        return await RemoteBatch(route, self.features, self.folder, versions, delay).run(work)

    def run_blocking(self, work: Work[T], versions: Versions) -> T:
        return runtime.current().block(self.run(work, versions))

    async def together(
        self, read: Callable[[T], Coroutine[Any, Any, R]], items: Sequence[T]
    ) -> list[R]:
        return await gather(read, items)

    # Reading

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        key = self.folder + check_key(key)
        reply = await runtime.current().call(self._open(key, start, stop, version))
        return reply if isinstance(reply, HeldReply) else _ResumingReply(self, key, stop, reply)

    async def _open(self, key: str, start: int, stop: int | None, version: str | None) -> Reply:
        """Begins a read. A long body is paced by its consumer, so holds no slot."""
        if start < 0 and not self.features.suffix_ranges:
            name = self.backend.locate(key)
            return await read_tail(name, lambda a, b: self._open(key, a, b, version), -start)
        length = -start if start < 0 else 2**62 if stop is None else stop - start
        request = Request(self.route(is_awaited=True), key, start, stop, version, length)
        if length > LARGEST_HELD:
            request.kind = Kind.STREAM
            return (await send_alone(request)).reply
        await send_alone(request)
        return HeldReply(request.info, request.start, request.data)

    async def read_file(
        self, key: str, check: Callable[[int], object], is_check: bool = False
    ) -> SmallFile | None:
        route, delay = self.route(takes_slot=not is_check), CHECK_DELAY * is_check
        request = Request(route, self.folder + key, delay=delay)
        request.check = lambda size: check(size or 0)
        try:
            await send_alone(request)
        except NotFoundError:
            return None
        version = request.info.version
        since = self._note_stamp(key, version, request.modified)
        return SmallFile(bytes(request.data), version, since)

    async def has_changed(self, key: str, file: SmallFile) -> bool:
        if len(file.data) <= LARGEST_REFETCHED or file.version is None:
            return True  # fetching it costs no more than asking
        # Only a GET tells every transport when the file was written.
        request = Request(self.route(takes_slot=False), self.folder + key, 0, 1, delay=CHECK_DELAY)
        try:
            asked = await send_alone(request)
        except NotFoundError:
            return True
        since = self._note_stamp(key, asked.info.version, asked.modified)
        return (asked.info.version, since) != (file.version, file.unchanged_since)

    async def stat(self, key: str) -> ObjectInfo:
        request = Request(self.route(), self.folder + key)
        request.kind = Kind.HEAD
        return (await send_alone(request)).info

    async def read_pinned(self, key: str, ranges: Ranges, info: ObjectInfo | None) -> list[bytes]:
        driver = Driver()
        return await driver.run(read_ranges(driver, self.route(), self.folder + key, ranges, info))

    async def _list(self, prefix: str, recursive: bool) -> AsyncIterator[Entry]:
        seen, failed = set[str](), Failures()
        while True:
            try:
                self.counts.requests += 1
                entries = self.backend.list(prefix, recursive=recursive)
                async for entry in _within_cap(entries, self.cap) if self.cap else entries:
                    if entry.key not in seen:  # a retry begins at the top
                        seen.add(entry.key)
                        yield entry
                return
            except TransientError as error:
                await asyncio.sleep(self.pause_after(error, failed))

    # Changing

    def note_change(self) -> None:
        Changes(self.features, self.prefix).note()

    async def let_readers_notice(self) -> None:
        self.note_change()
        await asyncio.sleep(runtime.current().tuning.grace)
        await heed_notices(self, await own_notice(self))

    async def urgently(self, request: Callable[[], Awaitable[T]]) -> T:
        return await self._retry(request, takes_slot=False)

    def pause_after(self, error: TransientError, failed: Failures) -> float:
        seconds = self._endpoint.pause_after(error, failed)
        self.counts.retries += 1
        return seconds

    async def _hold(
        self, held: contextlib.ExitStack, gates: Iterable[Semaphore], slots: int
    ) -> None:
        for gate in gates:
            await gate.acquire(slots, WRITE_DELAY)
            held.callback(gate.release, slots)

    async def _retry(
        self, attempt: Callable[[], Awaitable[T]], takes_slot: bool, is_stream: bool = False
    ) -> T:
        failed, cap = Failures(), self.cap
        while True:
            with contextlib.ExitStack() as held:
                if cap:
                    await self._hold(held, cap.for_change(), cap.parts if is_stream else 1)
                await self._hold(held, self._gates(takes_slot), 1)
                try:
                    return await attempt()
                except TransientError as error:
                    seconds = self.pause_after(error, failed)
            await asyncio.sleep(seconds)

    async def _ask_guard(self) -> None:
        if self.guard:
            await self.guard.before_store()

    def uploading(self, size: float) -> contextlib.AbstractAsyncContextManager[None]:
        is_long = size > SENT_AT_ONCE
        return self.guard.uploading() if self.guard and is_long else super().uploading(size)

    async def _send(self, change: Callable[[], Coroutine[Any, Any, T]], is_stream: bool) -> T:
        """A stream waits on its producer, so it holds no slot, and asks the guard at its end."""
        endpoint, guard = self._endpoint, self.guard

        async def attempt() -> T:
            self.counts.requests += 1
            if is_stream:
                return await change()
            await self._ask_guard()
            began = endpoint.link.clock()
            done = await shield_with_grace(guard.watch(change()) if guard else change())
            endpoint.limiter.note_write(endpoint.link.clock() - began)
            return done

        return await self._retry(attempt, not is_stream, is_stream)

    async def remove_once(self, key: str, version: str | None) -> None:
        with contextlib.ExitStack() as held:
            await self._hold(held, self.cap.for_change() if self.cap else (), 1)
            await super().remove_once(key, version)

    async def _probe(self, check: Callable[[], Awaitable[None]]) -> None:
        async def probe() -> None:
            await check()

        with contextlib.suppress(TransientError):  # that proves nothing, and the write may work
            await self.urgently(lambda: shield_with_grace(probe()))

    async def deleting_erases(self, key: str) -> bool:
        with contextlib.suppress(NoConditionsError):  # then nobody swaps
            await self.require_swap(key)
        return self.single_writer or not self.features.revives()

    async def copy_within(self, source: Storage, key: str, size: int) -> bool:
        if not (send := self.features.copy):
            return False
        try:
            old, new = source.folder + key, self.folder + key
            return await self._send(lambda: send(old, new, size), is_stream=False)
        except NotFoundError:
            raise
        except StoreError:
            return False


async def _within_cap(entries: AsyncIterator[Entry], cap: RequestCap) -> AsyncIterator[Entry]:
    """Holds a slot only while a listing moves on, as its consumer may need one too."""
    (gate,) = cap.for_read(is_awaited=False)
    while True:
        async with Lease(gate, 1):
            entry = await anext(entries, None)
        if entry is None:
            return
        yield entry


def _send_generally(attempt: Attempt) -> None:
    general.send(attempt, "the store has no lean path")


class _ResumingReply(Reply):
    """A body that breaks off is taken up again where it ended, at the same version."""

    def __init__(self, storage: RemoteStorage, key: str, stop: int | None, reply: Reply) -> None:
        self._storage, self._key, self._stop, self._reply = storage, key, stop, reply
        self.info, self.start, self._runtime = reply.info, reply.start, runtime.current()

    def stream(self) -> AsyncIterator[Buffer]:
        return from_runtime(self._runtime, self._pieces())

    async def _pieces(self) -> AsyncIterator[Buffer]:
        at, failed, storage = self.start, Failures(), self._storage
        while True:
            try:
                async for piece in self._reply.stream():
                    at += len(piece)
                    storage.counts.bytes += len(piece) * (not isinstance(self._reply, HeldReply))
                    yield piece
                return
            except TransientError as error:
                if self.info.version is None:
                    raise
                seconds = storage.pause_after(error, failed)
            finally:
                self._reply.close()
            await asyncio.sleep(seconds)
            self._reply = await storage._open(self._key, at, self._stop, self.info.version)  # noqa: SLF001
            if self._reply.info.version != self.info.version:
                raise ConflictError(f"{storage.backend.locate(self._key)}: changed during the read")

    def close(self) -> None:
        self._runtime.loop.call_soon_threadsafe(lambda: self._reply.close())
