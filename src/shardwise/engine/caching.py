"""The memory cache of decoded chunks: which are kept, and how a read takes them."""

import enum
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.cache import ENTRY_OVERHEAD, Cache
from shardwise.concurrency.tuning import Rule
from shardwise.engine.arena import ChunkArena
from shardwise.engine.decoding import Context, Decode
from shardwise.engine.reader import Reader
from shardwise.format.chunk import Ints
from shardwise.format.dtypes import Array
from shardwise.plan.blocks import SOME, WHOLE, Part
from shardwise.plan.ranges import Located
from shardwise.plan.selection import Selection
from shardwise.plan.values import Wanted

NO_COVER = -1


class Pattern(enum.Enum):
    """How a read follows on those before it."""

    NONE = enum.auto()
    STEPPING = enum.auto()
    SLIDING = enum.auto()
    """It overlaps the next read of its loop."""


class CachePolicy(NamedTuple):
    """How one read uses the cache."""

    cache: "ChunkCache"
    max_coverage: int
    """The read keeps a chunk if its selection covers at most this much of it (`SOME`, `WHOLE`)."""
    work: int = 0
    """Bytes of its result, for each tile."""
    evict_after_use: bool = False
    """Whether the chunks that it covers were fetched ahead for it alone."""
    uses_arena: bool = False


class _PrivateCaches:
    """The caches of arrays with a `max_memory`, of which one group may have thousands."""

    def __init__(self) -> None:
        self._caches, self._lock = weakref.WeakSet[Cache[Array]](), threading.Lock()

    def make_room(self, cache: Cache[Array], size: float) -> None:
        """Shrink the others, so that together they hold no more than the largest may."""
        with self._lock:
            others = [other for other in self._caches if other is not cache]
            left = max(it.capacity for it in (cache, *others))
            left -= min(cache.used + int(size), cache.capacity)
            for other in others:
                other.shrink_to(left)
                left -= other.used
            self._caches = weakref.WeakSet([cache, *(other for other in others if other.used)])


class ChunkCache:
    """One array's view of its own cache, or else of the one in the budget.

    A chunk is named by its object's version, so none is ever stale.
    """

    def __init__(self, reader: Reader, budget: Budget, own: Cache[Array] | None) -> None:
        self._is_far = reader.layout.store.latency > 0
        self.keeps_all = reader.versions.options.has_many_readers and self._is_far
        self._reader, self._budget, self.is_own = reader, budget, own is not None
        self._chunks: Cache[Array] = own or budget.chunks
        self._metadata, self.capacity = reader.layout.metadata, self._chunks.capacity
        self._last_corner: list[int] | None = None
        self._arena = ChunkArena(self._chunks)

    def size_of(self, selection: Selection) -> int:
        """Bytes of all the chunks that it touches. For lists and masks, an upper bound."""
        metadata, picks = self._metadata, selection.picks
        if all(type(pick) is range for pick in picks):
            count = selection.touched(metadata.chunks)
        else:
            sides = zip(picks, metadata.shape, metadata.chunks)
            count = math.prod(min(len(pick), -(-length // side)) for pick, length, side in sides)
        return min(count, math.prod(selection.shape)) * (metadata.codec.nbytes + ENTRY_OVERHEAD)

    def policy(self, wanted: Wanted, tiles: int, pattern: Pattern) -> CachePolicy | None:
        """None if the read is better off without the cache."""
        if not (wanted and (self.is_own or self._is_far or self._comes_back(wanted))):
            return None
        work = sum(array.nbytes for _, array in wanted) // tiles
        if self.is_own:
            return CachePolicy(self, WHOLE, work)
        # A read that does not fit would only push out what others need, and then its own chunks.
        samples = wanted[:: len(wanted) // 8 + 1]
        size = sum(self.size_of(it) for it, _ in samples) * len(wanted) / len(samples)
        if (size := min(size, tiles * self._metadata.object_bytes)) <= self.capacity:
            if self._budget is not (process := runtime.current()).budget:
                process.shared(_PrivateCaches, _PrivateCaches).make_room(self._chunks, size)
            keeps = WHOLE if self.keeps_all or pattern is Pattern.SLIDING else SOME
            return CachePolicy(
                self, keeps, work, pattern is Pattern.STEPPING, self.uses_arena(size)
            )
        return (
            CachePolicy(self, NO_COVER, work)
            if self._reader.versions.place.has_cached_chunks
            else None
        )

    def is_useless(self, selection: Selection, pattern: Pattern) -> bool:
        """Whether a read of ranges would neither find a chunk here, nor leave one."""
        if self._reader.versions.place.has_cached_chunks or pattern is not Pattern.NONE:
            return False
        is_aligned = selection.is_aligned(self._metadata.chunks, self._metadata.shape)
        return is_aligned or self.size_of(selection) > self.capacity

    def _comes_back(self, wanted: Wanted) -> bool:
        """Whether it starts in the chunk where the last read did. Only then does disk gain."""
        sides = zip(wanted[0][0].picks, self._metadata.chunks)
        corner = [pick.start // side if type(pick) is range else 0 for pick, side in sides]
        before, self._last_corner = self._last_corner, corner
        return before == corner and not self._metadata.codec.raw

    def name(self, tile: tuple[int, ...], label: str) -> Hashable:
        return self._reader.versions.place, self._reader.layout.identity, tile, label

    def take(self, name: Hashable, cells: Ints) -> list[Array | None]:
        """Each cell's cached chunk or None; an empty list if the array has nothing cached."""
        if not self._reader.versions.place.has_cached_chunks:
            return []
        keys = zip(itertools.repeat(name), cells.tolist())
        return self._arena.look_up(self._chunks.get_many(keys))

    def uses_arena(self, size: float) -> bool:
        """Whether a read whose chunks have that size keeps them in the arena."""
        if Rule.ARENA in runtime.current().tuning.without:
            return False
        return not self.is_own and self._arena.suits(size, self._metadata.codec.nbytes)

    def keep(self, name: Hashable, cell: int, chunk: Array, uses_arena: bool) -> None:
        self._reader.versions.place.has_cached_chunks = True
        if uses_arena:
            return self.put((name, cell), self._arena.add(chunk), 0)
        # A view would keep a whole reply or stack alive.
        alone = isinstance(chunk.base, bytes | bytearray) and len(chunk.base) == chunk.nbytes
        self.put((name, cell), chunk if alone else chunk.copy(), chunk.nbytes)

    def get(self, key: Hashable) -> Any:
        return self._chunks.get(key)

    def put(self, key: Hashable, value: Any, size: int) -> None:
        """Caches a chunk, or another value that is counted and evicted like one."""
        self._chunks.put(key, value, size)
        self._budget.make_room()

    def drop(self, name: Hashable, cells: Iterable[int]) -> None:
        for cell in cells:
            self._chunks.drop((name, cell))


class CachingDecode(Decode):
    def __init__(self, context: Context, policy: CachePolicy, part: Part) -> None:
        super().__init__(context, part)
        self._cache, self._policy = policy.cache, policy
        self._name: Hashable = None
        self._hits: tuple[Located, list[Array]] | None = None
        self.keeps = min(block.cover for block in part.blocks) <= policy.max_coverage

    def reduce(self, found: Located, label: str | None) -> Located:
        self._name = label and self._cache.name(self.tile, label)
        self._hits, self.cached_bytes = None, 0
        chunks = self._cache.take(self._name, self.cells[found.entries]) if self._name else []
        if hits := [chunk for chunk in chunks if chunk is not None]:
            hit = np.array([chunk is not None for chunk in chunks])
            self._hits, found = (found.pick(hit), hits), found.pick(~hit)
            self.cached_bytes = math.ceil(self._policy.work * len(hits) / len(self.cells)) or 1
        return super().reduce(found, label) if self._may_trim else found

    @property
    def _may_trim(self) -> bool:
        """Only whole chunks can be kept, but a few rows are not worth a large one."""
        return self._context.layout.ranged and not (self._cache.is_own or self._cache.keeps_all)

    def deliver_cached(self) -> None:
        assert self._hits
        (found, chunks), self._hits, self.cached_bytes = self._hits, None, 0
        self._part.store_each(found.entries, chunks)
        self._context.layout.store.counts.bytes_from_memory += found.size
        if self._policy.evict_after_use:
            used_up = found.entries[self._part.covers[found.entries] > SOME]
            self._cache.drop(self._name, self.cells[used_up].tolist())
        self._done(found.entries)

    def _keeper(self, settled: bool) -> Callable[[int, Array], None] | None:
        return self._keep if self.keeps and self._name and (settled or self._cache.is_own) else None

    def _keep(self, entry: int, chunk: Array) -> None:
        if (
            self._part.covers[entry] <= self._policy.max_coverage
            and chunk.shape == self._codec.shape
        ):
            self._cache.keep(self._name, int(self.cells[entry]), chunk, self._policy.uses_arena)
