"""What a reader wants of a tile, and the two steps that every source takes for it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardwise.format.chunk import Ints, Packed
from shardwise.plan.ranges import merge
from shardwise.plan.tiling import Position, Tiling
from shardwise.store.blocking import BufferHandle, Handle

FILE_GAP = 8192  # bytes that cost less to read than a system call
INLINE_WORK = 256 << 10  # bytes that decode in about the time of a hop to a worker and back


class Located(NamedTuple):
    """Entries of a demand, with the bytes of their chunks, sorted by start."""

    entries: Ints
    starts: Ints
    stops: Ints

    def pick(self, which: slice | np.ndarray) -> "Located":
        return Located(self.entries[which], self.starts[which], self.stops[which])

    @property
    def size(self) -> int:
        """In bytes. A chunk counts once, however many entries want it."""
        lengths = self.stops - self.starts
        return int(lengths[:1].sum() + lengths[1:][self.starts[1:] != self.starts[:-1]].sum())


NO_ENTRIES = np.zeros(0, np.int64)
NOTHING = Located(NO_ENTRIES, NO_ENTRIES, NO_ENTRIES)


class Demand(ABC):
    """The chunks wanted of one tile. After a shard has changed, its entries come again."""

    tiling: Tiling
    tile: Position
    cells: Ints
    """For each entry, its chunk's row in the shard's index."""
    work: int = 0
    """Bytes of work that each entry makes."""
    at_hand: int = 0
    """Bytes of work for the entries that `reduce` has found in a cache."""
    keeps = False
    """Whether it puts chunks in a cache."""

    @abstractmethod
    def absent(self, entries: Ints) -> None: ...

    @abstractmethod
    def present(self, found: Located, held: Handle) -> None: ...

    def lacks(self, positions: Iterable[Position]) -> None:  # noqa: B027
        """These objects do not exist. Their entries come to `absent` as well."""

    def reduce(self, found: Located, label: str | None) -> Located:
        """Leave out what is cached under this version's label, and rows that are not needed."""
        return found

    def deliver_at_hand(self) -> None:  # noqa: B027
        pass


def locate(demand: Demand, entries: Ints, rows: Ints, label: str | None) -> tuple[Located, Ints]:
    """From each entry's row of an index: the bytes to read, and the entries that are absent."""
    starts, lengths = rows[:, 0], rows[:, 1]
    if len(starts) > 1 and (starts[1:] < starts[:-1]).any():
        order = starts.argsort(kind="stable")
        entries, starts, lengths = entries[order], starts[order], lengths[order]
    found, absent = Located(entries, starts, starts + lengths), NO_ENTRIES
    if starts[0] < 0:
        count = int(starts.searchsorted(0))
        found, absent = found.pick(slice(count, None)), entries[:count]
    return demand.reduce(found, label), absent


def deliver(demand: Demand, found: Located, absent: Ints, held: Handle | None) -> None:
    """A worker calls this with a file, and the loop with a reply."""
    if demand.at_hand:
        demand.deliver_at_hand()
    if len(absent):
        demand.absent(absent)
    if held and len(found.entries):
        demand.present(found, held)


def load(held: Handle, starts: Ints, stops: Ints) -> Packed:
    """Read ranges, in any order, with few system calls."""
    if isinstance(held, BufferHandle):
        return Packed(held.data, starts - held.start, stops - held.start)
    if len(starts) == 1 or (starts[1:] == stops[:-1]).all():
        first = int(starts[0])
        return Packed(held.read(first, int(stops[-1])), starts - first, stops - first)
    order = starts.argsort(kind="stable")
    spans = merge(starts[order], stops[order], FILE_GAP, 2**62)
    data = np.empty(sum(span.stop - span.start for span in spans), np.uint8).data
    shifts, at = np.empty_like(starts), 0
    for start, stop, ranges in spans:
        shifts[order[ranges]] = at - start
        held.read_into(start, data[at : (at := at + stop - start)])
    return Packed(data, starts + shifts, stops + shifts)
