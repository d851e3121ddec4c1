"""Cutting selections along a rectilinear grid.

Each object is numbered as if it were as large as the largest, which makes the grid regular.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwise.format.chunk import Ints
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.rectilinear import Edges
from shardwise.plan.axes import Axis, Cut, Segment
from shardwise.plan.blocks import SOME, Part
from shardwise.plan.mask import Mask
from shardwise.plan.selection import Selection
from shardwise.plan.tiling import Position, Tiling
from shardwise.plan.values import Wanted


class _UnevenAxis(Axis):
    def __init__(self, edges: Edges, chunk: int | None, stride: int) -> None:
        """`chunk` is the side of the chunks in a shard, if there are shards."""
        size = chunk or edges.largest
        super().__init__(edges.count * edges.largest, size, edges.largest // size, 1, (stride, 0))
        self.edges, self._chunk = edges, chunk

    def stretch(self, picks: Ints) -> Ints:
        """Moves coordinates to where they would be if all objects were alike."""
        index = self.edges.index(picks)
        moved: Ints = index * self.edges.largest + picks - self.edges.span(index)[0]
        return moved

    def cut_range(self, pick: range, merge: bool = True) -> list[Segment]:
        rising, total = pick[:: 1 if pick.step > 0 else -1], len(pick)
        segments, done = list[Segment](), 0
        while done < total:
            index = int(self.edges.index(rising[done]))
            start, side = map(int, self.edges.span(index))
            room, size = min(side, self.edges.length - start), self._chunk or side
            some = range(rising[done] - start, min(room, rising[-1] - start + 1), rising.step)
            inside = Axis(room, size, side // size, 1, (self._stride, 0))
            for _, term, count, within, target, cover in inside.cut_range(some, merge):
                first, stop = done + target.start, done + target.stop
                backwards = slice(-1 - first, -1 - stop, -1)
                target = slice(first, stop) if pick.step > 0 else backwards
                segments.append((index, term, count, within, target, cover))
            done += len(some)
        return segments


class RectilinearTiling(Tiling):
    def __init__(self, metadata: ArrayMetadata) -> None:
        super().__init__(metadata)
        self._metadata, inner = metadata, metadata.chunks if metadata.sharding else None
        chunks = inner or [None] * len(metadata.shape)
        self._axes = [*map(_UnevenAxis, metadata.edges or (), chunks, metadata.strides)]

    def _cut_points(self, axes: list[Any], picks: list[Ints], *shapes: Any) -> Cut:
        return super()._cut_points(axes, [*map(_UnevenAxis.stretch, axes, picks)], *shapes)

    def _cut_mask(self, axes: list[Any], mask: Mask) -> Cut:
        rows = [axis.cut_range(range(axis.edges.length), merge=False) for axis in axes]
        touched, tiles = mask.values, defaultdict[Position, list[tuple[Segment, ...]]](list)
        for at, row in enumerate(rows):
            touched = np.logical_or.reduceat(touched, [segment[4].start for segment in row], at)
        for chunk in np.argwhere(touched).tolist():
            segments: Any = tuple((*row[at][:5], SOME) for row, at in zip(rows, chunk))
            tiles[tuple(segment[0] for segment in segments)].append(segments)
        return len(tiles), iter(tiles.values())

    def parts_by_shape(self, wanted: Wanted) -> Iterator[tuple[Shape, list[Part]]]:
        """The parts, by the shape of their objects. Their cells are numbered for that shape."""
        metadata, found = self._metadata, defaultdict[Shape, list[Part]](list)
        for part in self.parts(wanted)[1]:
            found[metadata.shape_of(part.tile)].append(part)
        grid, strides = np.array([metadata.grid, metadata.strides], np.int64)
        for shape, parts in found.items():
            own = np.array(metadata.strides_of(parts[0].tile), np.int64)
            for part in parts:
                part.cells = part.cells[:, None] // strides % grid @ own
            yield shape, parts


def objects_touched(metadata: ArrayMetadata, selection: Selection) -> int:
    """How many objects a selection of ranges and lists reaches into, or a bound on that."""
    if not metadata.edges or 0 in selection.shape:
        return selection.touched(metadata.object_shape)
    picks: list[Any] = selection.picks
    ends = ([pick[0], pick[-1]] if isinstance(pick, range) else pick for pick in picks)
    spans = (np.ptp(edges.index(np.array(it))) + 1 for edges, it in zip(metadata.edges, ends))
    return math.prod(min(len(pick), int(span)) for pick, span in zip(picks, spans))
