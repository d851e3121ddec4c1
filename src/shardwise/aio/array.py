"""The asynchronous array."""

import contextlib
import functools
import math
from collections.abc import AsyncIterator, Generator, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwise import runtime
from shardwise.aio import values as pairing
from shardwise.aio.documents import naming, read_file
from shardwise.aio.node import DEFAULT_MEMORY, Node, Options
from shardwise.aio.objects import Objects
from shardwise.aio.prefetch import prefetch
from shardwise.aio.progress import Progress, tracking
from shardwise.aio.reader import Explanation, Reader
from shardwise.aio.writer import Writer
from shardwise.errors import InvalidArgumentError, MetadataError, NotFoundError
from shardwise.format import documents
from shardwise.format.creation import ShapeLike, as_shape
from shardwise.format.documents import Document
from shardwise.format.dtypes import DType
from shardwise.format.metadata import ArrayMetadata
from shardwise.plan.selection import Mode, Selection, select
from shardwise.traffic.gate import Gate
from shardwise.traffic.opened import OpenedStore
from shardwise.traffic.tasks import each

Shape = tuple[int, ...]


class ArrayProperties:
    """The description of an array, which the blocking and the asynchronous one share."""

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


class _Engine:
    """The parts of an open array that belong to one process and one shape."""

    def __init__(self, store: OpenedStore, metadata: ArrayMetadata, options: Options) -> None:
        self.runtime, self._options = runtime.current(), options
        self.objects = Objects(store, metadata)
        if options.max_memory:
            self.budget = Gate(options.max_memory)
        else:
            self.budget = self.runtime.shared("memory", lambda: Gate(DEFAULT_MEMORY))
        self.reader = Reader(self.objects, self.budget, options.cache_bytes)

    @functools.cached_property
    def writer(self) -> Writer:
        order, keep_empty = self._options.order, self._options.write_empty_chunks
        return Writer(self.objects, self.budget, order, keep_empty, self._has_grown)

    async def stored_shape(self) -> Shape:
        store = self.objects.store
        name = "zarr.json" if self.objects.metadata.zarr_format == 3 else ".zarray"
        if (document := (await read_file(store, name))[0]) is None:
            raise NotFoundError(f"{store.locate(name)}: no longer exists")
        with naming(store.locate(name)):
            rank = len(self.objects.metadata.shape)
            return documents.lengths(document.get("shape"), "shape", 0, rank)

    async def _has_grown(self) -> bool:
        return any(map(int.__gt__, await self.stored_shape(), self.objects.metadata.shape))


class Array(Node, ArrayProperties):
    """A Zarr array for asyncio programs. Its methods work from any event loop."""

    def __init__(self, store: OpenedStore, document: Document, options: Options) -> None:
        super().__init__(store, document, options)
        with naming(store.locate("zarr.json" if document["zarr_format"] == 3 else ".zarray")):
            self._metadata = ArrayMetadata(document)
        self._parts = _Engine(store, self._metadata, options)
        self._batch: pairing.Batch | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Array, (self._store, self._document, self._options)

    def __repr__(self) -> str:
        return (
            f"<shardwise.aio.Array {self.url} shape={self.shape} dtype={self.dtype} "
            f"chunks={self.chunks} shards={self.shards}>"
        )

    @property
    def _engine(self) -> _Engine:
        parts = self._parts
        if parts.runtime is not runtime.current() or parts.objects.metadata is not self._metadata:
            parts = self._parts = _Engine(self._store, self._metadata, self._options)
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
            await runtime.current().call(self._engine.reader.read(wanted, advance))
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
        metadata, found = self._metadata, list[Shape]()

        async def add(position: Shape) -> None:
            index = await self._engine.reader.index(position) if self.shards else np.zeros((1, 2))
            cells = [] if index is None else np.flatnonzero(index[:, 0] >= 0).tolist()
            found.extend(metadata.chunk_position(position, cell) for cell in cells)

        await self._flush()
        await runtime.current().call(each(add, await self._stored_objects()))
        counts = [-(-length // chunk) for length, chunk in zip(self.shape, self.chunks)]
        return sorted(chunk for chunk in found if all(map(int.__lt__, chunk, counts)))

    async def _stored_objects(self) -> dict[Shape, int]:
        """Their sizes, by position."""
        listed = {self._metadata.position(key): size async for key, size in self._store.list()}
        return {position: size for position, size in listed.items() if position is not None}

    async def write(self, selection: Any, values: ArrayLike, *, progress: Progress = False) -> None:
        """As NumPy's `array[selection] = values`. Leave `values` alone until it returns."""
        await self._write(select(selection, self.shape), values, progress)

    async def _write(self, selection: Selection, values: Any, progress: Progress = False) -> None:
        self._check_writable()
        values = pairing.as_values(values, self.dtype)
        stretched = pairing.broadcast(values, selection.shape)
        if not stretched.size:
            return
        if self._batch:
            self._batch.add(selection, values)
            return
        wanted = [(selection, selection.align(stretched))]
        with tracking(progress, "write") as advance:
            await runtime.current().call(self._engine.writer.write(wanted, advance))

    @contextlib.asynccontextmanager
    async def batch(self) -> AsyncIterator[None]:
        """Hold this object's writes back, then write each shard once.

        It is no transaction: the writes are stored even if the block raises, and before any read.
        """
        self._check_writable()
        batch = self._batch = self._batch or pairing.Batch(int(self._engine.budget.capacity) // 2)
        batch.depth += 1
        try:
            yield
        finally:
            try:  # every block stores, as an inner one may be another thread's
                await self._flush()
            finally:
                batch.depth -= 1
                if not batch.depth:
                    self._batch = None

    async def _flush(self) -> None:
        async def store(batch: pairing.Batch) -> None:
            async with batch.storing:
                while writes := batch.writes[:]:
                    await self._engine.writer.write(writes)
                    del batch.writes[: len(writes)]

        if self._batch:
            await runtime.current().call(store(self._batch))

    async def resize(self, shape: ShapeLike) -> None:
        """Values outside the new shape are erased: growing again shows the fill value there."""
        self._check_writable()
        try:
            new = as_shape(shape if np.ndim(shape) else [shape], "the new shape", 0, self.ndim)
        except MetadataError as error:
            raise InvalidArgumentError(f"{self.url}: {error}") from error
        await self._refresh_shape()
        if any(map(int.__lt__, new, self.shape)):
            await self._flush()
            await self._erase_outside(new)
        await self._set_shape(new)

    async def append(self, values: ArrayLike, axis: int = 0) -> Shape:
        """Grow along an axis by these values, and return the new shape."""
        self._check_writable()
        array = pairing.as_values(values, self.dtype)
        axis = np.lib.array_utils.normalize_axis_index(axis, self.ndim)
        await self._refresh_shape()
        before, length, after = self.shape[:axis], self.shape[axis], self.shape[axis + 1 :]
        if array.ndim != self.ndim or array.shape != (*before, array.shape[axis], *after):
            raise InvalidArgumentError(
                f"{self.url}: cannot append {array.shape} to {self.shape} along axis {axis}"
            )
        await self._set_shape((*before, length + array.shape[axis], *after))
        await self.write((*[slice(None)] * axis, slice(length, None)), array)
        return self.shape

    async def _refresh_shape(self) -> None:
        self._use_shape(await runtime.current().call(self._engine.stored_shape()))

    async def _set_shape(self, shape: Shape) -> None:
        await self._change("shape", lambda _: list(shape))
        self._use_shape(shape)

    def _use_shape(self, shape: Shape) -> None:
        if shape != self.shape:
            self._document = self._document | {"shape": list(shape)}
            self._metadata = ArrayMetadata(self._document)

    async def _erase_outside(self, shape: Shape) -> None:
        """Visits only stored objects, so that a sparse array costs what it holds."""
        metadata, gone, edges = self._metadata, [], pairing.Wanted()
        for position in await self._stored_objects():
            box = [slice(p * n, (p + 1) * n) for p, n in zip(position, metadata.object_shape)]
            if any(side.start >= length for side, length in zip(box, shape)):
                gone.append(metadata.key(position))
                continue
            for axis, length in enumerate(shape):
                edge = select(
                    (*box[:axis], slice(length, box[axis].stop), *box[axis + 1 :]), self.shape
                )
                if 0 not in edge.shape:
                    edges.append((edge, np.broadcast_to(metadata.fill, edge.shape)))
        await each(self._store.delete, gone)
        await runtime.current().call(self._engine.writer.write(edges))


class Indexer:
    """`read` and `write` under the rules of `oindex` or `vindex`."""

    def __init__(self, array: Array, mode: Mode) -> None:
        self._array, self._mode = array, mode

    async def read(self, selection: Any, *, out: NDArray[Any] | None = None) -> Any:
        return (await self._array._read([select(selection, self._array.shape, self._mode)], out))[0]

    async def write(self, selection: Any, values: ArrayLike) -> None:
        await self._array._write(select(selection, self._array.shape, self._mode), values)
