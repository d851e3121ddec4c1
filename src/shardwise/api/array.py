"""The blocking array."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import ArrayLike, DTypeLike, NDArray

from shardwise import aio
from shardwise.aio.batch_block import BlockingBatch
from shardwise.aio.progress import Progress, tracking
from shardwise.aio.properties import ArrayProperties, Shape
from shardwise.aio.reader import Explanation
from shardwise.api.node import Node, block
from shardwise.format.creation import ShapeLike
from shardwise.format.metadata import ArrayMetadata
from shardwise.plan.selection import Mode, Selection, select


class Array(Node[aio.Array], ArrayProperties):
    """A Zarr array that is indexed like NumPy's. Any number of threads may share it."""

    @property
    def _metadata(self) -> ArrayMetadata:  # type: ignore[override]
        return self._inner._metadata

    def __repr__(self) -> str:
        return repr(self._inner).replace(".aio.", ".", 1)

    def _repr_html_(self) -> str:
        from shardwise.api.html import array_html

        return array_html(self._inner)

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
        inner, chosen = self._inner, select(selection, self.shape)
        small = None if inner._batch else inner._engine.reader.read_small(chosen)
        return self._read([chosen])[0] if small is None else small

    def __setitem__(self, selection: Any, values: ArrayLike) -> None:
        self._write(select(selection, self.shape), values)

    @property
    def oindex(self) -> "Indexer":
        """Lists and masks apply to their axes one by one, as with `np.ix_`."""
        return Indexer(self, "outer")

    @property
    def vindex(self) -> "Indexer":
        """Lists pair up as the coordinates of points, whose axes come first in the result."""
        return Indexer(self, "points")

    def read(
        self, selection: Any = ..., *, out: NDArray[Any] | None = None, progress: Progress = False
    ) -> Any:
        """`array[selection]`, optionally into `out`."""
        return self._read([select(selection, self.shape)], out, progress)[0]

    def read_many(self, selections: Iterable[Any], *, progress: Progress = False) -> list[Any]:
        """Many reads in one plan: each index and each chunk is fetched once."""
        shape = self.shape
        return self._read([select(selection, shape) for selection in selections], None, progress)

    def iter_many(self, selections: Iterable[Any]) -> Iterator[Any]:
        """As `read_many`, but lazily, reading ahead within the memory budget."""
        with contextlib.closing(self._inner._prefetch(selections)) as jobs:
            for job in jobs:
                yield from job.wait()

    def _read(
        self,
        selections: list[Selection],
        out: NDArray[Any] | None = None,
        progress: Progress = False,
    ) -> list[Any]:
        inner = self._inner
        if inner._batch:
            block(inner._flush())
        with (
            inner._reading(selections, out) as (wanted, results),
            tracking(progress, "read") as advance,
        ):
            inner._engine.read_blocking(wanted, advance)
        return results

    def explain(self, selection: Any = ...) -> Explanation:
        """The shards, requests and bytes of a read. Fetches indexes, but no chunks."""
        return block(self._inner.explain(selection))

    def stored_chunks(self) -> list[Shape]:
        """The stored chunks, by their place in the grid of chunks. Lists the store."""
        return block(self._inner.stored_chunks())

    def to_dask(self, chunks: Any = "auto") -> Any:
        """A lazy dask array, whose blocks suit the shards unless `chunks` says otherwise."""
        from shardwise.integrations.dask import to_dask

        return to_dask(self, chunks)

    def write(self, selection: Any, values: ArrayLike, *, progress: Progress = False) -> None:
        """`array[selection] = values`."""
        self._write(select(selection, self.shape), values, progress)

    def _write(self, selection: Selection, values: Any, progress: Progress = False) -> None:
        if rest := self._inner._begin_write(selection, values, progress):
            block(rest)

    def batch(self) -> contextlib.AbstractContextManager[None]:
        """Hold back the writes to this object in the block, then write each shard once.

        It is no transaction: the writes are stored even if the block raises, and before any read.
        """
        inner = self._inner
        return BlockingBatch(inner._enter_batch, lambda it: block(inner._leave_batch(it)))

    def refresh(self) -> None:
        """Read the metadata again, and so see what others have appended, set or replaced."""
        block(self._inner.refresh())

    def resize(self, shape: ShapeLike) -> None:
        """Values outside the new shape are erased: growing again shows the fill value there."""
        block(self._inner.resize(shape))

    def append(self, values: ArrayLike, axis: int = 0) -> Shape:
        """Grow along an axis by these values, and return the new shape. Many may append at once."""
        return block(self._inner._begin_append(values, axis))


class Indexer:
    """Indexing under the rules of `oindex` or `vindex`."""

    def __init__(self, array: Array, mode: Mode) -> None:
        self._array, self._mode = array, mode

    def __getitem__(self, selection: Any) -> Any:
        return self._array._read([select(selection, self._array.shape, self._mode)])[0]

    def __setitem__(self, selection: Any, values: ArrayLike) -> None:
        self._array._write(select(selection, self._array.shape, self._mode), values)
