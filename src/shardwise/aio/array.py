"""The asynchronous array."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any

from numpy.typing import ArrayLike, NDArray

from shardwise.aio.appender import Appender
from shardwise.aio.node import AsyncNode, call
from shardwise.engine.explaining import Explanation
from shardwise.engine.progress import Progress
from shardwise.format.creation import ShapeLike
from shardwise.format.layout import Shape
from shardwise.handles.appender import AppenderHandle
from shardwise.handles.array import ArrayHandle
from shardwise.handles.batch_scope import BatchScope
from shardwise.handles.properties import ArrayProperties
from shardwise.plan.selection import Mode
from shardwise.plan.values import rows_of


class Array(AsyncNode[ArrayHandle], ArrayProperties):
    """A Zarr array for asyncio programs. Its methods work from any event loop."""

    _name = "shardwise.aio.Array"

    @property
    def oindex(self) -> "AsyncIndexer":
        """Lists and masks apply to their axes one by one, as with `np.ix_`."""
        return AsyncIndexer(self._handle, "outer")

    @property
    def vindex(self) -> "AsyncIndexer":
        """Lists pair up as the coordinates of points, whose axes come first in the result."""
        return AsyncIndexer(self._handle, "points")

    async def read(
        self, selection: Any = ..., *, out: NDArray[Any] | None = None, progress: Progress = False
    ) -> Any:
        """The values that NumPy would give for `array[selection]`."""
        outs = None if out is None else [out]
        return (await call(self._handle.read([self._handle.select(selection)], outs, progress)))[0]

    async def read_many(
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
        results = await call(self._handle.read(chosen, outs, progress))
        return results if out is None else out

    async def iter_many(self, selections: Iterable[Any]) -> AsyncIterator[Any]:
        """As `read_many`, but lazily, reading ahead within the memory budget."""
        with contextlib.closing(self._handle.read_ahead(selections)) as jobs:
            for job in jobs:
                for result in await job.finish():
                    yield result

    async def explain(self, selection: Any = ...) -> Explanation:
        """The shards, requests and bytes of a read. Fetches indexes, but no chunks."""
        return await call(self._handle.explain(self._handle.select(selection)))

    async def stored_chunks(self) -> list[Shape]:
        """The stored chunks, by their place in the grid of chunks. Lists the store."""
        return await call(self._handle.stored_chunks())

    async def write(self, selection: Any, values: ArrayLike, *, progress: Progress = False) -> None:
        """As NumPy's `array[selection] = values`. Leave `values` alone until it returns."""
        if rest := self._handle.begin_write(self._handle.select(selection), values, progress):
            await call(rest)

    @contextlib.asynccontextmanager
    async def batch(self) -> AsyncIterator[None]:
        """Hold back the writes to this object in the block, then write each shard once.

        It is no transaction: the writes are stored even if the block raises, and before any read.
        """
        scope = BatchScope()
        try:
            self._handle.enter_batch(scope)
            yield
        finally:
            try:
                await call(self._handle.leave_batch(scope))
            finally:
                scope.ended = True

    async def refresh(self) -> None:
        """Read the metadata again, and so see what others have appended, set or replaced."""
        await call(self._handle.refresh())

    async def resize(self, shape: ShapeLike) -> None:
        """Values outside the new shape are erased: growing again shows the fill value there."""
        await call(self._handle.resize(shape))

    async def append(self, values: ArrayLike, axis: int = 0) -> Shape:
        """Grow along an axis by these values, and return the new shape. Many may append at once."""
        return await call(self._handle.begin_append(values, axis))

    def appender(self, axis: int = 0) -> Appender:
        """Opens a stream of frames: each shard is stored once, and the shape grows over it."""
        return Appender(AppenderHandle(self._handle, axis))


class AsyncIndexer:
    """`read` and `write` under the rules of `oindex` or `vindex`."""

    def __init__(self, handle: ArrayHandle, mode: Mode) -> None:
        self._handle, self._mode = handle, mode

    async def read(self, selection: Any, *, out: NDArray[Any] | None = None) -> Any:
        chosen, outs = [self._handle.select(selection, self._mode)], None if out is None else [out]
        return (await call(self._handle.read(chosen, outs)))[0]

    async def write(self, selection: Any, values: ArrayLike) -> None:
        if rest := self._handle.begin_write(self._handle.select(selection, self._mode), values):
            await call(rest)
