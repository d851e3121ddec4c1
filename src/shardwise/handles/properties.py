"""The properties that the blocking and the asynchronous API share."""

import math
from typing import Any, Generic, TypeVar

from shardwise.format.dtypes import DType
from shardwise.format.layout import Shape
from shardwise.handles.array import ArrayHandle
from shardwise.handles.node import NodeHandle
from shardwise.traffic.stats import Stats

H = TypeVar("H", bound=NodeHandle)


class NodeProperties(Generic[H]):
    def __init__(self, handle: H) -> None:
        self._handle = handle

    @property
    def url(self) -> str:
        return self._handle.store.url

    @property
    def zarr_format(self) -> int:
        return int(self._handle.document["zarr_format"])

    @property
    def read_only(self) -> bool:
        return not self._handle.options.writable

    @property
    def stats(self) -> Stats:
        """Requests, bytes, retries, hedges and what the caches saved, since opening."""
        return self._handle.store.stats


def handle_of(node: NodeProperties[H]) -> H:
    """Returns the handle inside a public object, for our own integrations."""
    return node._handle  # noqa: SLF001


class ArrayProperties(NodeProperties[ArrayHandle]):
    _name: str

    def __repr__(self) -> str:
        return (
            f"<{self._name} {self.url} shape={self.shape} dtype={self.dtype} "
            f"chunks={self.chunks} shards={self.shards}>"
        )

    @property
    def shape(self) -> Shape:
        return self._handle.metadata.shape

    @property
    def dtype(self) -> DType:
        """In the machine's byte order, whatever is stored."""
        return self._handle.metadata.dtype

    @property
    def chunks(self) -> Shape:
        """The shape of the pieces that are compressed, and can be read, one by one."""
        return self._handle.metadata.chunks

    @property
    def shards(self) -> Shape | None:
        """The shape of each stored object; None if every chunk is its own."""
        return self._handle.metadata.shards

    @property
    def fill_value(self) -> Any:
        return self._handle.metadata.fill[()]

    @property
    def dimension_names(self) -> tuple[str | None, ...] | None:
        return self._handle.metadata.dimension_names

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the decoded values."""
        return self.size * self.dtype.itemsize
