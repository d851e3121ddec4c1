"""Sets of places in a grid, as arrays with a row for each and a column for each axis."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwise.conversion.options import Shape
from shardwise.format.chunk import Ints


class Box(NamedTuple):
    start: Shape
    stop: Shape

    def part(self, position: Ints, shape: Shape) -> "Box":
        """One of the parts of that shape into which the box is cut."""
        start = tuple(a + p * n for a, p, n in zip(self.start, position.tolist(), shape))
        return Box(start, tuple(min(a + n, b) for a, n, b in zip(start, shape, self.stop)))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))


def whole(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def counts(shape: Shape, piece: Shape) -> Shape:
    """How many pieces cover each axis."""
    return tuple(-(-length // side) for length, side in zip(shape, piece))


def times(grid: Shape, piece: Shape) -> Shape:
    return tuple(n * side for n, side in zip(grid, piece))


def overlapping(pieces: Ints, piece: Shape, box: Box, part: Shape) -> tuple[Ints, Ints]:
    """Each meeting of a piece with a part of the box: the piece's row, and the part's position."""
    rows, found = np.arange(len(pieces)), pieces.astype(np.int64)
    for axis, (side, start, stop, step) in enumerate(zip(piece, box.start, box.stop, part)):
        edges = found[:, axis] * side
        last = (np.minimum(edges + side, stop) - 1 - start) // step
        found[:, axis] = (np.maximum(edges, start) - start) // step
        if ((repeats := last - found[:, axis] + 1) > 1).any():
            rows, found = rows.repeat(repeats), found.repeat(repeats, axis=0)
            found[:, axis] += np.arange(len(rows)) - (repeats.cumsum() - repeats).repeat(repeats)
    return rows, found


def grouped(positions: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Each distinct position, in order, with the rows that hold it."""
    order, firsts = _sorted(positions)
    for first, end in zip(firsts, np.append(firsts[1:], len(order))):
        yield positions[order[first]], order[first:end]


def distinct(positions: Ints) -> Ints:
    order, firsts = _sorted(positions)
    return positions[order[firsts]]


def _sorted(positions: Ints) -> tuple[Ints, Ints]:
    order = np.lexsort(positions.T[::-1]) if positions.size else np.arange(len(positions))
    ordered, new = positions[order], np.ones(len(order), bool)
    new[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)
    return order, np.flatnonzero(new)
