"""What a reader wants of a tile, and the two steps that lead to it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from shardwise.format.chunk import Ints, Packed
from shardwise.plan.ranges import FILE_GAP, NO_ENTRIES, Located, merge
from shardwise.plan.tiling import Position, Tiling
from shardwise.store.blocking import BufferReader, ObjectReader


class ChunkRequest(ABC):
    """The chunks wanted of one tile. After a shard has changed, its entries come again."""

    tiling: Tiling
    tile: Position
    cells: Ints
    """For each entry, its chunk's row in the shard's index."""
    work: int = 0
    """Bytes of work that each entry makes."""
    cached_bytes: int = 0
    """Bytes of work for the entries that `reduce` has found in a cache."""
    keeps = False
    """Whether it puts chunks in a cache."""

    @abstractmethod
    def on_missing_chunks(self, entries: Ints) -> None: ...

    @abstractmethod
    def on_chunks(self, found: Located, data: ObjectReader) -> None: ...

    def on_missing_objects(self, positions: Iterable[Position]) -> None:  # noqa: B027
        """These objects do not exist. Their entries come to `on_missing_chunks` as well."""

    def reduce(self, found: Located, label: str | None) -> Located:
        """Leave out what is cached under this version's label, and rows that are not needed."""
        return found

    def deliver_cached(self) -> None:  # noqa: B027
        pass

    def start_again(self) -> None:  # noqa: B027
        """What was delivered so far came from an outdated index, and all comes again."""

    def finish(self) -> None:  # noqa: B027
        """All is delivered, and the store has confirmed it. Only now is an absence certain."""


def locate(
    request: ChunkRequest, entries: Ints, rows: Ints, label: str | None
) -> tuple[Located, Ints]:
    """From each entry's row of an index: the bytes to read, and the entries that are absent."""
    starts, lengths = rows[:, 0], rows[:, 1]
    if len(starts) > 1 and (starts[1:] < starts[:-1]).any():
        order = starts.argsort(kind="stable")
        entries, starts, lengths = entries[order], starts[order], lengths[order]
    found, absent = Located(entries, starts, starts + lengths), NO_ENTRIES
    if starts.item(0) < 0:
        count = int(starts.searchsorted(0))
        found, absent = found.pick(slice(count, None)), entries[:count]
    return request.reduce(found, label), absent


def deliver(request: ChunkRequest, found: Located, absent: Ints, data: ObjectReader | None) -> None:
    """Hands a request its cached chunks, its absent ones, and those that `data` holds."""
    if request.cached_bytes:
        request.deliver_cached()
    if len(absent):
        request.on_missing_chunks(absent)
    if data and len(found.entries):
        request.on_chunks(found, data)


def load(data: ObjectReader, starts: Ints, stops: Ints) -> Packed:
    """Read ranges, in any order, with few system calls."""
    if isinstance(data, BufferReader):
        return Packed(data.data, starts - data.start, stops - data.start)
    if len(starts) == 1 or (starts[1:] == stops[:-1]).all():
        first = int(starts[0])
        return Packed(data.read(first, int(stops[-1])), starts - first, stops - first)
    order = starts.argsort(kind="stable")
    spans = merge(starts[order], stops[order], FILE_GAP, 2**62)
    joined = np.empty(sum(span.stop - span.start for span in spans), np.uint8).data
    shifts, at = np.empty_like(starts), 0
    for start, stop, ranges in spans:
        shifts[order[ranges]] = at - start
        data.read_into(start, joined[at : (at := at + stop - start)])
    return Packed(joined, starts + shifts, stops + shifts)
