"""A conversion from start to end."""

import collections
import contextlib
import math
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.tasks import each
from shardwise.conversion import cluster, overlap
from shardwise.conversion.arrays import names_of, time_axes
from shardwise.conversion.comparing import differing_files
from shardwise.conversion.contents import copy_files, damaged_members
from shardwise.conversion.copier import Advance
from shardwise.conversion.destination import Destination, Location, SourceChangedError
from shardwise.conversion.existing import ExistingCopy
from shardwise.conversion.jobs import CopyJob, Schedule
from shardwise.conversion.options import Compression, ConvertOptions, ShapeText
from shardwise.conversion.paths import ancestors
from shardwise.conversion.plan import ConversionPlan
from shardwise.conversion.runner import Runner
from shardwise.conversion.steps import Flags, Step
from shardwise.conversion.survey import Survey, log, source_and_copy
from shardwise.conversion.updating import Update
from shardwise.conversion.variables import keep_only, parse_variables
from shardwise.engine.progress import Progress, tracking
from shardwise.errors import (
    AlreadyExistsError,
    CorruptDataError,
    InvalidArgumentError,
    MetadataError,
)
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.summary import count_text, size_text
from shardwise.nodes import replacing
from shardwise.plan.text import parse_size
from shardwise.storage.base import Storage
from shardwise.storage.opening import StoreLike
from shardwise.storage.zips import inside_of

LEAST_MEMORY = 1 << 20
MOST_NAMED = 5  # problems in an error's message; all of them are logged
MANY_STEPS = 32  # time steps in one object, from which updating one step gets a warning


class ConvertedArray(NamedTuple):
    """The new form of one array."""

    path: str
    shape: Shape
    chunks: Shape
    shards: Shape | None
    objects: int
    """The most that it stores; fewer if some hold nothing."""
    repacked: bool
    """Whether its chunks are copied without being decoded."""
    memory: int
    """The bytes that making one object needs."""

    @classmethod
    def of(cls, job: CopyJob, memory: int) -> "ConvertedArray":
        new = job.transfer.target.metadata
        layout = new.shape, new.chunks, new.shards, len(job.objects)
        return cls(job.path, *layout, job.transfer.repack, memory)


def budget_of(max_memory: int | str) -> Budget:
    if (size := parse_size(max_memory, "max_memory")) < LEAST_MEMORY:
        raise InvalidArgumentError(f"max_memory must be 1MiB or more, not {max_memory} bytes")
    return runtime.current().new_budget(size)


def convert(
    source: StoreLike,
    destination: StoreLike,
    *,
    variables: str | Iterable[str] | None = None,
    chunk: ShapeText | None = None,
    shard: ShapeText | None = "auto",
    compression: Compression = None,
    write_v2: bool = False,
    levels: int | str | None = None,
    labels: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    update: bool = False,
    verify: bool = False,
    dry_run: bool = False,
    max_memory: int | str = "512MiB",
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress = False,
) -> list[ConvertedArray]:
    """Copy a Zarr array or hierarchy into sharded Zarr v3, or with `write_v2` into Zarr v2.

    The arguments are the flags of `shardwise convert`. `storage_options` go to each URL that
    names a bucket; for two accounts, pass stores from `open_store`. Warnings go to the logger
    "shardwise". What cannot be converted raises, after all else has been converted.
    """
    conversion = Conversion(
        *source_and_copy(source, destination, storage_options),
        ConvertOptions.parse(chunk, shard, compression, write_v2, levels, labels),
        Flags(resume, overwrite, verify, dry_run, update),
        max_memory,
        parse_variables(variables),
    )
    if dry_run:
        conversion.dry_run()
    else:
        with tracking(progress, "convert") as advance:
            total = conversion.total_work or 1
            conversion.run(scheduler, lambda size: advance and advance(size / total))
    return conversion.describe()


class Conversion:
    """One run. The constructor reads both stores and plans; `run` converts."""

    def __init__(
        self,
        source: Storage,
        target: Storage,
        options: ConvertOptions,
        flags: Flags,
        max_memory: int | str,
        variables: list[str] | None = None,
    ) -> None:
        self._budget, self._url = budget_of(max_memory), target.url
        block = runtime.current().block
        overlap.check_names(source, target)
        location = block(Location.of(target, flags.resume))
        overlap.check_names(source, location.store)
        survey = block(Survey.of(source))
        if variables:
            keep_only(survey, variables)
        self.is_listed = survey.is_listed
        """False if the source shows only what its metadata names."""
        self.update: Update | None = None
        options = options._replace(grows=flags.update or None)
        try:
            self._prepare(survey, location, options, flags)
        except SourceChangedError:
            if not flags.update:
                raise
            self._prepare(survey, location, options, replace(flags, update=False, overwrite=True))
        self.kept = self._plan.kept
        """The members and files that an update leaves, though the source lacks them."""
        self._is_update = flags.update
        self._schedule = Schedule(self._plan.jobs, self._plan.target)
        self.total_bytes = sum(job.weight for job in self._schedule.from_source)
        """The decoded size of the source's stored chunks."""
        self.total_work = sum(job.weight for job in self._schedule.jobs)
        """The sum of what `run` reports to `advance`, with temporary arrays and new levels."""
        self._memory = collections.defaultdict[str, int](int)
        for job in self._schedule.jobs:
            needed = job.partition.memory
            self._memory[job.path] = max(self._memory[job.path], needed)
            if needed > self._budget.capacity:
                name = job.transfer.source.store.url
                log.warning("%s: needs %d MiB, more than max_memory", name, needed >> 20)

    def _prepare(
        self, survey: Survey, location: Location, options: ConvertOptions, flags: Flags
    ) -> None:
        block, source = runtime.current().block, survey.store
        self._destination = block(Destination.inspect(location, flags))
        self.steps = self._destination.steps
        self._options = self._destination.adapt(options)
        if Step.CHECK_OVERLAP in self.steps:
            overlap.check_places_are_known(source, location.store)
        elif location.old_zip:
            overlap.check_places_are_known(source, location.old_zip)
        overlap.check_links(source, location.store, erasing=Step.CHECK_OVERLAP in self.steps)
        self._plan = block(self._make_plan(survey, flags))

    async def _make_plan(self, survey: Survey, flags: Flags) -> ConversionPlan:
        commit = self._destination.commit
        if Step.UPDATE in self.steps:
            existing = await ExistingCopy.inspect(commit.store, flags)
            self._options = existing.adapt(self._options, survey)
            arguments = survey, commit.store, self._options, self._budget
            plan = await ConversionPlan(*arguments, existing=existing).make()
            self.update = Update(plan, existing, flags.verify)
            return plan
        if Step.WRITE in self.steps:
            plan = await ConversionPlan(
                survey, commit.target, self._options, self._budget, commit.claim.check
            ).make()
            if Step.RESUME in self.steps:
                self._destination.check_resumable(plan)
            return plan
        for checksum in True, False:  # an earlier release wrote zstd without one
            options = self._options._replace(checksum=checksum)
            plan = await ConversionPlan(survey, commit.target, options, self._budget).make()
            if await self._destination.has_nodes_of(plan):
                return plan
        raise AlreadyExistsError(
            f"{commit.target.url}: is not what this source and these options give, so there is "
            "nothing to resume; --overwrite replaces it"
        )

    def describe(self) -> list[ConvertedArray]:
        found = (ConvertedArray.of(job, self._memory[job.path]) for job in self._plan.jobs)
        return [it._replace(objects=self._plan.unchanged.get(it.path, it.objects)) for it in found]

    def dry_run(self) -> None:
        """Logs what a run would read and cost, and raises for what it would leave out."""
        jobs = [job for job in self._schedule.from_source if job.path not in self._plan.unchanged]
        if self.update:
            changed, same = count_text(len(jobs), "array"), len(self._plan.unchanged)
            log.info("%s may have changed; unchanged: %d", changed, same)
        sizes = [self._plan.stored_bytes.get(job.path, job.weight) for job in jobs]
        read = sum(size * job.partition.passes for job, size in zip(jobs, sizes))
        known = all(job.path in self._plan.stored_bytes for job in jobs)
        log.info(
            "reads %s %s of the source, which %s %s",
            "about" if known and not self.update else "at most about",
            size_text(round(read)),
            "stores" if known else "cannot be listed and decodes to",
            size_text(sum(sizes)),
        )
        for whole, _, _ in self._schedule.two_pass:
            log.info(
                "%s: goes through a temporary array of up to %s in the destination; more memory "
                "may spare that",
                whole.transfer.source.store.url,
                size_text(whole.weight),
            )
        is_chosen = bool(self._options.chunk) or self._options.shard != "auto"
        for transfer in (job.transfer for job in jobs):
            old, new = transfer.source.metadata, ArrayMetadata(self._plan.nodes[transfer.path])
            _warn_of_costly_updates(transfer.source.store.url, old, new, is_chosen)
        self._raise_problems()

    def run(self, scheduler: str | None, advance: Advance) -> None:
        plan = self._plan
        destination = self._destination
        block = runtime.current().block
        if scheduler and (plan.source.features.process_local or plan.target.features.process_local):
            raise InvalidArgumentError("a cluster's workers cannot reach memory://")
        steps = self.steps
        # What is there already counts only if it is known to come from this very source.
        is_known = Step.RESUME in steps and destination.is_of_same_objects(plan)
        if Step.LIST in steps and not is_known:
            log.info("%s: comparing what is there with the source", plan.target.url)
            steps |= Step.MEND if self._is_update else Step.COMPARE
        if len(plan.unchanged) < len(self._schedule.from_source) or not self.update:
            block(self._check_zip())
        if Step.KEEP_OLD in steps:
            self._keep_old_copy()
        with cluster.connect(scheduler) if scheduler else contextlib.nullcontext() as client:
            if Step.CHECK_OVERLAP in steps:
                block(overlap.check_before_erasing(plan.source, destination.store))
            if client and steps & (Step.WRITE | Step.UPDATE):
                block(cluster.check_shared(client, destination.store))
            if self.update:
                self.update.run(client, advance)
                return self._raise_problems(f"{self._url} is not up to date" * bool(plan.damage))
            try:
                if Step.WRITE in steps:
                    block(destination.begin(plan))
                Runner(plan, steps, client, advance).run(self._schedule)
                if Step.LIST in steps:
                    plan.damage += block(destination.extra_files(plan))
                if Step.WRITE in steps:
                    block(self._copy_files())
                if Step.COMPARE in steps:
                    copies = dict.fromkeys(plan.files, plan.target)
                    plan.damage += block(differing_files(plan.source, copies))
                if Step.WRITE in steps:
                    block(self._finish())
            except BaseException as error:
                block(destination.stop(error))
                raise
            block(destination.stop(None))
        file = destination.zip_file
        if Step.COMPARE in steps and file and not plan.damage:
            plan.damage += block(damaged_members(inside_of(file)))
        return self._raise_problems()

    async def _check_zip(self) -> None:
        """Checks each member of a source in a zip, as copying may read only parts of it."""
        plan = self._plan
        paths = {it.transfer.source.store.url: it.path for it in self._schedule.from_source}
        for found in await damaged_members(plan.source):
            urls = (plan.source.below(folder).url for folder in ancestors(found.path))
            path = next((paths[url] for url in urls if url in paths), found.path)
            plan.damage.append(found._replace(path=path))

    async def _copy_files(self) -> None:
        """Deletes the objects that resuming must write again, and copies the other files."""
        source, target = self._plan.source, self._destination.commit.guarded_target

        await self._destination.commit.claim.check.afresh()
        damaged = [
            posixpath.join(it.path, key) for it in self._plan.damage for key in it.to_rewrite
        ]
        await each(target.remove, damaged)
        await copy_files(source, target, self._plan.files, self._budget)

    async def _finish(self) -> None:
        """Writes the metadata of each node that has no damage in it or below it."""
        plan = self._plan
        if plan.damage and Step.KEEP_OLD in self.steps:
            await self._destination.discard()
            self._keep_old_copy()
        held_back = {node for it in plan.damage for node in (it.path, *ancestors(it.path))}
        ready = {path: plan.metadata_files(path) for path in plan.nodes.keys() - held_back}
        if not (self._destination.zip_file or plan.damage):
            await each(self._write_ledger, plan.jobs, lambda: 16)
        await self._destination.finish(ready, plan.nodes[""])

    async def _write_ledger(self, job: CopyJob) -> None:
        ledger = await self._plan.ledger_of(job)
        folder = self._destination.commit.guarded_target.below(job.path)
        if Step.RESUME in self.steps and await replacing.is_published(folder):
            ledger = ledger.without_digests()  # others have been able to assign to it
        await ledger.write(folder)

    def _keep_old_copy(self) -> None:
        self._raise_problems(f"{self._url} is left as it was, as it cannot be replaced in full")

    def _raise_problems(self, result: str | None = None) -> None:
        """Raises if anything is damaged or left out. `result` begins the message."""
        plan = self._plan
        problems = [*sorted({it.problem for it in plan.damage}), *plan.unsupported]
        if not problems:
            return
        named = "; ".join(problems[:MOST_NAMED])
        if len(problems) > MOST_NAMED:
            named += f"; and {len(problems) - MOST_NAMED} more, which are logged"
            for problem in problems[MOST_NAMED:]:
                log.error("%s", problem)
        if not plan.damage:
            raise MetadataError(f"{result or 'cannot be converted, and is left out'}: {named}")
        if not self.steps & (Step.WRITE | Step.UPDATE):
            named += "; --overwrite replaces it"
        raise CorruptDataError(f"{result or f'{self._url} is not complete'}: {named}")


def _warn_of_costly_updates(
    name: str, old: ArrayMetadata, new: ArrayMetadata, is_chosen: bool
) -> None:
    """Warns if an object holds many time steps. `is_chosen` says that the user gave the layout."""
    names = [str(name).lower() for name in names_of(new) or ()]
    times = time_axes(names_of(new))
    if len(new.shape) < 2 or not (times or (is_chosen and not names)):
        return
    axis = times[0] if times else 0
    before, steps = (min(it.object_shape[axis], it.shape[axis]) for it in (old, new))
    if steps >= MANY_STEPS and steps > before:
        size = math.prod(new.shape) // new.shape[axis] * new.dtype.itemsize
        log.warning(
            "%s: updating or appending one step along %s will rewrite %d steps, %s of values",
            name,
            names[axis] if times else "the first axis",
            steps,
            size_text(size * steps),
        )
