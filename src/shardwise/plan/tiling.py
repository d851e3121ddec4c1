"""Cutting selections along the grid of chunks and objects, at a cost that follows the selection."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwise.format.chunk import Ints
from shardwise.format.dtypes import Array
from shardwise.format.metadata import ArrayMetadata
from shardwise.plan.blocks import IN_BOUNDS, SOME, WHOLE, Block, Part, as_slice, runs
from shardwise.plan.selection import Selection

Position = tuple[int, ...]


class _Segment(NamedTuple):
    """Along one axis, `count` chunks in a row that are cut alike: one side of a block."""

    cells: Any  # this axis's term in the number of each cell
    count: int  # type: ignore[assignment]
    within: Any
    target: Any
    cover: int


def within_one_chunk(
    selection: Selection, chunks: tuple[int, ...]
) -> tuple[Position, tuple[slice, ...]] | None:
    """The chunk, and the slices of it, if a selection is no more than that."""
    if selection.order or 0 in selection.shape or not chunks:
        return None
    chunk, within = [], []
    for pick, size in zip(selection.picks, chunks):
        if type(pick) is not range or pick.step < 0 or pick.start // size != pick[-1] // size:
            return None
        chunk.append(pick.start // size)
        within.append(slice(pick.start % size, pick[-1] % size + 1, pick.step))
    return tuple(chunk), tuple(within)


class Tiling:
    """A *tile* is the unit of work: one object, or a box of up to `most` small ones.

    A tile's cells are numbered object by object, as if its objects were one shard.
    """

    def __init__(self, metadata: ArrayMetadata, most: int = 1) -> None:
        self._metadata = metadata
        sides: list[int] = []
        for count in reversed(metadata.object_counts):
            sides.insert(0, max(1, min(count, most // math.prod(sides))))
        self._sides, self.objects = tuple(sides), math.prod(sides)
        self._axes = [
            (chunk, grid * side, grid, stride, metadata.cells * math.prod(sides[axis + 1 :]))
            for axis, (chunk, grid, side, stride) in enumerate(
                zip(metadata.chunks, metadata.grid, sides, metadata.strides)
            )
        ]

    def positions(self, tile: Position, objects: Ints) -> list[Position]:
        """Where in the array's grid of objects a tile's objects are."""
        if self.objects == 1:
            return [tile]
        found = np.unravel_index(objects, self._sides)
        return [*zip(*((t * n + p).tolist() for t, n, p in zip(tile, self._sides, found)))]

    def parts(self, wanted: Sequence[tuple[Selection, Array]]) -> tuple[int, Iterable[Part]]:
        """The number of tiles, and what the selections want of each. Arrays are aligned."""
        if len(wanted) == 1:  # tiles are then made one by one, as they are needed
            count, found = self._cut(*wanted[0])
            return count, itertools.starmap(Part, found)
        tiles: dict[Position, list[Block]] = defaultdict(list)
        for selection, array in wanted:
            # Batches of patches are common, and no request goes out until all are planned.
            whole = self.objects == 1 and array.shape == self._metadata.chunks
            if whole and (one := within_one_chunk(selection, array.shape)):
                tile, cell = self._metadata.find_chunk(one[0])
                tiles[tile].append(Block(array, cell, (1,) * array.ndim, one[1], one[1], WHOLE))
                continue
            for tile, blocks in self._cut(selection, array)[1]:
                tiles[tile] += blocks
        return len(tiles), itertools.starmap(Part, tiles.items())

    def _cut(
        self, selection: Selection, array: Array
    ) -> tuple[int, Iterator[tuple[Position, list[Block]]]]:
        picks, joint = selection.picks, selection.joint
        lists = [axis for axis, pick in enumerate(picks) if type(pick) is not range]
        free: list[dict[Any, list[Any]]] = []
        for axis, pick in enumerate(picks):
            if type(pick) is range:
                if pick.step < 0:
                    pick, array = pick[::-1], np.flip(array, axis)
                free.append(self._cut_range(axis, pick, merge=not lists))
            elif not joint:
                # As in `np.ix_`, each list gets an axis of its own to broadcast along.
                shape = [-1 if other == axis else 1 for other in lists]
                cut = self._cut_points([axis], [pick], shape)
                free.append({tile: [s for (s,) in found] for (tile,), found in cut.items()})
        if not joint:
            return math.prod(map(len, free)), _combine(array, free)
        points = self._cut_points(joint, [picks[axis] for axis in joint], [-1])
        order = np.argsort([*joint, *(a for a in range(len(picks)) if a not in joint)]).tolist()
        return len(points) * math.prod(map(len, free)), _combine_points(array, points, free, order)

    def _term(self, axis: int, chunk: Any) -> Any:
        """What a chunk's place in its tile along an axis adds to the number of its cell."""
        _, per_tile, grid, stride, object_stride = self._axes[axis]
        if per_tile == grid:
            return chunk * stride
        return chunk // grid * object_stride + chunk % grid * stride

    def _cut_range(self, axis: int, pick: range, merge: bool) -> dict[int, list[_Segment]]:
        size, per_tile = self._axes[axis][:2]
        start, step, total, done = pick.start, pick.step, len(pick), 0
        tiles: dict[int, list[_Segment]] = {}
        while done < total:
            chunk, offset = divmod(start + done * step, size)
            room = self._metadata.shape[axis] - chunk * size
            tile, chunk = divmod(chunk, per_tile)
            each, count = min(total - done, (size - offset - 1) // step + 1), 1
            if merge and each * step == size:  # the next chunks are cut like this one
                count = min((total - done) // each, per_tile - chunk)
            cells = self._term(axis, chunk if count == 1 else np.arange(chunk, chunk + count))
            within = slice(offset, offset + (each - 1) * step + 1, step)
            target = slice(done, done := done + each * count)
            cover = WHOLE if each == size else IN_BOUNDS if each == room else SOME
            tiles.setdefault(tile, []).append(_Segment(cells, count, within, target, cover))
        return tiles

    def _cut_points(
        self, axes: Sequence[int], picks: list[Any], shape: list[int]
    ) -> dict[Position, list[tuple[_Segment, ...]]]:
        sizes = [self._axes[axis][0] for axis in axes]
        # A stable sort, so that of two writes to one cell the later wins.
        order = np.lexsort([pick // size for pick, size in zip(picks, sizes)][::-1])
        chunks, offsets = zip(*(np.divmod(pick[order], size) for pick, size in zip(picks, sizes)))
        changes = np.logical_or.reduce([np.diff(c, prepend=c[:1]) != 0 for c in chunks]).cumsum()
        tiles = defaultdict(list)
        for start, stop in runs(changes):
            tile: list[int] = []
            segments: list[_Segment] = []
            rooms = [
                min(size, self._metadata.shape[axis] - int(chunk[start]) * size)
                for axis, size, chunk in zip(axes, sizes, chunks)
            ]
            cover = _cover([offset[start:stop] for offset in offsets], rooms)
            for axis, chunk, offset in zip(axes, chunks, offsets):
                place, inner = divmod(int(chunk[start]), self._axes[axis][1])
                within: Any = offset[start:stop].reshape(shape)
                target: Any = 0 if segments else order[start:stop].reshape(shape)
                if len(axes) == 1:
                    slices = as_slice(offset[start:stop]), as_slice(order[start:stop])
                    if all(isinstance(found, slice) for found in slices):
                        within, target = slices
                        cover = WHOLE if stop - start == sizes[0] else cover
                tile.append(place)
                segments.append(_Segment(self._term(axis, inner), 1, within, target, cover))
            tiles[tuple(tile)].append(tuple(segments))
        return tiles


def _cover(offsets: list[Ints], rooms: list[int]) -> int:
    if len(offsets[0]) < math.prod(rooms):
        return SOME
    hit = np.zeros(rooms, bool)
    hit[tuple(offsets)] = True
    return IN_BOUNDS if hit.all() else SOME


def _combine(
    array: Array, free: list[dict[int, list[_Segment]]]
) -> Iterator[tuple[Position, list[Block]]]:
    for tile in itertools.product(*free):
        sides = itertools.product(*map(dict.__getitem__, free, tile))
        yield tile, [_block(array, segments) for segments in sides]


def _combine_points(
    array: Array,
    points: dict[Position, list[tuple[_Segment, ...]]],
    free: list[dict[int, list[_Segment]]],
    order: list[int],
) -> Iterator[tuple[Position, list[Block]]]:
    def by_axis(joint: tuple[Any, ...], *others: Any) -> tuple[Any, ...]:
        return tuple(map((joint + others).__getitem__, order))

    for tile in itertools.product(points, *free):
        sides = itertools.product(points[tile[0]], *map(dict.__getitem__, free, tile[1:]))
        yield by_axis(*tile), [_block(array, by_axis(*segments)) for segments in sides]


def _block(array: Array, segments: tuple[_Segment, ...]) -> Block:
    if not segments:
        return Block(array, 0, (), (), (), WHOLE)
    terms, counts, within, target, covers = zip(*segments)
    cells = sum(terms) if max(counts) == 1 else functools.reduce(np.add.outer, terms).ravel()
    return Block(array, cells, counts, within, target, min(covers))
