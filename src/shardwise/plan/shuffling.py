"""The order in which an epoch visits rows, such that each chunk is needed once.

A *block* is a run of rows that share their chunks. The blocks are shuffled, and cut into a share
for each rank. A share is cut into *windows* that fit in memory, whose rows are shuffled.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwise.format.chunk import Ints
from shardwise.format.metadata import ArrayMetadata

ROW_OVERHEAD = 8  # bytes, for its place in the order
TEXT_BYTES = 256  # a guess at the size of a string, which the metadata does not give
MOST_BLOCKS = 1024  # in a window: enough to mix well, and few enough to be fetched soon
FEWEST_BLOCKS = 16  # in a window, unless a single chunk has more rows than that allows
FEWEST_TO_MIX = 4  # chunks of rows in a window; with fewer, a batch is mostly neighbours
TOLERATED = 1.1  # smaller blocks may cost this many times the fewest bytes possible


class Window(NamedTuple):
    runs: list[range]
    """The ranges of the arrays' rows that make up the window, end to end."""
    order: Ints
    """The numbers within the window of the rows to be used, in the order of use."""

    def needed(self) -> Iterator[tuple[range, int]]:
        """The runs that have a row in `order`, and where each begins in the window."""
        places = [0, *itertools.accumulate(map(len, self.runs))]
        used = np.zeros(places[-1], bool)
        used[self.order] = True
        return itertools.compress(zip(self.runs, places), np.logical_or.reduceat(used, places[:-1]))


def row_bytes(array: ArrayMetadata) -> int:
    each = array.dtype.itemsize + TEXT_BYTES * array.dtype.hasobject
    return math.prod(array.shape[1:]) * each


class Epoch:
    """The order depends only on the arguments. A `seed` of None leaves the rows in order."""

    def __init__(
        self, arrays: Sequence[ArrayMetadata], memory: int, seed: tuple[int, ...] | None
    ) -> None:
        self._rows, self._seed = arrays[0].shape[0], seed
        self.row_bytes = sum(map(row_bytes, arrays)) + ROW_OVERHEAD
        self._fitting = fitting = max(1, memory // self.row_bytes)
        self._deepest = max(arrays, key=row_bytes).chunks[0]
        self._block = _block_rows(arrays, fitting)
        # Strings may be far longer than the guess, and the order cannot depend on them.
        most = FEWEST_BLOCKS if any(array.dtype.hasobject for array in arrays) else MOST_BLOCKS
        self._window_blocks = min(fitting // self._block, most)

    def memory_to_mix(self) -> int:
        """What a window would need for a fair shuffle, or 0 if it has that."""
        rows = min(self._rows, FEWEST_TO_MIX * self._deepest)
        return rows * self.row_bytes if self._seed and rows > self._fitting else 0

    def _permutation(self, count: int, *purpose: int) -> Ints:
        if self._seed is None:
            return np.arange(count)
        # Unlike `Generator`, `RandomState` is promised to give the same in every NumPy.
        bits = np.random.MT19937(np.random.SeedSequence(self._seed, spawn_key=purpose))
        return np.random.RandomState(bits).permutation(count)

    def rows_each(self, world_size: int) -> int:
        return -(-self._rows // world_size)

    def windows(self, rank: int, world_size: int, skipped: int) -> Iterator[Window]:
        """Where the rows do not divide evenly, neighbouring ranks have one in common."""
        if not self._rows:
            return
        starts, stops = self._share(rank * self._rows // world_size, self.rows_each(world_size))
        count = -(-len(starts) // self._window_blocks)
        for number in range(count):
            mine = slice(len(starts) * number // count, len(starts) * (number + 1) // count)
            if (size := int((stops[mine] - starts[mine]).sum())) > skipped:
                runs = sorted(zip(starts[mine].tolist(), stops[mine].tolist()))
                order = self._permutation(size, 1, rank, number)[skipped:]
                yield Window([*itertools.starmap(range, runs)], order)
            skipped = max(0, skipped - size)

    def _share(self, first: int, count: int) -> tuple[Ints, Ints]:
        """The starts and stops of the runs at that stretch of the shuffled blocks."""
        starts = self._permutation(-(-self._rows // self._block), 0) * self._block
        ends = np.minimum(self._block, self._rows - starts).cumsum()
        head, tail = ends.searchsorted([first, first + count - 1], "right")
        starts = starts[head : tail + 1].copy()
        stops = np.minimum(starts + self._block, self._rows)
        starts[0] = stops[0] - (ends[head] - first)
        stops[-1] -= ends[tail] - (first + count)
        return starts, stops


def _block_rows(arrays: Sequence[ArrayMetadata], fitting: int) -> int:
    """The fewest rows for which an epoch fetches little more than each chunk once."""
    sides = [max(1, min(array.chunks[0], array.shape[0])) for array in arrays]
    weights = [*map(row_bytes, arrays)]
    # The memory cache keeps the chunks of a small array, such as labels, however they are cut.
    cached = [
        weight * arrays[0].shape[0] <= fitting * sum(weights) and weight < max(weights)
        for weight in weights
    ]

    def fetched(block: int) -> float:
        """The bytes fetched for each row, with blocks of that many rows."""
        return sum(
            weight if is_cached else weight * (block + side - math.gcd(block, side)) / block
            for weight, side, is_cached in zip(weights, sides, cached)
        )

    multiples = {side << doubling for side in sides for doubling in range(32)}
    choices = sorted({min(block, fitting) for block in (*multiples, math.lcm(*sides))})
    choices = [it for it in choices if it <= max(*sides, fitting // FEWEST_BLOCKS)]
    least = min(map(fetched, choices))
    return next(block for block in choices if fetched(block) <= TOLERATED * least)
