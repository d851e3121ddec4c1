"""A plan's arrays in the order in which they can be made, without what is there already.

First come those that are read straight from the source. Then, one at a time, those that take a
detour. Last come new levels, each from the level before it in the destination.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import each, gather
from shardwise.conversion import cluster, overlap
from shardwise.conversion.comparing import differs_at
from shardwise.conversion.copier import Action, Copier, Outcome
from shardwise.conversion.destination import State
from shardwise.conversion.detour import detour
from shardwise.conversion.differences import Side, find_difference
from shardwise.conversion.partition import Region
from shardwise.conversion.plan import ConversionPlan
from shardwise.conversion.route import PlannedArray, Route
from shardwise.conversion.survey import TEMPORARY, log
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import CorruptDataError
from shardwise.format.chunk import Ints
from shardwise.nodes.replacing import erase_scratch
from shardwise.traffic.folder import StoreFolder

Advance = Callable[[float], object]


class Stages:
    def __init__(self, plan: ConversionPlan, state: State) -> None:
        self._plan, self._state, self._outcome = plan, state, Outcome()
        self._direct, self._levels = list[PlannedArray](), list[PlannedArray]()
        self._detours: list[tuple[PlannedArray, PlannedArray, PlannedArray]] = []
        for planned in plan.arrays:
            route, chunks = planned
            if route.halving:
                self._levels.append(planned)
            elif legs := detour(route, plan.target):
                there = PlannedArray(legs[0], chunks)
                self._detours.append((planned, there, PlannedArray(legs[1], there.new_chunks)))
            else:
                self._direct.append(planned)
        legs_of_detours = (leg for _, *both in self._detours for leg in both)
        self.legs = [*self._direct, *legs_of_detours, *self._levels]
        """Every copy that is made. A detour is two: to its temporary array, and from it."""
        self.from_source = [*self._direct, *(there for _, there, _ in self._detours)]
        self.detoured = [whole for whole, _, _ in self._detours]

    def run(self, client: Any, verify: bool, replaces: bool, advance: Advance) -> Outcome:
        """`advance` is told the decoded bytes that were just done, on any thread.

        What `replaces` an older copy is checked, since that may be the last good one.
        """
        block = runtime.current().block

        def copy(arrays: list[PlannedArray], verify: bool) -> None:
            def work(finished: list[Ints]) -> Iterator[tuple[Route, Iterator[Region]]]:
                for (route, chunks), done in zip(arrays, finished):
                    name = route.source.store.url
                    log.debug("%s: %d chunks, %d objects done", name, len(chunks), len(done))
                    yield route, _waiting(route.partition().regions(chunks, done), verify, advance)

            action: Action = "check and copy" if replaces else "copy"
            action = "copy and compare" if verify else action
            waiting = work(block(gather(self._finished, arrays)))
            self._outcome.add(_carry_out(client, waiting, action, advance))

        copy(self._direct, verify)
        for whole, there, back in self._detours:
            if len(block(self._finished(whole))) < len(whole.objects):
                copy([there], False)
                if whole.route.path not in self._damaged():
                    chunks = block(_stored(back.route.source))
                    if back.route.fills_gaps:  # an empty temporary array cannot be read
                        copy([back if len(chunks) else whole], False)
                    else:
                        rest = PlannedArray(back.route._replace(certain=True), chunks)
                        advance(max(0, back.weight - rest.weight))
                        copy([rest], False)
                block(erase_scratch(there.route.target.store))
            else:
                advance(there.weight + back.weight)
            if verify and whole.route.path not in self._damaged():
                block(self._compare(whole))
        for _, levels in itertools.groupby(sorted(self._levels, key=self._depth), self._depth):
            damaged, sound = self._damaged(), []
            for level in levels:
                if self._plan.bases[level.route.path] in damaged:
                    self._hold_back(level)
                else:
                    sound.append(level)
            copy(block(gather(_if_begun, sound)), verify)
        if self._detours or self._state == "begun":
            block(erase_scratch(self._plan.target.child(TEMPORARY)))
        return self._outcome

    def _depth(self, level: PlannedArray) -> int:
        """How many levels must be made before this one."""
        path, depth = level.route.path, 0
        while path in self._plan.bases:
            path, depth = self._plan.bases[path], depth + 1
        return depth

    def _damaged(self) -> set[str]:
        return {path for path, _ in (*self._plan.damage, *self._outcome.damage)}

    def _hold_back(self, level: PlannedArray) -> None:
        """Fails a level whose base is damaged, and distrusts what an earlier run wrote of it."""
        problem = f"{level.route.target.store.url}: is made from a level that is not complete"
        self._outcome.damage.append((level.route.path, problem))
        if self._state == "begun":
            self._doubt(level)

    def _doubt(self, planned: PlannedArray) -> None:
        """Marks all of an array's objects for removal, so that resuming makes them again."""
        target = planned.route.target
        keys = (target.metadata.key(tuple(at)) for at in planned.objects.tolist())
        self._outcome.suspects += [target.store.folder + key for key in keys]

    async def _compare(self, planned: PlannedArray) -> None:
        """Compares with the source itself, since the temporary array may be an earlier run's."""
        route, chunks = planned
        try:
            made = Side(route.target, await _stored(route.target), route.itemsize)
            if found := await find_difference(Side(route.source, chunks, route.itemsize), made):
                self._doubt(planned)  # only the first difference is known
                raise differs_at(route.target, found.at)
        except CorruptDataError as error:
            self._outcome.damage.append((route.path, str(error)))

    async def _finished(self, planned: PlannedArray) -> Ints:
        """The objects that need not be written.

        One that the source has no chunks for is deleted, or in a complete destination named.
        """
        route, chunks = planned
        store, metadata = route.target.store, route.target.metadata
        if self._state not in ("begun", "complete") or not await _has_begun(store):
            return chunks[:0]
        found, wanted = await route.target.inventory(), planned.objects
        known = {row.tobytes() for row in wanted}
        extra = [
            metadata.key(tuple(p.tolist())) for p in found.positions if p.tobytes() not in known
        ]
        if self._state == "begun":
            beyond = [key for key in found.other_keys if metadata.position(key) is not None]
            await each(store.delete, extra + beyond)
            return found.positions[[p.tobytes() in known for p in found.positions]]
        for key in extra:
            problem = f"{store.locate(key)}: holds chunks that the source does not"
            self._outcome.damage.append((route.path, problem))
        return wanted


def _carry_out(
    client: Any,
    work: Iterator[tuple[Route, Iterator[Region]]],
    action: Action,
    advance: Advance,
) -> Outcome:
    if client:
        return cluster.run(client, work, action, advance)
    return runtime.current().block(Copier(action, advance).run(work))


def _waiting(regions: Iterator[Region], verify: bool, advance: Advance) -> Iterator[Region]:
    for region in regions:
        if verify or len(region.objects):
            yield region
        else:
            advance(region.weight)


async def _has_begun(store: StoreFolder) -> bool:
    """On a disk, an array's folder comes with its first object."""
    folder = overlap.folder_of(store)
    return folder is None or (folder.is_dir() and any(folder.iterdir()))


async def _stored(array: StoredArray) -> Ints:
    """The chunks that an array of ours holds."""
    if not await _has_begun(array.store):
        return np.zeros((0, len(array.metadata.shape)), np.int64)
    return await array.stored_chunks((await array.inventory()).positions, listed=True)


async def _if_begun(planned: PlannedArray) -> PlannedArray:
    """Drops the chunks if they are to be read from an array of ours that has stored nothing."""
    if await _has_begun(planned.route.source.store):
        return planned
    return planned._replace(chunks=planned.chunks[:0])
