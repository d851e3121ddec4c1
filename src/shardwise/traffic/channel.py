"""Requests to one store, each limited, timed, retried and hedged. Runs on the runtime's loop."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from shardwise import runtime
from shardwise.errors import ConflictError, NotFoundError, ThrottledError, TransientError
from shardwise.plan.ranges import split
from shardwise.store.contract import (
    Buffer,
    Entry,
    NoConditionsError,
    ObjectInfo,
    Reply,
    ResentConflictError,
    Store,
)
from shardwise.store.direct import DirectStore
from shardwise.traffic.hedge import Hedger
from shardwise.traffic.limiter import Limiter
from shardwise.traffic.link import Link
from shardwise.traffic.retry import Failures, RetryPolicy
from shardwise.traffic.streams import send_stream
from shardwise.traffic.tasks import each, outlast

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


class Endpoint:
    """What all stores behind one endpoint share."""

    def __init__(self, link: Link | None = None) -> None:
        self.link = link or Link()
        self.limiter = Limiter(self.link)
        self.hedger = Hedger(self.link, self.limiter)
        self.retry = RetryPolicy()


class Fetched(NamedTuple):
    data: Buffer
    start: int
    info: ObjectInfo


class Channel:
    """`patience` is how long a request lets later ones go first; see `Gate.acquire`."""

    def __init__(self, store: Store, single_writer: bool = False) -> None:
        self.store, self.counts, self.single_writer = store, Stats(), single_writer
        self.direct = store if isinstance(store, DirectStore) else None
        self._name = ("endpoint", store.endpoint)

    @property
    def endpoint(self) -> Endpoint:
        return runtime.current().shared(self._name, Endpoint)

    @property
    def stats(self) -> Stats:
        return dataclasses.replace(
            self.counts, limit=0 if self.direct else self.endpoint.limiter.limit
        )

    async def _retry(
        self,
        attempt: Callable[[], Awaitable[T]],
        patience: float = 0.0,
        slots: int = 1,
        requests: int = 1,
    ) -> T:
        if self.direct:
            self.counts.requests += requests
            return await attempt()
        endpoint, failed = self.endpoint, Failures()
        link, limiter = endpoint.link, endpoint.limiter
        while True:
            if slots:
                await limiter.acquire(slots, patience)
            try:
                self.counts.requests += requests
                return await attempt()
            except TransientError as error:
                if isinstance(error, ThrottledError):
                    limiter.note_refusal()
                pause = endpoint.retry.pause(error, failed, link.clock(), link.samples > 0)
            finally:
                limiter.release(slots)
            self.counts.retries += 1
            await asyncio.sleep(pause)

    async def _first_byte(
        self, key: str, start: int, stop: int | None, version: str | None
    ) -> Reply:
        if self.direct:
            return await self.store.read(key, start, stop, version=version)
        endpoint = self.endpoint
        link = endpoint.link

        async def send(hedge: bool = False) -> Reply:
            self.counts.requests += hedge
            self.counts.hedges += hedge
            began, answered = link.clock(), False
            cpu = link.cpu_time(began)
            try:
                reply, answered = await self.store.read(key, start, stop, version=version), True
                return reply
            except (NotFoundError, ConflictError):
                answered = True
                raise
            except ThrottledError:
                if hedge:
                    endpoint.limiter.note_refusal()
                raise
            finally:
                if answered:
                    link.note_first_byte(seconds := link.clock() - began)
                    endpoint.limiter.note_first_byte(seconds, link.cpu_time(began + seconds) - cpu)

        return await endpoint.hedger.race(send, lambda: send(hedge=True))

    async def open(
        self, key: str, start: int = 0, stop: int | None = None, version: str | None = None
    ) -> Reply:
        """For a body that its consumer paces, so the slot is given back at the headers."""
        return await self._retry(lambda: self._first_byte(key, start, stop, version))

    async def fetch(
        self,
        key: str,
        start: int = 0,
        stop: int | None = None,
        version: str | None = None,
        patience: float = 0.0,
        check: Callable[[int], object] | None = None,
    ) -> Fetched:
        """One request and its body. `check` sees the object's size first, and may raise."""

        async def attempt() -> Fetched:
            reply = await self._first_byte(key, start, stop, version)
            size, link = reply.info.size, self.endpoint.link
            length = min(stop or 2**62, size or stop or 0) - reply.start
            body = link.begin_body(length) if length >= TIMED_BODY and not self.direct else None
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

        return await self._retry(attempt, patience)

    async def fetch_long(
        self,
        key: str,
        start: int,
        stop: int,
        pinned: ObjectInfo,
        patience: float,
        first: Buffer = b"",
    ) -> Buffer:
        """Exactly `start:stop`, of which `first` is at hand, over as many streams as pay."""
        longest = self.endpoint.link.longest(stop - start)
        if not first and stop - start <= 2 * longest:
            return await self.fetch_exactly(key, start, stop, pinned, patience)
        whole = np.empty(stop - start, np.uint8)

        async def fetch_piece(piece: tuple[int, int]) -> None:
            data = await self.fetch_exactly(key, *piece, pinned, patience)
            whole[piece[0] - start : piece[1] - start] = np.frombuffer(data, np.uint8)

        whole[: len(first)] = np.frombuffer(first, np.uint8)
        await each(fetch_piece, split(start + len(first), stop, longest), lambda: 32)
        return whole.data

    async def fetch_exactly(
        self, key: str, start: int, stop: int, pinned: ObjectInfo, patience: float
    ) -> Buffer:
        if stop == start:
            return b""
        # On a host without versions, the size is all that can betray a change.
        with contextlib.suppress(NotFoundError):
            data, _, (size, _) = await self.fetch(key, start, stop, pinned.version, patience)
            if len(data) == stop - start and (size == pinned.size or None in (size, pinned.size)):
                return data
        raise ConflictError(f"{self.store.locate(key)}: changed while it was read")

    async def fetch_object(
        self, key: str, expected: int, patience: float, check: Callable[[int], object] | None = None
    ) -> Fetched:
        """A whole object of about the `expected` size, from one version."""
        longest = self.endpoint.link.longest(expected)
        if expected > 2 * longest:
            first = await self.fetch(key, 0, longest, None, patience, check)
            size, version = first.info
            if len(first.data) < longest or len(first.data) == size:
                return first
            if size is not None and version is not None:
                data = await self.fetch_long(key, 0, size, first.info, patience, first.data)
                return first._replace(data=data)
        return await self.fetch(key, patience=patience, check=check)

    async def head(self, key: str) -> ObjectInfo:
        return await self._retry(lambda: self.store.head(key))

    async def require_conditions(self, key: str) -> None:
        """Before a write that is safe only with its condition. Raises `NoConditionsError`."""
        if self.single_writer or not (check := getattr(self.store, "check_conditions", None)):
            return
        if self.direct:
            await check(key)
            return
        with contextlib.suppress(TransientError):  # that proves nothing, and the write may work
            await self._retry(lambda: outlast(check(key)), slots=0, requests=0)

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
            return send_stream(self.store, key, body, if_absent, version)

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

    async def delete(self, key: str) -> None:
        await self._retry(lambda: outlast(self.store.delete(key)), 0.01)

    async def list(self, prefix: str, recursive: bool) -> AsyncIterator[Entry]:
        endpoint, seen, failed = self.endpoint, set(), Failures()
        while True:
            try:
                self.counts.requests += 1
                async for entry in self.store.list(prefix, recursive=recursive):
                    if entry.key not in seen:  # a retry begins at the top
                        if not self.direct:
                            seen.add(entry.key)
                        yield entry
                return
            except TransientError as error:
                await asyncio.sleep(
                    endpoint.retry.pause(error, failed, endpoint.link.clock(), True)
                )
                self.counts.retries += 1


async def _read_checked(reply: Reply, check: Callable[[int], object]) -> Buffer:
    """A body of unknown size may be endless, or a small one that the HTTP client inflates."""
    body = bytearray()
    async for piece in reply.stream():
        body += piece
        check(len(body))
    return body
