"""How a store declares what it can do beyond the contract."""

import weakref
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any

from shardwise.store.blocking import BlockingStore, Disk
from shardwise.store.contract import Store
from shardwise.store.direct import DirectStore


@dataclass(frozen=True)
class Features:
    """What a store can do beyond the contract. Ask `features_of`, and never look at its class."""

    identity: Hashable
    """Equal only for interchangeable stores: the same objects, credentials and options."""
    address: str | None = None
    """Equal in all processes that reach the same objects, as a cache on disk needs."""
    largest_conditional_write: int = 2**62
    streams_conditional_writes: bool = False
    """A conditional write need not hold its whole body in memory."""
    suffix_ranges: bool = True
    """It takes a negative `start`. Otherwise those who need one go through `suffixes`."""
    deletes: bool = True
    transactional: bool = False
    """As icechunk: nobody sees a change before the user commits it. It takes no key but Zarr's own,
    and no chunk before the metadata that has room for it."""
    adapted: bool = False
    """A store of zarr-python behind the adapter. It does not tell where its objects are, so any
    other store may hold the same ones."""
    blocking: BlockingStore | None = None
    """Synchronous access to the same objects. Only disk and memory have it."""
    disk: Disk | None = None
    """Set if the objects are files, whose paths `locate` gives."""
    direct: DirectStore | None = None
    """Set if the lean transport can read it."""
    immutable: bool = False
    """No object changes while it is open."""
    container: tuple[Store, str] | None = None
    """The store and the key of the zip file, references or repository that it may lie in."""
    referenced: Callable[[], Awaitable[list[tuple[Store, str]]]] | None = None
    """Lists the other files that hold its objects, each by its store and key."""
    frozen: Callable[[], Awaitable[Store]] | None = None
    """Gives the store as it is now, without later commits."""
    process_local: bool = False
    """No other process sees the objects."""
    check_conditions: Callable[[str], Awaitable[None]] | None = None
    """Raises `NoConditionsError` unless conditional writes beside a key may be relied on."""
    revives: Callable[[], bool] = bool
    """After `check_conditions`: whether a write on condition of a version may land on a key that
    has been deleted."""
    forget: Callable[[str], Awaitable[bool]] | None = None
    """Drops what a cache within the store has of a key, which a write must not merge with. False
    if the store is read-only or has no cache."""
    copy: Callable[[str, str, int], Coroutine[Any, Any, bool]] | None = None
    """Copies the object at a key, of that size, to a new key within the store. False if not."""

    @property
    def takes_markers(self) -> bool:
        """Whether writers can signal to each other by files that they delete again."""
        return self.deletes and not self.transactional


class DeclaringStore(Store):
    """A backend of our own. `Store` is public, so the declaration is not a part of it."""

    @abstractmethod
    def features(self) -> Features: ...


def features_of(store: Store) -> Features:
    """Asks a store what it can do. That holds only in this process, so is not to be pickled."""
    if isinstance(store, DeclaringStore):
        return store.features()
    address = None if store.url == Store.url else f"{type(store).__qualname__} {store.url}"
    return Features(SameObject(store), address)


def outermost(store: Store) -> Store:
    """The store that holds the zip file, references or repository that one lies in; else itself."""
    container = features_of(store).container
    return container[0] if container else store


class SameObject:
    """Compares by identity. A bare `id` could be reused while a cache still has it as a key."""

    def __init__(self, store: object) -> None:
        self.store, self._id = weakref.ref(store), id(store)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        store = self.store()
        return isinstance(other, SameObject) and store is not None and store is other.store()
