"""A folder of a store, as all the layers above see it. `open_store` gives one to users too."""

import asyncio
import contextlib
import dataclasses
import math
from abc import abstractmethod
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Sequence,
)
from typing import Any, NamedTuple, Self, TypeVar

from shardwise.concurrency import runtime
from shardwise.concurrency.cache import Cache
from shardwise.concurrency.waiting import shield_with_grace
from shardwise.errors import ConflictError, ReadOnlyError, ThrottledError, TransientError
from shardwise.storage.batch import Batch
from shardwise.storage.request_cap import RequestCap
from shardwise.storage.streams import Hinted, ObjectBody, from_runtime, send_stream, to_runtime
from shardwise.storage.versions import NEVER, Timestamp, Versions, now
from shardwise.store.blocking import Guard, ObjectReader
from shardwise.store.contract import (
    UNSETTLED,
    Body,
    Buffer,
    Entry,
    NoConditionsError,
    ObjectInfo,
    Ranges,
    ResentConflictError,
    Store,
    Versioned,
    as_folder,
    check_key,
    check_ranges,
    listed_version,
)
from shardwise.store.features import features_of
from shardwise.store.references.grants import Grants
from shardwise.traffic import retry
from shardwise.traffic.stats import Stats

T = TypeVar("T")
R = TypeVar("R")

Work = Callable[[Batch], Coroutine[Any, Any, T]]
Receipts = dict[str, str | None]
"""By the backend's key, the version that a write returned, or `DELETED`."""

DELETED = "(deleted)"
STAMP_BYTES = 1 << 20  # for those of about 2,000 small files
LONG_AGO = 3600  # seconds; a store refuses a client whose clock is wrong by a quarter of that


class SmallFile(NamedTuple):
    data: bytes
    version: str | None
    unchanged_since: Timestamp
    """It has been this very file at least since then, and was not deleted and written again."""


class Storage(Store):
    """Keys are relative to the folder. `top` is the prefix that the user opened.

    The methods of `Store` check their keys, and may be used from any event loop. The other
    coroutines run on the runtime's.
    """

    deletes_on_condition = False
    """Whether `remove` takes a version."""
    changes_outlive_writer = True
    """Whether the last changes of a killed process may still be on their way."""
    may_hide = True
    """Whether a listing may leave objects out, and a denial may stand for absence."""
    cap: RequestCap | None = None
    grants: Grants | None = None
    """For the references that its path may turn out to lead into."""
    receipts: Receipts | None = None
    """Where they are kept, those of the objects that were changed one by one."""

    def __init__(self, backend: Store, prefix: str, single_writer: bool, top: str) -> None:
        self.backend, self.features, self.writable = backend, features_of(backend), backend.writable
        self.single_writer, self.top, self.counts = single_writer, top, Stats()
        self.guard: Guard | None = None
        self._shares_counts = False
        self.prefix, self.folder, self.url = prefix, as_folder(prefix), self._url_of(prefix)

    def _url_of(self, prefix: str) -> str:
        return self.backend.locate(prefix) if prefix else self.backend.url

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.backend, self.prefix, self.single_writer, self.top
        receipts: Receipts | None = None if self.receipts is None else {}
        return type(self), arguments, {"cap": self.cap, "grants": self.grants, "receipts": receipts}

    def _with(self, **changes: Any) -> Self:
        vars(other := object.__new__(type(self))).update(vars(self), **changes)
        return other

    def __repr__(self) -> str:
        return f"<shardwise.Store {self.url}>"

    def locate(self, key: str) -> str:
        return self.backend.locate(self.folder + key)

    @property
    def stats(self) -> Stats:
        return dataclasses.replace(self.counts, general_requests={**self.counts.general_requests})

    # Other folders

    def child(self, path: str) -> Self:
        return self._at(self.folder + check_key(path))

    def below(self, path: str) -> Self:
        """The folder of a node in this hierarchy. The root's path is empty."""
        return self.child(path) if path else self

    def parent(self) -> Self | None:
        return self._at(self.prefix.rpartition("/")[0]) if self.prefix else None

    def root(self) -> Self:
        return self._at("")

    def as_object(self) -> tuple[Self, str]:
        """The folder and the key by which this path is an object, such as a zip file."""
        folder, _, key = self.prefix.rpartition("/")
        return self._at(folder), key

    def with_suffix(self, suffix: str) -> Self:
        """The folder beside this one whose name is longer by that."""
        return self._at(self.prefix + suffix)

    @property
    def top_url(self) -> str:
        return self._url_of(self.top)

    @property
    def is_above_top(self) -> bool:
        """Whether it lies above what the user opened, where they may have no access."""
        return len(self.prefix) < len(self.top)

    def overlaps(self, other: "Storage") -> bool:
        """Whether their addresses show that one folder lies in the other."""
        places = {
            it.features.identity if it.features.adapted else (it.backend.endpoint, it.backend.url)
            for it in (self, other)
        }
        shorter, longer = sorted((self.folder, other.folder), key=len)
        return len(places) == 1 and longer.startswith(shorter)

    def _at(self, prefix: str) -> Self:
        counts = self.counts if self._shares_counts else Stats()
        url = self._url_of(prefix)
        return self._with(prefix=prefix, folder=as_folder(prefix), url=url, counts=counts)

    def guarded(self, guard: Guard | None) -> Self:
        """The same folder. Changes in it, and below it, are made only while the guard passes."""
        return self._with(guard=guard)

    def capped(self, cap: RequestCap | None) -> Self:
        """The same folder, with no more requests in flight behind a link than the cap allows."""
        return self._with(cap=cap)

    def granting(self, grants: Grants | None) -> Self:
        return self._with(grants=grants)

    def with_receipts(self) -> Self:
        """The same folder, which keeps `receipts` from now on."""
        return self._with(receipts={})

    def _keep_receipt(self, key: str, version: str | None) -> str | None:
        if self.receipts is not None:
            self.receipts[self.folder + key] = version
        return version

    def with_quota(self, requests: int) -> Self:
        """The same folder, whose requests are limited and counted apart from all others."""
        return self._with(counts=Stats(), _shares_counts=True)

    # What it costs to reach an object

    @property
    @abstractmethod
    def latency(self) -> float:
        """Seconds to an object's first byte; 0 where that is as good as nothing."""

    @property
    @abstractmethod
    def width(self) -> int:
        """How many objects it pays to work on at a time."""

    def objects_per_tile(self, size: int, writing: bool) -> int:
        """Above 1 where objects of that size are best taken many at a time."""
        return 1

    def memory_for(self, size: int, most: int) -> int:
        """The memory that a shard of that size takes while it is rewritten, `most` if it can."""
        return size

    def seconds_ahead(self, size: int) -> float:
        """How long before it is needed a read of that size should begin; 0 for not at all."""
        return 0.0

    def gap(self) -> int:
        """The most bytes between two ranges that would now be fetched with them."""
        return 0

    # Running

    @abstractmethod
    async def run(self, work: Work[T], versions: Versions, delay: float = 0.0) -> T:
        """Runs a call's reads, which give way to those that come within `delay` seconds."""

    @abstractmethod
    def run_blocking(self, work: Work[T], versions: Versions) -> T:
        """As `run`, for any thread but the loop's."""

    def block(self, coroutine: Coroutine[Any, Any, T], may_write: bool = False) -> T:
        """Runs a coroutine that reads small files, and waits for it."""
        return runtime.current().block(coroutine)

    async def call(self, coroutine: Coroutine[Any, Any, T], may_write: bool = False) -> T:
        """As `block`, from any loop."""
        return await runtime.current().call(coroutine)

    @abstractmethod
    async def together(
        self, read: Callable[[T], Coroutine[Any, Any, R]], items: Sequence[T]
    ) -> list[R]:
        """The results of several coroutines that read small files, in the least time."""

    # Reading

    @abstractmethod
    async def read_file(
        self, key: str, check: Callable[[int], object], is_check: bool = False
    ) -> SmallFile | None:
        """A small object, if it exists. `check` sees its size first, and may raise.

        One that `is_check` passes the limit, since those who wait for it may hold every slot.
        """

    @abstractmethod
    async def has_changed(self, key: str, file: SmallFile) -> bool:
        """Whether a small file may be another by now. It may take a request, but no body."""

    @abstractmethod
    async def stat(self, key: str) -> ObjectInfo:
        """As `head`. The empty key is the folder itself."""

    @abstractmethod
    async def read_pinned(self, key: str, ranges: Ranges, info: ObjectInfo | None) -> list[bytes]:
        """As `read_ranges`; of the version in `info`, if that is given."""

    def _note_stamp(self, key: str, version: str | None, modified: float | None) -> Timestamp:
        """Notes which file a reply has shown. Returns since when it has been that one."""
        stamps, name, moment = self._stamps(), (self.features.identity, self.folder + key), now()
        version = version and version.partition(UNSETTLED)[0]  # the rest differs in each reply
        if (before := stamps.get(name)) and before[0] == (version, modified):
            return before[1]
        is_old = not before and modified and modified < moment.time - LONG_AGO
        since = NEVER if is_old else moment
        stamps.put(name, ((version, modified), since), len(name[1]))
        return since

    def unchanged_since(self, key: str) -> Timestamp | None:
        """As in `SmallFile`, for the last read of a file in this process."""
        found = self._stamps().get((self.features.identity, self.folder + key))
        return found and found[1]

    @staticmethod
    def _stamps() -> Cache[tuple[object, Timestamp]]:
        return runtime.current().shared(SmallFile, lambda: Cache(STAMP_BYTES))

    async def head(self, key: str) -> ObjectInfo:
        return await runtime.current().call(self.stat(check_key(key)))

    async def read_ranges(self, key: str, ranges: Ranges) -> Sequence[bytes]:
        check_ranges(ranges)
        if not len(ranges):
            return []
        return await runtime.current().call(self.read_pinned(check_key(key), ranges, None))

    @abstractmethod
    def _list(self, prefix: str, recursive: bool) -> AsyncIterator[Entry]:
        """By the backend's own keys."""

    async def holds_objects(self, prefix: str = "") -> bool:
        """False for a folder with nothing but folders in it, which some stores keep and list."""
        async with contextlib.aclosing(self.list(prefix)) as entries:  # type: ignore[type-var]
            return await anext(entries, None) is not None

    def open_at_once(self, key: str) -> ObjectReader | None:
        """Opens an object, or returns None where that takes a request. Raises if it is absent."""
        return None

    def check_absent(self, keys: Iterable[str]) -> None:
        """Raises if a key is a broken link, or the like, rather than never written. It blocks."""

    # Changing

    def check_writable(self) -> None:
        if not self.writable:
            raise ReadOnlyError(f"{self.url}: this store can only be read")

    def check_still_there(self) -> None:
        """Raises if the folder of an open node has gone, where the store can tell at no cost."""

    def note_change(self) -> None:
        """Ends the trust of `max_age` in this folder and below it, for the whole process."""

    async def let_readers_notice(self) -> None:
        """Waits between a change of metadata, and one of the objects that it described."""

    async def urgently(self, request: Callable[[], Awaitable[T]]) -> T:
        """Makes a request past the guard and the limit, again after a failure that may pass."""
        return await request()

    def uploading(self, size: float) -> contextlib.AbstractAsyncContextManager[None]:
        """Around the making and storing of an object of up to that size. It may wait its turn."""
        return contextlib.nullcontext()

    @abstractmethod
    async def _send(self, change: Callable[[], Coroutine[Any, Any, T]], is_stream: bool) -> T:
        """Makes a change under the guard and the limit, again after a failure that may pass.

        A request that was merely hung up on could still land, so it outlasts a cancellation.
        """

    @abstractmethod
    async def _probe(self, check: Callable[[], Awaitable[None]]) -> None: ...

    @property
    def _target(self) -> Store:
        """The backend, as changes reach it."""
        return self.backend

    async def require_swap(self, key: str, unversioned: bool = False) -> None:
        """Raises `NoConditionsError` unless the store has compare-and-swap, or a single writer."""
        if self.single_writer:
            return
        if unversioned:
            raise NoConditionsError.because(
                f"{self.locate(key)}: the store gives no versions, so changing it could lose an "
                "update"
            )
        if check := self.features.check_conditions:
            await self._probe(lambda: check(self.folder + key))

    async def has_swaps(self, key: str) -> bool:
        """Whether conditional writes beside a key may be relied on."""
        with contextlib.suppress(NoConditionsError):
            if check := self.features.check_conditions:
                await check(self.folder + key)
            return True
        return False

    async def deleting_erases(self, key: str) -> bool:
        """False if a rival's swap could bring back the values of an object that we delete."""
        return True

    async def put(
        self,
        key: str,
        buffers: Sequence[Buffer],
        if_absent: bool = False,
        version: str | None = None,
    ) -> str | None:
        """As `write`."""

        def send(if_absent: bool, version: str | None) -> Coroutine[Any, Any, str | None]:
            write = self._target.write
            return write(self.folder + key, buffers, if_absent=if_absent, version=version)

        written = await self._put(send, if_absent, version, is_stream=False)
        self.counts.bytes_written += sum(map(len, buffers))
        return self._keep_receipt(key, written)

    async def put_stream(
        self,
        key: str,
        body: AsyncIterable[Buffer],
        if_absent: bool = False,
        version: str | None = None,
    ) -> str | None:
        """As `put`. Each attempt iterates `body` anew."""

        def send(if_absent: bool, version: str | None) -> Coroutine[Any, Any, str | None]:
            guards = self._ask_guard, self.guard if self.latency else None
            conditions, parts = (if_absent, version), self.cap.parts if self.cap else None
            return send_stream(self._target, self.folder + key, body, *conditions, *guards, parts)

        return self._keep_receipt(key, await self._put(send, if_absent, version, is_stream=True))

    async def put_copy(self, source: "Storage", key: str) -> None:
        """Streams an object from the same key in another folder."""
        async with self.uploading(math.inf):
            await self.put_stream(key, ObjectBody(source, key))

    async def _ask_guard(self) -> None:
        """Asks the guard before a change leaves, unless the backend does that."""

    async def _put(
        self,
        send: Callable[[bool, str | None], Coroutine[Any, Any, str | None]],
        if_absent: bool,
        version: str | None,
        is_stream: bool,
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
                await self._ask_guard()
                return await send(False, None)
            except TransientError as error:
                may_have_landed |= not isinstance(error, ThrottledError)
                raise
            except ConflictError as error:
                if may_have_landed:
                    raise ResentConflictError(str(error)) from None
                raise

        return await self._send(attempt, is_stream)

    def put_small(
        self, bodies: Iterable[tuple[str, Sequence[Buffer] | None]], if_absent: bool = False
    ) -> None:
        """Stores the objects of a tile, and deletes those without a body. It blocks."""
        raise NotImplementedError

    async def remove(self, key: str, version: str | None = None) -> None:
        """As `delete`. The `version` counts only with `deletes_on_condition`."""
        await self._send(lambda: self._target.delete(self.folder + key), is_stream=False)
        self._keep_receipt(key, DELETED)

    async def remove_once(self, key: str, version: str | None) -> None:
        """As `remove`, without a retry, which could delete what another has stored since."""
        self.counts.requests += 1
        await shield_with_grace(self.backend.delete(self.folder + key))

    async def copy_within(self, source: "Storage", key: str, size: int) -> bool:
        """Has the store copy an object from another of its folders. False if it cannot."""
        return False

    def pause_after(self, error: TransientError, failed: retry.Failures) -> float:
        """The seconds before another attempt. Raises if there is to be none."""
        raise error

    async def until_no_conflict(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeats a read, modify and swap until it wins. Some writer wins every round."""
        clock, policy = runtime.current().clock.monotonic, retry.policy()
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

    async def write(
        self, key: str, body: Body, *, if_absent: bool = False, version: str | None = None
    ) -> str | None:
        self.check_writable()
        if isinstance(body, AsyncIterable):  # it can be taken only once, so there is no retry
            key, hinted = self.folder + check_key(key), Hinted(to_runtime(body), body)
            write = send_stream(self.backend, key, hinted, if_absent, version)
        else:
            buffers = [body] if isinstance(body, Buffer) else body
            flat = [memoryview(buffer).cast("B") for buffer in buffers if len(buffer)]
            write = self.put(check_key(key), flat, if_absent, version)
        return await runtime.current().call(write)

    async def delete(self, key: str) -> None:
        self.check_writable()
        await runtime.current().call(self.remove(check_key(key)))

    async def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        below = self.folder + check_key(prefix.removesuffix("/")) if prefix else self.prefix
        async for entry in from_runtime(runtime.current(), self._list(below, recursive)):
            yield Versioned(entry.key.removeprefix(self.folder), entry.size, listed_version(entry))
