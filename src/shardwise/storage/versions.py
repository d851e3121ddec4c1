"""The table of versions: what the store last said of each object, and how long that holds."""

import functools
import itertools
import math
import secrets
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple
from weakref import WeakValueDictionary

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.store.contract import ObjectInfo, is_settled
from shardwise.store.features import Features
from shardwise.traffic.link import BYTE_PRICE

MOST_FOLDERS = 4096  # past that, all are taken to have changed, which costs a check each

_ticks = itertools.count(1)


class Timestamp(NamedTuple):
    tick: int
    """Orders the events of this process. It is 0 for those of another."""
    time: float


NEVER, ALWAYS = Timestamp(0, 0.0), Timestamp(2**62, math.inf)


def now() -> Timestamp:
    return Timestamp(next(_ticks), runtime.current().clock.wall())


def is_fresh(
    validated: Timestamp, began: Timestamp, changed: Timestamp, max_age: float, time: float
) -> bool:
    """The rule of freshness: whether a call may use what was validated then, without asking.

    It may if the store was asked after the call `began`. Otherwise the answer must be younger than
    `max_age` at this `time`, and than the last moment at which we know that the folder `changed`.
    """
    if validated.tick > began.tick:
        return True
    is_after = validated.tick > changed.tick if validated.tick else validated.time > changed.time
    return is_after and 0 <= time - validated.time < max_age


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    cache_bytes: int | Literal["auto"] = 0
    """With "auto", all handles in the process share what they know."""
    max_age: float = 0.0
    cache_dir: str | None = None
    cache_dir_bytes: int = 10 << 30
    max_overfetch: float = math.inf
    byte_price: float = BYTE_PRICE
    """A gap is fetched if that saves this many times the time that it takes."""
    has_many_readers: bool = False
    """For the service: keep all that is read in memory, as the next client may want it."""


class ObjectState(NamedTuple):
    """What the store said of an object."""

    info: ObjectInfo | None
    """None if there was no such object."""
    label: str | None
    """Names its bytes in caches: the version or, where `max_age` stands in for one, a token."""
    validated_at: Timestamp
    """When the last request was sent that found it so."""
    seen_at: Timestamp
    """When the first reply came. It is an array's if the metadata was unchanged at that time."""
    scope: str | None = None
    """The layout and shape of the array that it was validated for."""


class Changes:
    """When this process last changed a folder or one above it, through any handle."""

    def __init__(self, features: Features, prefix: str) -> None:
        name = features.address or features.identity
        above = itertools.accumulate(prefix.split("/"), "{}/{}".format)
        self._folders = None, (name, ""), *((name, folder) for folder in above)

    @staticmethod
    def _table() -> dict[Hashable, Timestamp]:
        table: dict[Hashable, Timestamp] = runtime.current().kept_on_fork.setdefault(Changes, {})
        return table

    def note(self) -> None:
        if len(table := self._table()) >= MOST_FOLDERS:
            table[None] = now()
            for folder in filter(None, [*table]):
                table.pop(folder, None)
        table[self._folders[-1]] = now()

    def last(self) -> Timestamp:
        table = self._table()
        return max([table.get(folder, NEVER) for folder in self._folders]) if table else NEVER


class Place:
    """Stands for a folder in the keys of caches. All its handles in a process share one."""

    has_cached_chunks = False

    def __init__(self) -> None:
        self.vouched: dict[str, Timestamp] = {}
        """By layout: objects that were seen up to then are known to be of an array with it."""


class Versions:
    """One reader's view of the table, for the objects of one folder. Any thread may use it.

    What was validated for another `scope` is never trusted: a chunk that was absent before an
    append is there after it. A reader that knows nothing of arrays has no scope, and trusts all.
    One that reads objects `in_parts` could mix two of them where there are no versions.
    """

    def __init__(
        self,
        features: Features,
        prefix: str,
        budget: Budget,
        options: ReadOptions,
        scope: str | None = None,
        in_parts: bool = True,
    ) -> None:
        self.budget, self.options, self.scope = budget, options, scope
        self.takes_tokens = options.max_age == math.inf or (options.max_age > 0 and not in_parts)
        """Whether `max_age` may stand in for the version that an object lacks."""
        self._features, self._prefix, self._folder = features, prefix, prefix and f"{prefix}/"
        # On disk an index is quickly had again, so sharing it would cost more than it saves.
        is_shared = options.cache_bytes == "auto" and not features.blocking
        self.namespace: Hashable = features.identity if is_shared else object()
        """Equal for readers that share their indexes and bytes."""

    @functools.cached_property
    def place(self) -> Place:
        places = runtime.current().shared(Place, WeakValueDictionary[Hashable, Place])
        return places.setdefault((self._features.identity, self._prefix), Place())

    @functools.cached_property
    def _changes(self) -> Changes:
        return Changes(self._features, self._prefix)

    def get(self, key: str) -> ObjectState | None:
        """An object's last state, unless that can be neither trusted nor checked."""
        state: ObjectState | None = self.budget.indexes.get((self.namespace, self._folder + key))
        return state if state and self.is_usable(state) else None

    def put(self, key: str, state: ObjectState) -> None:
        if state.validated_at is ALWAYS or not self.is_usable(state):
            return
        name, table = (self.namespace, self._folder + key), self.budget.indexes
        if before := table.get(name):
            if before.validated_at.tick > state.validated_at.tick:  # its reply overtook ours
                return
            if (before.info, before.label) == (state.info, state.label) and state.info:
                state = state._replace(seen_at=before.seen_at, scope=state.scope or before.scope)
        table.put(name, state, len(key))

    def drop(self, key: str) -> None:
        self.budget.indexes.drop((self.namespace, self._folder + key))

    def state_of(self, info: ObjectInfo | None, sent: Timestamp, seen: Timestamp) -> ObjectState:
        """The state that a reply shows."""
        label = None
        if info and is_settled(info.version):
            label = info.version
        elif info and self.takes_tokens:
            label = secrets.token_hex(16)
        return ObjectState(info, label, sent, seen, self.scope)

    def is_usable(self, state: ObjectState) -> bool:
        if state.info and is_settled(state.info.version):
            return True
        return bool(not state.info or (state.label and self.takes_tokens)) and self.is_fresh(state)

    def is_fresh(self, state: ObjectState, began: Timestamp = ALWAYS) -> bool:
        """Whether a call that `began` then may use it unasked. Without one, only by `max_age`."""
        if self.options.max_age and self.scope in (None, state.scope):
            return self.is_trusted(state.validated_at, began)
        return is_fresh(state.validated_at, began, ALWAYS, 0, 0)

    def is_trusted(self, validated: Timestamp, began: Timestamp = ALWAYS) -> bool:
        """As `is_fresh`, for what this reader has validated itself."""
        time, max_age = runtime.current().clock.wall(), self.options.max_age
        return is_fresh(validated, began, self._changes.last(), max_age, time)
