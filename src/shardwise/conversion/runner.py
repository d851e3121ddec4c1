"""Running a schedule's jobs, without what the destination holds already."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import each, gather
from shardwise.conversion import cluster, grids
from shardwise.conversion.changes import differing_among
from shardwise.conversion.comparing import BadCopyError, blaming_the_copy, compare_arrays
from shardwise.conversion.contents import ArrayView, Damage, chunks_of_new, has_begun, keys_of
from shardwise.conversion.copier import Advance, Copier, Work
from shardwise.conversion.jobs import CopyJob, Schedule, TwoPass
from shardwise.conversion.partition import Region
from shardwise.conversion.steps import Step
from shardwise.conversion.survey import TEMPORARY, log
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import CorruptDataError
from shardwise.format.chunk import Ints
from shardwise.storage.base import Storage
from shardwise.storage.folders import folder_of


class Plan(Protocol):
    target: Storage
    bases: dict[str, str]
    damage: list[Damage]


class Runner:
    """Runs jobs here, or on the cluster of a dask `client`. It notes damage in the plan.

    Of an array that is in `wanted`, only those objects are written.
    """

    def __init__(
        self,
        plan: Plan,
        steps: Step,
        client: Any,
        advance: Advance,
        wanted: Mapping[StoredArray, Ints] | None = None,
    ) -> None:
        self._wanted = wanted or {}
        self._plan = plan
        self._steps = steps
        self._client = client
        self._advance = advance
        self._block = runtime.current().block

    def run(self, schedule: Schedule) -> None:
        self._copy(schedule.direct, self._steps)
        for passes in schedule.two_pass:
            self._rechunk_in_two_passes(passes)
        self._make_levels(schedule.levels)
        if schedule.two_pass or Step.RESUME in self._steps:
            self._block(folder_of(self._plan.target.child(TEMPORARY)).remove())

    def _copy(self, jobs: list[CopyJob], steps: Step) -> None:
        def regions_left(job: CopyJob, finished: Ints) -> Iterator[Region]:
            name = job.transfer.source.store.url
            log.debug("%s: %d chunks, %d objects done", name, len(job.chunks), len(finished))
            for region in job.partition.regions(job.chunks, finished):
                if Step.COMPARE in steps or len(region.objects):
                    yield region
                else:
                    self._advance(region.weight)

        regions = map(regions_left, jobs, self._block(gather(self._finished_objects, jobs)))
        work: Work = zip((job.transfer for job in jobs), regions)
        if self._client:
            self._plan.damage += cluster.run(self._client, work, steps, self._advance)
        else:
            self._plan.damage += self._block(Copier(steps, self._advance).run(work))

    def _rechunk_in_two_passes(self, passes: TwoPass) -> None:
        whole, first, second = passes
        temporary = first.transfer.target
        # The result is compared with the source, as the temporary array may be an earlier run's.
        steps = self._steps & ~Step.COMPARE
        if len(self._block(self._finished_objects(whole))) < len(whole.objects):
            self._copy([first], steps)
            if whole.path not in self._damaged():
                chunks = self._block(chunks_of_new(temporary))
                if second.transfer.fills_gaps or self._wanted:  # absent chunks count too
                    job = second if len(chunks) else whole  # an empty array cannot be read
                else:
                    job = CopyJob(second.transfer._replace(listed=True), chunks)
                    self._advance(max(0, second.weight - job.weight))
                self._copy([job], steps)
            self._block(folder_of(temporary.store).remove())
        else:
            self._advance(first.weight + second.weight)
        if Step.COMPARE in self._steps and whole.path not in self._damaged():
            self._block(self._compare(whole))

    async def _compare(self, job: CopyJob) -> None:
        target = job.transfer.target
        try:
            with blaming_the_copy():
                copy = ArrayView(target, await chunks_of_new(target), job.transfer.itemsize)
            await compare_arrays(copy, job.transfer.source_view(job.chunks))
        except BadCopyError as error:
            self._mark_for_rewrite(job, str(error))  # only the first fault is known
        except CorruptDataError as error:
            self._plan.damage.append(Damage(job.path, str(error)))

    def _make_levels(self, waiting: list[CopyJob]) -> None:
        """Makes each level from the one before it, which is read back from the destination."""
        bases = self._plan.bases
        while waiting:
            unmade = {level.path for level in waiting}
            damaged = self._damaged()
            ready = []
            for level in waiting:
                if bases[level.path] in unmade:
                    continue
                if bases[level.path] in damaged:
                    self._fail_level(level)
                elif has_begun(level.transfer.source):
                    ready.append(level)
                else:
                    ready.append(dataclasses.replace(level, chunks=level.chunks[:0]))
            self._copy(ready, self._steps)
            waiting = [level for level in waiting if bases[level.path] in unmade]

    def _fail_level(self, level: CopyJob) -> None:
        """Fails a level whose base is damaged, and distrusts what an earlier run wrote of it."""
        problem = f"{level.transfer.target.store.url}: is made from a level that is not complete"
        if Step.RESUME in self._steps:
            self._mark_for_rewrite(level, problem)
        else:
            self._plan.damage.append(Damage(level.path, problem))

    def _mark_for_rewrite(self, job: CopyJob, problem: str) -> None:
        """Fails an array, and has all of its objects deleted."""
        keys = keys_of(job.transfer.target, job.objects)
        self._plan.damage.append(Damage(job.path, problem, keys))

    def _damaged(self) -> set[str]:
        return {damage.path for damage in self._plan.damage}

    async def _finished_objects(self, job: CopyJob) -> Ints:
        """Returns the objects that need not be written.

        One that the source has no chunks for is deleted, or in a complete destination named.
        """
        target = job.transfer.target
        if target in self._wanted:
            return job.objects.compress(~grids.among(job.objects, self._wanted[target]), axis=0)
        if Step.LIST not in self._steps or not has_begun(target):
            return job.chunks[:0]
        found = await target.inventory()
        wanted = job.objects
        is_wanted = grids.among(found.positions, wanted)
        if Step.MEND in self._steps:
            outdated = await differing_among(job, found.positions[is_wanted])
            is_wanted &= ~grids.among(found.positions, outdated)
        extra = keys_of(target, found.positions[~is_wanted])
        if Step.RESUME in self._steps:
            beyond = [key for key in found.other_keys if target.metadata.position(key) is not None]
            await each(target.store.delete, extra + beyond)
            return found.positions.compress(is_wanted, axis=0)
        for key in extra:
            problem = f"{target.store.locate(key)}: holds chunks that the source does not"
            self._plan.damage.append(Damage(job.path, problem))
        return wanted
