"""The values of a pyramid's level from those of the level before, as tensorstore makes them."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from shardwise.format import dtypes
from shardwise.format.dtypes import Array
from shardwise.format.layout import Shape

AT_ONCE = 1 << 20  # bytes, so that the sums stay in the processor's cache


class Halving(NamedTuple):
    factors: Shape
    """2 for an axis that is halved, and 1 for the others."""
    labels: bool
    """Whether it takes the most frequent value, rather than the mean."""
    gap: float | None = None
    """The number that stands for no value. In a mean it spreads, as NaN does."""

    def apply(self, old: Array, new: Array) -> None:
        """Fills `new`. Where a length is odd, the last value is made from fewer old ones."""
        factors = tuple(map(min, self.factors, old.shape))
        for axis, (length, factor) in enumerate(zip(new.shape, factors)):
            is_odd = old.shape[axis] % factor
            if length > 1 and (is_odd or old.nbytes > AT_ONCE):
                cut = length // 2 if old.nbytes > AT_ONCE else length - 1
                for halves in zip(np.split(old, [cut * factor], axis), np.split(new, [cut], axis)):
                    self.apply(*halves)
                return
        old = dtypes.widened(old)
        if self.labels or old.dtype.kind == "b":
            new[...] = _most_frequent(_corners(old, factors))
        elif old.dtype.kind in "iu":
            new[...] = _rounded_mean(old, factors)
        else:
            with np.errstate(all="ignore"):
                new[...] = _mean(_corners(old, factors))
        for corner in () if self.gap is None or self.labels else _corners(old, factors):
            new[corner == self.gap] = self.gap


def _corners(values: Array, factors: Shape) -> list[Array]:
    """One strided view for each position in the window that becomes one value."""
    places = itertools.product(*map(range, factors))
    return [values[tuple(map(slice, at, values.shape, factors))] for at in places]


def _mean(corners: list[Array]) -> Array:
    total = corners[0].astype(np.promote_types(corners[0].dtype, np.float32))
    for corner in corners[1:]:
        total += corner
    total /= len(corners)
    return total


def _rounded_mean(values: Array, factors: Shape) -> Array:
    """Ties go to the even number."""
    if not (bits := math.prod(factors).bit_length() - 1):
        return values
    if values.itemsize < 8:
        total = _sums(values, factors, f"{values.dtype.kind}{2 * values.itemsize}")
        whole = None
    else:  # no type is wider, so the low bits are added apart
        total = _sums(values & (2**bits - 1), factors, values.dtype)
        whole = _sums(values >> bits, factors, values.dtype)
    odd = total >> bits if whole is None else (total >> bits) + whole
    odd &= 1
    total += odd
    total += 2 ** (bits - 1) - 1
    total >>= bits
    return total if whole is None else total + whole


def _sums(values: Array, factors: Shape, dtype: str | dtypes.DType) -> Array:
    """An axis at a time, since NumPy adds whole rows much faster than every other value."""
    for axis in np.flatnonzero(np.array(factors) > 1):
        before = (slice(None),) * axis
        even, odd = values[*before, 0::2], values[*before, 1::2]
        values = np.add(even, odd, dtype=dtype)
    return values


def _most_frequent(corners: list[Array]) -> Array:
    """Ties go to the smallest."""
    corners = [*map(np.ascontiguousarray, corners)]
    # A value's first corner counts all of its equals, so the later ones need not.
    best, most = corners[-1], np.zeros(corners[0].shape, np.uint8)
    for at in reversed(range(len(corners) - 1)):
        corner, count = corners[at], np.zeros_like(most)
        for later in corners[at + 1 :]:
            count += corner == later
        better = (count > most) | ((count == most) & (corner < best))
        best, most = np.where(better, corner, best), np.maximum(count, most)
    return best
