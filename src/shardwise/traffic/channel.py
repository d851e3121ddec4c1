"""Requests to one store, each limited, timed, retried and hedged. Runs on the runtime's loop."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from typing import Any, NamedTuple, TypeVar

from shardwise.concurrency import runtime
from shardwise.concurrency.waiting import outlast
from shardwise.errors import (
    ConflictError,
    NotFoundError,
    StoreError,
    ThrottledError,
    TransientError,
)
from shardwise.store.blocking import Guard
from shardwise.store.contract import (
    Buffer,
    Entry,
    NoConditionsError,
    ObjectInfo,
    Reply,
    ResentConflictError,
    Store,
)
from shardwise.store.features import features_of
from shardwise.store.remote import HeldReply
from shardwise.store.suffixes import read_tail
from shardwise.store.threaded import ThreadedStore
from shardwise.traffic.hedge import ANSWERS, Hedger
from shardwise.traffic.limiter import Limiter
from shardwise.traffic.link import Link
from shardwise.traffic.retry import Failures, RetryPolicy
from shardwise.traffic.streams import send_stream
from shardwise.traffic.warming import Warmer

T = TypeVar("T")

TIMED_BODY = 16 << 10  # a smaller body comes with its headers, and says nothing of the rate


@dataclasses.dataclass
class Stats:
    """Traffic since opening."""

    requests: int = 0
    bytes: int = 0
    """Read from the store."""
    bytes_written: int = 0
    retries: int = 0
    hedges: int = 0
    cache_hits: int = 0
    """Shard indexes that did not have to be fetched."""
    limit: int = 0
    """Requests now allowed in flight to the endpoint; 0 on disk and in memory."""
    bytes_from_memory: int = 0
    """Stored bytes of the chunks that the memory cache gave."""
    bytes_from_disk: int = 0
    """The same, for `cache_dir`."""
    bytes_ahead: int = 0
    """Stored bytes of the chunks that were fetched ahead of a loop."""
    checks_saved: int = 0
    """Times that `max_age` spared asking whether an object had changed."""


class Endpoint:
    """What all stores behind one endpoint share."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.limiter = Limiter(self.link)
        self.warmer = Warmer(self.link, self.limiter)
        self.hedger = Hedger(self.link, self.limiter)
        self.retry = RetryPolicy()


class RefusedError(Exception):
    """A request was throttled and has paused. Its sender asked to plan again, not to retry."""


class Fetched(NamedTuple):
    data: Buffer
    start: int
    info: ObjectInfo


class Channel:
    """`patience` is how long a request lets later ones go first; see `Gate.acquire`."""

    def __init__(self, store: Store, single_writer: bool = False) -> None:
        self.store, self.counts, self.single_writer = store, Stats(), single_writer
        self.features = features_of(store)
        self._blocking, self._name = self.features.blocking, ("endpoint", store.endpoint)
        tls = str(store.endpoint).startswith(("https://", "s3://", "gs://"))
        self._new_endpoint = lambda: Endpoint(Link(tls=tls))
        self.guard: Guard | None = None
        self.spends_bytes = True
        """Whether it may fetch bytes twice or in vain, for hedges and to open connections."""

    def guarded(self, guard: Guard | None) -> "Channel":
        """The same channel. Each attempt at a change asks the guard, at the last moment."""
        store = self.store
        if guard and isinstance(store, ThreadedStore):
            store = store.guarded(guard)
        other = Channel(store, self.single_writer)
        other.guard, other.counts = guard, self.counts
        return other

    async def _ask_guard(self) -> None:
        if self.guard and not self._blocking:
            await self.guard.before_store()

    async def _change(self, send: Callable[[], Coroutine[Any, Any, T]]) -> T:
        async def attempt() -> T:
            await self._ask_guard()
            return await outlast(send())

        return await self._retry(attempt, 0.01)

    @property
    def endpoint(self) -> Endpoint:
        return runtime.current().shared(self._name, self._new_endpoint)

    @property
    def stats(self) -> Stats:
        limit = 0 if self._blocking else self.endpoint.limiter.limit
        return dataclasses.replace(self.counts, limit=limit)

    def pause_after(self, error: TransientError, failed: Failures) -> float:
        """The seconds before another attempt. Raises if there is to be none."""
        endpoint = self.endpoint
        if isinstance(error, ThrottledError):
            endpoint.limiter.note_refusal()
        pause = endpoint.retry.pause(
            error, failed, endpoint.link.clock(), endpoint.link.samples > 0
        )
        self.counts.retries += 1
        return pause

    async def _retry(
        self,
        attempt: Callable[[], Awaitable[T]],
        patience: float = 0.0,
        slots: int = 1,
        requests: int = 1,
        insist: bool = True,
    ) -> T:
        if self._blocking:
            self.counts.requests += requests
            return await attempt()
        limiter, failed = self.endpoint.limiter, None
        while True:
            if slots:
                await limiter.acquire(slots, patience)
            try:
                self.counts.requests += requests
                return await attempt()
            except TransientError as error:
                pause = self.pause_after(error, failed := failed or Failures())
                again = insist or not isinstance(error, ThrottledError)
            finally:
                limiter.release(slots)
            await asyncio.sleep(pause)
            if not again:
                raise RefusedError

    def _first_byte(
        self, endpoint: Endpoint, key: str, start: int, stop: int | None, version: str | None
    ) -> Awaitable[Reply]:
        read = self.store.read
        if self._blocking:
            return read(key, start, stop, version=version)
        if start < 0 and not self.features.suffix_ranges:

            def read_range(start: int, stop: int | None) -> Awaitable[Reply]:
                self.counts.requests += start > 0  # the second
                return self._first_byte(endpoint, key, start, stop, version)

            return read_tail(self.store.locate(key), read_range, -start)
        if not self.spends_bytes:
            return self._send_timed(endpoint, read, key, start, stop, version)
        return endpoint.hedger.race(self._send_timed, endpoint, read, key, start, stop, version)

    async def _send_timed(
        self,
        endpoint: Endpoint,
        read: Callable[..., Awaitable[Reply]],
        key: str,
        start: int,
        stop: int | None,
        version: str | None,
        hedge: bool = False,
    ) -> Reply:
        if hedge:
            self.counts.requests += 1
            self.counts.hedges += 1
        link = endpoint.link
        began, answered = link.clock(), False
        busy = link.busy_time(began)
        try:
            reply, answered = await read(key, start, stop, version=version), True
            return reply
        except ANSWERS:
            answered = True
            raise
        except ThrottledError:
            if hedge:
                endpoint.limiter.note_refusal()
            raise
        finally:
            if answered:
                link.note_first_byte(seconds := link.clock() - began)
                endpoint.limiter.note_first_byte(seconds, link.busy_time(began + seconds) - busy)

    async def open(
        self, key: str, start: int = 0, stop: int | None = None, version: str | None = None
    ) -> Reply:
        """For a body that its consumer paces, so the slot is given back at the headers."""
        return await self._retry(lambda: self._first_byte(self.endpoint, key, start, stop, version))

    async def fetch(
        self,
        key: str,
        start: int = 0,
        stop: int | None = None,
        version: str | None = None,
        patience: float = 0.0,
        check: Callable[[int], object] | None = None,
        insist: bool = True,
        slots: int = 1,
    ) -> Fetched:
        """One request and its body. `check` sees the object's size first, and may raise.

        Unless it is to `insist`, a throttled request raises `RefusedError`.
        """

        async def attempt() -> Fetched:
            reply = await self._first_byte(endpoint := self.endpoint, key, start, stop, version)
            size, link = reply.info.size, endpoint.link
            length = min(stop or 2**62, size or stop or 0) - reply.start
            body = link.begin_body(length) if length >= TIMED_BODY and not self._blocking else None
            data: Buffer = b""
            try:
                if check and size is not None:
                    check(size)
                data = await (
                    _read_checked(reply, check) if check and size is None else reply.read()
                )
            finally:
                reply.close()
                if body:
                    link.end_body(body, complete=len(data) == length)
            self.counts.bytes += len(data)
            return Fetched(data, reply.start, reply.info)

        return await self._retry(attempt, patience, slots, insist=insist)

    async def fetch_file(
        self, key: str, check: Callable[[int], object], slots: int = 1
    ) -> tuple[bytes, str | None] | None:
        """A small object and its version, if it exists. On disk and in memory, it never waits."""
        if not self._blocking:
            with contextlib.suppress(NotFoundError):
                data, _, info = await self.fetch(key, check=check, slots=slots)
                check(len(data))
                return bytes(data), info.version
        elif file := self._blocking.open(key):
            with file:
                check(file.size)
                return bytes(file.read(0, file.size)), file.version
        return None

    async def head(self, key: str) -> ObjectInfo:
        return await self._retry(lambda: self.store.head(key))

    async def version_now(self, key: str) -> str | None:
        """As `head`, but hedged, since a read waits for it. None if there is no such object."""

        async def head(*_: object, **__: object) -> Reply:
            return HeldReply(await self.store.head(key), 0)

        def attempt() -> Awaitable[Reply]:
            return endpoint.hedger.race(self._send_timed, endpoint, head, key, 0, 0, None)

        endpoint = self.endpoint
        try:
            return (await self._retry(attempt, slots=0)).info.version
        except NotFoundError:
            return None

    async def open_connections(self, key: str, wanted: int) -> None:
        """Connect ahead for the `wanted` requests that will follow those now in flight."""

        async def touch() -> None:
            self.counts.requests += 1
            with contextlib.closing(await self.store.read(key, 0, 1)) as reply:
                data = await reply.read()
            self.counts.bytes += len(data)

        if self.spends_bytes:
            await self.endpoint.warmer.open(wanted, touch)

    async def require_swap(self, key: str, unversioned: bool = False) -> None:
        """Raise `NoConditionsError` unless the store has compare-and-swap, or a single writer."""
        if self.single_writer:
            return
        if unversioned:
            raise NoConditionsError(
                f"{self.store.locate(key)}: the store gives no versions, so changing it could lose "
                "an update; if nobody else writes, pass single_writer=True"
            )
        if (check := self.features.check_conditions) and self._blocking:
            await check(key)
        elif check:

            async def probe() -> None:
                await check(key)

            with contextlib.suppress(TransientError):  # that proves nothing, and the write may work
                await self._retry(lambda: outlast(probe()), slots=0, requests=0)

    async def write(
        self,
        key: str,
        buffers: Sequence[Buffer],
        if_absent: bool = False,
        version: str | None = None,
    ) -> str | None:
        async def send(if_absent: bool, version: str | None) -> str | None:
            endpoint = self.endpoint
            began = endpoint.link.clock()
            # A request that was merely hung up on could still land, after the call has ended.
            written = await outlast(
                self.store.write(key, buffers, if_absent=if_absent, version=version)
            )
            endpoint.limiter.note_write(endpoint.link.clock() - began)
            return written

        written = await self._write(send, if_absent, version, slots=1)
        self.counts.bytes_written += sum(map(len, buffers))
        return written

    async def write_stream(
        self, key: str, body: AsyncIterable[Buffer], if_absent: bool, version: str | None
    ) -> str | None:
        """Each attempt iterates `body` anew. It waits on its producer, so it holds no slot."""

        def send(if_absent: bool, version: str | None) -> Awaitable[str | None]:
            return send_stream(self.store, key, body, if_absent, version, self._ask_guard)

        return await self._write(send, if_absent, version, slots=0)

    async def _write(
        self,
        send: Callable[[bool, str | None], Awaitable[str | None]],
        if_absent: bool,
        version: str | None,
        slots: int,
    ) -> str | None:
        may_have_landed = False

        async def attempt() -> str | None:
            nonlocal may_have_landed
            if slots:  # a stream asks at its end
                await self._ask_guard()
            try:
                try:
                    return await send(if_absent, version)
                except NoConditionsError:
                    if not self.single_writer:
                        raise
                return await send(False, None)
            except TransientError as error:
                may_have_landed |= not isinstance(error, ThrottledError)
                raise
            except ConflictError as error:
                if may_have_landed:
                    raise ResentConflictError(str(error)) from None
                raise

        return await self._retry(attempt, 0.01, slots)

    async def until_no_conflict(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat a read, modify and swap until it wins. Some writer wins every round."""
        clock, policy = self.endpoint.link.clock, self.endpoint.retry
        first, conflicts = clock(), 0
        while True:
            began = clock()
            try:
                return await attempt()
            except ConflictError as error:
                took, conflicts = clock() - began, conflicts + 1
                if clock() - first > policy.conflicts_for + 10 * took:
                    raise ConflictError(
                        f"{error}; other writers came first {conflicts} times, so this one gave up"
                    ) from error
            self.counts.retries += 1
            await asyncio.sleep(policy.uniform(0, min(took * min(conflicts, 8), 2.0)))

    async def delete(self, key: str, version: str | None = None) -> None:
        """Only a store with `deletes_on_condition` takes a `version`."""
        if version and self._blocking:
            await runtime.current().work(self._blocking.remove, key, version)
        else:
            await self._change(lambda: self.store.delete(key))

    async def delete_once(self, key: str) -> None:
        """Without a retry, which could delete what another writer has stored since."""
        self.counts.requests += 1
        await outlast(self.store.delete(key))

    async def copy(self, key: str, new_key: str, size: int) -> bool:
        """Has the store copy an object. False if it cannot, and the bytes must pass through us."""
        if not (send := self.features.copy):
            return False
        try:
            return await self._change(lambda: send(key, new_key, size))
        except NotFoundError:
            raise
        except StoreError:
            return False

    @property
    def deletes_on_condition(self) -> bool:
        return self._blocking is not None

    async def list(self, prefix: str, recursive: bool) -> AsyncIterator[Entry]:
        seen, failed = set[str](), Failures()
        while True:
            try:
                self.counts.requests += 1
                async for entry in self.store.list(prefix, recursive=recursive):
                    if entry.key not in seen:  # a retry begins at the top
                        if not self._blocking:
                            seen.add(entry.key)
                        yield entry
                return
            except TransientError as error:
                await asyncio.sleep(self.pause_after(error, failed))


async def _read_checked(reply: Reply, check: Callable[[int], object]) -> Buffer:
    """A body of unknown size may be endless, or a small one that the HTTP client inflates."""
    body = bytearray()
    async for piece in reply.stream():
        body += piece
        check(len(body))
    return body
