"""What is remembered of an array's objects, and how long it may go unchecked."""

import functools
import math
from collections.abc import Hashable
from weakref import WeakValueDictionary

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.plan.tiling import Position
from shardwise.source.changes import last_change, now
from shardwise.source.objects import Moment, Objects, ShardIndex
from shardwise.source.options import SourceOptions
from shardwise.store.contract import is_settled


class Place:
    """Stands for an array's folder in cache keys. All its handles in a process share one."""

    has_cached_chunks = False

    def __init__(self) -> None:
        self.vouched: dict[str, Moment] = {}
        """By layout: objects that were seen up to then are known to be of an array with it."""


class KnownIndexes:
    def __init__(self, objects: Objects, budget: Budget, options: SourceOptions) -> None:
        self._objects, self._budget, self._max_age = objects, budget, options.max_age
        # On disk an index is quickly had again, so sharing it would cost more than it saves.
        self._shared = options.cache_bytes == "auto" and not objects.store.features.blocking

    @functools.cached_property
    def place(self) -> Place:
        store = self._objects.store
        places = runtime.current().shared(Place, WeakValueDictionary[Hashable, Place])
        return places.setdefault((store.features.identity, store.prefix), Place())

    @functools.cached_property
    def _name(self) -> Hashable:
        """It includes the shape: what was absent before an append must not be trusted after it."""
        if not self._shared:
            return object()
        return self.place, self._objects.layout, self._objects.metadata.shape

    def get(self, position: Position) -> ShardIndex | None:
        index: ShardIndex | None = self._budget.indexes.get((self._name, position))
        return index if index and self.is_usable(index) else None

    def put(self, position: Position, index: ShardIndex) -> None:
        if self.is_usable(index):
            self._budget.indexes.put((self._name, position), index, index.rows.nbytes)
            self._budget.make_room()

    def drop(self, position: Position) -> None:
        self._budget.indexes.drop((self._name, position))

    def is_trusted(self, asked: Moment) -> bool:
        """Whether what was learned then is young enough to go unchecked."""
        if not self._max_age:
            return False
        (tick, then), changed = asked, last_change(self._objects.store)
        is_newer = tick > changed.tick or (tick == 0 and then > changed.time)
        return is_newer and 0 <= now().time - then < self._max_age

    def is_vouched(self, seen: Moment) -> bool:
        """Whether a check of the metadata has covered the objects that were seen by then."""
        return seen.tick <= self.place.vouched.get(self._objects.layout, Moment(0, 0.0)).tick

    def vouch(self, seen: Moment) -> None:
        if not self.is_vouched(seen):
            self.place.vouched[self._objects.layout] = seen

    def is_usable(self, index: ShardIndex) -> bool:
        """One without a settled version cannot be checked, so only `max_age` allows reusing it."""
        if is_settled(index.version):
            return True
        leads_to_ranges = index.exists and self._objects.ranged
        return self.is_trusted(index.asked) and (self._max_age == math.inf or not leads_to_ranges)
