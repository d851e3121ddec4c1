"""Small reads that arrive together become one, which fetches each index and each chunk once."""

from shardwise.concurrency.coalescing import Coalescer
from shardwise.engine.stored_array import StoredArray
from shardwise.plan.tiling import Position
from shardwise.plan.values import Wanted

LARGEST = 4 << 20  # bytes of a result; a larger read would hold up the others


class Merger:
    """Merges the reads of one array. It runs on the loop that zarr calls from."""

    def __init__(self, stored: StoredArray) -> None:
        self.stored, self._reads = stored, Coalescer[set[Position] | None]()

    async def read_alone(self, wanted: Wanted) -> set[Position]:
        """Returns the objects that do not exist."""
        missing = set[Position]()
        await self.stored.store.call(self.stored.read(wanted, missing=missing))
        return missing

    async def read(self, wanted: Wanted) -> set[Position]:
        """As `read_alone`, perhaps with the objects that other reads have missed."""
        if sum(array.nbytes for _, array in wanted) <= LARGEST:
            missing = await self._reads.gather(None, wanted, self._read_all, shield=True)
            if missing is not None:
                return missing
        return await self.read_alone(wanted)

    async def _read_all(self, members: list[Wanted]) -> set[Position] | None:
        """None if it failed for several. Each then tries alone, as the fault may be another's."""
        try:
            return await self.read_alone([pair for wanted in members for pair in wanted])
        except Exception:
            if len(members) == 1:
                raise
            return None
