"""The next steps of a loop, read in one go, so that taking one costs a copy and no planning."""

from typing import NamedTuple

from shardwise.format.dtypes import Array
from shardwise.source.objects import Moment

MOST_BYTES = 4 << 20  # past it, planning is a small part of a read


class NextSteps(NamedTuple):
    """`values` are those of `picks`, and the store had none newer at the moment `as_of`."""

    axis: int
    picks: list[range]
    values: Array
    as_of: Moment

    def find(self, picks: list[range]) -> Array | None:
        axis, pick, held = self.axis, picks[self.axis], self.picks[self.axis]
        if picks != [*self.picks[:axis], pick, *self.picks[axis + 1 :]]:
            return None
        if not (pick and pick.start in held and pick[-1] in held):
            return None
        inside = slice(pick.start - held.start, None, pick.step)
        before = [slice(None)] * axis
        return self.values[(*before, inside)][(*before, slice(len(pick)))]
