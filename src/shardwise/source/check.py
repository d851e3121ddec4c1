"""Checking, beside a call's own requests, that an array is still the one that was opened."""

import asyncio
import contextlib
import copy
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from shardwise.concurrency import runtime
from shardwise.concurrency.waiting import cancel_all
from shardwise.errors import TransientError
from shardwise.format import documents
from shardwise.source.changes import note_change, now
from shardwise.source.objects import Moment
from shardwise.traffic.folder import StoreFolder

# Seconds that a writer lets pass between changing remote metadata and touching the objects that
# it described. An object that was seen within this time of a check is therefore the old array's.
GRACE = 0.4
SLOWEST_ANSWER = 2.0  # seconds
LARGEST_FETCHED = 64 << 10  # bytes; of a larger file, only the version is asked for


class _Question:
    task: "asyncio.Task[None]"
    sent = Moment(2**62, math.inf)
    answered = Moment(2**62, math.inf)

    def covers(self, began: Moment, seen: Moment, slack: float) -> bool:
        is_timely = self.sent.tick > seen.tick or seen.time - self.sent.time < slack
        return is_timely and self.answered.tick > began.tick


class Check(ABC):
    """Reads one small file again, and has `judge` raise if it has changed in a way that matters.

    On disk and in memory that is `at_once`, on any thread. Elsewhere it is a request, which calls
    on the runtime's loop share while they are `in_use`.
    """

    guards_reads = True

    def __init__(self, store: StoreFolder, name: str) -> None:
        self.store, self._key, self._blocking = store, store.folder + name, store.features.blocking
        self.folder = store.folder
        self.version: str | None = None
        """Of the file that last passed."""
        self._data: bytes | None = None
        self._asking, self._users = list[_Question](), 0
        self._passed: _Question | None = None
        self._failure: tuple[Moment, Exception] | None = None
        self._write_began = Moment(0, 0.0)

    @abstractmethod
    def judge(self, data: bytes | None) -> None:
        """Raises unless the call may go on. `data` is None if the file has gone."""

    @property
    def slack(self) -> float:
        """Seconds after sending a question within which a reply is taken to be covered by it."""
        return GRACE / 2 + 0.8 * self.store.channel.endpoint.link.latency  # the quickest round trip

    def recent(self) -> float:
        """Seconds after sending a question within which a change may leave for the store."""
        return self.slack + GRACE / 4  # the rest is for its way there

    def at_once(self) -> None:
        assert self._blocking
        if self.version is None or self._blocking.version(self._key) != self.version:
            runtime.inline(self._read())

    async def _fetch(self) -> tuple[bytes, str | None] | None:
        # It takes no slot, since the requests that wait for it may hold them all.
        return await self.store.channel.fetch_file(self._key, documents.check_size, slots=0)

    async def _read(self) -> None:
        data, version = await self._fetch() or (None, None)
        if data is None or data != self._data:
            try:
                self.judge(data)
            except Exception as error:
                self._passed, self._failure = None, (now(), copy.copy(error))
                note_change(self.store)  # the caches may hold another array's objects by now
                raise
        self._data, self.version = data, version

    async def _answer(self, question: _Question) -> None:
        question.sent = now()
        is_large = self.version is not None and len(self._data or b"") > LARGEST_FETCHED
        if not is_large or await self.store.channel.version_now(self._key) != self.version:
            await self._read()
        question.answered, self._passed = now(), question

    def ask(self, began: Moment, seen: Moment, slack: float) -> _Question:
        """Starts a question, unless there is one for a call that `began` and has `seen` objects."""
        for question in self._passed, *self._asking:
            if question and question.covers(began, seen, slack) and not question.task.cancelling():
                return question

        def ended(task: "asyncio.Task[None]") -> None:
            self._asking.remove(new)
            if not task.cancelled():
                task.exception()  # seen, so that asyncio does not log it

        self._asking.append(new := _Question())
        new.task = asyncio.create_task(self._answer(new))
        new.task.add_done_callback(ended)
        return new

    async def confirm(self, began: Moment, seen: Moment, slack: float) -> None:
        """As `ask`, and waits for the answer."""
        if self._blocking:
            return self.at_once()
        async with self.in_use():
            if not (task := self.ask(began, seen, slack).task).done():
                await asyncio.wait([task])  # which, if cancelled, leaves it to the other calls
            task.result()

    def check_passed_since(self, began: Moment) -> None:
        """Raises if any answer has failed, even if the array has been made again since."""
        if self._failure and self._failure[0].tick > began.tick:
            raise copy.copy(self._failure[1])

    async def afresh(self) -> None:
        """Waits for the answer to a question that is sent from now on."""
        await self.confirm(moment := now(), moment, 0)

    async def within(self, seconds: float) -> None:
        """Waits for the answer to a question that is at most that old, or as old as the grace."""
        await self.confirm(Moment(0, 0.0), now(), max(seconds, self.slack))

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

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """Around a write. It asks ahead, so that no change has to wait for an answer."""

        async def keep_asking() -> None:
            while True:
                await asyncio.sleep(GRACE / 2)
                self.ask(began, now(), GRACE / 4)

        self._write_began = began = now()
        if self._blocking:
            self.at_once()
            yield
            return
        async with self.in_use():
            self.ask(began, began, self.slack)
            asking = asyncio.create_task(keep_asking())
            try:
                yield
            finally:
                await cancel_all([asking])
            await self.before_store()

    async def before_swap(self) -> None:
        """An object has been read, and is about to be changed on condition of its version."""
        await self.confirm(self._write_began, now(), self.slack)

    async def before_store(self) -> None:
        """A change is about to leave."""
        recent = self.recent()
        # An answer may be stale when it comes. On some links, though, every answer is slow.
        for allowed in (recent, recent, recent, *[recent + SLOWEST_ANSWER] * 8):
            if self._passed and self._passed.covers(self._write_began, now(), allowed):
                return
            await self.confirm(self._write_began, now(), recent)
        raise TransientError(f"{self.store.url}: answers too slowly for a change to be safe")
