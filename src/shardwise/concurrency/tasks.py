"""Running many coroutines, a bounded number at a time."""

import asyncio
import collections
import itertools
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from shardwise.concurrency.waiting import cancel_all

T = TypeVar("T")
R = TypeVar("R")

_END: Any = object()


async def each(
    function: Callable[[T], Coroutine[Any, Any, object]],
    items: Iterable[T],
    most: Callable[[], int] = lambda: 64,
) -> None:
    """Call a function for each item, `most` at a time. The first error cancels the rest."""
    rest = iter(items)
    first = [*itertools.islice(rest, 2)] if most() > 1 or isinstance(items, list) else []
    if len(first) == 1:
        await function(first[0])
    else:
        await _Workers(function, itertools.chain(first, rest), most).run()


class _Workers:
    """A task goes on to the next item when it is done with one, which saves making another."""

    def __init__(
        self,
        function: Callable[[Any], Coroutine[Any, Any, object]],
        items: Iterable[Any],
        most: Callable[[], int],
    ) -> None:
        self._function, self._items, self._most = function, iter(items), most
        self._loop = asyncio.get_running_loop()
        self._tasks, self._working = set[asyncio.Task[None]](), 0
        self._ended: asyncio.Future[BaseException | None] = self._loop.create_future()

    async def run(self) -> None:
        try:
            self._add_workers()
            if self._working and (error := await self._ended):
                raise error
        finally:
            self._ended.cancel()
            await cancel_all(self._tasks)
            error = None
            del self._ended  # its traceback holds buffers

    def _add_workers(self) -> None:
        for item in itertools.islice(self._items, max(0, max(1, self._most()) - self._working)):
            self._working += 1
            self._tasks.add(self._loop.create_task(self._work(item)))

    async def _work(self, item: Any) -> None:
        failure = None
        try:
            while item is not _END and not self._ended.done():
                await self._function(item)
                if self._ended.done() or self._working > max(1, self._most()):
                    break
                if (item := next(self._items, _END)) is not _END:
                    self._add_workers()
        except BaseException as error:
            failure = error
        self._working -= 1
        self._tasks.discard(asyncio.current_task())
        if (failure or not self._working) and not self._ended.done():
            self._ended.set_result(failure)
        failure = None


async def gather(
    function: Callable[[T], Coroutine[Any, Any, R]],
    items: Iterable[T],
    most: Callable[[], int] = lambda: 64,
) -> list[R]:
    """As `each`, with the results in order."""
    results: dict[int, R] = {}

    async def run(numbered: tuple[int, T]) -> None:
        results[numbered[0]] = await function(numbered[1])

    await each(run, enumerate(items), most)
    return [results[number] for number in range(len(results))]


async def ahead(
    function: Callable[[T], Coroutine[Any, Any, R]],
    items: Iterable[T],
    most: Callable[[], int],
    ordered: bool = True,
) -> AsyncGenerator[R, None]:
    """The results one by one, with up to `most` being made ahead of their consumer."""
    if isinstance(items, list) and len(items) == 1:
        yield await function(items[0])
        return
    rest, running = iter(items), collections.deque[asyncio.Task[R]]()
    try:
        while True:
            for item in itertools.islice(rest, max(0, most() - len(running))):
                running.append(asyncio.create_task(function(item)))
            if not running:
                return
            awaited = [running[0]] if ordered else running
            done, _ = await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
            running.remove(task := next(task for task in awaited if task in done))
            yield task.result()
    finally:
        await cancel_all(running)
