"""Moving values between decoded chunks and the caller's arrays."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwise.format.chunk import Ints
from shardwise.format.dtypes import Array

Rows = Ints | slice

# How much of each of its chunks a block covers: some, all that lies within the array, or all.
SOME, IN_BOUNDS, WHOLE = range(3)


class Block:
    """A box of chunks that a selection cuts alike, so that one NumPy call moves any of them.

    `within` indexes each chunk, and `target` the box's place in `array`. With more than one
    chunk, both hold only slices.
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
            self.array[self.target] = stack[(row, ...)][self.within]
        else:
            boxed, source = _by_rows(self.boxed, stack[(rows, *self.within)])
            boxed[np.unravel_index(places, self.counts)] = source

    def store_one(self, place: int, chunk: Array, trimmed: bool) -> None:
        """A `trimmed` chunk holds only what `Part.extents` names."""
        within = self.within
        if trimmed and isinstance(within[0], slice):
            within = (slice(None, None, within[0].step), *within[1:])
        if isinstance(self.cells, int):
            self.array[self.target] = chunk[within]
            return
        at = []
        for count in reversed(self.counts):
            place, index = divmod(place, count)
            at.append(index)
        target, source = _by_rows(self.boxed[tuple(at[::-1])], chunk[within])
        target[...] = source

    def load(self, places: Ints, stack: Array, rows: Rows) -> None:
        """Copy from the array to a stack's rows."""
        if isinstance(self.cells, int):
            row = rows.start if isinstance(rows, slice) else rows[0]
            stack[(row, ...)][self.within] = self.array[self.target]
        else:
            stack[(rows, *self.within)] = self.take(places)

    def take(self, places: Ints) -> Array:
        (boxed,) = _by_rows(self.boxed)
        taken = boxed[np.unravel_index(places, self.counts)]
        return taken if taken.dtype == self.array.dtype else taken.view(self.array.dtype)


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
    if numbers[-1] - first == count - 1 and (count < 3 or (numbers[1:] > numbers[:-1]).all()):
        return slice(first, first + count)
    return numbers


class Part:
    """What one call wants of one tile. Its *entries* are the chunks of its blocks, numbered."""

    def __init__(self, tile: tuple[int, ...], blocks: list[Block]) -> None:
        self.tile, self.blocks = tile, blocks
        self._singles = all(type(block.cells) is int for block in blocks)
        self.cells: Ints
        """The cell of each entry. Several entries may want the same one."""
        if self._singles:
            self.cells = np.array([block.cells for block in blocks])
        elif len(blocks) == 1:
            self.cells = np.asarray(blocks[0].cells)
        else:
            self.cells = np.concatenate([block.cells for block in blocks], axis=None)

    @functools.cached_property
    def _firsts(self) -> Ints:
        return np.cumsum([0, *(np.size(block.cells) for block in self.blocks)])

    def groups(self, entries: Ints, rows: Ints) -> Iterator[tuple[Block, Ints, Rows]]:
        """Block by block, in their order: the entries' places in the block, and their rows."""
        if len(self.blocks) == 1:
            yield self.blocks[0], entries, as_slice(rows)
        elif self._singles:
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

    def store_one(self, entry: int, chunk: Array, trimmed: bool = False) -> None:
        if self._singles:
            self.blocks[entry].store_one(0, chunk, trimmed)
        else:
            owner = int(self._firsts.searchsorted(entry, "right")) - 1
            self.blocks[owner].store_one(entry - int(self._firsts[owner]), chunk, trimmed)

    def extents(self, length: int) -> Ints:
        """For each entry, a start and stop on its chunk's first axis that hold all it selects."""
        sides = [block.within[0] for block in self.blocks]
        pairs = [(s.start, s.stop) if isinstance(s, slice) else (0, length) for s in sides]
        return np.repeat(pairs, np.diff(self._firsts), axis=0)

    def fill(self, entries: Ints, value: Array) -> None:
        for block, places, _ in self.groups(entries, np.arange(len(entries))):
            if len(places) == np.size(block.cells):
                block.array[block.target] = value[()]
            else:
                block.boxed[np.unravel_index(places, block.counts)] = value[()]

    def as_stack(self, entries: Ints) -> Array | None:
        """As `Block.as_stack`."""
        if len(self.blocks) == 1:
            return self.blocks[0].as_stack(entries)
        if self._singles:
            return self.blocks[entries[0]].as_stack(_FIRST) if len(entries) == 1 else None
        first, last = self._firsts.searchsorted([entries.min(), entries.max()], "right") - 1
        return self.blocks[first].as_stack(entries - self._firsts[first]) if first == last else None

    @functools.cached_property
    def covers(self) -> Ints:
        """Of each entry."""
        return np.repeat([block.cover for block in self.blocks], np.diff(self._firsts))


_FIRST = np.zeros(1, np.int64)


def runs(values: Array) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of equal values."""
    edges = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
    return zip([0, *edges], [*edges, len(values)] if len(values) else [])
