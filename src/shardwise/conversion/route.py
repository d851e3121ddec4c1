"""One array's way from its source to its new form, and the chunks that take it."""

from typing import NamedTuple

from shardwise.concurrency.budget import Budget
from shardwise.conversion.halving import Halving
from shardwise.conversion.partition import Partition
from shardwise.engine.stored_array import StoredArray
from shardwise.format.chunk import Ints


class Route(NamedTuple):
    """From one array to its new form, whose metadata is not stored yet. The two share a budget."""

    path: str
    source: StoredArray
    target: StoredArray
    repack: bool
    """Whether chunks are copied without being decoded."""
    certain: bool
    """Whether the source's chunks were seen in the store, so that a missing one is an error."""
    fills_gaps: bool = False
    """Whether absent chunks are written out, because the new array has another fill value."""
    halving: Halving | None = None
    """Given for a new level, whose source is the level before it."""
    itemsize: int = 0
    """The memory that a value takes, where its type does not tell."""

    def partition(self) -> Partition:
        return Partition(self.source, self.target, self.fills_gaps, self.halving, self.itemsize)

    def within(self, budget: Budget) -> "Route":
        """The same route with another budget. A worker needs this, as budgets are not pickled."""
        old, new = (
            StoredArray(it.store, it.metadata, it.options, budget, it.check)
            for it in (self.source, self.target)
        )
        return self._replace(source=old, target=new)

    @property
    def width(self) -> int:
        """How many requests to have under way at once."""
        return max(self.source.width, self.target.width)


class PlannedArray(NamedTuple):
    route: Route
    chunks: Ints
    """The chunks to read from the source."""

    @property
    def weight(self) -> int:
        """The decoded bytes of those chunks."""
        return self.route.partition().weight(self.chunks)

    @property
    def new_chunks(self) -> Ints:
        return self.route.partition().reached(self.chunks, self.route.target.metadata.chunks)

    @property
    def objects(self) -> Ints:
        return self.route.partition().reached(self.chunks, self.route.target.metadata.object_shape)
