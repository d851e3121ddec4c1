"""Reading ahead of a consumer."""

import collections
import math
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from typing import Any

from shardwise import runtime
from shardwise.plan.selection import Selection

GROUPS_AHEAD = 8
GROUP_SIZE = 32  # selections that are planned together

Read = Callable[[list[Selection]], Coroutine[Any, Any, list[Any]]]


def prefetch(
    selections: Iterable[Selection], read: Read, most_values: int
) -> Generator[runtime.Job[list[Any]], None, None]:
    """Reads under way, in order. Their results hold at most `most_values`, or one selection's."""
    ahead: collections.deque[tuple[runtime.Job[list[Any]], int]] = collections.deque()
    groups, failure = _groups(selections, most_values // GROUPS_AHEAD), None
    try:
        while True:
            try:
                group, size = next(groups)
            except Exception as error:  # a bad selection is reported in its turn
                failure = None if isinstance(error, StopIteration) else error
                break
            while ahead and (
                len(ahead) >= GROUPS_AHEAD or size + sum(n for _, n in ahead) > most_values
            ):
                yield ahead[0][0]
                ahead.popleft()  # only now, so that it is cancelled if its consumer is
            ahead.append((runtime.Job(read(group), runtime.current().loop), size))
            ahead[-1][0].start()
        while ahead:
            yield ahead[0][0]
            ahead.popleft()
        if failure:
            raise failure
    finally:
        for job, _ in ahead:
            job.cancel()


def _groups(selections: Iterable[Selection], most: int) -> Iterator[tuple[list[Selection], int]]:
    group: list[Selection] = []
    size = 0
    try:
        for selection in selections:
            values = math.prod(selection.shape)
            if group and (size + values > most or len(group) >= GROUP_SIZE):
                yield group, size
                group, size = [], 0
            group.append(selection)
            size += values
    except Exception:
        yield group, size
        raise
    yield group, size
