"""The values of a pyramid's level from those of the level before, as tensorstore makes them."""

import itertools
import math
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

from shardwise.conversion import grids
from shardwise.format import dtypes
from shardwise.format.chunk import Ints
from shardwise.format.dtypes import Array
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.nodata import NoData

AT_ONCE = 1 << 20  # bytes, so that the sums stay in the processor's cache

Factors: TypeAlias = tuple[int | Fraction, ...]
"""For each axis, how many values become one. Of a `Fraction`, the middle one is taken."""


class Downsampling(NamedTuple):
    factors: Factors
    """1 or 2, except for labels that follow the levels of their image."""
    labels: bool
    """Whether it takes the most frequent value, rather than the mean."""
    nodata: NoData = NoData()
    """In a mean it spreads, as NaN does."""

    def source_of(self, box: grids.Box, shape: Shape) -> grids.Box:
        """The part of the level before, which has that shape, from which a box is made."""
        start = tuple(math.floor(at * factor) for at, factor in zip(box.start, self.factors))
        stop = (math.ceil(at * factor) for at, factor in zip(box.stop, self.factors))
        return grids.Box(start, tuple(map(min, stop, shape)))

    def reached(self, chunks: Ints, old: ArrayMetadata, new: ArrayMetadata) -> Ints:
        """The new level's chunks into which these chunks of the level before reach."""
        found = self.overlapping(chunks, old.chunks, old, new.chunks)[1]
        return grids.distinct(found[(found < grids.counts(new.shape, new.chunks)).all(axis=1)])

    def overlapping(
        self, pieces: Ints, piece: Shape, old: ArrayMetadata, part: Shape
    ) -> tuple[Ints, Ints]:
        """As `grids.overlapping`, for pieces of the level before and parts of the new one."""
        finer = tuple(factor.denominator for factor in self.factors)
        covered = grids.times(part, tuple(factor.numerator for factor in self.factors))
        box = grids.whole(grids.times(old.shape, finer))
        return grids.overlapping(pieces, grids.times(piece, finer), box, covered)

    def apply(self, old: Array, new: Array, start: Shape = ()) -> None:
        """Fills `new`, which begins at `start` in its level, from `source_of` its box."""
        for axis, (factor, first) in enumerate(zip(self.factors, start)):
            if isinstance(factor, Fraction):
                middles = 2 * np.arange(first, first + new.shape[axis]) + 1
                places = middles * factor.numerator // (2 * factor.denominator)
                old = old.take(places - math.floor(first * factor), axis)
        if meant := self.nodata.meant:
            old, new = old.view(meant), new.view(meant)
        self._reduce(old, new, tuple(n if isinstance(n, int) else 1 for n in self.factors))

    def _reduce(self, old: Array, new: Array, factors: Shape) -> None:
        """Fills `new` from `old`. Where a length is odd, the last value is made from fewer."""
        factors = tuple(map(min, factors, old.shape))
        for axis, (length, factor) in enumerate(zip(new.shape, factors)):
            is_odd = old.shape[axis] % factor
            if length > 1 and (is_odd or old.nbytes > AT_ONCE):
                cut = length // 2 if old.nbytes > AT_ONCE else length - 1
                for some, part in zip(
                    np.split(old, [cut * factor], axis), np.split(new, [cut], axis)
                ):
                    self._reduce(some, part, factors)
                return
        old = dtypes.widened(old)
        if self.labels or old.dtype.kind == "b":
            new[...] = _most_frequent(_corners(old, factors))
            return
        if old.dtype.kind in "iu":
            new[...] = _rounded_mean(old, factors)
        else:
            with np.errstate(all="ignore"):
                new[...] = _mean(_corners(old, factors))
        self.nodata.spread(_corners(old, factors), new)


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
    """Averages integers. Ties go to the even number."""
    bits = math.prod(factors).bit_length() - 1
    if not bits:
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
    """Sums pairs an axis at a time, as NumPy adds whole rows faster than every other value."""
    for axis in np.flatnonzero(np.array(factors) > 1):
        before = (slice(None),) * axis
        even, odd = values[*before, 0::2], values[*before, 1::2]
        values = np.add(even, odd, dtype=dtype)
    return values


def _most_frequent(corners: list[Array]) -> Array:
    """Finds the mode of each window. Ties go to the smallest."""
    corners = [*map(np.ascontiguousarray, corners)]
    # A value's first corner counts all of its equals, so the later ones need not.
    best = corners[-1]
    most = np.zeros(best.shape, np.uint8)
    for at in reversed(range(len(corners) - 1)):
        corner = corners[at]
        count = np.zeros_like(most)
        for later in corners[at + 1 :]:
            count += corner == later
        better = (count > most) | ((count == most) & (corner < best))
        best, most = np.where(better, corner, best), np.maximum(count, most)
    return best
