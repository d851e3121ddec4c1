"""Sets of places in a grid, as arrays with a row for each and a column for each axis."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardwise.format.chunk import Ints
from shardwise.format.layout import Shape
from shardwise.format.rectilinear import Edges
from shardwise.plan.axes import group

Sides = tuple[int | Edges, ...]


class Box(NamedTuple):
    start: Shape
    stop: Shape

    def part(self, position: Ints, shape: Shape) -> "Box":
        """One of the parts of that shape into which the box is cut."""
        start = tuple(a + p * n for a, p, n in zip(self.start, position.tolist(), shape))
        return Box(start, tuple(min(a + n, b) for a, n, b in zip(start, shape, self.stop)))

    def halves(self, axis: int) -> tuple["Box", "Box"]:
        def cut(corner: Shape) -> Shape:
            return (*corner[:axis], (self.start[axis] + self.stop[axis]) // 2, *corner[axis + 1 :])

        return Box(self.start, cut(self.stop)), Box(cut(self.start), self.stop)

    def around(self, positions: Ints, piece: Shape) -> "Box":
        """The bounding box of these pieces of an array, clipped to this box."""
        start, stop = positions.min(axis=0) * piece, (positions.max(axis=0) + 1) * piece
        return Box(
            tuple(map(max, self.start, start.tolist())), tuple(map(min, self.stop, stop.tolist()))
        )

    def covered_by(self, positions: Ints, piece: Shape) -> list["Box"]:
        """The part of this box that the pieces cover: one box, or one for each run of them."""
        if not len(positions):
            return []
        if len(positions) == math.prod((np.ptp(positions, axis=0) + 1).tolist()):
            return [self.around(positions, piece)]
        positions = distinct(positions)
        steps = np.diff(positions, axis=0)
        breaks = np.flatnonzero(steps[:, :-1].any(axis=1) | (steps[:, -1] != 1))
        starts = np.maximum(positions[np.r_[0, breaks + 1]] * piece, self.start)
        stops = np.minimum((positions[np.r_[breaks, -1]] + 1) * piece, self.stop)
        sides = np.stack([starts, stops], axis=1)[(starts < stops).all(axis=1)]
        return [Box(tuple(start), tuple(stop)) for start, stop in sides.tolist()]

    @property
    def shape(self) -> Shape:
        return tuple(map(operator.sub, self.stop, self.start))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def slices_in(self, outer: "Box") -> tuple[Any, ...]:
        """Slices relative to `outer`. The ellipsis makes them give a view even with no axes."""
        return *(slice(a - at, b - at) for a, b, at in zip(self.start, self.stop, outer.start)), ...


def whole(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def bounding(boxes: list[Box]) -> Box:
    starts, stops = zip(*boxes)
    return Box(tuple(map(min, zip(*starts))), tuple(map(max, zip(*stops))))


def counts(shape: Shape, piece: Shape) -> Shape:
    """How many pieces cover each axis."""
    return tuple(-(-length // side) for length, side in zip(shape, piece))


def times(grid: Shape, piece: Shape) -> Shape:
    return tuple(n * side for n, side in zip(grid, piece))


def overlapping(pieces: Ints, piece: Sides, box: Box, part: Shape) -> tuple[Ints, Ints]:
    """For each overlap of a piece with a part of the box: the piece's row, the part's position."""
    rows = np.arange(len(pieces))
    found = pieces.astype(np.int64)
    for axis, (side, start, stop, step) in enumerate(zip(piece, box.start, box.stop, part)):
        at = found[:, axis]
        edges, side = side.span(at) if isinstance(side, Edges) else (at * side, side)
        last = (np.minimum(edges + side, stop) - 1 - start) // step
        found[:, axis] = (np.maximum(edges, start) - start) // step
        repeats = last - found[:, axis] + 1
        if (repeats > 1).any():
            rows, found = rows.repeat(repeats), found.repeat(repeats, axis=0)
            found[:, axis] += np.arange(len(rows)) - (repeats.cumsum() - repeats).repeat(repeats)
    return rows, found


def grouped(positions: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Each distinct position, in order, with the rows that hold it."""
    order, edges = _sorted(positions)
    for first, end in itertools.pairwise(edges):
        yield positions[order[first]], order[first:end]


def distinct(positions: Ints) -> Ints:
    order, edges = _sorted(positions)
    return positions[order[edges[:-1]]]


def numbered(positions: Ints) -> Ints:
    """Numbers the rows, so that equal positions get equal numbers."""
    order, edges = _sorted(positions)
    numbers = np.empty(len(positions), np.int64)
    numbers[order] = np.arange(len(edges) - 1).repeat(np.diff(edges))
    return numbers


def among(positions: Ints, others: Ints) -> Any:
    """Whether each position is one of the others."""
    numbers = numbered(np.concatenate([positions, others]).astype(np.int64))
    return np.isin(numbers[: len(positions)], numbers[len(positions) :])


def with_any(box: Box, is_set: Any, piece: Shape) -> Ints:
    """The pieces of an array that hold a true value of a box."""
    for axis, (start, stop, side) in enumerate(zip(*box, piece)):
        edges = np.arange(start // side * side, stop, side).clip(start) - start
        is_set = np.logical_or.reduceat(is_set, edges, axis)
    found: Ints = np.argwhere(is_set) + np.array(box.start, np.int64) // np.array(piece, np.int64)
    return found


def _sorted(positions: Ints) -> tuple[Ints, Ints]:
    return group([*positions.T] or [np.zeros(len(positions))])  # no axes: all are equal
