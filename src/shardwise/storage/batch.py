"""The reads of one call, for any number of objects. `Storage.run` gives a call its batch."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Protocol, Self, TypeVar

from shardwise.concurrency.semaphore import Lease
from shardwise.plan.ranges import NOTHING, Located, Span
from shardwise.storage.versions import ObjectState, Timestamp
from shardwise.store.blocking import ObjectReader
from shardwise.store.contract import Buffer, ObjectInfo

T = TypeVar("T")

Consume = Callable[[Located, ObjectReader], Awaitable[None]]
"""Takes some of the ranges that were asked for, and the bytes that hold them."""
OnHeaders = Callable[[int | None], object]
"""Sees an object's size before its bytes are taken, and may raise."""


class Memory(Protocol):
    def release(self) -> None: ...


class Fetched:
    """The first bytes of an object, or its absence. Holds memory or a file while in use."""

    __slots__ = ("data", "holds", "memory", "state")

    is_open_file = False
    """Whether its bytes have yet to be read, so that a cached index saves that."""

    def __init__(
        self,
        state: ObjectState,
        data: ObjectReader | None = None,
        holds: tuple[int, int] = (0, 0),
        memory: Memory | None = None,
    ) -> None:
        """`holds` is the range of the object that `data` has, as far as that is known."""
        self.state, self.data, self.holds, self.memory = state, data, holds, memory

    @property
    def is_whole(self) -> bool:
        return self.state.info is not None and self.holds == (0, self.state.info.size)

    def split(self, found: Located) -> tuple[Located, Located | None]:
        """The ranges that it holds, and those that are still to be fetched, if any."""
        if self.is_whole:
            return found, None
        if found.starts[0] >= self.holds[1] or found.starts[-1] < self.holds[0]:
            return NOTHING, found
        here = (found.starts >= self.holds[0]) & (found.stops <= self.holds[1])
        return (found, None) if here.all() else (found.pick(here), found.pick(~here))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        data, memory, self.data, self.memory = self.data, self.memory, None, None
        if data:
            data.close()
        if memory:
            memory.release()


class Source(Protocol):
    """Where a call's bytes come from: its batch, or a cache around that. Keys are relative."""

    async def get_end(
        self, key: str, at_start: bool, length: int, least: int, replans: bool = False
    ) -> Fetched:
        """The first or last `length` bytes of an object. The `least` that will do is its index.

        Concurrent calls may share one request, so the state need not be fresh. If the caller
        `replans`, a first throttle raises `ReplanError`.
        """

    async def get_whole(
        self,
        key: str,
        expected: int,
        on_headers: OnHeaders,
        extra: int = 0,
        may_spool: bool = False,
        at_once: bool = False,
    ) -> Fetched:
        """One version of an object of about the `expected` size.

        With `at_once` that is one request, so no writer can interfere. With `may_spool`, a large
        object goes to a temporary file. The caller needs `extra` memory beside the bytes.
        """

    async def get_ranges(
        self, key: str, state: ObjectState, found: Located, consume: Consume
    ) -> Timestamp | None:
        """Hands over ranges of one version. Raises `ConflictError` if the object has another.

        Returns when the store was asked, if it was.
        """

    async def validate(self, key: str, state: ObjectState, asked: Timestamp | None) -> None:
        """Raises `ConflictError` unless the state holds now. If the store was `asked`, it does."""


class Batch(Source, ABC):
    """Its coroutines, and those that it runs, may be awaited only within its `Storage.run`."""

    @abstractmethod
    async def each(
        self, function: Callable[[T], Coroutine[Any, Any, object]], items: Iterable[T], most: int
    ) -> None:
        """Calls a function for each object. `most` bounds the threads that do so at once."""

    @abstractmethod
    async def compute(self, work: float, function: Callable[..., T], *args: Any) -> T:
        """Calls a function that makes so many bytes of `work`, on the thread that suits that."""

    @abstractmethod
    def get_small(
        self, keys: Sequence[str], most: int
    ) -> AbstractAsyncContextManager[Sequence[Buffer | None] | None]:
        """The objects of a tile, with None for an absent one. Holds their memory while in use.

        It gives None in place of them all if one has `most` bytes or more.
        """

    @abstractmethod
    async def head(self, key: str) -> ObjectInfo | None:
        """None if there is no such object."""

    @abstractmethod
    async def get_to_rewrite(
        self, key: str, expected: int, on_headers: OnHeaders, lease: Lease, may_spool: bool
    ) -> ObjectReader | None:
        """As `get_whole`, within the caller's own lease, which grows to the real size."""

    @abstractmethod
    def spans(self, found: Located) -> Iterable[Span]:
        """The requests that `get_ranges` would make."""

    count = 1
    """The objects of the call, from which it plans its requests."""

    def takes_whole(self, size: int, needed: float) -> bool:
        """Whether to fetch an object of about that size with its index, for the bytes `needed`."""
        return False

    def expect(self, key: str, requests: Callable[[int], int]) -> None:
        """Notes the requests that will follow an index, given the gap that they merge across."""

    def replanning(self) -> AbstractAsyncContextManager[object]:
        """Around an object's second plan. It waits for a free slot, to plan with more known."""
        return nullcontext()
