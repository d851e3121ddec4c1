"""A stream of frames onto the end of an array.

Frames are copied into a *slab*, a buffer that ends on a border between chunks. A full slab is
encoded into its *row*, the shards that share its place along the axis. A full row is stored, and
the shape then grows over the stored rows. All but the copying is done in the background.
"""

import asyncio
import collections
import itertools
import math
import warnings
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Use
from shardwise.concurrency.semaphore import Lease
from shardwise.concurrency.waiting import cancel_all
from shardwise.engine.writing.shard_row import ShardRow
from shardwise.errors import ConflictError, InvalidArgumentError, ShardwiseError
from shardwise.format import limits
from shardwise.format.documents import own_file
from shardwise.format.dtypes import Array, DType
from shardwise.format.filters import flat_bytes
from shardwise.format.layout import Shape
from shardwise.handles.array import ArrayHandle
from shardwise.handles.timeouts import timed
from shardwise.nodes import growth
from shardwise.nodes.checks import shape_in
from shardwise.nodes.claim import ClaimLostError
from shardwise.nodes.files import read_file
from shardwise.plan.selection import Selection, select
from shardwise.plan.values import as_values
from shardwise.storage.spool import Spool

SLAB_BYTES = 4 << 20  # a slab takes several layers of small chunks, to need fewer tasks

MOST_ROWS = 256  # being stored at once; more would only wait for the limit on requests

Step = Coroutine[Any, Any, None]


class _Slab:
    """The frames from index `start` on, along its first axis. Without a lease it uses a file."""

    def __init__(
        self, start: int, shape: tuple[int, ...], dtype: DType, size: int, lease: Lease | None
    ) -> None:
        self.start, self.filled, self._lease = start, 0, lease
        self._spool = None if lease or dtype.hasobject or not size else Spool("an appender", size)
        self._values = self._spool.view(0, shape, dtype) if self._spool else np.empty(shape, dtype)

    @property
    def room(self) -> int:
        return len(self._values) - self.filled

    @property
    def frames(self) -> Array:
        return self._values[: self.filled]

    def add(self, frames: Array) -> None:
        if self._spool:
            step = (1 << 20) // self._values[:1].nbytes + 1  # frames that are converted at a time
            pieces = (frames[at : at + step] for at in range(0, len(frames), step))
            stored = (np.ascontiguousarray(piece, self._values.dtype) for piece in pieces)
            self._spool.write_at(self.frames.nbytes, map(flat_bytes, stored))
        else:
            self._values[self.filled : self.filled + len(frames)] = frames
        self.filled += len(frames)

    def unload(self) -> None:
        if self._spool:
            self._spool.unload()

    def close(self) -> None:
        self._values = np.empty(0)
        if self._lease:
            self._lease.release()
        if self._spool:
            self._spool.close()
        self._spool = None  # its map holds a descriptor, and the space on disk


@dataclass
class _Row:
    shards: ShardRow
    stop: int
    """The index along the axis at which its frames end so far."""
    encoding: list[asyncio.Task[None]] = field(default_factory=list)
    slabs: list[_Slab] = field(default_factory=list)
    storing: asyncio.Task[None] | None = None

    @property
    def stored(self) -> bool:
        task = self.storing
        return bool(task and task.done() and not task.cancelled() and not task.exception())

    def close(self) -> None:
        self.shards.close()
        while self.slabs:
            self.slabs.pop().close()


class AppenderHandle:
    """An open appender. For one caller at a time. Its coroutines run on the runtime's loop."""

    _slab: _Slab | None = None

    def __init__(self, array: ArrayHandle, axis: int) -> None:
        with array.checking_a_write():
            self._axis = np.lib.array_utils.normalize_axis_index(axis, len(array.metadata.shape))
        self.store, self.options = array.store, array.options
        self._array, self._owner, self._budget = array, runtime.current(), array.stored.budget
        self._shape: Shape = ()
        """The array's, as this appender found it or last set it."""
        self._end = 0
        """The index along the axis at which the next slab starts."""
        self._row: _Row | None = None
        self._rows = collections.deque[_Row]()
        """The rows that take no more frames, and that the shape does not cover yet."""
        self._tasks, self._progress = set[asyncio.Task[None]](), asyncio.Event()
        self._slabs_waiting, self._has_turn, self._begun = list[int](), False, False
        self._failure: BaseException | None = None
        self._reported = self._closed = False

    def close_soon(self) -> None:
        """Closes it in the background, once nobody else can. Any thread may call it, any time."""
        if self._begun and not self._closed and self._owner is runtime.current():
            runtime.Job(self._close_unwatched(), self._owner.loop).start()

    async def _close_unwatched(self) -> None:
        try:
            await self.close()
        except ShardwiseError as error:
            message = f"an appender was never closed, and its last frames are lost: {error}"
            warnings.warn(message, stacklevel=1)

    # On the caller's thread

    def append(self, values: Any) -> Iterator[Step]:
        """Copies the values. The caller runs each yielded coroutine on the loop, then resumes."""
        self.check_usable()
        if not self._begun:
            yield self.begin()
        with self._array.checking_a_write():
            metadata = self._array.metadata
            values = as_values(values, metadata.dtype, metadata.keeps_nan)
            growth.extended(self._shape, values.shape, self._axis)
        frames = np.moveaxis(values, self._axis, 0) if self._axis else values
        while len(frames):
            if self._slab is None:
                yield self._open_slab()
            slab = self._slab
            assert slab
            some, frames = frames[: slab.room], frames[slab.room :]
            slab.add(some)
            if not slab.room:
                yield self._pass_on_slab()

    def check_not_forked(self) -> None:
        self._owner.check_not_forked("this appender")

    def check_usable(self) -> None:
        self.check_not_forked()
        self._raise_failure()
        if self._closed:
            raise InvalidArgumentError(f"{self.store.url}: this appender is closed")

    def _raise_failure(self) -> None:
        if self._failure:
            self._reported = True
            raise self._failure

    # On the loop, while the caller waits

    @timed
    async def begin(self) -> None:
        if self._begun:
            return
        await self._array.flush()
        store = self.store
        async with self._array.metadata_lock():
            self._document = document = self._array.document
            self._layout = self._array.metadata.layout
            file = await read_file(store, own_file(document))
            self._array.use_shape(shape := shape_in(store, document, file.document))
        self._shape, self._end = shape, shape[self._axis]
        endless = *shape[: self._axis], limits.LENGTH, *shape[self._axis + 1 :]
        self._stored = await self._array.stored.with_shape(endless)
        await self._owner.before_exit(self._close_unwatched)
        self._checks, self._begun = self._start(growth.check_can_grow(store, document)), True

    @timed
    async def _open_slab(self) -> None:
        metadata, axis, start = self._stored.metadata, self._axis, self._end
        frame = (*metadata.shape[:axis], *metadata.shape[axis + 1 :])
        frame_bytes, depth = math.prod(frame) * metadata.dtype.itemsize, metadata.chunks[axis]
        if start % depth:
            count = -start % depth
        else:
            room = min(SLAB_BYTES, self._budget.limits.appender_slab)
            # Strings may be of any length.
            layers = 1 if metadata.dtype.hasobject else room // max(depth * frame_bytes, 1)
            count = min(max(layers, 1) * depth, self._room_in_row(start))
        lease = await self._wait_for_room(size := count * frame_bytes)
        self._slab = _Slab(start, (count, *frame), metadata.dtype, size, lease)

    def _room_in_row(self, start: int) -> int:
        depth = self._stored.metadata.object_shape[self._axis]
        return depth - start % depth

    async def _wait_for_room(self, size: int) -> Lease | None:
        """A lease for a slab; or None if waiting would not help, so that it goes in a file."""
        most = self._budget.limits.appender_slabs

        def has_room() -> bool:
            in_files = sum(row.shards.spool is not None and not row.stored for row in self._rows)
            waiting = self._slabs_waiting
            fits = sum(waiting) + size <= most and not self._stored.metadata.dtype.hasobject
            fits |= len(waiting) < 2
            return fits and in_files < 2 and len(self._rows) < MOST_ROWS

        while True:
            await self._until(has_room)
            lease = self._budget.lease_if_free(Use.KEEP, size) if size <= most else None
            if lease or size > most / 2 or not (self._slabs_waiting or self._rows):
                return lease
            self._progress.clear()
            await self._progress.wait()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not (self._failure or condition()):
            self._progress.clear()
            await self._progress.wait()
        self._raise_failure()

    @timed
    async def _pass_on_slab(self) -> None:
        self._raise_failure()
        slab, self._slab = self._slab, None
        if not (slab and slab.filled):
            return slab.close() if slab else None
        axis, metadata, stop = self._axis, self._stored.metadata, slab.start + slab.filled
        row = self._row = self._row or _Row(self._stored.shard_row(axis, slab.start), stop)
        place = select((*[slice(None)] * axis, slice(slab.start, stop)), metadata.shape)
        frames, self._end, row.stop = np.moveaxis(slab.frames, 0, axis), stop, stop
        row.slabs.append(slab)
        if frames.size and (slab.start % metadata.chunks[axis] or slab.room):
            row.shards.add_unencoded(place, frames)
        elif frames.size:
            self._slabs_waiting.append(frames.nbytes)
            row.encoding.append(self._start(self._encode(row, place, slab)))
        if stop % metadata.object_shape[axis] == 0:
            self._end_row()

    def _end_row(self) -> None:
        if row := self._row:
            self._row = None
            self._rows.append(row)
            self._progress.set()
            if not self._has_turn:
                self._has_turn = True
                self._start(self._take_turns())

    @timed
    async def flush(self) -> None:
        await self._pass_on_slab()
        self._end_row()
        await self._until(lambda: not self._tasks)

    async def close(self) -> None:
        """A failure that an earlier call has raised is not raised again."""
        if self._closed:
            return
        try:
            if not self._reported:
                await self.flush()
        finally:
            self._closed = True
            try:
                await cancel_all(self._tasks)
            finally:
                for buffer in self._slab, self._row, *self._rows:
                    if buffer:
                        buffer.close()
                self._owner.finishers.discard(self._close_unwatched)

    # In the background

    def _start(self, work: Step) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) and not self._failure:
                self._failure = self._lost() if isinstance(error, ClaimLostError) else error
                for other in self._tasks:
                    other.cancel()
            self._progress.set()

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)
        return task

    def _lost(self) -> ConflictError:
        return ConflictError(
            f"{self.store.url}: another writer has appended to it or resized it, so this "
            f"appender has stopped; it has stored its frames up to the shape {self._shape}"
        )

    async def _encode(self, row: _Row, place: Selection, slab: _Slab) -> None:
        await row.shards.encode(place, np.moveaxis(slab.frames, 0, self._axis), slab.unload)
        self._slabs_waiting.remove(slab.frames.nbytes)
        row.slabs.remove(slab)
        slab.close()

    async def _take_turns(self) -> None:
        """Holds the turn only while it has rows to store, so that an idle stream stops nobody.

        It is taken while a row is still being encoded, which hides its round trips.
        """
        array, axis = self._array, self._axis
        await asyncio.wait([self._checks])
        self._checks.result()
        while self._rows:
            task = growth.appending(axis, self._rows[-1].stop - self._shape[axis])
            async with growth.take_turn(array.store, self._document, self.options, task) as turn:
                if turn.shape != self._shape:
                    raise ClaimLostError
                try:
                    while self._rows:
                        await self._grow(turn)
                finally:
                    await cancel_all([row.storing for row in self._rows if row.storing])
        self._has_turn = False

    async def _grow(self, turn: growth.Turn) -> None:
        """Starts to store new rows, and grows the shape over the first ones that are stored."""
        first = self._rows[0]
        for row in self._rows:
            if not row.storing and (row is first or not row.shards.continues):
                row.storing = asyncio.create_task(self._store(turn, row))
                row.storing.add_done_callback(lambda _: self._progress.set())
        if not (first.storing and first.storing.done()):
            self._progress.clear()
            await self._progress.wait()
            return
        first.storing.result()
        done = [*itertools.takewhile(lambda row: row.stored, self._rows)]
        shape = *self._shape[: self._axis], done[-1].stop, *self._shape[self._axis + 1 :]
        await turn.set_shape(shape, self._show)
        for _ in done:
            self._rows.popleft()
        self._progress.set()

    async def _store(self, turn: growth.Turn, row: _Row) -> None:
        if row.encoding:
            await asyncio.wait(row.encoding)
        for task in row.encoding:
            task.result()
        await turn.store(row.shards, self._axis, row.stop)
        row.close()

    def _show(self, shape: Shape) -> None:
        self._shape = shape
        if self._array.metadata.layout == self._layout:  # unless it was refreshed to another
            self._array.use_shape(shape)
