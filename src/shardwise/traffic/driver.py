"""The driver of one call: it runs the call's coroutines, however many, in the caller's own task.

Each shard and each range is a *strand*: a plain coroutine that the driver steps. A strand may await
a `Request`, `Driver.each` or any future, but nothing that asks for the current task. Replies that
lead to more requests are handled first, and the loop gets its turn every `SLICE` seconds.
"""

import asyncio
import collections
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, Self, TypeVar

from shardwise.concurrency import runtime
from shardwise.traffic.request import Request

T = TypeVar("T")

SLICE = 0.001  # seconds; a longer one would keep replies, and the requests behind them, waiting
_END: Any = object()


class Driver:
    def __init__(self) -> None:
        self.urgent = collections.deque[Callable[[], None]]()
        self.ready = collections.deque[Callable[[], None]]()
        self._idle: asyncio.Future[None] | None = None

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine as the first strand. If cancelled, it returns once all have ended."""
        clock, urgent, ready = runtime.current().clock.monotonic, self.urgent, self.ready
        root, cancellation = _Strand(self, coroutine, None), None
        root.step()
        while not root.has_ended:
            try:
                if urgent or ready:
                    await asyncio.sleep(0)
                else:
                    self._idle = asyncio.get_running_loop().create_future()
                    await self._idle
            except asyncio.CancelledError as error:
                cancellation = error
                root.cancel()
            deadline = clock() + SLICE
            while (queue := urgent or ready) and clock() < deadline:
                queue.popleft()()
        try:
            if failure := cancellation or root.error:
                raise failure
            return root.result  # type: ignore[no-any-return]
        finally:
            root.error = cancellation = failure = None  # a traceback would hold itself

    def schedule(self, step: Callable[[], None], is_urgent: bool) -> None:
        (self.urgent if is_urgent else self.ready).append(step)
        if idle := self._idle:
            self._idle = None
            if not idle.cancelled():
                idle.set_result(None)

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
        elif type(awaited) is _Group:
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
