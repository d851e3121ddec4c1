"""Reading ahead of a loop with a steady stride.

The chunks of its next steps are fetched into the cache. Where `max_age` lets values be kept, small
steps within one layer of chunks are also read as one, so that most cost only a copy.
"""

import asyncio
import contextlib
import functools
import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.tuning import Rule
from shardwise.engine.caching import CachePolicy, CachingDecode, ChunkCache, Pattern
from shardwise.engine.chunk_request import ChunkRequest
from shardwise.engine.decoding import Chunk, Context, by_chunk
from shardwise.engine.reader import Reader
from shardwise.errors import ShardwiseError
from shardwise.format.chunk import Ints
from shardwise.format.dtypes import Array
from shardwise.plan.blocks import WHOLE
from shardwise.plan.ranges import Located
from shardwise.plan.selection import Selection
from shardwise.plan.stepping import Stepping
from shardwise.plan.values import Wanted
from shardwise.storage.versions import NEVER
from shardwise.store.blocking import ObjectReader

Jobs = list[runtime.Job[None]]

STEADY = 3  # reads in a row; any two have a stride
# Steps ahead, as a share of those made so far. This bounds what is wasted when the loop ends.
AHEAD_SHARE = 0.5
MOST_JOBS = 64
MOST_GATHERED = 4 << 20  # bytes; past it, planning is a small part of a read
CACHE_SHARE = 0.75  # for the chunks of the present step and of those ahead


class Prefetch(CachingDecode):
    """Chunks that go into the cache, and nowhere else."""

    _may_trim = False

    def on_missing_chunks(self, entries: Ints) -> None:
        pass

    def reduce(self, found: Located, label: str | None) -> Located:
        found = super().reduce(found, label)
        self._hits, self.cached_bytes = None, 0
        return found

    def on_chunks(self, found: Located, data: ObjectReader) -> None:
        if self._name:
            super().on_chunks(found, data)
        self._context.layout.store.counts.bytes_ahead += found.size

    def _decode(self, found: Located, data: ObjectReader) -> None:
        self._decode_each(by_chunk(found), data)

    def _decode_each(self, chunks: Iterable[Chunk], data: ObjectReader) -> None:
        for entry, chunk in self._each_decoded(chunks, data):
            self._keep(entry, chunk)


class _Loop:
    """Reads that differ only in where they start along one axis."""

    def __init__(self, axis: int, stride: int) -> None:
        self.axis, self.stride, self.steps = axis, stride, 2
        self.pace = float("inf")
        """Seconds from one read to the next, when it does not have to wait."""
        self.frontier: int | None = None
        """Along the axis, the chunk furthest ahead that has been asked for."""
        self.jobs: dict[runtime.Job[None], range] = {}
        """The fetches under way, each with its chunks along the axis."""


class Step:
    """One read of a loop. It is to wait for the `jobs`, read `wanted`, and set `as_of`."""

    as_of = NEVER
    """When the store had nothing newer than what was read."""

    def __init__(self, wanted: Wanted, pattern: Pattern = Pattern.NONE, jobs: Jobs | None = None):
        self.wanted, self.pattern, self.jobs = wanted, pattern, jobs

    def find(self, axis: int, picks: list[range]) -> Array | None:
        """The values of another step, if they are among this one's."""
        ((selection, values),) = self.wanted
        ours: list[Any] = selection.picks
        pick, held = picks[axis], ours[axis]
        if picks != [*ours[:axis], pick, *ours[axis + 1 :]]:
            return None
        if not (pick and held.step == 1 and pick.start in held and pick[-1] in held):
            return None
        before = [slice(None)] * axis
        onwards = values[(*before, slice(pick.start - held.start, None, pick.step))]
        return onwards[(*before, slice(len(pick)))]


class ReadAhead:
    """Reads ahead of one array's loop. Any thread may use it."""

    def __init__(self, reader: Reader, cache: ChunkCache, context: Context) -> None:
        self._reader, self._cache, self._context = reader, cache, context
        self._metadata, self._storage = reader.layout.metadata, reader.layout.store
        self._last: list[range] = []
        self._last_at, self._stepping_now = 0.0, threading.Lock()
        self._loop: _Loop | None = None
        self._name = object()
        self._gathers = reader.versions.options.max_age > 0 and not self._metadata.dtype.hasobject
        self._gathers &= Rule.GATHER not in runtime.current().tuning.without

    def take(self, wanted: Wanted) -> bool:
        """Does a read from steps that were read as one, if they hold it and may be trusted."""
        if not (self._gathers and len(wanted) == 1 and (loop := self._loop)):
            return False
        ((selection, target),) = wanted
        gathered: Step | None = self._cache.get(self._name)
        if not (gathered and (picks := _ranges(selection))):
            return False
        values = gathered.find(loop.axis, picks)
        if values is None or not self._reader.versions.is_trusted(gathered.as_of):
            return False
        target[...] = values
        self._storage.counts.checks_saved += 1
        if self._stepping_now.acquire(blocking=False):
            try:
                if self._move_to(picks) == (loop.axis, loop.stride):
                    self._follow(picks)
            finally:
                self._stepping_now.release()
        return True

    @contextlib.contextmanager
    def step(self, wanted: Wanted, may_gather: bool) -> Iterator[Step]:
        """Around a read that `take` could not do."""
        if not self._stepping_now.acquire(blocking=False):
            self._last = []  # reads that overlap are no loop: their caller is ahead already
            yield Step(wanted)
            return
        try:
            step = Step(wanted, *self._begin(wanted[0][0] if len(wanted) == 1 else None))
            loop, picks = self._loop, self._last
            is_steady = may_gather and step.pattern is not Pattern.NONE
            if not (is_steady and loop and picks and (cells := self._stretch(loop, picks))):
                yield step
                return
            wide: list[Any] = [*picks[: loop.axis], cells, *picks[loop.axis + 1 :]]
            values = np.empty(shape := tuple(map(len, wide)), self._metadata.dtype)
            step.wanted, step.pattern = [(Selection(wide, (), shape), values)], Pattern.SLIDING
            yield step
            step.jobs, wanted[0][1][...] = None, step.find(loop.axis, picks)
            self._cache.put(self._name, step, values.nbytes)
        except BaseException:
            self._follow([])
            raise
        finally:
            self._stepping_now.release()

    def _stretch(self, loop: _Loop, picks: list[range]) -> range | None:
        """Along the loop's axis, the cells of this step and of those to be read with it."""
        if not self._gathers or self._skips_much(loop, picks):
            return None
        cell = math.prod(map(len, picks)) // len(picks[loop.axis]) * self._metadata.dtype.itemsize
        most = min(MOST_GATHERED, self._cache.capacity // 8) // cell
        return self._stepping(loop, picks).stretch(most)

    def _begin(self, selection: Selection | None) -> tuple[Pattern, Jobs]:
        picks = _ranges(selection) if selection else []
        if picks != self._last:
            self._follow(picks)
        if not (selection and picks and (loop := self._loop) and loop.steps >= STEADY):
            return Pattern.NONE, []
        loop.jobs = {job: chunks for job, chunks in loop.jobs.items() if not job.has_ended}
        self._fetch_ahead(loop, selection, picks)
        mine = self._stepping(loop, picks).chunks_of(pick := picks[loop.axis])
        pattern = Pattern.SLIDING if abs(loop.stride) <= pick[-1] - pick.start else Pattern.STEPPING
        return pattern, [job for job, its in loop.jobs.items() if _overlap(its, mine)]

    def _follow(self, picks: list[range]) -> None:
        """Counts the read as the loop's next step, or else ends the loop."""
        loop, move, now = self._loop, self._move_to(picks), runtime.current().clock.monotonic()
        if loop and move == (loop.axis, loop.stride):
            loop.steps += 1
            loop.pace = max(min(now - self._last_at, 1.25 * loop.pace), 1e-4)
        else:
            self._loop = _Loop(*move) if move else None
            for job in loop.jobs if loop else ():
                job.cancel()
        self._last, self._last_at = picks, now

    def _move_to(self, picks: list[range]) -> tuple[int, int] | None:
        """The axis and the stride, if the read differs from the last one along one axis."""
        pairs = enumerate(zip(self._last, picks))
        moves = [(axis, new.start - old.start) for axis, (old, new) in pairs if old != new]
        return moves[0] if len(moves) == 1 and moves[0][1] else None

    def _stepping(self, loop: _Loop, picks: list[range]) -> Stepping:
        axis, metadata = loop.axis, self._metadata
        return Stepping(picks[axis], loop.stride, metadata.chunks[axis], metadata.shape[axis])

    def _fetch_ahead(self, loop: _Loop, selection: Selection, picks: list[range]) -> None:
        size = self._cache.size_of(selection)
        if self._skips_much(loop, picks) or not self._reader.can_cache:
            return
        if not (seconds := self._storage.seconds_ahead(size)):
            return
        pick, stride, side, _ = stepping = self._stepping(loop, picks)
        here = stepping.chunks_of(pick)
        newest = stepping.furthest(here[0], here[-1])
        frontier = newest if loop.frontier is None else stepping.furthest(loop.frontier, newest)
        # Steps that are read as one take no time, and do not come here: count them as made.
        gathered = (len(self._stretch(loop, picks) or pick) - len(pick)) // abs(stride)
        most_steps = gathered + min((loop.steps + gathered) * AHEAD_SHARE, seconds / loop.pace + 1)
        layer = size / len(here)  # bytes, for each chunk along the axis
        # In Morton order, the chunks of two layers alternate, and the gaps would be paid for twice.
        in_pairs = self._metadata.grid[loop.axis] % 2 == 0 and abs(stride) <= side
        in_pairs &= layer > 2 * self._metadata.codec.nbytes and self._bridges_chunks()
        # A stack is dropped whole, so it is no place for chunks that one step uses up.
        policy = CachePolicy(
            self._cache, WHOLE, uses_arena=abs(stride) < side and self._cache.uses_arena(layer)
        )
        while len(loop.jobs) < MOST_JOBS:
            steps, cells = stepping.first_beyond(frontier, 2 * side if in_pairs else 1)
            if steps > most_steps or not cells:
                return
            chunks = stepping.chunks_of(cells)
            frontier = stepping.furthest(chunks[0], chunks[-1])
            layers = min(abs(frontier - newest), steps * (len(here) + 1) + in_pairs) + len(here)
            if layers * layer > CACHE_SHARE * self._cache.capacity:
                return
            coming = [*picks[: loop.axis], cells, *picks[loop.axis + 1 :]]
            loop.jobs[runtime.current().start(self._fetch(coming, policy))] = chunks
            loop.frontier = frontier

    def _bridges_chunks(self) -> bool:
        """Whether a chunk that lies between two wanted ones is likely to be fetched with them."""
        chunk = self._reader.expected_size / self._metadata.cells
        return self._reader.layout.ranged and self._storage.gap() >= chunk

    def _skips_much(self, loop: _Loop, picks: list[range]) -> bool:
        """Whether reading more than its steps would fetch much that the loop leaves out."""
        pick = picks[loop.axis]
        return (pick.step != 1 and len(pick) > 1) or self._needs_few_rows(loop, picks[0])

    def _needs_few_rows(self, loop: _Loop, first: range) -> bool:
        """Of an uncompressed chunk, a read fetches only its rows, and this loop leaves out most."""
        if self._cache.is_own or not (self._context.layout.ranged and self._metadata.codec.raw):
            return False
        passes_all = loop.axis == 0 and abs(loop.stride) <= len(first)
        return not passes_all and 2 * abs(first[-1] - first[0]) + 2 <= self._metadata.chunks[0]

    async def _fetch(self, picks: list[Any], policy: CachePolicy) -> None:
        selection = Selection(picks, (), tuple(map(len, picks)))
        nowhere = np.broadcast_to(np.uint8(0), selection.shape)

        def requests() -> tuple[Iterable[ChunkRequest], int]:
            count, parts = self._context.tiling.parts([(selection, nowhere)])
            return map(functools.partial(Prefetch, self._context, policy), parts), count

        with contextlib.suppress(ShardwiseError):  # the read that needs it will say so
            await self._reader.read(requests, ahead=True)


async def wait_for(jobs: Jobs) -> None:
    """Waits on the runtime's loop until the jobs have ended, in whatever way."""
    await asyncio.wait([job.task() for job in jobs])


def _ranges(selection: Selection) -> list[range]:
    """Empty unless it has only ranges."""
    picks: list[Any] = selection.picks
    return picks if all(type(pick) is range for pick in picks) else []


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop
