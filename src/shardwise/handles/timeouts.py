"""The option `timeout`: a call that takes longer is cancelled."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from shardwise.concurrency.runtime import on_a_loop
from shardwise.concurrency.waiting import call_timeout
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
    """Runs a coroutine, and cancels it at the timeout. `shield_steps` bounds its cleaning up."""
    if (seconds := options.timeout) is None or not (on_a_loop() and asyncio.current_task()):
        return await start()  # without a task it runs inline, and never waits
    limit, before = asyncio.timeout(seconds), call_timeout.set(seconds)
    try:
        async with limit:
            return await start()
    except TimeoutError as error:
        if not limit.expired():
            raise
        notes = getattr(error.__cause__, "__notes__", ())  # on what it waited for, or has left
    finally:
        call_timeout.reset(before)
    # Out here, since `from None` would also hide an error that the caller is handling.
    timed_out = TimedOutError(f"{store.url}: the call took over timeout={seconds:g} s")
    for note in notes:
        timed_out.add_note(note)
    raise timed_out
