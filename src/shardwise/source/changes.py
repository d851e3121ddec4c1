"""When this process last changed a folder of a store, which ends the trust of `max_age`."""

import itertools
from collections.abc import Hashable
from time import time

from shardwise.concurrency import runtime
from shardwise.source.objects import Moment
from shardwise.traffic.folder import StoreFolder

MOST_FOLDERS = 4096  # past that, all are taken to have changed, which costs a check each

_ticks = itertools.count(1)
_NEVER = Moment(0, 0.0)


def now() -> Moment:
    # The wall clock, since others stand still while a laptop sleeps, or differ between processes.
    return Moment(next(_ticks), time())


def _changes() -> dict[Hashable, Moment]:
    changes: dict[Hashable, Moment] = runtime.current().kept_on_fork.setdefault(_changes, {})
    return changes


def note_change(store: StoreFolder) -> None:
    if store.features.blocking:  # nothing there is ever trusted
        return
    if len(changes := _changes()) >= MOST_FOLDERS:
        changes[None] = now()
        for folder in filter(None, [*changes]):
            changes.pop(folder, None)
    changes[store.features.address or store.features.identity, store.prefix] = now()


def last_change(store: StoreFolder) -> Moment:
    """The last write to this folder or one above it, through any handle or credentials."""
    changes, name = _changes(), store.features.address or store.features.identity
    prefixes = itertools.accumulate(store.prefix.split("/"), "{}/{}".format)
    folders = None, (name, ""), *((name, prefix) for prefix in prefixes)
    return max(changes.get(folder, _NEVER) for folder in folders)
