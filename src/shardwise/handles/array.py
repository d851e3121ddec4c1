"""An open array."""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Coroutine, Generator, Iterable, Sequence
from typing import Any

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.waiting import outlast
from shardwise.engine.options import Options
from shardwise.engine.progress import Progress, tracking
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import InvalidArgumentError, NotFoundError, ShardwiseError
from shardwise.format import documents
from shardwise.format.creation import ShapeLike
from shardwise.format.documents import Document
from shardwise.format.dtypes import Array
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.handles import resizing
from shardwise.handles.batch import Batch
from shardwise.handles.batch_block import BatchBlock
from shardwise.handles.node import NodeHandle
from shardwise.handles.read_ahead import read_ahead
from shardwise.handles.rewrites import Rewrites
from shardwise.nodes.changes import AppendClaim, change_field, stored_shape
from shardwise.nodes.files import naming
from shardwise.nodes.finding import find
from shardwise.plan.selection import Mode, Selection, select
from shardwise.plan.tiling import Tiling
from shardwise.plan.values import Wanted, allocate, as_values, broadcast
from shardwise.traffic.folder import StoreFolder


class Results:
    """The arrays that one call reads into. `outs` has one for each selection."""

    def __init__(
        self, selections: list[Selection], dtype: np.dtype[Any], outs: Sequence[Array] | None
    ) -> None:
        self._scalars = [selection.scalar and outs is None for selection in selections]
        self.wanted, self._arrays = Wanted(), list[Array]()
        for selection, out in zip(selections, outs or itertools.repeat(None)):
            array, pairs = allocate(selection, dtype, out)
            self._arrays.append(array)
            self.wanted += pairs

    def finish(self) -> list[Any]:
        return [
            array[()] if scalar else array for scalar, array in zip(self._scalars, self._arrays)
        ]


class ArrayHandle(NodeHandle):
    """A `begin_` method converts the values on the caller's thread, since computing lazy ones may
    itself need the loop. It returns a coroutine that does the rest on the loop.
    """

    def __init__(self, store: StoreFolder, document: Document, options: Options) -> None:
        super().__init__(store, document, options)
        self._use(document)
        self._rewrites = Rewrites()
        self._batch, self._current = self._new_state()

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayHandle, (self.store, self.document, self.options)

    def _use(self, document: Document) -> None:
        with naming(self.store.locate(documents.own_file(document))):
            self.metadata, self.document = ArrayMetadata(document), document

    def use_shape(self, shape: Shape) -> None:
        if shape != self.metadata.shape:
            self._use(self.document | {"shape": list(shape)})

    def _new_state(self) -> tuple[Batch, tuple[ArrayMetadata, StoredArray]]:
        stored = self._stored_as(metadata := self.metadata, None)
        return Batch(stored.budget), (metadata, stored)

    def _reset_after_fork(self) -> None:
        """The parent's batch is dropped, since the parent stores it."""
        state, here = self._new_state(), runtime.current()
        with here.shared("handles after a fork", threading.Lock):
            if self._current[1].runtime is not here:  # or another thread's batch would be lost
                self._batch, self._current = state

    def _stored_as(
        self, metadata: ArrayMetadata, budget: Budget | None, options: Options | None = None
    ) -> StoredArray:
        look = functools.partial(stored_shape, self.store, metadata.document)
        return StoredArray(self.store, metadata, options or self.options, budget, look)

    @property
    def stored(self) -> StoredArray:
        """Made anew after a fork, and whenever the metadata has changed."""
        if self._current[1].runtime is not runtime.current():
            self._reset_after_fork()
        made_from, stored = self._current
        if made_from is not (metadata := self.metadata):
            self._current = metadata, (stored := self._stored_as(metadata, stored.budget))
        return stored

    @property
    def batch(self) -> Batch:
        if self._current[1].runtime is not runtime.current():
            self._reset_after_fork()
        return self._batch

    def select(self, index: Any, mode: Mode = "numpy") -> Selection:
        return select(index, self.metadata.shape, mode)

    async def read(
        self,
        selections: list[Selection],
        outs: Sequence[Array] | None = None,
        progress: Progress = False,
        foreseen: bool = False,
    ) -> list[Any]:
        results = Results(selections, self.metadata.dtype, outs)
        await self.flush(results.wanted)
        with tracking(progress, "read") as advance:
            await self.stored.read(results.wanted, advance, foreseen)
        return results.finish()

    def read_blocking(
        self,
        selections: list[Selection],
        outs: Sequence[Array] | None = None,
        progress: Progress = False,
    ) -> list[Any]:
        results = Results(selections, self.metadata.dtype, outs)
        if self.batch:
            runtime.current().block(self.flush(results.wanted))
        with tracking(progress, "read") as advance:
            self.stored.read_blocking(results.wanted, advance)
        return results.finish()

    def read_ahead(self, indexes: Iterable[Any]) -> Generator[runtime.Job[list[Any]], None, None]:
        read = functools.partial(self.read, foreseen=True)
        return read_ahead(map(self.select, indexes), read, self.stored.budget, self.metadata.dtype)

    async def stored_chunks(self) -> list[Shape]:
        await self.flush()
        found = await (stored := self.stored).inventory(most_probes=0)
        return sorted(map(tuple, (await stored.stored_chunks(found.positions)).tolist()))

    def begin_write(
        self, selection: Selection, values: Any, progress: Progress = False
    ) -> Coroutine[Any, Any, None] | None:
        with self.checking_a_write():
            values = as_values(values, self.metadata.dtype)
            stretched = broadcast(values, selection.shape)
        if not stretched.size:
            return None
        if (block := self.batch.block_here()) and self.batch.add(block, selection, values):
            return self.flush() if self.batch.full else None
        self._warn_of_rewrites()
        return self._write([(selection, selection.align(stretched))], progress)

    def _warn_of_rewrites(self) -> None:
        self._rewrites.warn_once(self.store.url, "shard" if self.metadata.sharding else "chunk")

    @contextlib.contextmanager
    def checking_a_write(self) -> Generator[None, None, None]:
        """Refuses a read-only array, and adds the URL to errors about the arguments."""
        self.check_writable()
        try:
            yield
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{self.store.url}: {error}") from None

    async def _write(self, wanted: Wanted, progress: Progress) -> None:
        await self.flush(wanted)  # another thread's batch may hold earlier writes to these cells
        with tracking(progress, "write") as advance:
            self.store.check_still_there()
            self._rewrites.note(await self.stored.write(wanted, advance))

    def enter_batch(self, block: BatchBlock) -> None:
        self.check_writable()
        self.batch.enter(block)

    async def leave_batch(self, block: BatchBlock) -> None:
        try:
            self.batch.stop_holding(block)
            await self.flush()
        finally:
            self.batch.leave(block)

    async def flush(self, before: Wanted | None = None) -> None:
        """Store the writes that open batches hold.

        `before` is what the caller is about to read or write. A failure is then raised only if
        the batches have writes for the same objects.
        """
        if not self.batch:
            return

        def objects_of(wanted: Wanted) -> set[Shape]:
            return {part.tile for part in Tiling(self.metadata).parts(wanted)[1]}

        try:
            self.store.check_still_there()
            await self.batch.store(self.stored.write)
        except ShardwiseError:
            if before is None or objects_of(before) & objects_of(self.batch.held):
                raise

    async def refresh(self) -> None:
        await self.flush()
        async with self.metadata_lock():
            found = await find(self.store)
            if found is None or found.document["node_type"] != "array":
                raise NotFoundError(f"{self.store.url}: there is no array there any more")
            if repr(found.document) != repr(self.document):  # keep its cache if nothing changed
                self._use(found.document)
            self.stored.distrust()

    async def resize(self, wish: ShapeLike) -> None:
        with self.checking_a_write():
            new = resizing.resized(self.metadata.shape, wish)

        def unless_more_is_cut_off(stored: list[int]) -> list[int]:
            sides = zip(stored, self.metadata.shape, new)
            return stored if any(now > max(seen, wish) for now, seen, wish in sides) else [*new]

        async with self.metadata_lock():
            stored = None
            while stored != [*new]:  # again, if an append came between
                self.use_shape((await stored_shape(self.store, self.document)).shape)
                if any(map(int.__lt__, new, self.metadata.shape)):
                    await self.flush()
                    await resizing.erase_outside(self.stored, new)
                stored = await change_field(
                    self.store, self.document, "shape", unless_more_is_cut_off
                )
            self.use_shape(new)

    def begin_append(self, values: Any, axis: int) -> Coroutine[Any, Any, Shape]:
        with self.checking_a_write():
            array = as_values(values, self.metadata.dtype)
        axis = np.lib.array_utils.normalize_axis_index(axis, len(self.metadata.shape))
        if not (block := self.batch.block_here()):
            self._warn_of_rewrites()
        return self._append(array, axis, block)

    async def _append(self, values: Array, axis: int, block: BatchBlock | None) -> Shape:
        def grow(shape: Shape) -> Shape:
            with self.checking_a_write():
                return resizing.extended(shape, values.shape, axis)

        def place_in(shape: Shape) -> tuple[StoredArray, Selection]:
            metadata = ArrayMetadata(self.document | {"shape": [*shape]})
            options = dataclasses.replace(self.options, write_empty_objects=claim.may_meet_appender)
            grown = self._stored_as(metadata, self.stored.budget, options)
            start = shape[axis] - values.shape[axis]
            return grown, select((*[slice(None)] * axis, slice(start, None)), shape)

        async def give_back(shape: Shape) -> None:
            with contextlib.suppress(ShardwiseError):  # the append's own error is the one to raise
                if began_writing:  # erase them, so that they do not show when the array next grows
                    await resizing.erase(*place_in(shape))
                await claim.give_back()

        async with self.metadata_lock():
            claim, began_writing = AppendClaim(self.store, self.document), False
            try:
                grown, place = place_in(shape := await claim.make(grow))
                block = None if claim.may_meet_appender else block  # a batch stores no empty object
                if values.size and not (block and self.batch.add(block, place, values)):
                    began_writing = True
                    self._rewrites.note(await grown.write([(place, values)]))
            except BaseException:
                if claim.shape:
                    await outlast(give_back(claim.shape))
                raise
            self.use_shape(shape)
        if self.batch.full:
            await self.flush()
        return shape
