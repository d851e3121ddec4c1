"""Cutting selections along the grid of chunks and objects, at a cost that follows the selection."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shardwise.format.chunk import Ints
from shardwise.format.dtypes import Array
from shardwise.format.metadata import ArrayMetadata
from shardwise.plan.axes import Axis, Cut, Segment, by_tile, cut_mask, cut_points
from shardwise.plan.blocks import WHOLE, Block, MaskedBlock, Part
from shardwise.plan.mask import Mask
from shardwise.plan.selection import Selection

Position = tuple[int, ...]
_Placed = tuple[Position, Block]

_ONLY_RANGES = frozenset([range])


class Tiling:
    """A *tile* is the unit of work: one object, or a box of up to `most` small ones.

    A tile's cells are numbered object by object, as if its objects were one shard.
    """

    def __init__(self, metadata: ArrayMetadata, most: int = 1) -> None:
        sides: list[int] = []
        for count in reversed(metadata.object_counts):
            sides.insert(0, max(1, min(count, most // math.prod(sides))))
        self._sides, self.objects = tuple(sides), math.prod(sides)
        object_strides = [metadata.cells * math.prod(sides[at + 1 :]) for at in range(len(sides))]
        strides = zip(metadata.strides, object_strides)
        self._axes = [*map(Axis, metadata.shape, metadata.chunks, metadata.grid, sides, strides)]

    def positions(self, tile: Position, objects: Ints) -> list[Position]:
        """Where in the array's grid of objects a tile's objects are."""
        if self.objects == 1:
            return [tile]
        found = np.unravel_index(objects, self._sides)
        return [*zip(*((t * n + p).tolist() for t, n, p in zip(tile, self._sides, found)))]

    def parts(self, wanted: Sequence[tuple[Selection, Array]]) -> tuple[int, Iterable[Part]]:
        """The number of tiles, and the part wanted of each. Arrays come from `Selection.align`."""
        if len(wanted) == 1:  # tiles are then made one by one, as they are needed
            return self._cut(*wanted[0])
        tiles: dict[Position, list[Block]] = defaultdict(list)
        # Selections that lie side by side have ranges in common.
        cutters = [functools.cache(axis.cut_range) for axis in self._axes]
        for selection, array in wanted:
            picks: list[Any] = selection.picks
            if _ONLY_RANGES.issuperset(map(type, picks)):
                for segments in itertools.product(*map(operator.call, cutters, picks)):
                    tile, block = _place(array, segments)
                    tiles[tile].append(block)
            else:
                for part in self._cut_lists(selection, array)[1]:
                    tiles[part.tile] += part.blocks
        return len(tiles), itertools.starmap(Part, tiles.items())

    def _cut(self, selection: Selection, array: Array) -> tuple[int, Iterator[Part]]:
        picks: list[Any] = selection.picks
        if not _ONLY_RANGES.issuperset(map(type, picks)):
            return self._cut_lists(selection, array)
        tiles = [by_tile(axis.cut_range(pick)) for axis, pick in zip(self._axes, picks)]
        return math.prod(map(len, tiles)), (
            _part([_place(array, segments) for segments in itertools.product(*tile)])
            for tile in itertools.product(*tiles)
        )

    def _cut_points(self, axes: list[Axis], picks: list[Ints], *shapes: Any) -> Cut:
        return cut_points(axes, picks, *shapes)

    def _cut_mask(self, axes: list[Axis], mask: Mask) -> Cut:
        return cut_mask(axes, mask)

    def _cut_lists(self, selection: Selection, array: Array) -> tuple[int, Iterator[Part]]:
        picks: list[Any] = selection.picks
        groups = [[axis] for axis in range(len(picks)) if axis not in selection.joint]
        groups += [[*selection.joint]] if selection.joint else []
        # The first group's tiles are cut as they are needed, and the others' are kept.
        groups.sort(key=lambda axes: (type(picks[axes[0]]) is range, -len(picks[axes[0]])))
        lists = [axes for axes in groups if type(picks[axes[0]]) is not range]
        folds = selection.folds if selection.folds and array.ndim > len(picks) else {}
        make: Callable[..., Block] = _unfolded_block if folds else Block
        cuts: list[Cut] = []
        for group in groups:
            axes, pick = [self._axes[axis] for axis in group], picks[group[0]]
            # As in `np.ix_`, each list gets an axis of its own to broadcast along.
            shape = [-1 if other is group else 1 for other in sorted(lists)]
            if type(pick) is range:
                tiles = by_tile(axes[0].cut_range(pick, merge=False))
                cuts.append((len(tiles), ([*zip(segments)] for segments in tiles)))
            elif type(pick) is Mask:
                make = functools.partial(MaskedBlock, pick, slice(group[0], group[-1] + 1), shape)
                cuts.append(self._cut_mask(axes, pick))
            else:
                points = [picks[axis] for axis in group]
                cuts.append(self._cut_points(axes, points, shape, folds.get(group[0])))
        owners = [axis for group in groups for axis in group]
        order = sorted(range(len(owners)), key=owners.__getitem__)

        def place(sides: tuple[tuple[Segment, ...], ...]) -> _Placed:
            segments = sum(sides, ())
            return _place(array, [segments[at] for at in order], make)

        others = [[*tiles] for _, tiles in cuts[1:]]
        return math.prod(count for count, _ in cuts), (
            _part([*map(place, itertools.product(first, *rest))])
            for first in cuts[0][1]
            for rest in itertools.product(*others)
        )


def _place(
    array: Array, segments: Sequence[Segment], make: Callable[..., Block] = Block
) -> _Placed:
    """The block with these sides, and its tile."""
    if not segments:
        return (), Block(array, 0, (), (), (), WHOLE)
    tile, terms, counts, within, target, covers = zip(*segments)
    single = counts.count(1) == len(counts)
    cells = sum(terms) if single else functools.reduce(np.add.outer, terms).ravel()
    return tile, make(array, cells, counts, within, target, min(covers))


def _part(placed: list[_Placed]) -> Part:
    return Part(placed[0][0], [block for _, block in placed])


def _unfolded_block(*fields: Any) -> Block:
    """A block whose array has several axes for one list of points, so `target` is flattened."""
    block = Block(*fields)
    block.target = sum((side if type(side) is tuple else (side,) for side in block.target), ())
    return block
