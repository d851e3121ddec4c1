"""Encoded chunks that wait for the rest of their shard."""

import functools

import numpy as np

from shardwise.engine.chunk_request import load
from shardwise.format.chunk import Ints
from shardwise.format.shard import Encoded
from shardwise.plan.edit import OldChunks
from shardwise.store.blocking import ObjectReader
from shardwise.store.contract import Buffer

_APART = 1 << 44  # bytes, which no shard reaches


class _SideBySide(ObjectReader):
    """Several readers as one, with the n-th from offset n * `_APART` on."""

    def __init__(self, readers: list[ObjectReader | None]) -> None:
        self._readers = readers

    def _find(self, offset: int) -> tuple[ObjectReader, int]:
        reader = self._readers[offset // _APART]
        assert reader
        return reader, offset % _APART

    def read(self, start: int, stop: int) -> Buffer:
        reader, at = self._find(start)
        return reader.read(at, at + stop - start)

    def read_into(self, start: int, target: memoryview) -> None:
        reader, at = self._find(start)
        reader.read_into(at, target)


class HeldChunks:
    """The chunks of one object. An `Edit` takes them for stored chunks, and copies them."""

    def __init__(self) -> None:
        self.size = 0
        self._readers, self._rows = list[ObjectReader](), list[tuple[Ints, Ints, Ints]]()
        self._empty = list[Ints]()

    def add(self, cells: Ints, chunks: Encoded, data: ObjectReader, start: int) -> None:
        """Of these cells, `chunks` are those that are not empty, and are in `data` from `start`."""
        self._readers.append(data)
        starts = len(self._readers) * _APART + start + chunks.lengths.cumsum() - chunks.lengths
        self._rows.append((chunks.cells, starts, chunks.lengths))
        self._empty.append(np.setdiff1d(cells, chunks.cells, assume_unique=True))
        self.size += int(chunks.lengths.sum())

    def alone(self, cells: int) -> OldChunks:
        """As `over`, for an object of so many cells that is not stored yet."""
        return self.over(np.full((cells, 2), -1), None)

    def over(self, rows: Ints, stored: ObjectReader | None) -> OldChunks:
        """These chunks, laid over those of a `stored` object whose index is `rows`."""
        rows = rows.copy()
        for cells in self._empty:
            rows[cells] = -1
        for cells, starts, lengths in self._rows:
            rows[cells, 0], rows[cells, 1] = starts, lengths
        return OldChunks(rows, functools.partial(load, _SideBySide([stored, *self._readers])))
