"""The description of an array, which the blocking and the asynchronous one share."""

import math
from typing import Any

from shardwise.format.dtypes import DType
from shardwise.format.metadata import ArrayMetadata

Shape = tuple[int, ...]


class ArrayProperties:
    _metadata: ArrayMetadata

    @property
    def shape(self) -> Shape:
        return self._metadata.shape

    @property
    def dtype(self) -> DType:
        """In the machine's byte order, whatever is stored."""
        return self._metadata.dtype

    @property
    def chunks(self) -> Shape:
        """The shape of the pieces that are compressed, and can be read, one by one."""
        return self._metadata.chunks

    @property
    def shards(self) -> Shape | None:
        """The shape of each stored object; None if every chunk is its own."""
        return self._metadata.shards

    @property
    def fill_value(self) -> Any:
        return self._metadata.fill[()]

    @property
    def dimension_names(self) -> tuple[str | None, ...] | None:
        return self._metadata.dimension_names

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Decoded."""
        return self.size * self.dtype.itemsize
