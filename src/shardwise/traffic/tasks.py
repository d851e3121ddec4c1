"""Running many coroutines, a bounded number at a time."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Collection, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Seconds. Long enough for a server to answer a request that it has received whole, and short
# enough that a dead one does not make Ctrl-C look broken.
GRACE = 10.0


async def each(
    function: Callable[[T], Coroutine[Any, Any, object]],
    items: Iterable[T],
    most: Callable[[], int] = lambda: 64,
) -> None:
    """Items are taken only when there is room. The first error ends the rest and is raised."""
    if isinstance(items, list) and len(items) == 1:
        await function(items[0])
        return
    loop, changed = asyncio.get_running_loop(), asyncio.Event()
    running: set[asyncio.Task[object]] = set()
    errors: list[BaseException] = []

    def on_done(task: "asyncio.Task[object]") -> None:
        running.discard(task)
        if error := asyncio.CancelledError() if task.cancelled() else task.exception():
            errors.append(error)
        changed.set()

    rest, more = iter(items), True
    try:
        while not errors:
            if more and (room := max(1, most()) - len(running)) > 0:
                for item in itertools.islice(rest, room):
                    task = loop.create_task(function(item))
                    running.add(task)
                    task.add_done_callback(on_done)
                    room -= 1
                more = not room
            if not running:
                return
            changed.clear()
            await changed.wait()
        raise errors[0]
    finally:
        await cancel_all(running)
        errors.clear()  # their tracebacks hold buffers


async def gather(function: Callable[[T], Coroutine[Any, Any, R]], items: Iterable[T]) -> list[R]:
    """As `each`, with the results in order."""
    results: dict[int, R] = {}

    async def run(numbered: tuple[int, T]) -> None:
        results[numbered[0]] = await function(numbered[1])

    await each(run, enumerate(items))
    return [results[number] for number in range(len(results))]


async def outlast(coroutine: Coroutine[Any, Any, R]) -> R:
    """If the caller is cancelled, the coroutine first gets `GRACE` seconds to end by itself."""
    loop = asyncio.get_running_loop()
    task = loop.create_task(coroutine)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        deadline = loop.time() + GRACE
        while not task.done() and (left := deadline - loop.time()) > 0.001:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task], timeout=left)
        await cancel_all([task])
        raise
    return task.result()


async def cancel_all(tasks: Collection["asyncio.Future[Any]"]) -> None:
    """Returns only when they have ended, however often the caller is cancelled."""
    tasks = [*tasks]
    for task in tasks:
        task.cancel()
    while not all(task.done() for task in tasks):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait(tasks)
    for task in tasks:
        if not task.cancelled():
            task.exception()  # seen, so that asyncio does not log it
