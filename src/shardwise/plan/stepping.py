"""Where a loop with a steady stride goes next, along the axis that it moves on."""

from typing import NamedTuple

FEWEST_GATHERED = 3  # steps to read at once; fewer would not repay the extra copy


class Stepping(NamedTuple):
    """The current step selects `pick`, on an axis of that `length` with chunks of that `side`."""

    pick: range
    stride: int
    side: int
    length: int

    def chunks_of(self, cells: range) -> range:
        return range(cells.start // self.side, cells[-1] // self.side + 1)

    def furthest(self, *chunks: int) -> int:
        return max(chunks) if self.stride > 0 else min(chunks)

    def first_beyond(self, chunk: int, unit: int) -> tuple[int, range]:
        """How many steps it takes to pass a chunk, and the cells of that step that lie beyond it.

        Given a `unit`, the cells go on to the next multiple of it.
        """
        pick, stride = self.pick, self.stride
        if stride > 0:
            edge = (chunk + 1) * self.side
            steps = -((pick[-1] - edge) // stride)
            start, stop = max(edge, pick.start + steps * stride), pick[-1] + steps * stride + 1
        else:
            edge = chunk * self.side
            steps = -((edge - 1 - pick.start) // -stride)
            start, stop = pick.start + steps * stride, min(edge, pick[-1] + steps * stride + 1)
        if cells := range(max(start, 0), min(stop, self.length)):
            if stride > 0:
                cells = range(cells.start, min(cells.stop + -cells.stop % unit, self.length))
            else:
                cells = range(cells.start - cells.start % unit, cells.stop)
        return steps, cells

    def stretch(self, most: int) -> range | None:
        """This step and those that follow in the same chunks, `most` cells at most."""
        pick, side = self.pick, self.side
        if self.stride > 0:
            end = min((pick[-1] // side + 1) * side, self.length, pick.start + most)
            cells = range(pick.start, end)
        else:
            cells = range(max(pick.start // side * side, pick[-1] + 1 - most), pick[-1] + 1)
        spare = len(cells) - (pick[-1] + 1 - pick.start)
        return cells if spare >= (FEWEST_GATHERED - 1) * abs(self.stride) else None
