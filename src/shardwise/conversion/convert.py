"""A conversion from start to end."""

import collections
import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.tasks import each
from shardwise.conversion import cluster, forecast, overlap
from shardwise.conversion.comparing import differing_files
from shardwise.conversion.contents import damaged_members, has_checksum
from shardwise.conversion.copier import Outcome
from shardwise.conversion.destination import Destination
from shardwise.conversion.paths import ancestors
from shardwise.conversion.plan import ConversionPlan
from shardwise.conversion.stages import Stages
from shardwise.conversion.survey import Survey, log, node_at
from shardwise.conversion.wishes import Compression, ShapeText, Wishes
from shardwise.engine.progress import Progress, tracking
from shardwise.errors import (
    AlreadyExistsError,
    CorruptDataError,
    InvalidArgumentError,
    MetadataError,
)
from shardwise.format.layout import Shape
from shardwise.plan.text import parse_size
from shardwise.store.registry import BUCKET_SCHEMES, scheme_of
from shardwise.store.zip.store import ZipStore
from shardwise.traffic.copying import COPY_MEMORY, copy_object
from shardwise.traffic.folder import StoreFolder, StoreLike

LEAST_MEMORY = 1 << 20
MOST_NAMED = 5  # problems in an error's message; all of them are logged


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


def convert(
    source: StoreLike,
    destination: StoreLike,
    *,
    chunk: ShapeText | None = None,
    shard: ShapeText | None = "auto",
    compression: Compression = None,
    write_v2: bool = False,
    levels: int | str | None = None,
    labels: bool = False,
    resume: bool = False,
    overwrite: bool = False,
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
    buckets = [
        isinstance(url, str | os.PathLike) and scheme_of(url) in BUCKET_SCHEMES
        for url in (source, destination)
    ]
    conversion = Conversion(
        node_at(source, storage_options if buckets[0] or not buckets[1] else None),
        node_at(destination, storage_options if buckets[1] else None),
        Wishes.parse(chunk, shard, compression, write_v2, levels, labels),
        resume,
        overwrite,
        max_memory,
        dry_run,
    )
    if dry_run:
        conversion.forecast()
    else:
        with tracking(progress, "convert") as advance:
            total = conversion.total_work or 1
            conversion.run(verify, scheduler, lambda size: advance and advance(size / total))
    return conversion.describe()


class Conversion:
    """One run. The constructor reads both stores and plans; `run` converts."""

    def __init__(
        self,
        source: StoreFolder,
        target: StoreFolder,
        wishes: Wishes,
        resume: bool,
        overwrite: bool,
        max_memory: int | str,
        dry_run: bool = False,
    ) -> None:
        if resume and overwrite:
            raise InvalidArgumentError("resume and overwrite exclude each other")
        self._budget = Budget(parse_size(max_memory, "max_memory"))
        if self._budget.capacity < LEAST_MEMORY:
            raise InvalidArgumentError(f"max_memory must be 1MiB or more, not {max_memory} bytes")
        block, self.url, self._prefix = runtime.current().block, target.url, target.prefix
        overlap.check_names(source, target)
        self._destination = destination = block(Destination.at(target, resume))
        if not destination.is_finished_zip:
            destination.store.check_writable()
        overlap.check_names(source, destination.store)
        survey = block(Survey.of(source))
        self.is_listed = survey.is_listed
        """False if the source shows only what its metadata names."""
        block(destination.inspect(resume, overwrite, may_write=not dry_run))
        self.state, self._wishes = destination.state, destination.fit(wishes)
        self._resumes = self.state in ("begun", "complete")
        self._erases = self.state == "to erase" or destination.commit.staged is not None
        if self._erases or destination.replaces_data:
            overlap.check_places_are_known(source, destination.store if self._erases else target)
        overlap.check_links(source, destination.store, erasing=self._erases)
        self._plan = plan = block(self._make_plan(survey, destination.commit.target, self._wishes))
        self._stages = Stages(plan, self.state)
        self.total_bytes = sum(planned.weight for planned in self._stages.from_source)
        """The decoded size of the source's stored chunks."""
        self.total_work = sum(planned.weight for planned in self._stages.legs)
        """The sum of what `run` reports to `advance`, with temporary arrays and new levels."""
        for route, _ in self._stages.legs:
            if (needed := route.partition().memory) > self._budget.capacity:
                log.warning(
                    "%s: needs %d MiB, more than max_memory", route.source.store.url, needed >> 20
                )

    async def _make_plan(
        self, survey: Survey, target: StoreFolder, wishes: Wishes
    ) -> ConversionPlan:
        destination, budget = self._destination, self._budget
        claim = None if self.state == "complete" else destination.commit.claim.check
        checksum = not destination.begun_without_checksum
        plan = await ConversionPlan.of(survey, target, wishes, budget, checksum, claim=claim)
        if self.state == "begun":
            destination.check_resumable(plan)
        if self.state == "complete" and not await destination.has_nodes_of(plan):
            # An earlier release wrote zstd without a checksum.
            plan = await ConversionPlan.of(survey, target, wishes, budget, checksum=False)
            if not await destination.has_nodes_of(plan):
                raise AlreadyExistsError(
                    f"{target.url}: is not what this source and these options give, so there is "
                    "nothing to resume; --overwrite replaces it"
                )
        return plan

    def describe(self) -> list[ConvertedArray]:
        found, memory = [], collections.defaultdict[str, int](int)
        for route, _ in self._stages.legs:
            memory[route.path] = max(memory[route.path], route.partition().memory)
        for planned in self._plan.arrays:
            route, new = planned.route, planned.route.target.metadata
            layout = new.shape, new.chunks, new.shards, len(planned.objects)
            found.append(ConvertedArray(route.path, *layout, route.repack, memory[route.path]))
        return found

    def forecast(self) -> None:
        """Logs what a run would read, and raises for what it would leave out."""
        was_laid_out = bool(self._wishes.chunk) or self._wishes.shard != "auto"
        forecast.tell(self._plan, self._stages, was_laid_out)
        self.raise_problems()

    def run(self, verify: bool, scheduler: str | None, advance: Callable[[float], object]) -> None:
        """`advance` is told the decoded bytes that were just done, on any thread."""
        plan, block = self._plan, runtime.current().block
        if scheduler and (plan.source.features.process_local or plan.target.features.process_local):
            raise InvalidArgumentError("a cluster's workers cannot reach memory://")
        destination, complete = self._destination, self.state == "complete"
        # What is there already counts only if it is known to come from this very source.
        if complete or (self.state == "begun" and not destination.is_of_same_objects(plan)):
            log.info("%s: comparing what is there with the source", plan.target.url)
            verify = True
        block(self._check_zipped_shards())
        self._keep_old_copy()
        with cluster.connect(scheduler) if scheduler else contextlib.nullcontext() as client:
            if self._erases:
                block(overlap.check_before_erasing(plan.source, destination.store))
            if client and not complete:
                block(cluster.check_shared(client, destination.store))
            try:
                if not complete:
                    block(destination.begin(plan))
                outcome = self._stages.run(client, verify, destination.replaces_data, advance)
                plan.damage += outcome.damage
                for key in block(destination.extra_files(plan)) if self._resumes else ():
                    plan.damage.append((key, f"{plan.target.locate(key)}: is not in the source"))
                block(self._compare_files() if complete else self._finish(outcome, verify))
            except BaseException as error:
                block(destination.stop(error))
                raise
            block(destination.stop(None))
        if verify and destination.store.prefix != self._prefix and not plan.damage:
            backend, key = destination.store.backend, self._prefix
            packed = StoreFolder(ZipStore(backend, key, is_zip=True), key)
            plan.damage += [("", problem) for problem in block(damaged_members(packed))]
        self.raise_problems()

    async def _check_zipped_shards(self) -> None:
        """Chunks are read from a shard in ranges, which the zip file's checksum does not cover."""
        for route, _ in self._stages.from_source:
            if route.source.metadata.sharding and not has_checksum(route.source.metadata):
                found = await damaged_members(route.source.store)
                self._plan.damage += [(route.path, problem) for problem in found]

    def _keep_old_copy(self) -> None:
        """Raises if there is one that cannot be replaced in full: it may be the last good one."""
        if self._destination.replaces_data:
            self.raise_problems(f"{self.url} is left as it was, as it cannot be replaced in full")

    async def _finish(self, outcome: Outcome, verify: bool) -> None:
        plan, target = self._plan, self._destination.commit.guarded_target

        async def copy_file(key: str) -> None:
            log.debug("%s: copied as it is", plan.source.locate(key))
            await copy_object(plan.source, target, key)

        await self._destination.commit.claim.check.afresh()
        await each(target.channel.delete, outcome.suspects)  # so that resuming makes them again
        at_once = min(16, self._budget.capacity // (2 * COPY_MEMORY))
        await each(copy_file, plan.files, lambda: at_once)
        if verify:
            await self._compare_files()
        if plan.damage and self._destination.replaces_data:
            await self._destination.discard()
            self._keep_old_copy()
        held_back = {node for path, _ in plan.damage for node in (path, *ancestors(path))}
        ready = {path: plan.metadata_files(path) for path in plan.nodes.keys() - held_back}
        await self._destination.finish(ready, plan.nodes[""])

    async def _compare_files(self) -> None:
        plan = self._plan
        plan.damage += await differing_files(plan.source, plan.target, plan.files)

    def raise_problems(self, result: str | None = None) -> None:
        plan = self._plan
        if not (problems := [*sorted({text for _, text in plan.damage}), *plan.unsupported]):
            return
        named = "; ".join(problems[:MOST_NAMED])
        if len(problems) > MOST_NAMED:
            named += f"; and {len(problems) - MOST_NAMED} more, which are logged"
            for problem in problems[MOST_NAMED:]:
                log.error("%s", problem)
        if not plan.damage:
            raise MetadataError(f"{result or 'cannot be converted, and is left out'}: {named}")
        if self.state == "complete":
            named += "; --overwrite replaces it"
        raise CorruptDataError(f"{result or f'{self.url} is not complete'}: {named}")
