"""Joining concurrent calls that want the same thing, or things that are best had together."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from shardwise.concurrency.waiting import wait_out

T = TypeVar("T")


class Coalescer(Generic[T]):
    """The first caller for a key *leads*: it does the work, while later ones wait for the outcome.

    If the leader is cancelled, another takes over. It belongs to one loop.
    """

    def __init__(self) -> None:
        self._followers: dict[Hashable, list[asyncio.Future[list[Any]]]] = {}
        self._gathering: dict[Hashable, tuple[dict[object, Any], float]] = {}
        self._running: dict[Hashable, object] = {}
        """Each key's latest run, while it lasts."""

    @contextlib.contextmanager
    def leading(self, keys: Iterable[Hashable]) -> Iterator[list[Any]]:
        """Leads those keys that nobody does. Their followers get the list that it yields."""
        ours = [key for key in dict.fromkeys(keys) if key not in self._followers]
        self._followers.update((key, []) for key in ours)
        outcome: list[Any] = []
        try:
            yield outcome
        finally:
            for key in ours:
                self._tell(key, outcome)

    def _tell(self, key: Hashable, outcome: list[Any]) -> None:
        for follower in self._followers.pop(key):
            if not follower.cancelled():
                follower.set_result(outcome)

    def _follow(self, key: Hashable) -> "asyncio.Future[list[Any]]":
        self._followers[key].append(told := asyncio.get_running_loop().create_future())
        return told

    async def wait_for(self, keys: Iterable[Hashable]) -> bool:
        """Waits for those who lead any of the keys now. False if there were none."""
        awaited = [self._follow(key) for key in keys if key in self._followers]
        for told in awaited:
            await told
        return bool(awaited)

    async def get(
        self,
        key: Hashable,
        fetch: Callable[[], Awaitable[T]],
        fresh: bool = False,
        shield: bool = False,
    ) -> T:
        """The outcome of the fetch under way, or else of ours; if `fresh`, of one begun later.

        With `shield`, a follower that is cancelled still waits until the leader has stopped.
        """
        while key in self._followers:
            told = self._follow(key)
            await (wait_out(told) if shield else told)
            if (outcome := told.result()) and not fresh:
                if isinstance(outcome[0], Exception):
                    raise outcome[0]
                return outcome[0]  # type: ignore[no-any-return]
            fresh = False
        self._followers[key], outcome = [], []
        try:
            outcome = [result := await fetch()]
            return result
        except Exception as error:
            outcome = [error]
            raise
        finally:
            self._tell(key, outcome)
            del outcome  # an error's traceback would hold itself

    async def gather(
        self,
        key: Hashable,
        item: Any,
        run: Callable[[list[Any]], Awaitable[T]],
        longest: float = math.inf,
        window: float = 0.0,
        shield: bool = False,
    ) -> T:
        """The outcome of one `run` for the items of all who come together, begun after this call.

        They gather for as long as more keep arriving, but at most for `longest` seconds. While
        an earlier run for the key lasts, more are likely to come, so they first wait a `window`.
        """
        gathering = self._gathering.get(key) or ({}, time.monotonic() + longest)
        (items, deadline), ticket, self._gathering[key] = gathering, object(), gathering

        def close() -> None:
            if self._gathering.get(key) is gathering:
                del self._gathering[key]

        async def lead() -> T:
            try:
                if window and key in self._running:
                    await asyncio.sleep(window)
                count = 1
                while count < len(items) and time.monotonic() < deadline:
                    count = len(items)
                    await asyncio.sleep(0)
            finally:
                close()
            self._running[key] = ticket
            try:
                return await run([*items.values()])
            finally:
                if self._running.get(key) is ticket:
                    del self._running[key]

        items[ticket] = item
        try:
            if time.monotonic() < deadline:
                await asyncio.sleep(0)  # for those who come in the same turn of the loop
            return await self.get((key, id(items)), lead, shield=shield)
        finally:
            del items[ticket]
            if not items:
                close()
