"""An open array."""

import contextlib
import functools
import itertools
import operator
import threading
from collections.abc import Coroutine, Generator, Iterable, Sequence
from typing import Any

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.engine.explaining import Explanation
from shardwise.engine.options import Options
from shardwise.engine.progress import Progress, tracking
from shardwise.engine.rectilinear import READ_ONLY, open_stored
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import InvalidArgumentError, NotFoundError, ShardwiseError
from shardwise.format import documents
from shardwise.format.creation import ShapeLike
from shardwise.format.documents import Document
from shardwise.format.dtypes import Array
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.handles.batch import HeldWrites
from shardwise.handles.batch_scope import BatchScope
from shardwise.handles.iterating import read_in_order
from shardwise.handles.node import NodeHandle
from shardwise.handles.rewrites import Rewrites
from shardwise.handles.timeouts import timed
from shardwise.nodes import growth
from shardwise.nodes.checks import ArrayCheck, OutdatedError
from shardwise.nodes.claim import ClaimCheck
from shardwise.nodes.files import naming
from shardwise.nodes.finding import Found
from shardwise.nodes.recovery import find_or_explain
from shardwise.plan.selection import Mode, Selection, select
from shardwise.plan.tiling import Tiling
from shardwise.plan.values import Wanted, allocate, as_values, broadcast
from shardwise.storage.base import Storage


class Results:
    """The arrays that one call reads into. `outs` has one for each selection."""

    def __init__(
        self, selections: list[Selection], dtype: np.dtype[Any], outs: Sequence[Array] | None
    ) -> None:
        self._scalars = [selection.scalar and outs is None for selection in selections]
        self.wanted: Wanted = []
        self._arrays: list[Array] = []
        for selection, out in zip(selections, outs or itertools.repeat(None)):
            array, pairs = allocate(selection, dtype, out)
            self._arrays.append(array)
            self.wanted += pairs

    def finish(self) -> list[Any]:
        return [
            array[()] if scalar else array for scalar, array in zip(self._scalars, self._arrays)
        ]


class ArrayHandle(NodeHandle):
    """An open array.

    A `begin_` method converts the values on the caller's thread, since computing lazy ones may
    itself need the loop. It returns a coroutine that does the rest on the loop.
    """

    def __init__(
        self,
        store: Storage,
        document: Document,
        options: Options,
        listed_in: Storage | None = None,
        claim: ClaimCheck | None = None,
    ) -> None:
        """`listed_in` is as for `ArrayCheck`. An array that is still being made has a `claim`."""
        super().__init__(store, document, options)
        self._listed_in, self._claim = listed_in, claim
        self._use(document)
        self._has_only_grown = True
        self._rewrites = Rewrites()
        self._batch, self._current = self._new_state()

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayHandle, (self.store, self.document, self.options, self._listed_in, self._claim)

    def _use(self, document: Document) -> None:
        with naming(self.store.locate(documents.own_file(document))):
            self.metadata, self.document = ArrayMetadata(document), document

    def use_shape(self, shape: Shape) -> None:
        if shape != self.metadata.shape:
            self._has_only_grown &= all(map(operator.ge, shape, self.metadata.shape))
            self._use(self.document | {"shape": list(shape)})

    def _new_state(self) -> tuple[HeldWrites, tuple[ArrayMetadata, StoredArray]]:
        stored = self._stored_as(metadata := self.metadata, None)
        return HeldWrites(stored.budget), (metadata, stored)

    def _reset_after_fork(self) -> None:
        """Gives a forked child its own state. The parent's batch is the parent's to store."""
        state, here = self._new_state(), runtime.current()
        with here.shared("handles after a fork", threading.Lock):
            if self._current[1].runtime is not here:  # or another thread's batch would be lost
                self._batch, self._current = state

    def _stored_as(self, metadata: ArrayMetadata, budget: Budget | None) -> StoredArray:
        store, document = self.store, metadata.document
        if self._claim:
            return StoredArray(store, metadata, self.options, budget, self._claim)
        check = ArrayCheck(store, document, self._listed_in)
        read_shape = functools.partial(growth.stored_shape, store, document)
        return open_stored(store, metadata, self.options, budget, check, read_shape)

    @property
    def stored(self) -> StoredArray:
        """The engine's array, made anew after a fork and whenever the metadata has changed."""
        if self._current[1].runtime is not runtime.current():
            self._reset_after_fork()
        made_from, stored = self._current
        if made_from is not (metadata := self.metadata):
            stored = self._stored_as(metadata, stored.budget)
            self._current = metadata, stored
        return stored

    def _stored_for(self, wanted: Wanted) -> StoredArray:
        """Raises if the cells were chosen before another task shrank or refreshed this handle."""
        shape = (stored := self.stored).metadata.shape
        if not (self._has_only_grown or all(selection.fits(shape) for selection, _ in wanted)):
            raise OutdatedError(f"{self.store.url}: was shrunk or replaced during this call")
        return stored

    @property
    def batch(self) -> HeldWrites:
        if self._current[1].runtime is not runtime.current():
            self._reset_after_fork()
        return self._batch

    def select(self, index: Any, mode: Mode = "numpy") -> Selection:
        return select(index, self.metadata.shape, mode)

    @timed
    async def read(
        self,
        selections: list[Selection],
        outs: Sequence[Array] | None = None,
        progress: Progress = False,
        reads_ahead: bool = True,
    ) -> list[Any]:
        results = Results(selections, self.metadata.dtype, outs)
        stored = self._stored_for(results.wanted)
        await self.flush(results.wanted)
        with tracking(progress, "read") as advance:
            await stored.read(results.wanted, advance, reads_ahead)
        return results.finish()

    def read_blocking(
        self,
        selections: list[Selection],
        outs: Sequence[Array] | None = None,
        progress: Progress = False,
    ) -> list[Any]:
        if self.options.timeout:  # only the loop can cancel it
            return runtime.current().block(self.read(selections, outs, progress))
        results = Results(selections, self.metadata.dtype, outs)
        if self.batch:
            runtime.current().block(self.flush(results.wanted))
        with tracking(progress, "read") as advance:
            self._stored_for(results.wanted).read_blocking(results.wanted, advance)
        return results.finish()

    def read_ahead(self, indexes: Iterable[Any]) -> Generator[runtime.Job[list[Any]], None, None]:
        read = functools.partial(self.read, reads_ahead=False)
        return read_in_order(
            map(self.select, indexes), read, self.stored.budget, self.metadata.dtype
        )

    @timed
    async def explain(self, selection: Selection) -> Explanation:
        return await self.stored.explain(selection)

    @timed
    async def stored_chunks(self) -> list[Shape]:
        await self.flush()
        found = await (stored := self.stored).inventory(most_probes=0)
        return sorted(map(tuple, (await stored.stored_chunks(found.positions)).tolist()))

    def begin_write(
        self, selection: Selection, values: Any, progress: Progress = False
    ) -> Coroutine[Any, Any, None] | None:
        with self.checking_a_write():
            values = as_values(values, self.metadata.dtype, self.metadata.keeps_nan)
            stretched = broadcast(values, selection.shape)
        if not stretched.size:
            return None
        if (scope := self.batch.scope_here()) and self.batch.add(scope, selection, values):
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
            if self.metadata.edges:
                raise InvalidArgumentError(READ_ONLY)
            yield
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{self.store.url}: {error}") from None

    @timed
    async def _write(self, wanted: Wanted, progress: Progress) -> None:
        await self.flush(wanted)  # another thread's batch may hold earlier writes to these cells
        with tracking(progress, "write") as advance:
            if not self._claim:
                self.store.check_still_there()
            self._rewrites.note(await self._stored_for(wanted).write(wanted, advance))

    def enter_batch(self, scope: BatchScope) -> None:
        self.check_writable()
        self.batch.enter(scope)

    async def leave_batch(self, scope: BatchScope) -> None:
        try:
            self.batch.stop_holding(scope)
            await self.flush()
        finally:
            self.batch.leave(scope)

    @timed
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
            await self.batch.store(lambda held, *rest: self._stored_for(held).write(held, *rest))
        except ShardwiseError:
            if before is None or objects_of(before) & objects_of(self.batch.held):
                raise

    @timed
    async def refresh(self) -> None:
        await self.flush()
        async with self.metadata_lock():
            before = self.metadata
            found = await find_or_explain(self.store, self.options.writable)
            if not isinstance(found, Found) or found.document["node_type"] != "array":
                why = found if isinstance(found, str) else "there is no array there any more"
                raise NotFoundError(f"{self.store.url}: {why}")
            grown = self.metadata
            if repr(found.document) != repr(self.document):  # keep its cache if nothing changed
                self._has_only_grown = False
                self._use(found.document)
            if grown is not before and grown.layout == self.metadata.layout:  # by an appender
                self.use_shape(tuple(map(max, grown.shape, self.metadata.shape)))
            self.stored.note_change()

    @timed
    async def resize(self, wish: ShapeLike) -> None:
        with self.checking_a_write():
            new = growth.resized(seen := self.metadata.shape, wish)

        async def attempt(turn: growth.Turn) -> None:
            sides = zip(turn.shape, seen, new)
            if any(stored > max(known, wish) for stored, known, wish in sides):
                raise OutdatedError(
                    f"{self.store.url}: has grown to {turn.shape} since this handle saw it, so "
                    f"resizing it to {new} would erase what was added; refresh() it first"
                )
            await turn.resize(self.stored, new, self.use_shape)

        await self.flush()
        async with self.metadata_lock():
            task = {"resizing": None}
            await growth.in_a_turn(self.store, self.document, self.options, task, attempt)

    def begin_append(self, values: Any, axis: int) -> Coroutine[Any, Any, Shape]:
        with self.checking_a_write():
            array = as_values(values, self.metadata.dtype, self.metadata.keeps_nan)
        axis = np.lib.array_utils.normalize_axis_index(axis, len(self.metadata.shape))
        self._warn_of_rewrites()
        return self._append(array, axis)

    @timed
    async def _append(self, values: Array, axis: int) -> Shape:
        task = growth.appending(axis, values.shape[axis] if axis < values.ndim else 0)

        async def attempt(turn: growth.Turn) -> Shape:
            with self.checking_a_write():
                shape = growth.extended(turn.shape, values.shape, axis)
            self._rewrites.note(await turn.append(self.stored, values, axis, shape))
            await turn.set_shape(shape, self.use_shape)
            return shape

        async with self.metadata_lock():
            return await growth.in_a_turn(self.store, self.document, self.options, task, attempt)
