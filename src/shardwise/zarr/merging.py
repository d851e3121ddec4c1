"""Small reads that arrive together become one, which fetches each index and each chunk once."""

import asyncio

from shardwise.concurrency.waiting import wait_out
from shardwise.engine.stored_array import StoredArray
from shardwise.plan.tiling import Position
from shardwise.plan.values import Wanted

LARGEST = 4 << 20  # bytes of a result; a larger read would hold up the others


class _Group:
    """Reads that are made as one. It is cancelled only when all of them have been."""

    def __init__(self) -> None:
        self.wanted, self.missing = Wanted(), set[Position]()
        self.members = self.waiting = 0
        self.task: asyncio.Task[None]

    def leave(self) -> None:
        self.waiting -= 1
        if not self.waiting:
            self.task.cancel()


class Merger:
    """Merges the reads of one array. It runs on the loop that zarr calls from."""

    def __init__(self, stored: StoredArray) -> None:
        self.stored = stored
        self._open: _Group | None = None

    async def read_alone(
        self, wanted: Wanted, missing: set[Position], exactly: bool = False
    ) -> None:
        await self.stored.store.call(self.stored.read(wanted, None, exactly, missing))

    async def read(self, wanted: Wanted) -> set[Position]:
        """Returns objects that do not exist, perhaps with those that other reads have met."""
        if sum(array.nbytes for _, array in wanted) <= LARGEST:
            if (group := self._open) is None or not group.waiting:
                group = self._open = _Group()
                group.task = asyncio.create_task(self._run(group))
            group.wanted += wanted
            group.members += 1
            group.waiting += 1
            await wait_out(group.task, group.leave)
            # If a merged read fails, each member tries alone, since the fault may be another's.
            if group.members == 1 or not group.task.exception():
                group.task.result()
                return group.missing
        await self.read_alone(wanted, missing := set[Position]())
        return missing

    async def _run(self, group: _Group) -> None:
        members = 1
        while members < group.members:  # while reads keep arriving, wait for more
            members = group.members
            await asyncio.sleep(0)
        self._open = None
        await self.read_alone(group.wanted, group.missing)
