"""An array's stored objects: their keys, their indexes, and what to say when one is damaged."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwise.errors import CorruptDataError
from shardwise.format import limits
from shardwise.format.chunk import DamagedChunkError, Ints, Packed
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.shard import DamagedShardError
from shardwise.plan.blocks import as_slice
from shardwise.plan.ranges import merge
from shardwise.plan.tiling import Position
from shardwise.store.direct import BufferHandle, DirectStore, Handle
from shardwise.traffic.opened import OpenedStore

FILE_GAP = 8192  # bytes that cost less to read than a system call


class Located(NamedTuple):
    """Entries of a part, with the bytes of their chunks, sorted by start."""

    entries: Ints
    starts: Ints
    stops: Ints

    def pick(self, which: slice | np.ndarray) -> "Located":
        return Located(self.entries[which], self.starts[which], self.stops[which])


def locate(entries: Ints, rows: Ints) -> tuple[Located, Ints]:
    """From each entry's row of the index: the present entries, and the absent ones."""
    starts, lengths = rows.T
    if len(starts) > 1 and (starts[1:] < starts[:-1]).any():
        order = starts.argsort(kind="stable")
        entries, starts, lengths = entries[order], starts[order], lengths[order]
    absent = 0 if starts[0] >= 0 else int(starts.searchsorted(0))
    found = Located(entries, starts, starts + lengths)
    return found.pick(slice(absent, None)) if absent else found, entries[:absent]


def load(source: Handle, starts: Ints, stops: Ints) -> Packed:
    """Read ranges, in any order, with few system calls."""
    if isinstance(source, BufferHandle):
        return Packed(source.data, starts, stops)
    if len(starts) == 1 or (starts[1:] == stops[:-1]).all():
        first = int(starts[0])
        return Packed(source.read(first, int(stops[-1])), starts - first, stops - first)
    order = starts.argsort(kind="stable")
    spans = merge(starts[order], stops[order], FILE_GAP, 2**62)
    data = np.empty(sum(span.stop - span.start for span in spans), np.uint8).data
    shifts, at = np.empty_like(starts), 0
    for start, stop, ranges in spans:
        shifts[order[ranges]] = at - start
        source.read_into(start, data[at : (at := at + stop - start)])
    return Packed(data, starts + shifts, stops + shifts)


class Objects:
    def __init__(self, store: OpenedStore, metadata: ArrayMetadata) -> None:
        self.store, self.metadata, self.channel = store, metadata, store.channel
        self.sharding = metadata.sharding
        # Whether an index tells where in the stored bytes a chunk is.
        self.ranged = self.sharding is not None and self.sharding.wrappers is None
        self.any_found = False

    def key(self, position: Position) -> str:
        return self.store.folder + self.metadata.key(position)

    def open(self, store: DirectStore, position: Position) -> Handle | None:
        """None only if the object was never written."""
        if (handle := store.open(self.key(position))) is None:
            store.check_absent(self.store.folder, [self.metadata.key(position)])
        else:
            self.any_found = True
        return handle

    def damaged(
        self, position: Position, cause: object, cell: int | None = None
    ) -> CorruptDataError:
        what = "shard" if self.sharding else "chunk"
        if self.sharding and cell is not None:
            cause = f"chunk {self.metadata.chunk_position(position, cell)}: {cause}"
        name = self.store.backend.locate(self.key(position))
        return CorruptDataError(f"{name}: damaged {what}: {cause}")

    @contextlib.contextmanager
    def naming(self, position: Position) -> Iterator[None]:
        """Give the format's errors the object's name. A chunk's row must be its cell."""
        try:
            yield
        except DamagedShardError as error:
            raise self.damaged(position, error) from error
        except DamagedChunkError as error:
            raise self.damaged(position, error, error.row) from error

    def check_size(self, position: Position, size: int) -> None:
        """Before holding an object whole."""
        if not self.ranged and size > limits.stored_bytes(self.metadata.largest_object):
            raise self.damaged(position, f"{size} bytes are far more than it can need")

    def open_up(self, position: Position, handle: Handle) -> tuple[Handle, Ints]:
        """The index of a whole object, and the bytes that it points into."""
        self.check_size(position, handle.size)
        if not self.sharding:
            return handle, np.array([[0, handle.size]])
        try:
            if not self.ranged:
                data = self.sharding.unwrap(handle.read(0, handle.size))
                handle = BufferHandle(data, handle.version)
            data = handle.read(*self.sharding.index_range(handle.size))
            return handle, self.sharding.decode_index(data)
        except DamagedShardError as error:
            raise self.damaged(position, error) from error

    def rows(self, position: Position, index: Ints, cells: Ints, size: int | None) -> Ints:
        """The checked rows of an index for some cells."""
        some = as_slice(cells)
        return self.checked(
            position, index[some] if type(some) is slice else index.take(cells, 0), size
        )

    def checked(self, position: Position, rows: Ints, size: int | None) -> Ints:
        try:
            if self.sharding:
                self.sharding.check(rows, 2**62 if size is None else size)
        except DamagedShardError as error:
            raise self.damaged(position, error) from error
        return rows
