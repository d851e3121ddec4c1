"""Finding the chunks that hold nothing but the fill value, without reading the others through."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.format.dtypes import Array

FIRST_BLOCK = 1024  # values


def all_fill(stack: Array, fill: Array) -> NDArray[np.bool_]:
    """For each chunk of a stack, whether every value has the very bits of the fill value."""
    if len(stack) > 1 and stack.strides[0] == 0:
        return all_fill(stack[:1], fill).repeat(len(stack))
    corner: Any = (slice(None), *[0] * (stack.ndim - 1))
    if not fill.dtype.hasobject:
        if fill.tobytes() not in stack[corner].tobytes():  # ordinary data ends here
            return np.zeros(len(stack), bool)
        stack, fill = _bits(stack), _bits(fill)
    empty: NDArray[np.bool_] = (stack[corner] == fill).reshape(len(stack), -1).all(axis=1)
    if not empty.any():
        return empty
    if stack[:1].size <= FIRST_BLOCK:
        empty = (stack == fill).reshape(len(stack), -1).all(axis=1)
        return empty
    rank = len(corner) - 1
    slowest_first = sorted(range(rank), key=lambda axis: -abs(stack.strides[axis + 1]))
    for row in np.flatnonzero(empty):
        chunk = stack[row].transpose(*slowest_first, *range(rank, stack.ndim - 1))
        empty[row] = _only(chunk, fill, rank)
    return empty


def _bits(values: Array) -> Array:
    """A view as unsigned integers, with a new last axis where a value takes several."""
    size = values.itemsize
    if size in (1, 2, 4, 8):
        return values.view(f"u{size}")
    return values[..., None].view(f"u{min(size & -size, 8)}")


def _only(values: Array, fill: Array, rank: int) -> bool:
    """Compare blocks that double in size, in memory order, up to the first that differs."""
    if values.size <= FIRST_BLOCK or not rank:
        return bool((values == fill).all())
    done = max(1, FIRST_BLOCK * len(values) // values.size)
    if not (_only(values[0], fill, rank - 1) if done == 1 else (values[:done] == fill).all()):
        return False
    while done < len(values):
        if not (values[done : 2 * done] == fill).all():
            return False
        done *= 2
    return True
