"""The `with` statement of a batch: whose writes it holds, and how it ends."""

import contextlib
import contextvars
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

_entered = contextvars.ContextVar[tuple["BatchScope", ...]]("shardwise_batches", default=())


class BatchScope:
    """Holds the writes of the code in it, and of the threads and tasks that are started in it."""

    def __init__(self) -> None:
        self.holding = self.ended = False
        self.shared = False
        """Whether it holds writes of a thread that was started in it."""
        self._statement: Callable[[], object] = lambda: True
        self._earlier_threads = frozenset[threading.Thread]()

    @property
    def is_open(self) -> bool:
        return not self.ended and self._statement() is not None

    def begin(self) -> None:
        self._earlier_threads, self.holding = frozenset(threading.enumerate()), True
        _entered.set((*(scope for scope in _entered.get() if scope.is_open), self))

    def last_as_long_as(self, statement: object) -> None:
        self._statement = weakref.ref(statement)

    @property
    def entered_here(self) -> bool:
        return self in _entered.get()

    @property
    def started_this_thread(self) -> bool:
        return threading.current_thread() not in self._earlier_threads


class _Exit:
    """Ends a scope even if Ctrl-C strikes on entering `__exit__`, before any `try` of ours.

    But a `with` statement keeps the `__exit__` that it looked up for just as long as it runs, so
    the scope is over once that object has gone.
    """

    def __get__(self, manager: "BlockingBatch | None", _: object) -> Callable[..., None]:
        if manager is None:  # as `ExitStack` looks it up
            return BlockingBatch.leave
        leave = functools.partial(BlockingBatch.leave, manager)
        if not manager.scope.holding:
            manager.scope.last_as_long_as(leave)
        return leave


class BlockingBatch(contextlib.ContextDecorator):
    def __init__(self, enter: Callable[[BatchScope], Any], leave: Callable[[BatchScope], Any]):
        self.scope, self._enter, self._leave = BatchScope(), enter, leave

    def _recreate_cm(self) -> "BlockingBatch":
        return BlockingBatch(self._enter, self._leave)

    def __enter__(self) -> None:
        self._enter(self.scope)

    def leave(self, *_: object) -> None:
        try:
            self._leave(self.scope)
        finally:
            self.scope.ended = True

    __exit__ = _Exit()
