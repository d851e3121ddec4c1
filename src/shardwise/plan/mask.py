"""A boolean index kept as a mask, since coordinates would take 8 bytes a cell on each axis."""

from collections.abc import Sequence

import numpy as np

from shardwise.format.chunk import Ints
from shardwise.format.dtypes import Array

_ONE = np.uint64(1)


class Mask:
    """Its length is the number of true cells. A true cell's *rank* is its place in the result."""

    def __init__(self, values: Array) -> None:
        self.values = values.copy()  # the caller may change its own before the read is made
        # With a running count for each 64 cells, any rank takes one count of bits.
        self._words = np.zeros(values.size // 64 + 1, "<u8")
        bits = np.packbits(self.values, bitorder="little")
        self._words.view(np.uint8)[: len(bits)] = bits
        self._before = np.zeros(len(self._words) + 1, np.int64)
        np.cumsum(np.bitwise_count(self._words), dtype=np.int64, out=self._before[1:])
        self.nbytes = self.values.nbytes + self._words.nbytes + self._before.nbytes

    def __len__(self) -> int:
        return int(self._before[-1])

    def ranks(self, box: Sequence[slice]) -> Ints | slice:
        """The ranks of the true cells in a box, in C order."""
        *leading, last = box
        rows = np.array([[last.start], [last.stop]])  # where each row of the box starts and stops
        for side, stride in zip(leading, self.values.strides):
            steps = np.arange(side.start * stride, side.stop * stride, stride)
            rows = np.add.outer(rows, steps).reshape(2, -1)
        word, bit = rows >> 6, (rows & 63).view(np.uint64)
        starts, stops = self._before[word] + np.bitwise_count(
            self._words[word] & ((_ONE << bit) - _ONE)
        )
        counts = stops - starts
        ends = counts.cumsum()
        if stops[-1] - starts[0] == ends[-1]:
            return slice(starts[0], stops[-1])
        ranks: Ints = (stops - ends).repeat(counts)
        ranks += np.arange(len(ranks))
        return ranks


def reduce_boxes(function: np.ufunc, values: Array, sides: Sequence[int]) -> Array:
    """Reduce the values in each box of a grid to one."""
    for axis, side in reversed([*enumerate(sides)]):
        if side > 1:
            values = function.reduceat(values, np.arange(0, values.shape[axis], side), axis)
    return values
