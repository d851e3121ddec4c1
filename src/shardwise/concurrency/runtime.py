"""What a process shares: the I/O loop and its thread, the workers, and pooled resources."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import contextvars
import ctypes
import os
import random
import threading
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Hashable,
    Iterable,
    Iterator,
)
from typing import Any, Generic, TypeVar, cast

from uvloop import new_event_loop

from shardwise.concurrency.budget import Budget
from shardwise.concurrency.pool import Pool, spread, start_thread
from shardwise.concurrency.tuning import Clock, Tuning
from shardwise.concurrency.waiting import ShieldedFuture, despite_ctrl_c
from shardwise.errors import ShardwiseError

T = TypeVar("T")

DEFAULT_MEMORY = 256 << 20

on_a_loop = asyncio._get_running_loop  # noqa: SLF001  # public, as its module says


class Runtime:
    """One per process; a forked child gets a new one. Threads start on first use."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop | None = None,
        memory: int = DEFAULT_MEMORY,
        tuning: Tuning | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.tuning, self.clock = tuning or Tuning(), clock or Clock()
        self.random: random.Random = random.SystemRandom()
        self.pool, self.budget = Pool(max(2, self.tuning.cores)), self.new_budget(memory)
        self._lock, self._loop, self._owner = threading.RLock(), loop, os.getpid()
        self._thread: threading.Thread | None = None
        self._shared: dict[Hashable, Any] = {}
        self.kept_on_fork: dict[Hashable, Any] = {}
        """Plain data that a forked child inherits. Everything else is made anew there."""
        self._closers: list[Callable[[], Awaitable[object]]] = []
        self.finishers = set[Callable[[], Coroutine[Any, Any, None]]]()
        """What must run to its end before the process exits."""
        self._exiting = self._dozing = False
        self._background: dict[Job[None], None] = {}

    def new_budget(self, memory: int) -> Budget:
        return Budget(memory)

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The loop that all remote I/O runs on."""
        if self._loop is None:
            with self._lock:
                if self._loop is None:
                    loop = new_event_loop()
                    self._thread = start_thread("shardwise-io", loop.run_forever)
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

    async def before_exit(self, finisher: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Adds one of the `finishers`."""
        await self.work(bool)  # it may need a worker, and Python 3.12 starts no thread at exit
        self.finishers.add(finisher)

    def block(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop and wait."""
        if on_a_loop() is self.loop:
            coroutine.close()
            raise RuntimeError("a blocking call on shardwise's own loop; use shardwise.aio here")
        try:
            return Job(coroutine, self.loop).wait()
        finally:
            if self._exiting:  # called by an exit handler that runs after ours
                self.close()

    def start(self, coroutine: Coroutine[Any, Any, None]) -> "Job[None]":
        """Starts a coroutine that outlives its call, from any thread."""
        self._background[job := Job(coroutine, self.loop)] = None
        job.outcome.add_done_callback(lambda _: self._background.pop(job))
        return job.start()

    async def idle(self) -> None:
        """Waits on the loop until all that `start` began has ended."""
        while self._background:
            await asyncio.wait([job.task() for job in [*self._background]])

    def token(self) -> str:
        """Random text that no other process will come up with."""
        return self.random.randbytes(8).hex()

    async def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await a coroutine on the loop, from any loop."""
        if asyncio.get_running_loop() is self.loop:
            return await coroutine
        return await Job(coroutine, self.loop).finish()

    async def work(
        self, function: Callable[..., T], *args: Any, on_cancel: Callable[[], object] = bool
    ) -> T:
        """Call a function on a worker. Even if cancelled, it is over when this returns."""
        claim, results, errors = threading.Lock(), list[T](), list[BaseException]()
        # Whichever comes first claims it: the worker, or a cancellation.
        ended: ShieldedFuture = ShieldedFuture(
            lambda: ended.end() if claim.acquire(False) else on_cancel()
        )

        def run() -> None:
            if claim.acquire(False):
                try:
                    results.append(function(*args))
                except BaseException as error:
                    errors.append(error)
                ended.end_from_thread()

        self.pool.submit(run)
        try:
            await ended
            if errors:
                raise errors[0]
            return results.pop()
        finally:
            errors.clear()  # a traceback would hold itself, and its buffers

    def spread(
        self, function: Callable[[T], object], items: Iterable[T], most: int = 2**31
    ) -> None:
        """Call a function for each item, on this thread and on workers that are idle."""
        spread(self.pool, function, items, min(most, self.tuning.cores))

    def check_not_forked(self, what: str) -> None:
        """In a child, what was begun here would wait for threads that are gone."""
        if self._owner != os.getpid():
            raise ShardwiseError(f"{what} was begun before a fork, and cannot go on in the child")

    async def aclose(self) -> None:
        """Close the pooled resources. Runs on the loop."""
        while self._closers:
            await self._closers.pop()()

    def close(self) -> None:
        """At exit: end what runs on the loop. Its thread stays, for later exit handlers."""
        self._exiting = True
        if self._thread is None:
            return
        if not self._dozing:
            self._dozing = True
            self.loop.call_soon_threadsafe(self._doze)

        async def wind_down() -> None:
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.wait(others, timeout=2)
            await self.aclose()
            self._shared.clear()

        concurrent.futures.wait([Job(wind_down(), self.loop).start().outcome], timeout=5)
        # obstore's threads abort the process if they still want the GIL during finalization.
        time.sleep(0.02)

    def _doze(self) -> None:
        """Makes the loop's thread wait in Python from now on, where finalization ends it.

        In libuv it would live on, and crash the process at the next timer or packet.
        """
        time.sleep(0.0005)
        self.loop.call_soon(self._doze)


class Job(Generic[T]):
    """A coroutine on another thread's loop, whose outcome is set only once it has really ended."""

    def __init__(self, coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop):
        self.outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._coroutine, self._loop = coroutine, loop
        self._task: asyncio.Task[T] | None = None
        self._started = self._ended = False
        # A bare lock, since Ctrl-C can leave the condition inside a future locked.
        self._running = threading.Lock()
        self._running.acquire()

    @property
    def has_ended(self) -> bool:
        return self._ended

    def start(self) -> "Job[T]":
        if not self._started:
            self._started = True
            self._loop.call_soon_threadsafe(self.task)
        return self

    def task(self) -> "asyncio.Task[T]":
        """Its task, for use on the job's own loop."""
        if self._task is None:
            self._task = self._loop.create_task(self._coroutine)
            self._task.add_done_callback(self._report)
        return self._task

    def _report(self, task: "asyncio.Task[T]") -> None:
        if task.cancelled():
            self.outcome.cancel()
            self.outcome.set_running_or_notify_cancel()
        elif error := task.exception():
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(task.result())
        self._ended = True
        self._running.release()

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self.task().cancel())

    def wait(self) -> T:
        """Ctrl-C, wherever it strikes, cancels the job and is raised once the job has ended."""
        try:
            self.start()
            while not self._running.acquire(timeout=0.1):
                pass  # a signal that comes just before the wait begins does not end it
        except BaseException:
            despite_ctrl_c(self._stop)
            raise
        return self.outcome.result()

    def _stop(self) -> None:
        if not self._ended:
            self.cancel()
            self._running.acquire()

    async def finish(self) -> T:
        self.start().outcome.add_done_callback(
            (ended := ShieldedFuture(self.cancel)).end_from_thread
        )
        await ended
        if self.outcome.cancelled():
            raise asyncio.CancelledError
        return self.outcome.result()


def inline(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run, on this thread, a coroutine that is known never to wait."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise AssertionError(f"{coroutine} had to wait")


_current = Runtime()
in_this_context = contextvars.ContextVar[Runtime]("runtime")
"""Takes the place of the process's runtime, as for each process of a simulation."""


def current() -> Runtime:
    return in_this_context.get(_current)


@contextlib.contextmanager
def using(runtime: Runtime) -> Iterator[None]:
    """Makes a runtime the current one here, and in the tasks that are started meanwhile."""
    before = in_this_context.set(runtime)
    try:
        yield
    finally:
        in_this_context.reset(before)


@contextlib.asynccontextmanager
async def on_this_loop(memory: int) -> AsyncIterator[Runtime]:
    """Gives a runtime whose I/O loop is the running one, which saves a server two thread hops."""
    own = Runtime(asyncio.get_running_loop(), memory, _current.tuning)
    own.pool.on_start = lambda: in_this_context.set(own)
    try:
        yield own
    finally:
        with using(own):
            await own.aclose()
        own.pool.shutdown()


@contextlib.asynccontextmanager
async def lend_loop(memory: int = DEFAULT_MEMORY) -> AsyncIterator[None]:
    """Makes the running loop the I/O loop of the whole process."""
    global _current
    async with on_this_loop(memory) as own:
        previous, _current = _current, own
        try:
            yield
        finally:
            _current = previous


def _start_afresh() -> None:
    global _current
    # Never finalized, not even at exit: closing the parent's connections from here would take
    # them out of the epoll set that both processes share.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_current))
    parent, _current = _current, Runtime(tuning=_current.tuning)
    _current.kept_on_fork = parent.kept_on_fork


def _at_exit() -> None:
    try:
        for finisher in [*_current.finishers]:
            _current.block(finisher())
    finally:
        _current.close()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_start_afresh)
