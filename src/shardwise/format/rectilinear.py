"""The `rectilinear` chunk grid, whose objects have sides of their own along each axis."""

from typing import Any

import numpy as np

from shardwise.errors import MetadataError
from shardwise.format import limits
from shardwise.format.documents import Document, expect, extension, lengths


class Edges:
    """The objects along one axis that reach into the array, as runs with equal sides.

    Its methods take a number, or an array of them.
    """

    def __init__(self, stated: object, length: int) -> None:
        sides, firsts, starts = list[int](), [0], [0]
        for item in stated if isinstance(stated, list) else [[stated, limits.LENGTH]]:
            pair = item if isinstance(item, list) else [item, 1]
            side, count = lengths(pair, "a chunk's side and its count", 1, 2)
            if sides and starts[-1] >= length:
                break
            count = min(count, -(-(length - starts[-1]) // side))
            if sides[-1:] != [side]:
                sides.append(side)
                firsts.append(firsts[-1])
                starts.append(starts[-1])
            firsts[-1], starts[-1] = firsts[-1] + count, starts[-1] + count * side
        if not sides or starts[-1] < length:
            raise MetadataError(f"the chunks' sides add up to {starts[-1]}, not to {length}")
        self.length, self.count, self.largest = length, firsts[-1], max(sides)
        if self.count * self.largest > limits.LENGTH:
            raise MetadataError("the number of chunks times their largest side is past 2**62")
        self.identity = *sides, *firsts
        self._sides, self._firsts, self._starts = map(np.array, (sides, firsts[:-1], starts[:-1]))

    def index(self, at: Any) -> Any:
        """The object that holds a coordinate."""
        run = self._starts.searchsorted(at, "right") - 1
        return self._firsts[run] + (at - self._starts[run]) // self._sides[run]

    def span(self, index: Any) -> tuple[Any, Any]:
        """An object's start, and its side. The last may reach beyond the array."""
        run = self._firsts.searchsorted(index, "right") - 1
        return self._starts[run] + (index - self._firsts[run]) * self._sides[run], self._sides[run]

    def sides_within(self) -> tuple[int, ...]:
        """Each object's side within the array, as dask gives them."""
        starts, sides = self.span(np.arange(self.count))
        return tuple(np.minimum(sides, self.length - starts).tolist()) or (0,)

    @property
    def distinct_sides(self) -> list[int]:
        return sorted({*self._sides.tolist()})


def edges_of(array: Document, shape: tuple[int, ...]) -> tuple[Edges, ...]:
    """Of an array's document within a shape, whatever its codecs. Empty for any other grid."""
    name, options = extension(array.get("chunk_grid", "regular"), "chunk_grid")
    if name != "rectilinear":
        return ()
    if (kind := options.get("kind")) != "inline":
        raise MetadataError(f"a rectilinear grid of the kind {kind!r:.80} is not supported")
    if len(stated := expect(options.get("chunk_shapes"), list, "chunk_shapes")) != len(shape):
        raise MetadataError(f"chunk_shapes must have {len(shape)} axes, like the array")
    return tuple(map(Edges, stated, shape))
