"""The blocking array."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import ArrayLike, DTypeLike, NDArray

from shardwise.api import dask_writes
from shardwise.api.appender import Appender
from shardwise.api.dask_blocks import to_dask
from shardwise.api.html import array_html
from shardwise.api.node import Node, block
from shardwise.engine.explaining import Explanation
from shardwise.engine.progress import Progress
from shardwise.format.creation import ShapeLike
from shardwise.format.layout import Shape
from shardwise.handles.appender import AppenderHandle
from shardwise.handles.array import ArrayHandle
from shardwise.handles.batch_scope import BlockingBatch
from shardwise.handles.properties import ArrayProperties
from shardwise.plan.selection import Mode, Selection
from shardwise.plan.values import rows_of


class Array(Node[ArrayHandle], ArrayProperties):
    """A Zarr array that is indexed like NumPy's. Any number of threads may share it."""

    _name = "shardwise.Array"

    def _repr_html_(self) -> str:
        return array_html(self, self._handle.metadata)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return self.iter_many(range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a stored array cannot be used without a copy")
        values: NDArray[Any] = self[...]
        return values if dtype is None else values.astype(dtype, copy=False)

    def __getitem__(self, selection: Any) -> Any:
        return self._handle.read_blocking([self._handle.select(selection)])[0]

    def __setitem__(self, selection: Any, values: ArrayLike) -> None:
        self.write(selection, values)

    @property
    def oindex(self) -> "Indexer":
        """Lists and masks apply to their axes one by one, as with `np.ix_`."""
        return Indexer(self._handle, "outer")

    @property
    def vindex(self) -> "Indexer":
        """Lists pair up as the coordinates of points, whose axes come first in the result."""
        return Indexer(self._handle, "points")

    def read(
        self, selection: Any = ..., *, out: NDArray[Any] | None = None, progress: Progress = False
    ) -> Any:
        """`array[selection]`, optionally into `out`."""
        outs = None if out is None else [out]
        return self._handle.read_blocking([self._handle.select(selection)], outs, progress)[0]

    def read_many(
        self,
        selections: Iterable[Any],
        *,
        out: NDArray[Any] | None = None,
        progress: Progress = False,
    ) -> Any:
        """Many reads in one plan: each index and each chunk is fetched once.

        Gives a list; or `out`, which takes one result in each of its rows.
        """
        chosen = [*map(self._handle.select, selections)]
        outs = None if out is None else rows_of(out, chosen, self.dtype)
        results = self._handle.read_blocking(chosen, outs, progress)
        return results if out is None else out

    def iter_many(self, selections: Iterable[Any]) -> Iterator[Any]:
        """As `read_many`, but lazily, reading ahead within the memory budget."""
        with contextlib.closing(self._handle.read_ahead(selections)) as jobs:
            for job in jobs:
                yield from job.wait()

    def explain(self, selection: Any = ...) -> Explanation:
        """The shards, requests and bytes of a read. Fetches indexes, but no chunks."""
        return block(self._handle.explain(self._handle.select(selection)))

    def stored_chunks(self) -> list[Shape]:
        """The stored chunks, by their place in the grid of chunks. Lists the store."""
        return block(self._handle.stored_chunks())

    def to_dask(self, chunks: Any = "auto") -> Any:
        """A lazy dask array, whose blocks suit the shards unless `chunks` says otherwise."""
        return to_dask(self, chunks)

    def write(self, selection: Any, values: ArrayLike, *, progress: Progress = False) -> None:
        """`array[selection] = values`. A dask array is computed and stored shard by shard."""
        _write(self._handle, self._handle.select(selection), values, progress)

    def batch(self) -> contextlib.AbstractContextManager[None]:
        """Hold back the writes to this object in the block, then write each shard once.

        It is no transaction: the writes are stored even if the block raises, and before any read.
        """
        handle = self._handle
        return BlockingBatch(handle.enter_batch, lambda it: block(handle.leave_batch(it)))

    def refresh(self) -> None:
        """Read the metadata again, and so see what others have appended, set or replaced."""
        block(self._handle.refresh())

    def resize(self, shape: ShapeLike) -> None:
        """Values outside the new shape are erased: growing again shows the fill value there."""
        block(self._handle.resize(shape))

    def append(self, values: ArrayLike, axis: int = 0) -> Shape:
        """Grow along an axis by these values, and return the new shape. Many may append at once."""
        return block(self._handle.begin_append(values, axis))

    def appender(self, axis: int = 0) -> Appender:
        """Opens a stream of frames: each shard is stored once, and the shape grows over it."""
        return Appender(AppenderHandle(self._handle, axis))


class Indexer:
    """Indexing under the rules of `oindex` or `vindex`."""

    def __init__(self, handle: ArrayHandle, mode: Mode) -> None:
        self._handle, self._mode = handle, mode

    def __getitem__(self, selection: Any) -> Any:
        return self._handle.read_blocking([self._handle.select(selection, self._mode)])[0]

    def __setitem__(self, selection: Any, values: ArrayLike) -> None:
        _write(self._handle, self._handle.select(selection, self._mode), values, False)


def _write(handle: ArrayHandle, selection: Selection, values: Any, progress: Progress) -> None:
    if (lazy := dask_writes.large_dask_array(handle, selection, values)) is not None:
        dask_writes.assign(handle, selection, lazy, progress, lambda it: Array(it).to_dask())
    elif rest := handle.begin_write(selection, values, progress):
        block(rest)
