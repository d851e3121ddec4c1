"""One fetch for all who want the same thing at the same time."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedFetches(Generic[T]):
    """Belongs to one loop. If the caller who fetches is cancelled, another takes over."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, list[asyncio.Future[list[T | Exception]]]] = {}

    async def get(self, key: Hashable, fetch: Callable[[], Awaitable[T]], fresh: bool = False) -> T:
        """The outcome of the fetch under way, or else of ours; if `fresh`, of one begun later."""
        while (waiting := self._waiting.get(key)) is not None:
            waiting.append(asyncio.get_running_loop().create_future())
            if (outcome := await waiting[-1]) and not fresh:
                if isinstance(outcome[0], Exception):
                    raise outcome[0]
                return outcome[0]
            fresh = False
        waiting, outcome = self._waiting.setdefault(key, []), []
        try:
            outcome = [result := await fetch()]
            return result
        except Exception as error:
            outcome = [error]
            raise
        finally:
            del self._waiting[key]
            for heard in waiting:
                if not heard.cancelled():
                    heard.set_result(outcome)
            del outcome  # an error's traceback would hold itself
