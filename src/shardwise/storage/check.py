"""Checking, beside a call's own requests, that an array is still the one that was opened."""

import asyncio
import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, TypeVar

from shardwise.concurrency import runtime
from shardwise.concurrency.semaphore import Lease, Semaphore
from shardwise.concurrency.waiting import cancel_all, wait_out
from shardwise.errors import TransientError
from shardwise.format import documents
from shardwise.storage.base import SmallFile, Storage
from shardwise.storage.late_writes import give_notice
from shardwise.storage.versions import ALWAYS, NEVER, ObjectState, Timestamp, Versions, now

T = TypeVar("T")

# Seconds for which an answer covers later replies, and between the questions of a write. A writer
# waits far longer, `Tuning.grace`, before it touches the objects of metadata that it has changed.
INTERVAL = 0.2
SLOWEST_ANSWER = 2.0  # seconds
MOST_UNANSWERED = 24  # questions to one store; past that, only long uploads keep up the pace
LONGEST_WAIT = 60  # seconds for which an upload waits on those of other uploads


class _Question:
    task: "asyncio.Task[None]"
    sent = answered = ALWAYS

    def covers(self, began: Timestamp, seen: Timestamp, slack: float) -> bool:
        is_timely = self.sent.tick > seen.tick or seen.time - self.sent.time < slack
        return is_timely and self.answered.tick > began.tick


class _Congestion:
    """How busy this process keeps one endpoint with questions."""

    def __init__(self) -> None:
        self.unanswered, self.for_uploads = set[_Question](), set[_Question]()
        self.queue = Semaphore(1)


class Check(ABC):
    """Reads one small file again, and has `judge` raise if it has changed in a way that matters.

    Without latency that is `at_once`, on any thread. Elsewhere it is a *question*: a request that
    calls on the runtime's loop share while they are `in_use`.
    """

    guards_reads = True

    def __init__(self, store: Storage, name: str) -> None:
        self.store, self.folder, self.is_immediate = store, store.folder, not store.latency
        self._holder, self._name = store, name
        self._file: SmallFile | None = None
        """As it last passed."""
        self._asking, self._users = list[_Question](), 0
        self._passed: _Question | None = None
        self._failure: tuple[Timestamp, Exception] | None = None
        self._write_began = NEVER
        self._changes = dict[asyncio.Task[Any], Callable[[], bool]]()
        self._writes = self._uploads = 0
        self._notice: asyncio.Task[None] | None = None

    @abstractmethod
    def judge(self, data: bytes | None) -> None:
        """Raises unless the call may go on. `data` is None if the file has gone."""

    @property
    def slack(self) -> float:
        """Seconds after sending a question within which a reply is taken to be covered by it."""
        return INTERVAL + 0.8 * self.store.latency  # the quickest round trip

    def recent(self) -> float:
        """Seconds after sending a question within which a change may leave for the store."""
        return self.slack + INTERVAL / 2

    @property
    def unchanged_since(self) -> Timestamp:
        """Since when the file has been the very one that was last read."""
        if self._file:
            return self._file.unchanged_since
        return self._holder.unchanged_since(self._name) or NEVER

    @property
    def data(self) -> bytes | None:
        """The file, as it last passed."""
        return self._file.data if self._file else None

    def at_once(self) -> None:
        runtime.inline(self.look())

    async def _fetch(self) -> SmallFile | None:
        return await self._holder.read_file(self._name, documents.check_size, is_check=True)

    async def look(self) -> None:
        """Reads the file now, sharing no question."""
        if self._file and not await self._holder.has_changed(self._name, self._file):
            return
        file = await self._fetch()
        if not (file and self._file and file.data == self._file.data):
            with self._judging():
                self.judge(file and file.data)
        self._file = file

    @contextlib.contextmanager
    def _judging(self) -> Iterator[None]:
        """An error in the block fails the calls under way, and breaks off their changes."""
        try:
            yield
        except Exception as error:
            self._passed, self._failure = None, (now(), copy.copy(error))
            self.store.note_change()  # the caches may hold another array's objects by now
            may_land = self._writes and any(has_left() for has_left in self._changes.values())
            if may_land and (self._notice is None or self._notice.done()):
                self._notice = asyncio.create_task(give_notice(self.store))
            for change in self._changes:
                change.cancel()
            raise

    async def _answer(self, question: _Question) -> None:
        question.sent = now()
        await self.look()
        question.answered, self._passed = now(), question

    def ask(self, began: Timestamp, seen: Timestamp, slack: float) -> _Question:
        """Starts a question, unless there is one for a call that `began` and has `seen` objects."""
        for question in self._passed, *self._asking:
            if question and question.covers(began, seen, slack) and not question.task.cancelling():
                return question

        def ended(task: "asyncio.Task[None]") -> None:
            self._asking.remove(new)
            congestion.unanswered.discard(new)
            congestion.for_uploads.discard(new)
            if not task.cancelled():
                task.exception()  # seen, so that asyncio does not log it

        congestion = self._congestion()
        self._asking.append(new := _Question())
        new.task = asyncio.create_task(self._answer(new))
        new.task.add_done_callback(ended)
        congestion.unanswered.add(new)
        if self._uploads:
            congestion.for_uploads.add(new)
        return new

    async def confirm(self, began: Timestamp, seen: Timestamp, slack: float) -> None:
        """As `ask`, and waits for the answer."""
        if self.is_immediate:
            return await self.look()
        async with self.in_use():
            if not (task := self.ask(began, seen, slack).task).done():
                await asyncio.wait([task])  # which, if cancelled, leaves it to the other calls
            task.result()

    def check_passed_since(self, began: Timestamp) -> None:
        """Raises if any answer has failed, even if the array has been made again since."""
        if self._failure and self._failure[0].tick > began.tick:
            raise copy.copy(self._failure[1])

    async def afresh(self) -> None:
        """Waits for the answer to a question that is sent from now on."""
        await self.confirm(moment := now(), moment, 0)

    async def within(self, seconds: float) -> None:
        """Waits for the answer to a question that is at most that old, or as old as the slack."""
        await self.confirm(NEVER, now(), max(seconds, self.slack))

    @contextlib.asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """The questions that are left when the last call ends are cancelled."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users and self._asking:
                await cancel_all([question.task for question in self._asking])

    def _congestion(self) -> _Congestion:
        return runtime.current().shared((_Congestion, self.store.backend.endpoint), _Congestion)

    def _has_room(self) -> bool:
        return len(self._congestion().unanswered) < MOST_UNANSWERED

    def _lag(self) -> float:
        """The seconds that the last answer took, or for which a later question has waited."""
        last, time = self._passed, now().time
        waits = [time - it.sent.time for it in self._asking if not last or it.sent > last.sent]
        return max([*waits, last.answered.time - last.sent.time if last else 0.0])

    @contextlib.asynccontextmanager
    async def asking(self, began: Timestamp, interval: float) -> AsyncIterator[None]:
        """Asks every so many seconds while the block runs, or less often if answers are slow."""

        async def keep_asking() -> None:
            while True:
                await asyncio.sleep(interval)
                # Questions take no slot, so at a fixed rate they would bury a slow store. A late
                # answer lets no change leave, but it can still break one off within the grace.
                if (lag := self._lag()) < self.recent() or self._changes:
                    if self._has_room() or (self._changes and self._uploads):
                        lag = min(lag, 3 * interval)
                    self.ask(began, now(), max(interval, lag) / 2)

        async with self.in_use():
            task = asyncio.create_task(keep_asking())
            try:
                yield
            finally:
                await cancel_all([task])

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """Around a write. It asks ahead, so that no change has to wait for an answer."""
        self._write_began = began = now()
        if self.is_immediate:
            await self.look()
            yield
            return
        self._writes += 1
        try:
            async with self.in_use():
                self.ask(began, began, self.slack)
                async with self.asking(began, INTERVAL):
                    yield
                await self.confirm(began, now(), self.recent())
            self.check_passed_since(began)
        finally:
            self._writes -= 1
            if self._notice and self._failure and self._failure[0] > began:
                await wait_out(self._notice)

    async def before_swap(self) -> None:
        """Confirms that an object which was just read is this array's."""
        await self.confirm(self._write_began, now(), self.slack)

    async def before_store(self) -> None:
        """Waits until a change may leave."""
        recent = self.recent()
        # An answer may be stale when it comes. On some links, though, every answer is slow.
        for allowed in (recent, recent, recent, *[recent + SLOWEST_ANSWER] * 8):
            if self._passed and self._passed.covers(self._write_began, now(), allowed):
                return
            await self.confirm(self._write_began, now(), recent)
        raise TransientError(f"{self.store.url}: answers too slowly for a change to be safe")

    @contextlib.asynccontextmanager
    async def uploading(self) -> AsyncIterator[None]:
        """Around a long upload, its memory and its slot. It waits while others ask too much."""
        if is_busy := not self._has_room():
            await self.confirm(self._write_began, now(), self.recent())
            if self._lag() >= self.recent():
                await self._wait_for_other_uploads()
        self._uploads += 1
        try:
            async with self.in_use():
                if is_busy:  # now, so that the next in line counts it
                    self.ask(self._write_began, now(), self.recent())
                yield
        finally:
            self._uploads -= 1

    async def _wait_for_other_uploads(self) -> None:
        congestion, latest = self._congestion(), now().time + LONGEST_WAIT
        async with Lease(congestion.queue, 1):
            while len(congestion.for_uploads) >= MOST_UNANSWERED and now().time < latest:
                await asyncio.sleep(INTERVAL / 4)

    async def watch(
        self, change: Coroutine[Any, Any, T], has_left: Callable[[], bool] = lambda: True
    ) -> T:
        """Runs a change. If an answer fails meanwhile, it hangs up, so no long upload lands."""
        began = now()
        self._changes[task := asyncio.create_task(change)] = has_left
        try:
            await wait_out(task, task.cancel)
        finally:
            del self._changes[task]
        if task.cancelled():
            self.check_passed_since(began)
        return task.result()


class ReadCheck:
    """When one read of `count` objects asks, so that it waits no extra round trip.

    Requests for chunks are pinned to their index, so what has to be covered is each object's first
    reply. The question goes out with the last object's first request. If the replies come too late
    for it, another goes out with the requests for chunks. A read that `max_age` lets use the cache
    alone asks nothing, and one that is made `ahead` asks no more often than the slack requires.
    """

    def __init__(
        self, check: Check | None, versions: Versions, layout: str, count: int, ahead: bool
    ) -> None:
        self._check, self._versions, self._layout, self._count = check, versions, layout, count
        self._asks = check if check and not check.is_immediate else None
        self.began = now()
        self._since, self._seen, self._ahead = NEVER if ahead else self.began, NEVER, ahead
        self._begun = self._answered = 0  # a retry counts again, which only makes it ask earlier
        self._asks_store = self._more_follows = False

    def begins(self, is_trusted: bool) -> None:
        """Notes that an object's turn has come."""
        self._asks_store |= not is_trusted
        self._begun += 1
        if self._asks and self._asks_store and self._begun >= self._count:
            self._asks.ask(self._since, now(), self._asks.slack / 2)  # the rest is for the reply

    def is_put_off(self) -> None:
        """Notes that an object's turn will come again, as it had no reply."""
        self._begun -= 1

    def has_seen(self, seen: Timestamp, more_follows: bool) -> None:
        """Notes an object's first reply."""
        if seen > self._seen:
            self._seen = seen
        self._more_follows |= more_follows
        self._answered += 1
        if not (self._asks and self._asks_store and self._answered >= self._count):
            return
        first = self._asks.ask(self._since, self._seen, self._asks.slack)
        # Other tools leave no grace. Where it costs no time, a much later reply gets a question.
        took = first.answered.time - first.sent.time
        if self._more_follows and not self._ahead and self._seen.time - first.answered.time > took:
            self._asks.ask(self._seen, self._seen, 0)
            self._since = self._seen

    def in_use(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._asks.in_use() if self._asks else _NOT_IN_USE

    async def finish(self) -> None:
        """Raises unless all that was seen is this array's."""
        if not (check := self._asks):
            return await self._check.look() if self._check else None
        vouched = self._versions.place.vouched
        if self._asks_store:
            await check.confirm(self._since, max(self._since, self._seen), check.slack)
        elif self._seen.tick > vouched.get(self._layout, NEVER).tick:
            await check.confirm(NEVER, self._seen, check.slack)
        check.check_passed_since(self.began)
        vouched[self._layout] = max(self._seen, vouched.get(self._layout, NEVER))


_NOT_IN_USE = contextlib.nullcontext()


def is_vouched(check: Check | None, versions: Versions, layout: str, state: ObjectState) -> bool:
    """Whether a check that has passed covered an object, so that it is known to be the array's."""
    if not check:
        return True
    if not state.info and shows_gap(check, state.validated_at):
        return False
    return state.seen_at.tick <= versions.place.vouched.get(layout, NEVER).tick


def shows_gap(check: Check, asked: Timestamp) -> bool:
    """Whether an object that was absent then may have been so because its array was.

    An array can be replaced by one with the same metadata, which passes every check.
    """
    return 0 < asked.tick < check.unchanged_since.tick
