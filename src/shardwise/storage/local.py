"""Objects on disk or in memory. Reads are plain calls that any thread may make, with no loop."""

import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, Self, TypeVar, cast

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Use
from shardwise.concurrency.semaphore import Lease
from shardwise.concurrency.waiting import shield_with_grace
from shardwise.errors import NotFoundError
from shardwise.plan.ranges import FILE_GAP, Located, Span, merge
from shardwise.storage.base import DELETED, SmallFile, Storage, Work
from shardwise.storage.batch import Batch, Consume, Fetched, OnHeaders
from shardwise.storage.versions import ALWAYS, NEVER, ObjectState, Timestamp, Versions
from shardwise.store.blocking import Guard, ObjectReader
from shardwise.store.contract import Buffer, Entry, ObjectInfo, Ranges, Reply, check_key
from shardwise.store.remote import missing
from shardwise.store.threaded import ThreadedStore
from shardwise.traffic.stats import Stats

T = TypeVar("T")
R = TypeVar("R")

SMALL_OBJECT = 32 << 10  # decoded bytes; such objects are read whole, many in one go
LEASED = 16 << 10  # bytes; less is less than a thread's own stack
_ABSENT = ObjectState(None, None, ALWAYS, NEVER)


class LocalStorage(Storage):
    deletes_on_condition = True
    changes_outlive_writer = may_hide = False
    _guarded: ThreadedStore | None = None

    @property
    def _target(self) -> ThreadedStore:
        return self._guarded or self.backend  # type: ignore[return-value]

    def guarded(self, guard: Guard | None) -> Self:
        target = cast(ThreadedStore, self.backend)
        target = target.guarded(guard) if guard else target
        return self._with(guard=guard, _guarded=target, features=target.features())

    @property
    def latency(self) -> float:
        return 0.0

    @property
    def width(self) -> int:
        return 2 * runtime.current().tuning.cores  # some wait for the disk while others compute

    def objects_per_tile(self, size: int, writing: bool) -> int:
        if writing:
            return max(1, min(512, runtime.current().tuning.batch_bytes // size))
        return min(1024, (4 << 20) // size) if size <= SMALL_OBJECT else 1

    async def run(self, work: Work[T], versions: Versions, delay: float = 0.0) -> T:
        batch = LocalBatch(self, versions.budget, stop := threading.Event())
        return await runtime.current().work(lambda: runtime.inline(work(batch)), on_cancel=stop.set)

    def run_blocking(self, work: Work[T], versions: Versions) -> T:
        return runtime.inline(work(LocalBatch(self, versions.budget, None)))

    def block(self, coroutine: Coroutine[Any, Any, T], may_write: bool = False) -> T:
        return super().block(coroutine) if may_write else runtime.inline(coroutine)

    async def call(self, coroutine: Coroutine[Any, Any, T], may_write: bool = False) -> T:
        return await (super().call(coroutine) if may_write else coroutine)

    async def together(
        self, read: Callable[[T], Coroutine[Any, Any, R]], items: Sequence[T]
    ) -> list[R]:
        return [await read(item) for item in items]

    def open(self, key: str) -> ObjectReader | None:
        """An object's file. None only if it was never written."""
        self.counts.requests += 1
        if (file := self._target.open(self.folder + key)) is None:
            self._target.check_absent(self.folder, [key])
        return file

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        self.counts.requests += 1
        return await self.backend.read(self.folder + check_key(key), start, stop, version=version)

    async def read_file(
        self, key: str, check: Callable[[int], object], is_check: bool = False
    ) -> SmallFile | None:
        if (file := self._target.open(self.folder + key)) is None:
            return None
        with file:
            check(file.size)
            data = bytes(file.read(0, file.size))
        return SmallFile(data, file.version, self._note_stamp(key, file.version, None))

    async def has_changed(self, key: str, file: SmallFile) -> bool:
        return self._target.version(self.folder + key) != file.version

    async def stat(self, key: str) -> ObjectInfo:
        self.counts.requests += 1
        return await self.backend.head(self.folder + key)

    async def read_pinned(self, key: str, ranges: Ranges, info: ObjectInfo | None) -> list[bytes]:
        def read() -> list[bytes]:
            if (file := self._target.open(self.folder + key)) is None:
                raise missing(self.locate(key), info is not None)
            with file:
                if info and info.version != file.version:
                    raise missing(self.locate(key), True)
                spans = [slice(*it).indices(file.size)[:2] for it in ranges]
                return [bytes(file.read(start, max(start, stop))) for start, stop in spans]

        found = await runtime.current().work(read)
        self.counts.requests += 1
        self.counts.bytes += sum(map(len, found))
        return found

    def _list(self, prefix: str, recursive: bool) -> AsyncIterator[Entry]:
        self.counts.requests += 1
        return self.backend.list(prefix, recursive=recursive)

    async def holds_objects(self, prefix: str = "") -> bool:
        return any(self._target.scan(self.folder + prefix, recursive=True))

    def open_at_once(self, key: str) -> ObjectReader:
        self.counts.requests += 1
        if (file := self._target.open(self.folder + key)) is None:
            raise NotFoundError
        return file

    def check_absent(self, keys: Iterable[str]) -> None:
        self._target.check_absent(self.folder, keys)

    def check_still_there(self) -> None:
        self._target.check_folder(self.folder)

    async def _send(self, change: Callable[[], Coroutine[Any, Any, T]], is_stream: bool) -> T:
        self.counts.requests += 1
        return await (change() if is_stream else shield_with_grace(change()))

    async def _probe(self, check: Callable[[], Awaitable[None]]) -> None:
        await check()

    def put_small(
        self, bodies: Iterable[tuple[str, Sequence[Buffer] | None]], if_absent: bool = False
    ) -> None:
        store, plain, files = self._target, [], [*bodies]
        self.counts.requests += len(files)
        self.counts.bytes_written += sum([len(it) for _, body in files for it in body or ()])
        for key, body in files:
            if body is None:
                store.remove(self.folder + key)
            elif if_absent:
                store.put(self.folder + key, body, if_absent=True)
            else:
                plain.append((key, body))
        if plain:
            store.put_many(self.folder, plain)

    async def remove(self, key: str, version: str | None = None) -> None:
        self.counts.requests += 1
        await runtime.current().work(self._target.remove, self.folder + key, version)
        self._keep_receipt(key, DELETED)

    async def remove_once(self, key: str, version: str | None) -> None:
        await runtime.current().work(self._target.remove, self.folder + key, version, True)


class _OpenFile(Fetched):
    """All of an object. Only the ranges that are taken from it count as read."""

    __slots__ = ("counts",)
    is_open_file = True
    counts: Stats

    def split(self, found: Located) -> tuple[Located, Located | None]:
        self.counts.bytes += found.total
        return found, None


class LocalBatch(Batch):
    """None of its coroutines ever waits. An open file has all ranges, and is always current."""

    def __init__(self, storage: LocalStorage, budget: Budget, stop: threading.Event | None) -> None:
        self._storage, self._budget, self._stop = storage, budget, stop

    async def each(
        self, function: Callable[[T], Coroutine[Any, Any, object]], items: Iterable[T], most: int
    ) -> None:
        def serve(item: T) -> None:
            if self._stop and self._stop.is_set():
                raise InterruptedError
            runtime.inline(function(item))

        if self.count > 1:
            return runtime.current().spread(serve, items, most)
        for item in items:
            serve(item)

    async def compute(self, work: float, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    def _open(self, key: str, extra: int) -> Fetched:
        if (file := self._storage.open(key)) is None:
            return Fetched(_ABSENT)
        state = ObjectState(ObjectInfo(file.size, file.version), file.label, ALWAYS, NEVER)
        opened = _OpenFile(state, file, (0, file.size))
        opened.counts = self._storage.counts
        if extra >= LEASED:
            opened.memory = self._budget.lease(Use.OPEN, extra).__enter__()
        return opened

    async def get_end(
        self, key: str, at_start: bool, length: int, least: int, replans: bool = False
    ) -> Fetched:
        return self._open(key, 2 * least)

    async def get_whole(
        self,
        key: str,
        expected: int,
        on_headers: OnHeaders,
        extra: int = 0,
        may_spool: bool = False,
        at_once: bool = False,
    ) -> Fetched:
        return self._open(key, 2 * extra)

    @contextlib.asynccontextmanager
    async def get_small(
        self, keys: Sequence[str], most: int
    ) -> AsyncIterator[Sequence[Buffer | None] | None]:
        storage, disk = self._storage, cast(ThreadedStore, self._storage.backend)
        with self._budget.lease(Use.OPEN, 2 * len(keys) * most):
            bodies = disk.get_many(storage.folder, keys, most)
            if None in bodies:
                absent = (key for key, body in zip(keys, bodies) if body is None)
                disk.check_absent(storage.folder, absent)
            sizes = [*map(len, filter(None, bodies))]
            storage.counts.requests += len(bodies)
            storage.counts.bytes += sum(sizes)
            yield None if most in sizes else bodies

    async def get_to_rewrite(
        self, key: str, expected: int, on_headers: OnHeaders, lease: Lease, may_spool: bool
    ) -> ObjectReader | None:
        return self._storage.open(key)

    async def get_ranges(
        self, key: str, state: ObjectState, found: Located, consume: Consume
    ) -> Timestamp | None:
        raise AssertionError("an open file leaves no range to fetch")

    async def validate(self, key: str, state: ObjectState, asked: Timestamp | None) -> None:
        pass

    async def head(self, key: str) -> ObjectInfo | None:
        with self._open(key, 0) as opened:
            return opened.state.info

    def spans(self, found: Located) -> Iterable[Span]:
        return merge(found.starts, found.stops, FILE_GAP, 2**62)
