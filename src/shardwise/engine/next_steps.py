"""The next steps of a loop, read in one go, so that taking one costs a copy and no planning."""

from typing import NamedTuple

from shardwise.format.dtypes import Array
from shardwise.source.objects import Moment

MOST_BYTES = 4 << 20  # past it, planning is a small part of a read
FEWEST_STEPS = 3  # fewer would not repay the second copy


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


def stretch(pick: range, stride: int, side: int, length: int, most: int) -> range | None:
    """Along the axis: this step and those that follow in the same chunks, `most` cells at most."""
    if stride > 0:
        end = min((pick[-1] // side + 1) * side, length, pick.start + most)
        cells = range(pick.start, end)
    else:
        cells = range(max(pick.start // side * side, pick[-1] + 1 - most), pick[-1] + 1)
    spare = len(cells) - (pick[-1] + 1 - pick.start)
    return cells if spare >= (FEWEST_STEPS - 1) * abs(stride) else None
