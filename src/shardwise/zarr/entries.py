"""From zarr's list of entries, one for each shard, back to selections of the array."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwise.format.dtypes import Array
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.plan.selection import Selection, select
from shardwise.plan.tiling import Position
from shardwise.plan.values import Wanted, as_values, broadcast, computed

_ENDLESS = 2**62  # a length that holds any selection, as zarr has checked the bounds already


class Entry(NamedTuple):
    """One shard's share of a call, as zarr passes it to a pipeline."""

    place: Any
    """A `StorePath`."""
    spec: Any
    within: Any
    """An index into the shard."""
    target: Any
    """An index into the result, or into the values."""
    is_complete: bool
    """Whether it covers all of the shard that lies in the array."""

    def picks(self, position: Position) -> list[Any]:
        """Along each axis of a regular grid: a range, an integer or an array of integers."""
        picks: list[Any] = []
        pick: Any
        for index, at, side in zip(self.within, position, self.spec.shape):
            if type(index) is slice:
                pick = range(at * side, (at + 1) * side)[index]
            elif isinstance(index, np.ndarray):
                pick = at * side + (np.flatnonzero(index) if index.dtype == bool else index)
            else:
                pick = at * side + int(index)
            picks.append(pick)
        return picks

    def extent(self, position: Position) -> Shape:
        """The smallest shape that holds its cells."""
        return tuple(1 + _last(pick) for pick in self.picks(position))

    @property
    def extent_within(self) -> Shape:
        """The same, counted from the shard's own corner, on any grid."""
        return self.extent((0,) * len(self.within))

    @property
    def is_whole(self) -> bool:
        """Whether it covers all of the shard, also what lies beyond the array's edge."""
        return self.is_complete and self.extent_within == self.spec.shape


class Entries:
    """The entries of one call. The array may have been resized since `metadata` was made."""

    def __init__(self, entries: Sequence[Entry], metadata: ArrayMetadata, folder: str) -> None:
        self._entries, self._metadata, self._folder = entries, metadata, folder

    def position(self, entry: Entry) -> Position:
        position = self._metadata.position(entry.place.path.removeprefix(self._folder))
        assert position is not None
        return position

    def as_one(self, shape: Shape) -> Selection | None:
        """The one selection of slices that zarr split up, if any. Its corners are enough."""
        first, last = self._entries[0], self._entries[-1]
        if any(isinstance(index, np.ndarray) for index in first.within):
            return None
        picks, sliced = [], []
        for low, high in zip(first.picks(self.position(first)), last.picks(self.position(last))):
            if type(low) is range and low and high:
                sliced.append(len(pick := range(low.start, high[-1] + 1, low.step)))
            elif type(low) is int:
                pick = range(low, low + 1)
            else:
                return None
            picks.append(pick)
        selection = Selection([*picks], (), tuple(sliced))
        if shape not in (selection.shape, ()):
            return None
        touched = selection.touched(self._metadata.object_shape)
        return selection if touched == len(self._entries) else None

    def _selection(self, entry: Entry) -> Selection:
        picks = entry.picks(self.position(entry))
        index = [slice(it.start, it.stop, it.step) if type(it) is range else it for it in picks]
        return select(tuple(index), (_ENDLESS,) * len(picks))

    def to_read(self, out: Array, drop_axes: Shape) -> tuple[Wanted, list[tuple[Any, Array]]]:
        """What to read, and the pieces that are no views of `out`, to be copied into it later."""
        wanted, pieces = Wanted(), []
        for entry in self._entries:
            selection = self._selection(entry)
            if not math.prod(selection.shape):
                continue
            target = entry.target if isinstance(entry.target, tuple) else (entry.target,)
            if all(type(index) is slice for index in target):
                piece = np.expand_dims(out[(*target, ...)], drop_axes)
            else:
                piece = np.empty(selection.shape, out.dtype)
                pieces.append((target, piece.squeeze(drop_axes)))
            wanted.append((selection, selection.align(piece)))
        return wanted, pieces

    def to_write(self, values: Any, drop_axes: Shape) -> Wanted:
        if isinstance(values, np.ndarray) and (selection := self.as_one(values.shape)):
            whole = broadcast(self._converted(values), selection.shape)
            return [(selection, selection.align(whole))]
        wanted = Wanted()
        for entry in self._entries:
            selection = self._selection(entry)
            piece = values[entry.target] if values.shape else values
            piece = self._converted(np.asanyarray(computed(piece)))
            piece = broadcast(
                np.expand_dims(piece, drop_axes) if piece.ndim else piece, selection.shape
            )
            if piece.size:
                wanted.append((selection, selection.align(piece)))
        return wanted

    def _converted(self, values: Array) -> Array:
        metadata = self._metadata
        if metadata.dtype.kind == values.dtype.kind == "O":  # zarr stores None as empty bytes
            is_none = np.equal(values, np.array(None))
            values = values.copy()  # which keeps a mask
            values[np.ma.filled(is_none, False)] = b""
        values = with_none_as_empty(values, metadata.zarr_format)
        return as_values(values, metadata.dtype, metadata.keeps_nan)

    def lengths_shown(self) -> dict[int, int]:
        """The array's current length on each axis where the entries reveal it.

        If zarr calls a shard complete though the selection stops inside it, the array ends there.
        """
        lengths, sides = {}, self._metadata.object_shape
        for entry in self._entries:
            if entry.is_complete:
                for axis, (index, side) in enumerate(zip(entry.within, sides)):
                    stop = index.indices(side)[1] if type(index) is slice else int(index) + 1
                    if stop < side and axis not in lengths:
                        lengths[axis] = self.position(entry)[axis] * side + stop
        return lengths


def with_none_as_empty(values: Array, zarr_format: int) -> Array:
    """Replaces the None of a `StringDType` by an empty string, as zarr does in Zarr v3."""
    is_emptied = zarr_format == 3 and getattr(values.dtype, "na_object", "") is None
    return values.astype(np.dtypes.StringDType(na_object="")) if is_emptied else values


def extent_of(wanted: Wanted) -> Shape:
    """The smallest shape that holds the selections."""
    axes = zip(*(selection.picks for selection, _ in wanted))
    return tuple(1 + max(map(_last, picks)) for picks in axes)


def _last(pick: Any) -> int:
    return int(max(pick[0], pick[-1]) if type(pick) is range else np.max(pick))


def shape_for(metadata: ArrayMetadata, extent: Shape, exact: dict[int, int] | None = None) -> Shape:
    """A shape that holds an extent. For a write, whole shards unless the length is `exact`.

    A shorter one would make a shard look covered that holds other values further on.
    """
    shape = []
    for axis, (length, side) in enumerate(zip(metadata.shape, metadata.object_shape)):
        if extent[axis] > length or exact is not None:
            length = -(-max(extent[axis], length) // side) * side
        shape.append(exact.get(axis, length) if exact else length)
    return tuple(shape)
