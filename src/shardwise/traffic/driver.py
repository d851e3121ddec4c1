"""The driver of one call: it runs the call's coroutines, however many, in the caller's own task.

Each shard and each range is a *strand*: a plain coroutine that the driver steps. A strand may await
a `Request`, a method of its driver or any future, but nothing that asks for the current task.
Replies that lead to more requests are handled first, and decoding last. The loop gets its turn
every `SLICE` seconds.
"""

import asyncio
import collections
import contextlib
import functools
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, Self, TypeVar

from shardwise.concurrency import runtime
from shardwise.errors import NotFoundError
from shardwise.traffic.request import Request

T = TypeVar("T")

SLICE = 0.003  # seconds; a longer one would keep replies, and the requests behind them, waiting
BACKLOG = 2  # jobs for each thread, from which it pays to wake another
WORTH_A_WORKER = 64 << 10  # bytes of a job; a smaller one holds the GIL for most of its time
_END: Any = object()


class Driver:
    def __init__(self) -> None:
        self._urgent: collections.deque[Callable[[], None]] = collections.deque()
        self._ready: collections.deque[Callable[[], None]] = collections.deque()
        self._jobs: collections.deque[Callable[[], None]] = collections.deque()
        """For whoever is free first: a worker, or the loop once it has nothing else to do."""
        self._helpers: set[object] = set()
        self._idle: asyncio.Future[None] | None = None
        self._runtime = runtime.current()

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine as the first strand. If cancelled, it returns once all have ended."""
        clock, urgent, ready = self._runtime.clock.monotonic, self._urgent, self._ready
        root, cancellation = _Strand(self, coroutine, None), None
        root.step()
        while not root.has_ended:
            try:
                await self._pause()
            except asyncio.CancelledError as error:
                cancellation = error
                root.cancel()
            deadline = clock() + SLICE
            while (queue := urgent or ready or self._jobs) and clock() < deadline:
                try:
                    step = queue.popleft()
                except IndexError:  # a worker took the last job
                    continue
                step()
        try:
            if failure := cancellation or root.error:
                raise failure
            return root.result  # type: ignore[no-any-return]
        finally:
            root.error = cancellation = failure = step = None  # type: ignore[assignment]

    async def _pause(self) -> None:
        """Gives the loop a turn, or waits until there is something to do."""
        self._idle = idle = asyncio.get_running_loop().create_future()
        if self._urgent or self._ready or self._jobs:  # only now, or a worker might not wake us
            self._idle = None
            await asyncio.sleep(0)
        else:
            await idle

    def schedule(self, step: Callable[[], None], is_urgent: bool) -> None:
        (self._urgent if is_urgent else self._ready).append(step)
        if self._idle:
            self._rouse()

    def _rouse(self) -> None:
        idle, self._idle = self._idle, None
        if idle and not idle.done():
            idle.set_result(None)

    async def compute(self, work: float, function: Callable[..., T], *args: Any) -> T:
        """Calls a function that takes less than a slice, on a worker if there is a backlog."""
        return await _Job(function, args, work >= WORTH_A_WORKER)  # type: ignore[no-any-return]

    def add_job(self, job: "_Job", strand: "_Strand") -> None:
        def run() -> None:
            job.run()
            self._ready.append(strand.step)

        self._jobs.append(run)
        helpers = len(self._helpers)
        has_backlog = job.is_long and len(self._jobs) > BACKLOG * (helpers + 1)
        if has_backlog and helpers < self._runtime.tuning.cores - 1:
            self._helpers.add(name := object())
            loop = asyncio.get_running_loop()
            self._runtime.pool.submit(lambda: self._help(name, loop))

    def _help(self, name: object, loop: asyncio.AbstractEventLoop) -> None:
        """Runs jobs on a worker, until there are none."""
        with contextlib.suppress(IndexError):
            while True:
                self._jobs.popleft()()
                if self._idle:
                    loop.call_soon_threadsafe(self._rouse)
        self._helpers.discard(name)

    async def all_of(self, requests: list[Request]) -> None:
        """Sends requests with no strand for each. All end at the first that fails."""
        await _AllOf(requests)

    async def each(
        self,
        function: Callable[[T], Coroutine[Any, Any, object]],
        items: Iterable[T],
        most: Callable[[], int],
    ) -> None:
        """Runs a strand for each item, `most` at a time. The first error cancels the rest."""
        rest = iter(items)
        if (first := next(rest, _END)) is _END:
            return
        if (second := next(rest, _END)) is _END:
            await function(first)
        else:
            await _Group(self, function, [second, first], rest, most)


async def send_alone(request: Request) -> Request:
    """Awaits one request from an ordinary task."""

    async def send() -> Request:
        return await request

    try:
        return await Driver().run(send())
    except asyncio.CancelledError:
        request.cancel()  # it may have ended with an open reply
        raise


class _Strand:
    __slots__ = (
        "_awaited",
        "_coroutine",
        "_driver",
        "_group",
        "_is_cancelled",
        "error",
        "has_ended",
        "result",
    )

    def __init__(
        self, driver: Driver, coroutine: Coroutine[Any, Any, Any], group: "_Group | None"
    ) -> None:
        self._driver, self._coroutine, self._group = driver, coroutine, group
        self._awaited: Any = None
        self._is_cancelled = self.has_ended = False
        self.error: BaseException | None = None

    def step(self) -> None:
        """Runs the coroutine until it waits again."""
        previous, self._awaited = self._awaited, None
        try:
            if self._is_cancelled:
                self._is_cancelled = False
                if type(previous) is Request:  # it may have ended with an open reply
                    previous.cancel()
                awaited = self._coroutine.throw(asyncio.CancelledError())
            else:
                awaited = self._coroutine.send(None)
        except StopIteration as end:
            self.result = end.value
            return self._end(None)
        except BaseException as error:
            return self._end(error)
        self._awaited = awaited
        if type(awaited) is Request:
            awaited.submit(self.wake_urgently if awaited.is_urgent else self.wake)
        elif type(awaited) is _Job:
            self._driver.add_job(awaited, self)
        elif type(awaited) in (_Group, _AllOf):
            awaited.start(self)
        elif awaited is None:  # it only gives way
            asyncio.get_running_loop().call_soon(self.wake)
        else:
            awaited._asyncio_future_blocking = False  # noqa: SLF001  # as a task does
            awaited.add_done_callback(self.wake_urgently)

    def wake(self) -> None:
        self._driver.schedule(self.step, False)

    def wake_urgently(self, _: object = None) -> None:
        self._driver.schedule(self.step, True)

    def cancel(self) -> None:
        """Raises `CancelledError` in the coroutine, once what it awaits has stopped."""
        if self.has_ended or self._is_cancelled:
            return
        self._is_cancelled, awaited = True, self._awaited
        if type(awaited) is Request:
            if awaited.is_pending:
                awaited.cancel()
                self.wake_urgently()
        elif awaited is not None:
            awaited.cancel()

    def _end(self, error: BaseException | None) -> None:
        self.has_ended = True
        if self._group:
            self._group.on_end(self, error)
        else:
            self.error = error


class _Job:
    __slots__ = ("_args", "_error", "_function", "_result", "is_long")

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], is_long: bool) -> None:
        self._function, self._args, self.is_long = function, args, is_long
        self._error: BaseException | None = None

    def __await__(self) -> Generator[Self, None, Any]:
        try:
            yield self
            if self._error:
                raise self._error
            return self._result
        finally:
            self._error = None  # its traceback would hold itself

    def run(self) -> None:
        try:
            self._result = self._function(*self._args)
        except BaseException as error:
            self._error = error
        self._args = ()

    def cancel(self) -> None:
        self._function = lambda *_: None  # unless it has begun; its strand waits either way


class _AllOf:
    """Waits until requests have ended, or one has failed for another cause than absence."""

    def __init__(self, requests: list[Request]) -> None:
        self._requests, self._left = requests, len(requests)
        self._parent: _Strand | None = None

    def __await__(self) -> Generator[Self, None, None]:
        yield self

    def start(self, parent: _Strand) -> None:
        self._parent = parent
        for request in self._requests:
            request.submit(functools.partial(self._on_end, request))

    def _on_end(self, request: Request) -> None:
        self._left -= 1
        if not self._left or not isinstance(request.error, NotFoundError | None):
            self.cancel()

    def cancel(self) -> None:
        for request in reversed(self._requests if self._left else ()):
            request.cancel()
        if parent := self._parent:
            self._parent = None
            parent.wake_urgently()


class _Group:
    """The strands of one `each`. Items are taken only as there is room for them."""

    def __init__(
        self,
        driver: Driver,
        function: Callable[[Any], Coroutine[Any, Any, object]],
        taken: list[Any],
        rest: Iterable[Any],
        most: Callable[[], int],
    ) -> None:
        self._driver, self._function, self._most = driver, function, most
        self._taken, self._rest = taken, iter(rest)
        self._strands: dict[_Strand, None] = {}
        self._parent: _Strand | None = None
        self._error: BaseException | None = None
        self._has_more, self._is_spawning = True, False

    def __await__(self) -> Generator[Self, None, None]:
        try:
            yield self
            if self._error:
                raise self._error
        finally:
            self._error = None  # its traceback would hold itself

    def start(self, parent: _Strand) -> None:
        self._parent = parent
        self._go_on()

    def _go_on(self) -> None:
        if self._has_more:
            if not self._is_spawning and len(self._strands) < max(1, self._most()):
                self._is_spawning = True
                self._driver.schedule(self._spawn, True)
        elif not self._strands and (parent := self._parent):
            self._parent = None
            parent.wake_urgently()

    def _spawn(self) -> None:
        try:
            if self._has_more:
                item = self._taken.pop() if self._taken else next(self._rest, _END)
                self._has_more = item is not _END
            if self._has_more:
                strand = _Strand(self._driver, self._function(item), self)
                self._strands[strand] = None
                strand.step()
        except Exception as error:
            self._fail(error)
        self._is_spawning = False
        self._go_on()

    def on_end(self, strand: _Strand, error: BaseException | None) -> None:
        del self._strands[strand]
        if error:
            self._fail(error)
        self._go_on()

    def _fail(self, error: BaseException) -> None:
        if not self._error:
            self._error = error
            self.cancel()

    def cancel(self) -> None:
        self._has_more, self._error = False, self._error or asyncio.CancelledError()
        # The newest first, or each that left would let another be sent in its place.
        for strand in reversed([*self._strands]):
            strand.cancel()
        self._go_on()
