"""Noticing a loop of reads with a steady stride, and fetching its next chunks into the cache."""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

from shardwise.concurrency.waiting import cancel_all
from shardwise.engine import next_steps
from shardwise.engine.caching import CachingDecode, ChunkCache, Pattern, Visit
from shardwise.engine.decoding import Context
from shardwise.errors import ShardwiseError
from shardwise.format.chunk import Ints
from shardwise.plan.blocks import WHOLE
from shardwise.plan.selection import Selection
from shardwise.plan.stepping import Stepping
from shardwise.plan.values import Wanted
from shardwise.source.demand import Located
from shardwise.source.remote import RemoteSource
from shardwise.store.blocking import Handle

STEADY = 3  # reads in a row; any two have a stride
# Steps ahead, as a share of those made so far. This bounds what is wasted when the loop ends.
AHEAD_SHARE = 0.5
MOST_JOBS = 64
CACHE_SHARE = 0.75  # for the chunks of the present step and of those ahead


class Prefetch(CachingDecode):
    """Chunks that go into the cache, and nowhere else."""

    _may_trim = False

    def absent(self, entries: Ints) -> None:
        pass

    def reduce(self, found: Located, label: str | None) -> Located:
        found = super().reduce(found, label)
        self._hits, self.at_hand = None, 0
        return found

    def _decode(self, found: Located, held: Handle) -> None:
        if self._name:
            for entry, chunk in self._each_decoded(found, held):
                self._keep(entry, chunk)
        self._context.objects.store.channel.counts.bytes_ahead += found.size


class _Loop:
    """Reads that differ only in where they start along one axis."""

    def __init__(self, axis: int, stride: int) -> None:
        self.axis, self.stride, self.steps = axis, stride, 2
        self.pace = float("inf")
        """Seconds from one read to the next, when it does not have to wait."""
        self.frontier: int | None = None
        """Along the axis, the chunk furthest ahead that has been asked for."""
        self.jobs: dict[asyncio.Task[None], range] = {}
        """The fetches under way, each with its chunks along the axis."""


class StrideReader:
    """Reads ahead of one array's loop. Runs on the runtime's event loop, except for `take`."""

    def __init__(
        self, source: RemoteSource, cache: ChunkCache, context: Context, trusts: bool
    ) -> None:
        self._trusts, self._key = trusts and not source.objects.metadata.dtype.hasobject, object()
        self._source, self._cache, self._context = source, cache, context
        self._metadata = source.objects.metadata
        self._clock = source.objects.store.channel.endpoint.link.clock
        self._last: list[range] = []
        self._last_at, self._reading = 0.0, 0
        self._loop: _Loop | None = None

    def take(self, wanted: Wanted) -> bool:
        """Do a read from the steps that `gather` has left, if they hold it and may be trusted."""
        if not (self._trusts and len(wanted) == 1 and (loop := self._loop)):
            return False
        ((selection, target),) = wanted
        steps: next_steps.NextSteps | None = self._cache.held(self._key)
        if not (steps and (picks := _ranges(selection))) or (values := steps.find(picks)) is None:
            return False
        if not self._source.known.is_trusted(steps.as_of):
            return False
        target[...] = values
        self._context.objects.store.channel.counts.checks_saved += 1
        self._goes_on(loop, picks)
        return True

    async def gather(self, wanted: Wanted) -> bool:
        """Within a `step` of a loop: do the read together with those that follow, if that pays."""
        ((selection, target),) = wanted
        loop, picks = self._loop, _ranges(selection)
        if not (loop and (cells := self._stretch(loop, picks))):
            return False
        axis, metadata = loop.axis, self._metadata
        all_picks: list[Any] = [*picks[:axis], cells, *picks[axis + 1 :]]
        values = np.empty(shape := tuple(map(len, all_picks)), metadata.dtype)
        count, parts = self._context.tiling.parts(
            both := [(Selection(all_picks, (), shape), values)]
        )
        if not (visit := self._cache.visit(both, count, Pattern.SLIDING)):
            return False
        demand = functools.partial(CachingDecode, self._context, visit)
        as_of = await self._source.read_dated(map(demand, parts), count)
        steps = next_steps.NextSteps(axis, all_picks, values, as_of)
        self._cache.hold(self._key, steps, values.nbytes)
        target[...] = steps.find(picks)
        return True

    def _stretch(self, loop: _Loop, picks: list[range]) -> range | None:
        """Along the loop's axis, the cells of this step and of those to be gathered with it."""
        if not self._trusts or self._skips_much(loop, picks):
            return None
        cell = math.prod(map(len, picks)) // len(picks[loop.axis]) * self._metadata.dtype.itemsize
        most = min(next_steps.MOST_BYTES, self._cache.capacity // 8) // cell
        return self._stepping(loop, picks).stretch(most)

    @contextlib.asynccontextmanager
    async def step(self, wanted: Wanted) -> AsyncIterator[Pattern]:
        """Around a read, which begins once what was fetched ahead for it has arrived."""
        self._reading += 1
        try:
            # Reads that overlap in time are no loop: their caller is reading ahead already.
            yield await self._begin(wanted[0][0] if len(wanted) == self._reading == 1 else None)
        except BaseException:
            await self._follow([])
            raise
        finally:
            self._reading -= 1

    async def _begin(self, selection: Selection | None) -> Pattern:
        picks = _ranges(selection) if selection else []
        if picks != self._last:
            await self._follow(picks)
        if not (selection and picks and (loop := self._loop) and loop.steps >= STEADY):
            return Pattern.NONE
        self._fetch_ahead(loop, selection)
        mine = self._stepping(loop, picks).chunks_of(picks[loop.axis])
        if awaited := [job for job, its in loop.jobs.items() if _overlap(its, mine)]:
            await asyncio.wait(awaited)
        pick = picks[loop.axis]
        return Pattern.SLIDING if abs(loop.stride) <= pick[-1] - pick.start else Pattern.STEPPING

    async def _follow(self, picks: list[range]) -> None:
        loop, move = self._loop, self._move_to(picks)
        if not (loop and self._goes_on(loop, picks)):
            self._loop = _Loop(*move) if move else None
            self._last, self._last_at = picks, self._clock()
            await cancel_all(loop.jobs if loop else [])

    def _move_to(self, picks: list[range]) -> tuple[int, int] | None:
        """The axis and the stride, if the read differs from the last one along one axis."""
        pairs = enumerate(zip(self._last, picks))
        moves = [(axis, new.start - old.start) for axis, (old, new) in pairs if old != new]
        return moves[0] if len(moves) == 1 and moves[0][1] else None

    def _goes_on(self, loop: _Loop, picks: list[range]) -> bool:
        """Whether the read is the loop's next step. If so, it is counted."""
        if self._move_to(picks) != (loop.axis, loop.stride):
            return False
        loop.steps, now = loop.steps + 1, self._clock()
        loop.pace = max(min(now - self._last_at, 1.25 * loop.pace), 1e-4)
        self._last, self._last_at = picks, now
        return True

    def _stepping(self, loop: _Loop, picks: list[range]) -> Stepping:
        axis, metadata = loop.axis, self._metadata
        return Stepping(picks[axis], loop.stride, metadata.chunks[axis], metadata.shape[axis])

    def _fetch_ahead(self, loop: _Loop, selection: Selection) -> None:
        picks, size = _ranges(selection), self._cache.size_of(selection)
        if self._skips_much(loop, picks) or not (seconds := self._source.seconds_ahead(size)):
            return
        pick, stride, side, _ = stepping = self._stepping(loop, picks)
        here = stepping.chunks_of(pick)
        newest = stepping.furthest(here[0], here[-1])
        frontier = newest if loop.frontier is None else stepping.furthest(loop.frontier, newest)
        # Steps that are gathered take no time, and do not come here: count them as made.
        gathered = (len(self._stretch(loop, picks) or pick) - len(pick)) // abs(stride)
        most_steps = gathered + min((loop.steps + gathered) * AHEAD_SHARE, seconds / loop.pace + 1)
        layer = size / len(here)  # bytes, for each chunk along the axis
        # In Morton order, the chunks of two layers alternate, and the gaps would be paid for twice.
        in_pairs = self._metadata.grid[loop.axis] % 2 == 0 and abs(stride) <= side
        in_pairs &= layer > 2 * self._metadata.codec.nbytes and self._source.bridges_chunks
        # A stack is dropped whole, so it is no place for chunks that one step uses up.
        visit = Visit(self._cache, WHOLE, shelves=abs(stride) < side and self._cache.shelves(layer))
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
            job = asyncio.create_task(self._fetch(coming, visit))
            loop.jobs[job], loop.frontier = chunks, frontier
            job.add_done_callback(loop.jobs.pop)

    def _skips_much(self, loop: _Loop, picks: list[range]) -> bool:
        """Whether reading more than its steps would fetch much that the loop leaves out."""
        pick = picks[loop.axis]
        return (pick.step != 1 and len(pick) > 1) or self._needs_few_rows(loop, picks[0])

    def _needs_few_rows(self, loop: _Loop, first: range) -> bool:
        """Of an uncompressed chunk, a read fetches only its rows, and this loop leaves out most."""
        if self._cache.is_own or not (self._context.objects.ranged and self._metadata.codec.raw):
            return False
        passes_all = loop.axis == 0 and abs(loop.stride) <= len(first)
        return not passes_all and 2 * abs(first[-1] - first[0]) + 2 <= self._metadata.chunks[0]

    async def _fetch(self, picks: list[Any], visit: Visit) -> None:
        selection = Selection(picks, (), tuple(map(len, picks)))
        nowhere = np.broadcast_to(np.uint8(0), selection.shape)
        count, parts = self._context.tiling.parts([(selection, nowhere)])
        demand = functools.partial(Prefetch, self._context, visit)
        with contextlib.suppress(ShardwiseError):  # the read that needs it will say so
            await self._source.read_ahead(map(demand, parts), count)


def _ranges(selection: Selection) -> list[range]:
    """Empty unless it has only ranges."""
    picks: list[Any] = selection.picks
    return picks if all(type(pick) is range for pick in picks) else []


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop
