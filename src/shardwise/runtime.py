"""What a process shares: the I/O loop and its thread, the worker pool, and pooled resources."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import ctypes
import itertools
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable
from typing import Any, Generic, TypeVar, cast

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

T = TypeVar("T")

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Runtime:
    """One per process; a forked child gets a new one. Threads start on first use."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._shared: dict[Hashable, Any] = {}
        self._closers: list[Callable[[], Awaitable[object]]] = []
        self._pool = concurrent.futures.ThreadPoolExecutor(max(2, CORES), "shardwise-worker")

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The loop that all remote I/O runs on."""
        if self._loop is None:
            with self._lock:
                if self._loop is None:
                    loop = new_event_loop()
                    self._thread = threading.Thread(
                        target=loop.run_forever, name="shardwise-io", daemon=True
                    )
                    self._thread.start()
                    self._loop = loop
        return self._loop

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """The process's one resource of that key, made on first use."""
        if key not in self._shared:
            with self._lock:
                if key not in self._shared:
                    self._shared[key] = make()
        return cast(T, self._shared[key])

    def on_close(self, closer: Callable[[], Awaitable[object]]) -> None:
        """Have `closer` awaited on the loop when the runtime ends."""
        self._closers.append(closer)

    def block(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop and wait."""
        if asyncio._get_running_loop() is self.loop:
            coroutine.close()
            raise RuntimeError("a blocking call on shardwise's own loop; use shardwise.aio here")
        return Job(coroutine, self.loop).wait()

    async def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await a coroutine on the loop, from any loop."""
        if asyncio.get_running_loop() is self.loop:
            return await coroutine
        return await Job(coroutine, self.loop).finish()

    async def work(
        self, function: Callable[..., T], *args: Any, on_cancel: Callable[[], object] = bool
    ) -> T:
        """Call a function on a worker. Even if cancelled, it is over when this returns."""
        try:
            future = self._pool.submit(function, *args)
        except RuntimeError:  # the interpreter is exiting, and pools take no more work
            return function(*args)
        return await _finish(future, lambda: future.cancel() or on_cancel())

    def spread(self, function: Callable[[T], object], items: Iterable[T]) -> None:
        """Call a function for each item, on this thread and on workers that are idle.

        The caller takes part and never waits for a helper that has not begun, so calls may nest.
        """
        rest = iter(items)
        first = list(itertools.islice(rest, max(2, CORES)))
        if len(first) == 1:
            function(first[0])
            return
        rest, lock, failed = itertools.chain(first, rest), threading.Lock(), threading.Event()

        def drain() -> None:
            try:
                while not failed.is_set():
                    with lock:
                        taken = list(itertools.islice(rest, 1))
                    if not taken:
                        return
                    function(taken[0])
            except BaseException:
                failed.set()
                raise

        helpers = []
        try:
            with contextlib.suppress(RuntimeError):  # as in `work`
                helpers += [self._pool.submit(drain) for _ in first[1:CORES]]
            drain()
        finally:
            begun = [helper for helper in helpers if not helper.cancel()]
            concurrent.futures.wait(begun)
        for helper in begun:
            helper.result()

    async def aclose(self) -> None:
        """Close the pooled resources. Runs on the loop."""
        while self._closers:
            await self._closers.pop()()

    def close(self) -> None:
        """End what still runs on the loop, then the loop's thread."""
        if self._thread is None:
            return

        async def wind_down() -> None:
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.wait(others, timeout=2)
            await self.aclose()

        concurrent.futures.wait([Job(wind_down(), self.loop).outcome], timeout=5)
        # obstore's threads abort the process if they still want the GIL during finalization.
        time.sleep(0.02)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(1)
        self._loop = self._thread = None


class Job(Generic[T]):
    """A coroutine on another thread's loop, whose outcome is set only once it has really ended."""

    def __init__(self, coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop):
        self.outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._loop = loop
        loop.call_soon_threadsafe(self._start, coroutine)

    def _start(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._task = self._loop.create_task(coroutine)
        self._task.add_done_callback(self._report)

    def _report(self, task: "asyncio.Task[Any]") -> None:
        if task.cancelled():
            self.outcome.cancel()
            self.outcome.set_running_or_notify_cancel()
        elif error := task.exception():
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(task.result())

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self._task.cancel())

    def wait(self) -> T:
        """Ctrl-C cancels the job and lets it clean up."""
        try:
            return self.outcome.result()
        finally:
            if not self.outcome.done():
                self.cancel()
                concurrent.futures.wait([self.outcome], timeout=5)

    async def finish(self) -> T:
        return await _finish(self.outcome, self.cancel)


def inline(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run, on this thread, a coroutine that is known never to wait."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return cast(T, done.value)
    raise AssertionError(f"{coroutine} had to wait")


async def _finish(future: "concurrent.futures.Future[T]", cancel: Callable[[], object]) -> T:
    """Await another thread's work. On cancellation, wait until it lets go of our buffers."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(ended.set))
    try:
        await ended.wait()
    except asyncio.CancelledError:
        cancel()
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await ended.wait()
        raise
    if future.cancelled():
        raise asyncio.CancelledError
    return future.result()


_current = Runtime()


def current() -> Runtime:
    return _current


@contextlib.asynccontextmanager
async def lend_loop() -> AsyncIterator[None]:
    """Make the running loop the process's I/O loop, which saves a server two thread hops."""
    global _current
    previous, _current = _current, Runtime()
    _current._loop = asyncio.get_running_loop()
    try:
        yield
    finally:
        lent, _current = _current, previous
        await lent.aclose()
        lent._pool.shutdown(wait=False)


def _start_afresh() -> None:
    global _current
    # Never finalized, not even at exit: closing the parent's connections from here would take
    # them out of the epoll set that both processes share.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_current))
    _current = Runtime()


atexit.register(lambda: _current.close())
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_start_afresh)
