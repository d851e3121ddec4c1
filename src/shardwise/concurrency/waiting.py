"""Waiting through a cancellation, so that nothing of a call runs on after it has ended."""

import asyncio
import concurrent.futures
import time
from collections.abc import Callable, Collection, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

# Seconds. Long enough for a server to answer a request that it has received whole, and short
# enough that a dead one does not make Ctrl-C look broken.
GRACE = 10.0
STUCK_AFTER = 30  # seconds of cleaning up, after which another Ctrl-C gives up on it


async def wait_out(future: "asyncio.Future[Any]", on_cancel: Callable[[], object] = bool) -> None:
    """Wait until the future is done. A cancellation calls `on_cancel`, and is raised only then."""
    cancelled = False
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            if not cancelled:
                on_cancel()
            cancelled = True
    if not future.cancelled():
        future.exception()  # seen, so that asyncio does not log it
    if cancelled:
        raise asyncio.CancelledError


async def outlast(
    coroutine: Coroutine[Any, Any, T], worth_it: Callable[[], bool] = lambda: True
) -> T:
    """If the caller is cancelled, the coroutine first gets `GRACE` seconds to end by itself."""
    task = asyncio.ensure_future(coroutine)

    def start_grace() -> None:
        if worth_it():
            timer = task.get_loop().call_later(GRACE, task.cancel)
            task.add_done_callback(lambda _: timer.cancel())
        else:
            task.cancel()

    await wait_out(task, start_grace)
    return task.result()


async def cancel_all(tasks: Collection["asyncio.Future[Any]"]) -> None:
    """Returns only when they have ended."""
    if tasks := [*tasks]:
        for task in tasks:
            task.cancel()
        await wait_out(asyncio.gather(*tasks, return_exceptions=True))


async def from_thread(future: "concurrent.futures.Future[T]", stop: Callable[[], object]) -> T:
    """The outcome of another thread's work, which a cancellation asks to `stop`."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[None] = loop.create_future()
    future.add_done_callback(
        lambda _: loop.is_closed() or loop.call_soon_threadsafe(ended.set_result, None)
    )
    await wait_out(ended, stop)
    if future.cancelled():
        raise asyncio.CancelledError
    return future.result()


def despite_ctrl_c(wait: Callable[[], object]) -> None:
    """What `wait_out` is to a coroutine, for a thread that blocks."""
    began = time.monotonic()
    while True:
        try:
            wait()
            return
        except KeyboardInterrupt:
            if time.monotonic() - began > STUCK_AFTER:
                raise
