"""The asynchronous array."""

import contextlib
import os
from collections.abc import AsyncIterator, Coroutine, Generator, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwise import runtime
from shardwise.aio import resizing
from shardwise.aio import values as pairing
from shardwise.aio.batch import Batch
from shardwise.aio.batch_block import BatchBlock
from shardwise.aio.changes import Claim, change_field
from shardwise.aio.documents import find, naming
from shardwise.aio.engine import Engine
from shardwise.aio.node import DEFAULT_MEMORY, Node, Options
from shardwise.aio.prefetch import prefetch
from shardwise.aio.progress import Progress, tracking
from shardwise.aio.properties import ArrayProperties, Shape
from shardwise.aio.reader import Explanation
from shardwise.errors import InvalidArgumentError, NotFoundError, ShardwiseError
from shardwise.format import documents
from shardwise.format.creation import ShapeLike
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.plan.selection import Mode, Selection, select
from shardwise.traffic.opened import OpenedStore
from shardwise.traffic.tasks import outlast


class Array(Node, ArrayProperties):
    """A Zarr array for asyncio programs. Its methods work from any event loop."""

    def __init__(self, store: OpenedStore, document: Document, options: Options) -> None:
        super().__init__(store, document, options)
        self._use(document)
        self._parts = Engine(store, self._metadata, options)
        self._batch = self._new_batch()

    def __reduce__(self) -> tuple[Any, ...]:
        return Array, (self._store, self._document, self._options)

    def __repr__(self) -> str:
        return (
            f"<shardwise.aio.Array {self.url} shape={self.shape} dtype={self.dtype} "
            f"chunks={self.chunks} shards={self.shards}>"
        )

    @property
    def _engine(self) -> Engine:
        parts = self._parts
        if parts.runtime is not runtime.current() or parts.metadata is not self._metadata:
            parts = self._parts = Engine(self._store, self._metadata, self._options)
        return parts

    @property
    def oindex(self) -> "Indexer":
        """Lists and masks apply to their axes one by one, as with `np.ix_`."""
        return Indexer(self, "outer")

    @property
    def vindex(self) -> "Indexer":
        """Lists pair up as the coordinates of points, whose axes come first in the result."""
        return Indexer(self, "points")

    async def read(
        self, selection: Any = ..., *, out: NDArray[Any] | None = None, progress: Progress = False
    ) -> Any:
        """The values that NumPy would give for `array[selection]`."""
        return (await self._read([select(selection, self.shape)], out, progress))[0]

    async def read_many(
        self, selections: Iterable[Any], *, progress: Progress = False
    ) -> list[Any]:
        """Many reads in one plan: each index and each chunk is fetched once."""
        return await self._read([select(s, self.shape) for s in selections], None, progress)

    async def iter_many(self, selections: Iterable[Any]) -> AsyncIterator[Any]:
        """As `read_many`, but lazily, reading ahead within the memory budget."""
        with contextlib.closing(self._prefetch(selections)) as jobs:
            for job in jobs:
                for result in await job.finish():
                    yield result

    def _prefetch(self, selections: Iterable[Any]) -> Generator[runtime.Job[list[Any]], None, None]:
        most_values = int(self._engine.budget.capacity) // 2 // self.dtype.itemsize
        return prefetch((select(s, self.shape) for s in selections), self._read, most_values)

    @contextlib.contextmanager
    def _reading(
        self, selections: list[Selection], out: NDArray[Any] | None
    ) -> Generator[tuple[pairing.Wanted, list[Any]], None, None]:
        """What to read; and the results, which are final once the block has ended."""
        wanted, results = pairing.Wanted(), []
        for selection in selections:
            result, pairs = pairing.allocate(selection, self.dtype, out)
            results.append(result)
            wanted += pairs
        yield wanted, results
        if out is None:
            results[:] = [r[()] if s.scalar else r for s, r in zip(selections, results)]
        elif results[0] is not out:
            out[...], results[0] = results[0], out

    async def _read(
        self,
        selections: list[Selection],
        out: NDArray[Any] | None = None,
        progress: Progress = False,
    ) -> list[Any]:
        await self._flush()
        with (
            self._reading(selections, out) as (wanted, results),
            tracking(progress, "read") as advance,
        ):
            await runtime.current().call(self._engine.read(wanted, advance))
        return results

    async def explain(self, selection: Any = ...) -> Explanation:
        """The shards, requests and bytes of a read. Fetches indexes, but no chunks."""
        chosen = select(selection, self.shape)
        if 0 in chosen.shape:
            return Explanation()
        nothing = chosen.align(np.broadcast_to(np.uint8(0), chosen.shape))
        return await runtime.current().call(self._engine.reader.explain(chosen, nothing))

    async def stored_chunks(self) -> list[Shape]:
        """The stored chunks, by their place in the grid of chunks. Lists the store."""
        await self._flush()
        return await runtime.current().call(self._engine.stored_chunks())

    async def write(self, selection: Any, values: ArrayLike, *, progress: Progress = False) -> None:
        """As NumPy's `array[selection] = values`. Leave `values` alone until it returns."""
        await self._write(select(selection, self.shape), values, progress)

    async def _write(self, selection: Selection, values: Any, progress: Progress = False) -> None:
        if rest := self._begin_write(selection, values, progress):
            await runtime.current().call(rest)

    def _begin_write(
        self, selection: Selection, values: Any, progress: Progress
    ) -> Coroutine[Any, Any, None] | None:
        """The part for the caller's thread, since lazy values may themselves need the loop."""
        values = self._as_values(values)
        try:
            stretched = pairing.broadcast(values, selection.shape)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{self.url}: {error}") from None
        if not stretched.size:
            return None
        if (block := self._batch.block_here()) and self._batch.add(block, selection, values):
            return self._flush() if self._batch.full else None
        return self._store_values([(selection, selection.align(stretched))], progress)

    def _as_values(self, values: Any) -> NDArray[Any]:
        self._check_writable()
        try:
            return pairing.as_values(values, self.dtype)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{self.url}: {error}") from None

    async def _store_values(self, wanted: pairing.Wanted, progress: Progress) -> None:
        await self._flush()  # a batch that this write is not in may hold older ones
        with tracking(progress, "write") as advance:
            await self._engine.write(wanted, advance)

    @contextlib.asynccontextmanager
    async def batch(self) -> AsyncIterator[None]:
        """Hold back the writes to this object in the block, then write each shard once.

        It is no transaction: the writes are stored even if the block raises, and before any read.
        """
        block = BatchBlock()
        try:
            self._enter_batch(block)
            yield
        finally:
            await self._leave_batch(block)

    def _enter_batch(self, block: BatchBlock) -> None:
        self._check_writable()
        if self._batch.owner != os.getpid():
            self._batch = self._new_batch()
        self._batch.enter(block)

    async def _leave_batch(self, block: BatchBlock) -> None:
        try:
            if self._batch.owner == os.getpid():
                self._batch.stop_holding(block)
                await self._flush()
        finally:
            if self._batch.owner == os.getpid():
                self._batch.leave(block)

    def _new_batch(self) -> Batch:
        return Batch((self._options.max_memory or DEFAULT_MEMORY) // 2)

    async def _flush(self) -> None:
        if self._batch:
            await runtime.current().call(self._batch.store(self._engine.write))

    async def refresh(self) -> None:
        """Read the metadata again, and so see what others have appended, set or replaced."""

        async def in_turn() -> None:
            async with self._turn():
                found = await find(self._store)
                if found is None or found.document["node_type"] != "array":
                    raise NotFoundError(f"{self.url}: there is no array there any more")
                self._use(found.document)

        await self._flush()
        await runtime.current().call(in_turn())

    async def resize(self, shape: ShapeLike) -> None:
        """Values outside the new shape are erased: growing again shows the fill value there."""
        self._check_writable()
        await runtime.current().call(self._resize(resizing.resized(self.url, self.shape, shape)))

    async def _resize(self, new: Shape) -> None:
        def unless_more_is_cut_off(stored: list[int]) -> list[int]:
            more = any(now > max(seen, wish) for now, seen, wish in zip(stored, self.shape, new))
            return stored if more else [*new]

        async with self._turn():
            stored = None
            while stored != [*new]:  # again, if an append came between
                self._use_shape((await self._engine.stored_shape()).shape)
                if any(map(int.__lt__, new, self.shape)):
                    await self._flush()
                    await resizing.erase_outside(self._engine, new)
                stored = await change_field(
                    self._store, self._document, "shape", unless_more_is_cut_off
                )
            self._use_shape(new)

    async def append(self, values: ArrayLike, axis: int = 0) -> Shape:
        """Grow along an axis by these values, and return the new shape. Many may append at once."""
        return await runtime.current().call(self._begin_append(values, axis))

    def _begin_append(self, values: Any, axis: int) -> Coroutine[Any, Any, Shape]:
        """As `_begin_write`."""
        array = self._as_values(values)
        axis = np.lib.array_utils.normalize_axis_index(axis, self.ndim)
        return self._append(array, axis, self._batch.block_here())

    async def _append(self, values: NDArray[Any], axis: int, block: BatchBlock | None) -> Shape:
        def place_in(shape: Shape) -> tuple[Engine, Selection]:
            grown = Array(self._store, self._document | {"shape": [*shape]}, self._options)
            start = shape[axis] - values.shape[axis]
            return grown._engine, select((*[slice(None)] * axis, slice(start, None)), shape)

        async def give_back(shape: Shape) -> None:
            with contextlib.suppress(ShardwiseError):  # the first error counts
                if began_writing:  # or those values would show when the array next grows
                    await resizing.erase(*place_in(shape))
                await claim.give_back()

        async with self._turn():
            claim, began_writing = Claim(self._store, self._document), False
            try:
                shape = await claim.make(
                    lambda s: resizing.extended(self.url, s, values.shape, axis)
                )
                grown, place = place_in(shape)
                if values.size and block:
                    self._use_shape(shape)
                if values.size and not (block and self._batch.add(block, place, values)):
                    began_writing = True
                    await grown.write([(place, values)])
            except BaseException:
                if claim.shape:
                    await outlast(give_back(claim.shape))
                raise
            self._use_shape(shape)
        if self._batch.full:
            await self._flush()
        return shape

    def _use_shape(self, shape: Shape) -> None:
        if shape != self.shape:
            self._use(self._document | {"shape": list(shape)})

    def _use(self, document: Document) -> None:
        with naming(self._store.locate(documents.own_file(document))):
            self._metadata, self._document = ArrayMetadata(document), document


class Indexer:
    """`read` and `write` under the rules of `oindex` or `vindex`."""

    def __init__(self, array: Array, mode: Mode) -> None:
        self._array, self._mode = array, mode

    async def read(self, selection: Any, *, out: NDArray[Any] | None = None) -> Any:
        return (await self._array._read([select(selection, self._array.shape, self._mode)], out))[0]

    async def write(self, selection: Any, values: ArrayLike) -> None:
        await self._array._write(select(selection, self._array.shape, self._mode), values)
