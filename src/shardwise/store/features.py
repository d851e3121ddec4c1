"""How a store declares what it can do beyond the contract."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

from shardwise.store.blocking import BlockingStore, Disk
from shardwise.store.contract import Store


@dataclass(frozen=True)
class Features:
    """What a store can do beyond the contract. Ask `features_of`, and never look at its class."""

    identity: Hashable
    """Equal only where one store object can write for the other. A URL alone does not tell."""
    largest_conditional_write: int = 2**62
    streams_conditional_writes: bool = False
    """A conditional write need not hold its whole body in memory."""
    blocking: BlockingStore | None = None
    """The same objects through plain calls, where there is no link to wait for."""
    disk: Disk | None = None
    """For those who need real paths."""
    process_local: bool = False
    """No other process sees the objects."""
    check_conditions: Callable[[str], Awaitable[None]] | None = None
    """Raises `NoConditionsError` unless conditional writes beside a key may be relied on."""


class DeclaringStore(Store):
    """A backend of our own. `Store` is public, so the declaration is not a part of it."""

    @abstractmethod
    def features(self) -> Features: ...


def features_of(store: Store) -> Features:
    """True of this store object in this process, so not to be pickled."""
    return store.features() if isinstance(store, DeclaringStore) else Features(id(store))
