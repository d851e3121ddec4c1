"""The option `max_requests`: a cap on the requests in flight of a node and all its members."""

import secrets
import weakref
from typing import Any

from shardwise.concurrency import runtime
from shardwise.concurrency.semaphore import Semaphore


class _Slots:
    def __init__(self, most: int) -> None:
        self.all = Semaphore(most)
        self.changes = Semaphore(max(1, most - 1))  # one stays free for the checks they wait for


class RequestCap:
    """Its pickled copies in one process share their slots."""

    def __init__(self, most: int, name: str | None = None) -> None:
        self.most, self._name = most, name or secrets.token_hex(8)
        self._held: tuple[runtime.Runtime, _Slots] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RequestCap, (self.most, self._name)

    @property
    def _slots(self) -> _Slots:
        current = runtime.current()  # a forked child has a new one
        if not self._held or self._held[0] is not current:
            table = current.shared(RequestCap, weakref.WeakValueDictionary[str, _Slots])
            self._held = current, table.setdefault(self._name, _Slots(self.most))
        return self._held[1]

    def for_read(self, is_awaited: bool) -> tuple[Semaphore, ...]:
        """The gates of a read. One that `is_awaited` by a change must not wait for that change."""
        slots = self._slots
        return () if is_awaited and self.most == 1 and slots.changes.used else (slots.all,)

    def for_change(self) -> tuple[Semaphore, ...]:
        return self._slots.changes, self._slots.all

    @property
    def parts(self) -> int:
        """The slots that an upload in parts takes."""
        return max(1, self.most // 2)
