"""Moving values between decoded chunks and the caller's arrays."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwise.format.chunk import Ints
from shardwise.format.dtypes import Array
from shardwise.plan.mask import Mask
from shardwise.plan.slabs import slabs

Rows = Ints | slice

# How much of each of its chunks a block covers: some, all that lies within the array, or all.
SOME, IN_BOUNDS, WHOLE = range(3)
GATHERED = 256 << 10  # bytes of small pieces to gather at once; they fit in the CPU's cache


class Block:
    """A box of chunks that a selection cuts alike, so that one NumPy call moves any of them.

    `within` indexes each chunk, and `target` the box's place in `array`. With more than one
    chunk, both hold only slices. `counts` is the box's shape in chunks, and a *place* is the
    number of a chunk in the box, in C order.
    """

    __slots__ = ("_boxed", "array", "cells", "counts", "cover", "target", "within")

    def __init__(
        self,
        array: Array,
        cells: int | Ints,
        counts: tuple[int, ...],
        within: tuple[Any, ...],
        target: tuple[Any, ...],
        cover: int,
    ) -> None:
        self.array, self.cells, self.counts = array, cells, counts
        self.within, self.target = within, target
        self.cover = cover
        self._boxed: Array | None = None

    @property
    def boxed(self) -> Array:
        """The box's part of the array as `(*counts, *selected part of a chunk)`."""
        if self._boxed is None:
            box, rank = self.array[(*self.target, ...)], len(self.counts)
            split = [
                n for count, size in zip(self.counts, box.shape) for n in (count, size // count)
            ]
            self._boxed = box.reshape(split).transpose(
                *range(0, 2 * rank, 2), *range(1, 2 * rank, 2)
            )
        return self._boxed

    def as_stack(self, places: Ints) -> Array | None:
        """Whole chunks as a view of the array, if they lie there as in a stack."""
        if self.cover != WHOLE:
            return None
        shape = self.boxed.shape[len(self.counts) :]
        if len(places) == 1:
            return self.boxed[(*np.unravel_index(places[0], self.counts), ...)][None]
        if not any(self.boxed.strides):  # one value, broadcast
            return np.broadcast_to(self.boxed[(0,) * len(self.counts)], (len(places), *shape))
        if self.boxed.flags.c_contiguous and isinstance(rows := as_slice(places), slice):
            return self.boxed.reshape(-1, *shape)[rows]
        return None

    def store(self, places: Ints, stack: Array, rows: Rows) -> None:
        """Copy from a stack's rows to the array."""
        if isinstance(self.cells, int):
            row = rows.start if isinstance(rows, slice) else rows[0]
            self._from_chunk(stack[(row, ...)], self.within)
        else:
            boxed, source = _by_rows(self.boxed, stack[(rows, *self.within)])
            boxed[np.unravel_index(places, self.counts)] = source

    def store_one(self, place: int, chunk: Array, trimmed: bool) -> None:
        """Copy from one chunk. If `trimmed`, it holds only the rows that `Part.extents` gives."""
        within = self.within
        if trimmed and isinstance(within[0], slice):
            within = (slice(None, None, within[0].step), *within[1:])
        if isinstance(self.cells, int):
            self._from_chunk(chunk, within)
            return
        at = []
        for count in reversed(self.counts):
            place, index = divmod(place, count)
            at.append(index)
        target, source = _by_rows(self.boxed[tuple(at[::-1])], chunk[within])
        target[...] = source

    def store_each(self, places: Ints, chunks: list[Array]) -> None:
        """Copy from separate chunks to the array. Small pieces are gathered, and copied at once."""
        within = self.within
        step = 0 if isinstance(self.cells, int) else GATHERED // chunks[0][within].nbytes
        if step < 8:
            for place, chunk in zip(places.tolist(), chunks):
                self.store_one(place, chunk, False)
            return
        for at in range(0, len(places), step):
            pieces = np.array([chunk[within] for chunk in chunks[at : at + step]], chunks[0].dtype)
            boxed, source = _by_rows(self.boxed, pieces)
            boxed[np.unravel_index(places[at : at + step], self.counts)] = source

    def load(self, places: Ints, stack: Array, rows: Rows) -> None:
        """Copy from the array to a stack's rows."""
        if isinstance(self.cells, int):
            row = rows.start if isinstance(rows, slice) else rows[0]
            self._to_chunk(stack[(row, ...)])
        else:
            stack[(rows, *self.within)] = self.take(places)

    def take(self, places: Ints) -> Array:
        (boxed,) = _by_rows(self.boxed)
        taken: Array = boxed[np.unravel_index(places, self.counts)]
        return taken if taken.dtype == self.array.dtype else taken.view(self.array.dtype)

    def fill(self, places: Ints, value: Array) -> None:
        if isinstance(self.cells, int) or len(places) == len(self.cells):
            self.array[self.target] = value[()]
        else:
            self.boxed[np.unravel_index(places, self.counts)] = value[()]

    def _from_chunk(self, chunk: Array, within: tuple[Any, ...]) -> None:
        self.array[self.target] = chunk[within]

    def _to_chunk(self, chunk: Array) -> None:
        chunk[self.within] = self.array[self.target]


class MaskedBlock(Block):
    """One chunk under a mask. Its cells are looked up only as they move, a slab at a time.

    At the mask's `axes`, `target` holds the chunk's place in the mask.
    """

    __slots__ = ("_axes", "_list_shape", "_mask")

    def __init__(self, mask: Mask, axes: slice, list_shape: list[int], *fields: Any) -> None:
        """`list_shape` is how the mask broadcasts with the lists of other axes."""
        super().__init__(*fields)
        self._mask, self._axes, self._list_shape = mask, axes, list_shape

    def _moves(self, within: tuple[Any, ...]) -> Iterator[tuple[Any, Any, Any]]:
        """A slab of the chunk, the index of the cells in that slab, and theirs in the array."""
        first, last, box = self._axes.start, self._axes.stop, self.target[self._axes]
        for slab in slabs(tuple(side.stop - side.start for side in box)):
            place = tuple(slice(b.start + s.start, b.start + s.stop) for b, s in zip(box, slab))
            chosen, ranks = self._mask.values[place], self._mask.ranks(place)
            if len(self._list_shape) > 1:
                chosen = chosen.nonzero()[0].reshape(self._list_shape)
                ranks = np.r_[ranks].reshape(self._list_shape)
            yield (
                (*[slice(None)] * first, *slab),
                (*within[:first], chosen, *within[last:]),
                (*self.target[:first], ranks, *[0] * (len(box) - 1), *self.target[last:]),
            )

    def fill(self, places: Ints, value: Array) -> None:
        for _, _, target in self._moves(self.within):
            self.array[target] = value[()]

    def _from_chunk(self, chunk: Array, within: tuple[Any, ...]) -> None:
        for slab, chosen, target in self._moves(within):
            self.array[target] = chunk[slab][chosen]

    def _to_chunk(self, chunk: Array) -> None:
        for slab, chosen, target in self._moves(self.within):
            chunk[slab][chosen] = self.array[target]


def _by_rows(*arrays: Array) -> tuple[Array, ...]:
    """View short rows as single items: NumPy then copies them in about half the time."""
    dtype, length = arrays[0].dtype, arrays[0].shape[-1]
    if dtype.hasobject or length == 1 or length * dtype.itemsize > 512:
        return arrays
    for array in arrays:
        if array.dtype != dtype or array.strides[-1] != dtype.itemsize:
            return arrays
    row = _opaque(length * dtype.itemsize)
    return tuple([array.view(row) for array in arrays])


@functools.cache
def _opaque(size: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size))


def as_slice(numbers: Ints) -> Rows:
    """The same index as a slice, if it can be one."""
    first, count = int(numbers[0]), len(numbers)
    if int(numbers[-1]) - first == count - 1 and (count < 3 or (numbers[1:] > numbers[:-1]).all()):
        return slice(first, first + count)
    return numbers


class Part:
    """What one call wants of one tile. Its *entries* are the chunks of its blocks, numbered."""

    def __init__(self, tile: tuple[int, ...], blocks: list[Block]) -> None:
        self.tile, self.blocks = tile, blocks
        cells = [block.cells for block in blocks]
        self.singles = np.ndarray not in map(type, cells)
        """Whether each block is one chunk."""
        self.cells: Ints
        """The cell of each entry. Several entries may want the same one."""
        if self.singles:
            self.cells = np.array(cells, np.int64)
        elif len(blocks) == 1:
            self.cells = np.asarray(cells[0])
        else:
            self.cells = np.concatenate(cells, axis=None)

    @functools.cached_property
    def _firsts(self) -> Ints:
        return np.array([0, *itertools.accumulate(self._sizes)])

    @property
    def _sizes(self) -> list[int]:
        return [math.prod(block.counts) for block in self.blocks]

    def _for_each_entry(self, by_block: list[Any]) -> Ints:
        return np.array(by_block) if self.singles else np.array(by_block).repeat(self._sizes, 0)

    def groups(self, entries: Ints, rows: Ints) -> Iterator[tuple[Block, Ints, Rows]]:
        """Block by block, in their order: the entries' places in the block, and their rows."""
        if len(self.blocks) == 1:
            yield self.blocks[0], entries, as_slice(rows)
        elif self.singles:
            for entry, row in sorted(zip(entries.tolist(), rows.tolist())):
                yield self.blocks[entry], _FIRST, slice(row, row + 1)
        else:
            owners = self._firsts.searchsorted(entries, "right") - 1
            order = owners.argsort(kind="stable")
            owners, entries, rows = owners[order], entries[order], rows[order]
            for start, stop in runs(owners):
                owner = owners[start]
                places = entries[start:stop] - self._firsts[owner]
                yield self.blocks[owner], places, as_slice(rows[start:stop])

    def store(self, entries: Ints, stack: Array, rows: Ints) -> None:
        for block, places, some in self.groups(entries, rows):
            block.store(places, stack, some)

    def store_each(self, entries: Ints, chunks: list[Array]) -> None:
        if self.singles:
            for entry, chunk in zip(entries.tolist(), chunks):
                self.blocks[entry].store_one(0, chunk, False)
            return
        for block, places, rows in self.groups(entries, np.arange(len(entries))):
            some = chunks[rows] if isinstance(rows, slice) else [chunks[n] for n in rows.tolist()]
            block.store_each(places, some)

    def store_one(self, entry: int, chunk: Array, trimmed: bool = False) -> None:
        if self.singles:
            self.blocks[entry].store_one(0, chunk, trimmed)
        else:
            owner = int(self._firsts.searchsorted(entry, "right")) - 1
            self.blocks[owner].store_one(entry - int(self._firsts[owner]), chunk, trimmed)

    def extents(self, length: int) -> Ints:
        """For each entry, a start and stop on its chunk's first axis that hold all it selects."""
        sides = [block.within[0] for block in self.blocks]
        pairs = [(s.start, s.stop) if isinstance(s, slice) else (0, length) for s in sides]
        return self._for_each_entry(pairs)

    def fill(self, entries: Ints, value: Array) -> None:
        for block, places, _ in self.groups(entries, np.arange(len(entries))):
            block.fill(places, value)

    def as_stack(self, entries: Ints) -> Array | None:
        """Whole chunks as a view of the array, if they are of one block and lie as in a stack."""
        if len(self.blocks) == 1:
            return self.blocks[0].as_stack(entries)
        if self.singles:
            return self.blocks[entries[0]].as_stack(_FIRST) if len(entries) == 1 else None
        first, last = self._firsts.searchsorted([entries.min(), entries.max()], "right") - 1
        return self.blocks[first].as_stack(entries - self._firsts[first]) if first == last else None

    @functools.cached_property
    def covers(self) -> Ints:
        """How much of its chunk each entry covers: `SOME`, `IN_BOUNDS` or `WHOLE`."""
        return self._for_each_entry([block.cover for block in self.blocks])


_FIRST = np.zeros(1, np.int64)


def runs(values: Array) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of equal values."""
    edges = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
    return zip([0, *edges], [*edges, len(values)] if len(values) else [])
