"""Cutting the picks of one axis, or the points of several, along the grid of chunks and tiles."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from shardwise.format.chunk import Ints
from shardwise.plan.blocks import IN_BOUNDS, SOME, WHOLE, as_slice
from shardwise.plan.mask import Mask, reduce_boxes

Segment: TypeAlias = tuple[int, Any, int, Any, Any, int]
"""Consecutive chunks on one axis that are cut alike, which make one side of a `Block`.

Its fields are the tile, what each chunk adds to its cell number, the number of chunks, and the
block's `within`, `target` and `cover` on this axis. It is a plain tuple, as a named one is slow.
"""


Cut: TypeAlias = tuple[int, Iterator[list[tuple[Segment, ...]]]]
"""The number of tiles along some axes, and for each its chunks, with a segment for each axis."""


class Axis:
    """One axis, along which a tile has `objects` objects, each of `per_object` chunks of `size`."""

    def __init__(
        self, length: int, size: int, per_object: int, objects: int, strides: tuple[int, int]
    ) -> None:
        """`strides` are the steps in a cell's number from chunk to chunk, and object to object."""
        self.length, self.size, self.per_tile = length, size, per_object * objects
        self._per_object, (self._stride, self._object_stride) = per_object, strides

    def _term(self, chunk: Any) -> Any:
        """What a chunk's place in its tile adds to the number of its cell."""
        if self.per_tile == self._per_object:
            return chunk * self._stride
        owner, chunk = divmod(chunk, self._per_object)
        return owner * self._object_stride + chunk * self._stride

    def room(self, chunk: int) -> int:
        """How much of a chunk lies within the array."""
        return min(self.size, self.length - chunk * self.size)

    def segment(self, chunk: int, within: Any, target: Any, cover: int) -> Segment:
        tile, chunk = divmod(chunk, self.per_tile)
        return tile, self._term(chunk), 1, within, target, cover

    def cut_range(self, pick: range, merge: bool = True) -> list[Segment]:
        """The segments of a range, in rising order. Without `merge`, each is one chunk."""
        if backwards := pick.step < 0:
            pick = pick[::-1]
        size, at, step, total, done = self.size, pick.start, pick.step, len(pick), 0
        segments = []
        while left := total - done:
            chunk, offset = at // size, at % size
            tile, inner = chunk // self.per_tile, chunk % self.per_tile
            each, count = (size - offset - 1) // step + 1, 1
            if each >= left:
                each = left
            elif merge and each * step == size:  # the next chunks are cut like this one
                count = min(left // each, self.per_tile - inner)
            term = self._term(inner if count == 1 else np.arange(inner, inner + count))
            within = slice(offset, offset + (each - 1) * step + 1, step)
            taken = each * count
            if backwards:
                target = slice(left - 1, left - 1 - taken if taken < left else None, -1)
            else:
                target = slice(done, done + taken)
            cover = WHOLE if each == size else IN_BOUNDS if each == self.room(chunk) else SOME
            segments.append((tile, term, count, within, target, cover))
            at, done = at + taken * step, done + taken
        return segments


def by_tile(segments: list[Segment]) -> list[list[Segment]]:
    if segments[0][0] == segments[-1][0]:
        return [segments]
    return [[*found] for _, found in itertools.groupby(segments, lambda segment: segment[0])]


def cut_mask(axes: list[Axis], mask: Mask) -> Cut:
    """Find the chunks in which a mask selects anything, as segments for `MaskedBlock`."""
    sizes = [axis.size for axis in axes]
    tile_shape = [min(axis.size * axis.per_tile, axis.length) for axis in axes]
    touched = reduce_boxes(np.logical_or, mask.values, tile_shape)

    def cut_tile(tile: Ints) -> list[tuple[Segment, ...]]:
        values = mask.values[tuple(slice(t * n, t * n + n) for t, n in zip(tile, tile_shape))]
        some = reduce_boxes(np.logical_or, values, sizes)
        full = reduce_boxes(np.logical_and, values, sizes)[some].tolist()
        rows = [
            [_mask_segments(axis, int(t) * axis.per_tile + at) for at in range(count)]
            for axis, t, count in zip(axes, tile, some.shape)
        ]
        return [
            tuple(row[at][whole] for row, at in zip(rows, chunk))
            for chunk, whole in zip(np.argwhere(some).tolist(), full)
        ]

    return int(np.count_nonzero(touched)), map(cut_tile, np.argwhere(touched))


def _mask_segments(axis: Axis, chunk: int) -> list[Segment]:
    """Two segments for a chunk: one for when it is partly selected, and one for when wholly."""
    start, room = chunk * axis.size, axis.room(chunk)
    within, place = slice(0, room), slice(start, start + room)
    return [axis.segment(chunk, within, place, cover) for cover in (SOME, IN_BOUNDS)]


def cut_points(
    axes: list[Axis], picks: list[Ints], shape: list[int], fold: tuple[int, ...] | None
) -> Cut:
    """Group points by tile and chunk.

    Their index arrays are reshaped to `shape`, to broadcast with the lists of other axes. `fold` is
    the shape of the points in the result, if they take up several of its axes.
    """
    order, edges = group([_narrow(p // a.size, a.length // a.size) for a, p in zip(axes, picks)])
    offsets = [_narrow(pick % axis.size, axis.size)[order] for axis, pick in zip(axes, picks)]
    chunks = np.array([pick[order[edges[:-1]]] // axis.size for axis, pick in zip(axes, picks)])
    by_place, tile_edges = group([row // axis.per_tile for axis, row in zip(axes, chunks)])

    def cut_chunk(chunk: list[int], start: int, stop: int) -> tuple[Segment, ...]:
        points, within = order[start:stop], [offset[start:stop] for offset in offsets]
        cover = _cover(within, [*map(Axis.room, axes, chunk)])
        if len(axes) == 1 and not fold:
            slices = as_slice(within[0]), as_slice(points)
            if type(slices[0]) is type(slices[1]) is slice:
                cover = WHOLE if len(points) == axes[0].size else cover
                return (axes[0].segment(chunk[0], *slices, cover),)
        if len(shape) > 1:
            points, within = points.reshape(shape), [offset.reshape(shape) for offset in within]
        targets = [np.unravel_index(points, fold) if fold else points, *[0] * (len(axes) - 1)]
        return tuple(map(Axis.segment, axes, chunk, within, targets, itertools.repeat(cover)))

    def cut_tile(first: int, last: int) -> list[tuple[Segment, ...]]:
        some = by_place[first:last]
        starts, stops = edges[some].tolist(), edges[some + 1].tolist()
        return [*map(cut_chunk, chunks[:, some].T.tolist(), starts, stops)]

    return len(tile_edges) - 1, map(cut_tile, tile_edges, tile_edges[1:])


def group(keys: list[Any]) -> tuple[Ints, Ints]:
    """The order that sorts by the keys, and the edges of the runs in which all keys are equal."""
    order = np.lexsort(keys[::-1])  # stable, so that of two writes to one cell the later wins
    is_edge = np.zeros(len(order) + 1, bool)
    is_edge[0] = is_edge[-1] = True
    for key in keys:
        in_order = key[order]
        is_edge[1:-1] |= in_order[1:] != in_order[:-1]
    return order, is_edge.nonzero()[0]


def _narrow(numbers: Ints, most: int) -> Any:
    """Narrow integers take less room, and sort in linear time."""
    return numbers.astype(np.min_scalar_type(most))


def _cover(offsets: list[Ints], rooms: list[int]) -> int:
    if len(offsets[0]) < math.prod(rooms):
        return SOME
    hit = np.zeros(rooms, bool)
    hit[tuple(offsets)] = True
    return IN_BOUNDS if hit.all() else SOME
