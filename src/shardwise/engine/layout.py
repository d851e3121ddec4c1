"""An array's stored objects: their keys, their indexes, and what to say when one is damaged."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwise.errors import CorruptDataError, NotFoundError
from shardwise.format import limits
from shardwise.format.chunk import DamagedChunkError, Ints
from shardwise.format.dtypes import Array
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.shard import DamagedShardError, cells_in_order
from shardwise.plan.blocks import as_slice
from shardwise.plan.strings import total_length
from shardwise.plan.tiling import Position
from shardwise.storage.base import Storage
from shardwise.store.blocking import BufferReader, ObjectReader
from shardwise.store.contract import ObjectInfo

UNSEEN_STRINGS = 16 << 20  # bytes that a chunk of strings is taken to need, until one is seen


class ShardIndex(NamedTuple):
    """An unsharded chunk counts as a shard of one cell."""

    rows: Ints
    size: int | None
    """The length of the object that the rows point into, if it is known."""


class ShardLayout:
    def __init__(self, store: Storage, metadata: ArrayMetadata) -> None:
        self.store, self.metadata, self.sharding = store, metadata, metadata.sharding
        self.wrapped = self.sharding is not None and self.sharding.wrappers is not None
        """Whether a codec around each shard leaves no part of it readable alone."""
        self.ranged = self.sharding is not None and not self.wrapped
        """Whether an index tells where in the stored bytes a chunk is."""
        self._largest = math.inf if self.ranged else limits.stored_bytes(metadata.largest_object)
        self._measured, self._has_strings = 0, metadata.dtype.hasobject

    @property
    def chunk_bytes(self) -> int:
        """The memory that a decoded chunk takes. For strings, the most seen so far, or a guess."""
        if not self._has_strings:
            return self.metadata.codec.nbytes
        return self._measured or max(self.metadata.codec.nbytes, UNSEEN_STRINGS)

    def note_decoded(self, chunk: Array) -> None:
        if self._has_strings:
            self._measured = max(self._measured, chunk.nbytes + total_length(chunk))

    @functools.cached_property
    def identity(self) -> str:
        """Equal only where stored objects mean the same. For the names in caches."""
        return repr({**self.metadata.document, "attributes": None, "shape": None})

    @functools.cached_property
    def usual_places(self) -> Ints:
        """Each cell's place in the order that zarr-python and shardwise write by default."""
        return cells_in_order(self.metadata.grid, self.metadata.strides, "morton").argsort()

    def objects_per_tile(self, writing: bool) -> int:
        # Behind a link, a shard's index may save fetching the rest of it.
        if self.wrapped or self._has_strings or (self.sharding and self.store.latency):
            return 1
        return self.store.objects_per_tile(self.metadata.object_weight, writing)

    def name(self, position: Position) -> str:
        return self.store.locate(self.metadata.key(position))

    def damaged(
        self, position: Position, cause: object, cell: int | None = None
    ) -> CorruptDataError:
        what = "shard" if self.sharding else "chunk"
        if self.sharding and cell is not None:
            cause = f"chunk {self.metadata.chunk_position(position, cell)}: {cause}"
        return CorruptDataError(f"{self.name(position)}: damaged {what}: {cause}")

    def absent(self, position: Position, cell: int) -> NotFoundError:
        chunk = self.metadata.chunk_position(position, cell)
        return NotFoundError(
            f'{self.name(position)}: chunk {chunk} is not stored, and missing="raise". Most '
            "writers store no chunk that holds only the fill value"
        )

    @contextlib.contextmanager
    def naming(self, position: Position) -> Iterator[None]:
        """Give the format's errors the object's name. A chunk's row must be its cell."""
        try:
            yield
        except DamagedShardError as error:
            raise self.damaged(position, error) from error
        except DamagedChunkError as error:
            raise self.damaged(position, error, error.row) from error

    def check_size(self, position: Position, size: int | None) -> None:
        """Refuse an object that is too large to be real, before it is held whole."""
        if size and size > self._largest:
            raise self.damaged(position, f"{size} bytes are far more than it can need")

    def read_index(
        self, position: Position, data: ObjectReader, info: ObjectInfo | None = None
    ) -> tuple[ObjectReader, ShardIndex]:
        """The bytes that an object's index points into, and that index.

        Given the object's `info`, `data` need hold only the end where the index is.
        """
        self.check_size(position, data.size)
        if not self.sharding:
            return data, ShardIndex(np.array([[0, data.size]]), data.size)
        try:
            if self.wrapped:
                unwrapped = BufferReader(
                    self.sharding.unwrap(data.read(0, data.size)), data.version
                )
                unwrapped.settled, data, info = data.settled, unwrapped, None
            # Bytes of its own, since a view would keep the whole shard alive in a cache.
            encoded = bytes(data.read(*self.sharding.index_range(data.size)))
            return data, ShardIndex(self.sharding.decode_index(encoded), (info or data).size)
        except DamagedShardError as error:
            raise self.damaged(position, error) from error

    def rows(self, position: Position, index: ShardIndex, cells: Ints | None = None) -> Ints:
        """An index's rows for some cells or all, once they are known to lie within the shard."""
        which = slice(None) if cells is None else as_slice(cells) if len(cells) > 256 else cells
        rows = index.rows[which] if isinstance(which, slice) else index.rows.take(which, 0)
        try:
            if self.sharding:
                self.sharding.check(rows, 2**62 if index.size is None else index.size)
        except DamagedShardError as error:
            raise self.damaged(position, error) from error
        return rows
