"""The option `timeout`: a call that takes longer is cancelled."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from shardwise.concurrency.runtime import on_a_loop
from shardwise.concurrency.waiting import longest_grace
from shardwise.engine.options import Options
from shardwise.errors import TimedOutError
from shardwise.storage.base import Storage

T = TypeVar("T")
P = ParamSpec("P")


class _Opened(Protocol):
    store: Storage
    options: Options


H = TypeVar("H", bound=_Opened)


def timed(
    method: Callable[Concatenate[H, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[H, P], Coroutine[Any, Any, T]]:
    """Holds a handle's coroutine to the handle's timeout."""

    @functools.wraps(method)
    def call(handle: H, /, *args: P.args, **named: P.kwargs) -> Coroutine[Any, Any, T]:
        if handle.options.timeout is None:
            return method(handle, *args, **named)
        return in_time(handle.store, handle.options, lambda: method(handle, *args, **named))

    return call


async def in_time(
    store: Storage, options: Options, start: Callable[[], Coroutine[Any, Any, T]]
) -> T:
    """Runs a coroutine, and cancels it at the timeout. Its cleaning up gets as long again."""
    seconds, loop = options.timeout, on_a_loop()
    if seconds is None or not loop or not (task := asyncio.current_task()):
        return await start()  # without a task it runs inline, and never waits
    others, ours = task.cancelling(), 0
    timer: asyncio.TimerHandle

    def expire() -> None:
        nonlocal timer, ours
        timer, ours = loop.call_later(seconds, expire), ours + 1
        task.cancel()

    timer, before = loop.call_later(seconds, expire), longest_grace.set(seconds)
    try:
        return await start()
    except asyncio.CancelledError:
        if not ours or task.cancelling() - ours > others:
            raise
        raise TimedOutError(f"{store.url}: the call took over timeout={seconds:g} s") from None
    finally:
        timer.cancel()
        longest_grace.reset(before)
        for _ in range(ours):
            task.uncancel()
