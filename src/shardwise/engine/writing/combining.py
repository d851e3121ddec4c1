"""Writers of one process to one object take turns, and each turn writes for all who wait."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from shardwise.concurrency.waiting import wait_out
from shardwise.errors import CorruptDataError, MetadataError

T = TypeVar("T")


@dataclass(eq=False)
class _Request(Generic[T]):
    kind: Hashable
    item: T
    done: bool = False
    turn: "asyncio.Future[None] | None" = None
    """Set while another writer has the item; done when that turn ends."""


@dataclass
class _Queue(Generic[T]):
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    requests: list[_Request[T]] = field(default_factory=list)


class Combiner(Generic[T]):
    def __init__(self) -> None:
        self._queues: dict[Hashable, _Queue[T]] = {}

    async def submit(
        self, key: Hashable, kind: Hashable, item: T, commit: Callable[[list[T]], Awaitable[None]]
    ) -> None:
        """Hands in an item for a turn.

        Only items of one `kind` share a turn.

        If the writer whose turn it is fails or is cancelled, the next one takes over.
        """
        queue, request = self._queues.setdefault(key, _Queue()), _Request(kind, item)
        queue.requests.append(request)
        try:
            async with queue.lock:
                if not request.done:
                    taken = [r for r in queue.requests if not r.done and r.kind == kind]
                    try:
                        await self._take_turn(taken, commit)
                    except (CorruptDataError, MetadataError):
                        # Another writer's item may be the cause.
                        if len(taken) == 1:
                            raise
                        await self._take_turn([request], commit)
        finally:
            queue.requests.remove(request)
            if not queue.requests:
                del self._queues[key]
            if request.turn:  # cancelled, but the caller's values are still being read
                await wait_out(request.turn)

    @staticmethod
    async def _take_turn(
        taken: list[_Request[T]], commit: Callable[[list[T]], Awaitable[None]]
    ) -> None:
        turn, done = asyncio.get_running_loop().create_future(), False
        for request in taken:
            request.turn = turn
        try:
            await commit([request.item for request in taken])
            done = True
        finally:
            for request in taken:
                request.turn, request.done = None, done
            turn.set_result(None)
