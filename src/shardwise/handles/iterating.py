"""The reads of `iter_many`: as many under way as the memory budget allows."""

import collections
import math
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Use
from shardwise.concurrency.semaphore import Lease
from shardwise.plan.selection import Selection
from shardwise.plan.strings import mean_length

# Selections that are read ahead: a few at first, so that the first result comes early, and then
# enough to fill a link.
FIRST_AHEAD, MOST_AHEAD = 8, 256
GROUPS = 8  # reads under way at once, each of several selections that are planned together
PLANNED = 4  # what a list or mask takes once it is planned, as a multiple of its own size
SAMPLED = 64  # strings of a result, to learn how long they are

Read = Callable[[list[Selection]], Coroutine[Any, Any, list[Any]]]


class _Group(NamedTuple):
    job: runtime.Job[list[Any]]
    leases: list[Lease | None]
    """One for each result."""


def read_in_order(
    selections: Iterable[Selection], read: Read, budget: Budget, dtype: np.dtype[Any]
) -> Generator[runtime.Job[list[Any]], None, None]:
    """Reads under way, in order. Without memory to spare, they are made one at a time."""
    owner, groups = runtime.current(), collections.deque[_Group]()
    pending, allowed = _Pending(iter(selections), budget, dtype.itemsize), FIRST_AHEAD

    async def read_group(group: list[Selection]) -> list[Any]:
        results = await read(group)
        if dtype.hasobject:
            pending.itemsize = dtype.itemsize + max(map(_sampled_length, results))
        return results

    try:
        while True:
            while len(groups) < GROUPS:
                leased = sum(lease.held for it in groups for lease in it.leases if lease)
                group, leases = pending.take(allowed // GROUPS, leased, idle=not groups)
                if not group:
                    break
                groups.append(_Group(runtime.Job(read_group(group), owner.loop), leases))
                groups[-1].job.start()
            if not groups:
                return pending.raise_failure()
            yield groups[0].job
            owner.check_not_forked("this iterator")
            groups.popleft()  # only now, so that it is cancelled if its consumer is
            allowed = min(2 * allowed, MOST_AHEAD)
    finally:
        for job, _ in groups:
            job.cancel()


def _sampled_length(strings: Any) -> int:
    flat = np.ravel(strings)
    return mean_length(flat[:: len(flat) // SAMPLED + 1])


class _Pending:
    """The selections whose reads have not begun."""

    def __init__(self, selections: Iterator[Selection], budget: Budget, itemsize: int) -> None:
        self._selections, self._budget, self.itemsize = selections, budget, itemsize
        self._next: Selection | None = None
        self._failure: Exception | None = None

    def take(
        self, most: int, leased: int, idle: bool
    ) -> tuple[list[Selection], list[Lease | None]]:
        """As many as there is memory for. With no read under way (`idle`), at least one."""
        group, leases, size = list[Selection](), list[Lease | None](), 0
        room = self._budget.limits.kept
        while len(group) < most and (selection := self._peek()) is not None:
            more = math.prod(selection.shape) * self.itemsize + PLANNED * selection.nbytes
            fits = leased + size + more <= room and not (group and size + more > room / GROUPS)
            lease = self._budget.lease_if_free(Use.KEEP, more) if fits else None
            if lease is None and (group or not idle):
                break
            group.append(selection)
            leases.append(lease)
            self._next, size = None, size + more
        return group, leases

    def _peek(self) -> Selection | None:
        if self._next is None and self._failure is None:
            try:
                self._next = next(self._selections, None)
            except Exception as error:  # a bad selection is reported in its turn
                self._failure = error
        return self._next

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure
