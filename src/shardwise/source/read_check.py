"""When a remote read checks its array's metadata, so that it waits no extra round trip."""

import contextlib
from collections.abc import AsyncIterator

from shardwise.errors import ConflictError, CorruptDataError
from shardwise.source.changes import now
from shardwise.source.check import Check
from shardwise.source.known import KnownIndexes
from shardwise.source.objects import Moment

_EVER = Moment(0, 0.0)


class ReadCheck:
    """For one read of `count` objects.

    Requests for chunks are pinned to their index, so what has to be covered is each object's first
    reply. The question goes out with the last object's first request. If the replies come too late
    for it, another goes out with the requests for chunks. A read that `max_age` lets use the cache
    alone asks nothing.
    """

    def __init__(self, check: Check | None, known: KnownIndexes, count: int) -> None:
        self._check, self._known, self._count = check, known, count
        self._began, self._seen = now(), _EVER
        self._begun = self._answered = 0  # a retry counts again, which only makes it ask earlier
        self._asks_store = self._more_follows = False

    def begins(self, is_trusted: bool) -> None:
        self._asks_store |= not is_trusted
        self._begun += 1
        if self._check and self._asks_store and self._begun >= self._count:
            self._check.ask(self._began, now(), self._check.slack)

    def has_seen(self, seen: Moment, more_follows: bool) -> None:
        self._seen, self._more_follows = max(self._seen, seen), self._more_follows or more_follows
        self._answered += 1
        if not (self._check and self._asks_store and self._answered >= self._count):
            return
        first = self._check.ask(self._began, self._seen, self._check.slack)
        # Other tools leave no grace. Where it costs no time, a much later reply gets a question.
        took = first.answered.time - first.sent.time
        if self._more_follows and self._seen.time - first.answered.time > took:
            self._check.ask(self._seen, self._seen, 0)
            self._began = self._seen

    @contextlib.asynccontextmanager
    async def around(self) -> AsyncIterator[None]:
        if not (check := self._check):
            yield
            return
        began = self._began
        async with check.in_use():
            try:
                yield
            except (CorruptDataError, ConflictError):  # perhaps it is another array's object
                await check.afresh()
                raise
            if self._asks_store:
                await check.confirm(self._began, max(self._began, self._seen), check.slack)
            elif not self._known.is_vouched(self._seen):
                await check.confirm(_EVER, self._seen, check.slack)
            check.check_passed_since(began)
            self._known.vouch(self._seen)
