"""Connections and the like, which stores with equal credentials share. Runs on the runtime's loop.

Each lasts while a store uses it. A few more are kept, so that opening array after array in one
bucket connects once, while a stream of short-lived tokens leaves nothing to pile up.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from shardwise.concurrency import runtime

T = TypeVar("T")

SPARE = 8
"""Resources of one kind that are kept although no store uses them."""


class ClientRef(Generic[T]):
    """A store's reference to the shared `kind(*arguments)` for `key`, made on first use."""

    def __init__(self, kind: Callable[..., T], key: Hashable, *arguments: object) -> None:
        self._kind, self._key, self._arguments = kind, key, arguments
        self._held: tuple[runtime.Runtime, T] | None = None

    def get(self) -> T:
        current = runtime.current()  # a forked child has a new runtime
        if self._held is None or self._held[0] is not current:
            shelf: _ClientPool[T] = current.shared((_ClientPool, self._kind), _ClientPool)
            self._held = current, shelf.take(self._key, self, lambda: self._kind(*self._arguments))
        return self._held[1]

    def release(self) -> None:
        self._held = None


class _ClientPool(Generic[T]):
    """Owns the resources, so that a forked child which drops a store never frees its parent's."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[T, weakref.WeakSet[ClientRef[Any]]]] = {}  # oldest first
        runtime.current().on_close(self._release_all)

    def take(self, key: Hashable, claim: ClientRef[T], make: Callable[[], T]) -> T:
        if not (found := self._kept.pop(key, None)):
            self._drop_unused()
        resource, claims = self._kept[key] = found or (make(), weakref.WeakSet())
        claims.add(claim)
        return resource

    def _drop_unused(self) -> None:
        unused = [key for key, (_, claims) in self._kept.items() if not claims]
        for key in unused[:-SPARE]:
            del self._kept[key]

    async def _release_all(self) -> None:
        """Closes all clients, or a store that outlives the runtime would keep its connections."""
        for _, claims in self._kept.values():
            for claim in claims:
                claim.release()
