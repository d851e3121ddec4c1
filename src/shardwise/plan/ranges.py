"""Byte ranges, merged and split for a link."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from shardwise.format.chunk import Ints

FILE_GAP = 8192  # bytes that cost less to read than a system call


class Located(NamedTuple):
    """Numbered entries, each with a range of bytes, sorted by start."""

    entries: Ints
    starts: Ints
    stops: Ints

    def pick(self, which: slice | np.ndarray) -> "Located":
        return Located(self.entries[which], self.starts[which], self.stops[which])

    @property
    def total(self) -> int:
        """The bytes of all entries' ranges."""
        if len(self.entries) > 32:
            return int((self.stops - self.starts).sum())
        return sum(self.stops.tolist()) - sum(self.starts.tolist())

    @property
    def size(self) -> int:
        """In bytes. A range counts once, however many entries want it."""
        lengths = self.stops - self.starts
        return int(lengths[:1].sum() + lengths[1:][self.starts[1:] != self.starts[:-1]].sum())


NO_ENTRIES = np.zeros(0, np.int64)
NOTHING = Located(NO_ENTRIES, NO_ENTRIES, NO_ENTRIES)


class Span(NamedTuple):
    """One request for the bytes `start:stop`, which hold the ranges numbered `ranges`."""

    start: int
    stop: int
    ranges: slice


def merge(starts: Ints, stops: Ints, gap: int, longest: int) -> list[Span]:
    """Join ranges, sorted by start, across gaps up to `gap`, into spans of about `longest`."""
    if len(starts) < 2:
        return [Span(int(a), int(b), slice(0, 1)) for a, b in zip(starts, stops)]
    reach = np.maximum.accumulate(stops)
    edges = [0, *(np.flatnonzero(starts[1:] - reach[:-1] > gap) + 1).tolist(), len(starts)]
    spans = []
    for first, last in itertools.pairwise(edges):
        start, stop = int(starts[first]), int(reach[last - 1])
        if stop - start <= longest or last - first == 1:
            spans.append(Span(start, stop, slice(first, last)))
            continue
        marks = [at for at, _ in split(start, stop, longest)]
        cuts = sorted({*(first + starts[first:last].searchsorted(marks)).tolist(), last})
        spans += [
            Span(int(starts[a]), int(stops[a:b].max()), slice(a, b))
            for a, b in itertools.pairwise(cuts)
        ]
    return spans


def widest_gap(starts: Ints, stops: Ints, max_overfetch: float) -> int:
    """The most that `merge` may join across, to span at most that many times the needed bytes."""
    if math.isinf(max_overfetch) or len(starts) < 2:
        return 2**62
    reach = np.maximum.accumulate(stops)
    gaps = np.sort((starts[1:] - reach[:-1]).clip(0))
    wasted = gaps.cumsum()
    needed = max(1, int(reach[-1] - starts[0] - wasted[-1]))
    affordable = int(wasted.searchsorted((max_overfetch - 1) * needed, "right"))
    return int(gaps[affordable]) - 1 if affordable < len(gaps) else 2**62


def split(start: int, stop: int, longest: int) -> list[tuple[int, int]]:
    """Even pieces of at most `longest`."""
    count = max(1, -(-(stop - start) // longest))
    return [*itertools.pairwise(start + (stop - start) * i // count for i in range(count + 1))]
