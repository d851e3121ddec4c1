"""Waiting through a cancellation, so that nothing of a call runs on after it has ended."""

import asyncio
import time
from collections.abc import Callable, Collection, Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

# Seconds. Long enough for a server to answer a request that it has received whole, and short
# enough that a dead one does not make Ctrl-C look broken.
GRACE = 10.0
STUCK_AFTER = 30  # seconds of cleaning up, after which another Ctrl-C gives up on it

call_timeout = ContextVar[float | None]("call_timeout", default=None)
"""The seconds that the present call was given."""


class ShieldedFuture(asyncio.Future[None]):
    """A task that awaits it is cancelled only once it is done. `on_cancel` is called at once."""

    def __init__(self, on_cancel: Callable[[], object]) -> None:
        super().__init__()
        self._on_cancel = on_cancel

    def cancel(self, msg: object = None) -> bool:
        on_cancel, self._on_cancel = self._on_cancel, bool
        on_cancel()
        return False  # which makes the task keep its cancellation for when it wakes

    def end(self, *_: object) -> None:
        self._on_cancel = bool  # which may refer to this future, and to buffers
        self.set_result(None)

    def end_from_thread(self, *_: object) -> None:
        if not (loop := self.get_loop()).is_closed():
            loop.call_soon_threadsafe(self.end)


async def wait_out(future: "asyncio.Future[Any]", on_cancel: Callable[[], object] = bool) -> None:
    """Wait until the future is done. A cancellation calls `on_cancel`, and is raised only then."""
    try:
        if not future.done():
            future.add_done_callback((ended := ShieldedFuture(on_cancel)).end)
            await ended
    finally:
        if future.done() and not future.cancelled():
            future.exception()  # seen, so that asyncio does not log it


async def shield_with_grace(
    coroutine: Coroutine[Any, Any, T], worth_it: Callable[[], bool] = lambda: True
) -> T:
    """Runs a coroutine. If the caller is cancelled, it first gets `GRACE` seconds to end.

    No timeout shortens that, or a request that was sent could land after its call had ended.
    """
    task = asyncio.ensure_future(coroutine)
    await wait_out(task, lambda: _cancel_after(GRACE, task) if worth_it() else task.cancel())
    return task.result()


async def shield_steps(coroutine: Coroutine[Any, Any, T]) -> T:
    """As `shield_with_grace`, for steps that are best finished, but may be stopped between any two.

    In a call with a timeout they get no more than that again, also if they begin once it is over.
    """
    if (seconds := call_timeout.get()) is None:
        return await shield_with_grace(coroutine)
    task, caller = asyncio.ensure_future(coroutine), asyncio.current_task()
    if caller and caller.cancelling():
        _cancel_after(seconds, task)
    await wait_out(task, lambda: _cancel_after(min(GRACE, seconds), task))
    return task.result()


def _cancel_after(seconds: float, task: "asyncio.Future[Any]") -> None:
    timer = task.get_loop().call_later(seconds, task.cancel)
    task.add_done_callback(lambda _: timer.cancel())


async def cancel_all(tasks: Collection["asyncio.Future[Any]"]) -> None:
    """Returns only when they have ended."""
    if tasks := [*tasks]:
        for task in tasks:
            task.cancel()
        await wait_out(asyncio.gather(*tasks, return_exceptions=True))


def despite_ctrl_c(wait: Callable[[], object]) -> None:
    """Call `wait` again after each Ctrl-C, until it returns or seems to be stuck."""
    began = time.monotonic()
    while True:
        try:
            wait()
            return
        except KeyboardInterrupt:
            if time.monotonic() - began > STUCK_AFTER:
                raise
