"""The order in which an epoch visits rows, such that each chunk is needed once.

A *block* is a run of rows that share their chunks. The blocks are shuffled, and cut into a share
for each rank. A share is cut into *windows* that fit in memory, whose rows are shuffled.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwise.format.chunk import Ints
from shardwise.format.metadata import ArrayMetadata

ROW_OVERHEAD = 8  # bytes, for its place in the order
TEXT_BYTES = 256  # a guess at the size of a string, which the metadata does not give
MOST_BLOCKS = 1024  # in a window: enough to mix well, and few enough to be fetched soon
FEWEST_BLOCKS = 16  # in a window, unless a single chunk has more rows than that allows
FEWEST_TO_MIX = 4  # chunks of rows in a window; with fewer, a batch is mostly neighbours
LONGEST_TABLE = 1 << 24  # blocks whose shuffled order is held in memory
TOLERATED = 1.1  # smaller blocks may cost this many times the fewest bytes possible


class Window(NamedTuple):
    runs: list[range]
    """The ranges of the epoch's rows that make up the window, end to end."""
    order: Ints
    """The numbers within the window of the rows to be used, in the order of use."""

    def needed(self) -> Iterator[tuple[range, int]]:
        """The runs that have a row in `order`, and where each begins in the window."""
        places = [0, *itertools.accumulate(map(len, self.runs))]
        used = np.zeros(places[-1], bool)
        used[self.order] = True
        return itertools.compress(zip(self.runs, places), np.logical_or.reduceat(used, places[:-1]))


def row_bytes(array: ArrayMetadata, text_bytes: int = TEXT_BYTES) -> int:
    each = array.dtype.itemsize + text_bytes * array.dtype.hasobject
    return math.prod(array.shape[1:]) * each


class Epoch:
    """The order depends only on the arguments. A `seed` of None leaves the rows in order."""

    def __init__(
        self,
        arrays: Sequence[ArrayMetadata],
        memory: int,
        seed: tuple[int, ...] | None,
        longest_text: int = 0,
        chosen: Ints | None = None,
    ) -> None:
        """`longest_text` is the greatest mean length of strings that a sample has shown.

        The epoch has the `chosen` rows, or else all.
        """
        self._chosen = np.sort(chosen) if seed and chosen is not None else chosen
        self._rows, self._seed = arrays[0].shape[0] if chosen is None else len(chosen), seed
        text_bytes = max(TEXT_BYTES, longest_text)
        self.row_bytes = sum(row_bytes(array, text_bytes) for array in arrays) + ROW_OVERHEAD
        self._fitting = fitting = max(1, memory // self.row_bytes)
        self._deepest = max(arrays, key=row_bytes).chunks[0]
        self._block = _block_rows(arrays, fitting)
        # Other strings may be far longer than those of the sample.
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
        blocks, start_at, row_at = self._shuffled_blocks()
        first = rank * self._rows // world_size
        last = first + self.rows_each(world_size)
        places = range(blocks)
        head = bisect.bisect_right(places, first, key=row_at) - 1
        places = places[head : bisect.bisect_left(places, last, key=row_at)]
        count = -(-len(places) // self._window_blocks)

        def places_of(number: int) -> range:
            return places[len(places) * number // count : len(places) * (number + 1) // count]

        def end_of(number: int) -> int:
            return min(row_at(places_of(number).stop), last)

        def run_at(place: int) -> range:
            start, row = start_at(place), row_at(place)
            return range(start + max(first - row, 0), start + min(row_at(place + 1), last) - row)

        for number in range(bisect.bisect_right(range(count), first + skipped, key=end_of), count):
            runs = sorted(map(run_at, places_of(number)), key=lambda run: run.start)
            order = self._permutation(size := sum(map(len, runs)), 1, rank, number)
            yield Window(runs, order[max(first + skipped - (end_of(number) - size), 0) :])

    def index_of(self, run: range) -> slice | Ints:
        """The arrays' rows that some of the epoch's stand for."""
        place = slice(run.start, run.stop)
        return place if self._chosen is None else self._chosen[place]

    def _shuffled_blocks(self) -> tuple[int, Callable[[int], int], Callable[[int], int]]:
        """The number of blocks; and for a place in their order, its start and the rows before."""
        if self._seed and self._chosen is not None:
            edges = _block_edges(self._chosen, self._block)
            order = self._permutation(len(edges) - 1, 0)
            return len(order), edges[order].item, np.r_[0, np.diff(edges)[order].cumsum()].item
        count = -(-self._rows // self._block)
        lacking, short_at = count * self._block - self._rows, count - 1
        block_at: Callable[[int], int] = int
        if self._seed and count <= LONGEST_TABLE:
            table = self._permutation(count, 0)
            block_at, short_at = table.item, int(table.argmax())
        elif self._seed:  # the last block, which may be short, stays last
            keys = np.random.SeedSequence(self._seed, spawn_key=(0,)).generate_state(4, np.uint64)
            block_at = functools.partial(_scrambled, count - 1, keys.tolist())
        return (
            count,
            lambda place: block_at(place) * self._block,
            lambda place: place * self._block - lacking * (place > short_at),
        )


def _block_edges(rows: Ints, block: int) -> Ints:
    """Where sorted rows pass into another block. Repeated rows make no block longer."""
    starts = np.r_[0, np.flatnonzero(np.diff(rows // block)) + 1]
    stops = np.r_[starts[1:], len(rows)]
    too_long = stops - starts > block
    cuts = [np.arange(a, b, block) for a, b in zip(starts[too_long], stops[too_long])]
    return np.unique(np.concatenate([starts, stops[-1:], *cuts]))


def _scrambled(count: int, keys: list[int], number: int) -> int:
    """A permutation of `range(count)` that needs no table. It leaves larger numbers alone."""
    if number >= count:
        return number
    bits = count.bit_length()
    while True:  # each round permutes the numbers of that many bits
        for key in keys:
            number = (number * (key | 1) + (key >> 1)) % 2**bits
            number ^= number >> (bits + 1) // 2
        if number < count:
            return number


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
