"""`add_levels`: adding the levels that images lack in place, and naming them last."""

import contextlib
import copy
import functools
import posixpath
from collections.abc import Mapping
from typing import Any

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import each, gather
from shardwise.concurrency.waiting import shield_with_grace
from shardwise.conversion import arrays, ome, ome_versions
from shardwise.conversion.contents import Damage, array_at, new_array_at
from shardwise.conversion.convert import ConvertedArray, budget_of
from shardwise.conversion.copier import Advance
from shardwise.conversion.jobs import CopyJob, Schedule
from shardwise.conversion.ledger import Ledger, outlast_listing, stamped_listing, with_stamps
from shardwise.conversion.levels import Levels, NewLevel, level_facts
from shardwise.conversion.options import ConvertOptions
from shardwise.conversion.partition import Transfer
from shardwise.conversion.runner import Runner
from shardwise.conversion.steps import Step
from shardwise.conversion.survey import Survey, log, node_at
from shardwise.conversion.updating import claim_tree
from shardwise.engine.inventory import Inventory
from shardwise.engine.progress import Progress, tracking
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import (
    ConflictError,
    CorruptDataError,
    InvalidArgumentError,
    MetadataError,
    ShardwiseError,
)
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes import changes, replacing
from shardwise.nodes.claim import read_task
from shardwise.nodes.commit import Commit, files_of
from shardwise.nodes.consolidation import check_ancestors, consolidate
from shardwise.nodes.parents import Parents
from shardwise.storage.base import Storage
from shardwise.storage.folders import folder_of
from shardwise.storage.opening import StoreLike, resolve
from shardwise.storage.zips import is_in_zip


def add_levels(
    url: StoreLike,
    levels: int | str = "auto",
    labels: bool = False,
    *,
    max_memory: int | str = "512MiB",
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress = False,
) -> list[ConvertedArray]:
    """Add to an OME-Zarr image, or to each image of a plate, the levels that it lacks.

    `levels` counts the full size too. With `labels`, a level takes the most frequent value and not
    the mean. Existing levels stay as they are. Returns the new ones.
    """
    adding = AddingLevels(node_at(url, storage_options), levels, labels, max_memory)
    with tracking(progress, "levels") as advance:
        return adding.run(lambda size: advance and advance(size / (adding.total_work or 1)))


class AddingLevels:
    """One run. The constructor reads the store and plans; `run` writes."""

    def __init__(self, store: Storage, levels: int | str, labels: bool, memory: int | str) -> None:
        if levels is None:
            raise InvalidArgumentError("levels must be auto or a count, not None")
        self._options = ConvertOptions.parse(None, "auto", None, False, levels, labels)
        self._budget = budget_of(memory)
        self._survey = survey = runtime.current().block(Survey.of(store))
        self.target = store = resolve(survey.store, single_writer=True)
        if is_in_zip(store) or not store.writable or store.features.transactional:
            raise InvalidArgumentError(
                f"{store.url}: takes no levels in place; `convert --levels` makes a copy with them"
            )
        self._commit = Commit(store, Parents())
        self._nodes: Nodes = dict(survey.nodes)
        self._images: dict[str, Document] = {}
        """The new `multiscales` of each image that changes."""
        self._jobs: list[CopyJob] = []
        self._begun: list[str] = []
        """The new levels whose folders are this run's. Until then they may be a rival's."""
        self._listings: dict[str, Inventory] = {}
        """Of the stored levels that new ones are made from, before they were read."""
        self.bases: dict[str, str] = {}
        self.damage: list[Damage] = []
        runtime.current().block(self._plan())
        self.total_work = sum(job.weight for job in self._jobs)

    async def _plan(self) -> None:
        survey, nodes, store = self._survey, self._nodes, self.target
        groups = [path for path in nodes if ome.is_image(nodes, path, survey.name_of(path))]
        if not groups:
            raise InvalidArgumentError(
                f"{store.url}: holds no OME-Zarr image to add levels to; `convert --levels` makes "
                "one around a plain array, and a level's image is the folder above it"
            )
        for path in await self._unfinished_levels(groups):
            nodes.pop(path, None)
            survey.unreadable.discard(path)
        for group in groups:
            nodes[group] = ome_versions.as_current(nodes, group, survey.name_of(group))
        levels = Levels(nodes, survey.nodes, survey, self._options, None, self._new_array)
        added: list[tuple[NewLevel, list[Any]]] = []
        for group in groups:
            where = store.below(group).url
            try:
                new, _ = levels.add_to(group, functools.partial(log.warning, "%s: %s", where))
            except MetadataError as error:
                raise InvalidArgumentError(f"{where}: cannot get levels: {error}") from None
            axes = ome.level_axes(ome.fields_of(nodes[group], ""))
            added += [(it, axes[posixpath.relpath(it.path, group or ".")]) for it in new]
            if new:
                self._images[group] = nodes[group]
        self.bases = {level.path: level.base for level, _ in added}
        stored = sorted({*self.bases.values()} - self.bases.keys())
        jobs = dict(zip(stored, await gather(self._stored_level, stored)))
        for level, axes_names in added:
            jobs[level.path] = levels.job_for(level, jobs[level.base], axes_names)
            self._jobs.append(jobs[level.path])

    async def _unfinished_levels(self, groups: list[str]) -> list[str]:
        """Those that an earlier run has begun, and that no image has as a level yet."""
        nodes = self._survey.nodes
        named = {
            posixpath.join(group, name)
            for group in groups
            for name in ome.members(ome.fields_of(nodes[group], ""))
        }
        others = {*nodes, *self._survey.unreadable} - (named & nodes.keys()) - {""}
        paths = [path for path in others if posixpath.dirname(path) in {*groups}]
        ledgers = await gather(lambda path: Ledger.read(self.target.child(path)), paths)
        ours = [path for path, ledger in zip(paths, ledgers) if ledger.is_level]
        self._survey.missing |= dict.fromkeys(named.intersection(ours), "")
        return ours

    async def _stored_level(self, path: str) -> CopyJob:
        array = array_at(self.target.below(path), self._nodes[path], self._budget)
        found = self._listings[path] = await with_stamps(array, await array.inventory())
        await outlast_listing(array.store)
        self._nodes[path] = found.metadata.document  # with the separator that its keys have
        chunks = await array.stored_chunks(found.positions, found.certain)
        return CopyJob.over(Transfer(path, array, array), chunks)

    def _new_array(
        self, level: NewLevel, like: ArrayMetadata, options: ConvertOptions, context: arrays.Context
    ) -> StoredArray:
        """Makes a level in the format and the layout of the one before it."""
        if like.zarr_format == 2:
            before = self._nodes[level.base]["attributes"]
            names = {name: before[name] for name in before if name == "_ARRAY_DIMENSIONS"}
            attributes = like.document["attributes"] | names
            document = like.document | {"chunks": [*options.chunk], "attributes": attributes}  # type: ignore[misc]
        else:
            options = options._replace(shard=like.shards or "none")
            document = arrays.converted(like, options, context, warn=lambda _: None).document
        self._nodes[level.path], store = document, self.target.below(level.path)
        return new_array_at(store, document, self._budget, self._commit.claim.check)

    def run(self, advance: Advance) -> list[ConvertedArray]:
        claim, block = self._commit.claim, runtime.current().block
        if not self._jobs and not block(read_task(self.target)):  # a marker is a killed run's
            return []
        is_named = False
        try:
            block(self._begin())
            Runner(self, Step.WRITE, None, advance).run(Schedule(self._jobs, self.target))
            if self.damage:
                problem = min(self.damage, key=lambda it: it.path).problem
                raise CorruptDataError(f"{self.target.url} is left as it was: {problem}")
            block(self._publish_levels())
            is_named = True
            block(self._publish_images())
        except BaseException:
            block(shield_with_grace(self._give_up(is_named)))
            raise
        block(claim.release(finished=True))
        return [ConvertedArray.of(job, job.partition.memory) for job in self._jobs]

    def _folder(self, path: str) -> Storage:
        return self._commit.guarded_target.below(path)

    async def _begin(self) -> None:
        await check_ancestors(self.target)
        await claim_tree(self._commit.claim, self._survey.nodes)
        now = await Survey.of(self.target)
        for path in (*self._images, *self.bases):
            if repr(now.nodes.get(path)) != repr(self._survey.nodes.get(path)):
                raise ConflictError(f"{self.target.below(path).url}: another writer has changed it")

        async def clear(job: CopyJob) -> None:
            self._begun.append(job.path)
            await folder_of(self._folder(job.path)).erase()
            await Ledger({}, is_level=True).write(self._folder(job.path))

        await each(clear, self._jobs)

    async def _publish_levels(self) -> None:
        async def record(job: CopyJob) -> None:
            facts = level_facts(job.transfer, self._nodes[job.path])
            base, target = self.bases[job.path], await stamped_listing(job.transfer.target)
            source = self._listings.get(base) or await stamped_listing(job.transfer.source)
            ledger = Ledger.of(job, source, target, self._options.asked(), facts)
            await ledger.write(self._folder(job.path))

        await each(record, self._jobs)
        files = {job.path: files_of(self.target, self._nodes[job.path]) for job in self._jobs}
        await self._commit.write_nodes(files)
        await self._update_copies()

    async def _publish_images(self) -> None:
        async def publish(group: str) -> None:
            def change(attributes: Document) -> Document:
                ome_versions.add_datasets(
                    new := copy.deepcopy(attributes), self._images[group], added
                )
                return new

            added = {posixpath.relpath(it, group or ".") for it in self.bases}
            await changes.store_attributes(self._folder(group), self._survey.nodes[group], change)

        await each(publish, self._images)
        await self._update_copies()

    async def _update_copies(self) -> None:
        """Brings all consolidated metadata up to date, each file at once."""
        for group in sorted(self._survey.consolidated, reverse=True):
            await consolidate(self.target.below(group), self._survey.nodes[group])
        await replacing.tell_of_replacement(self.target)

    async def _give_up(self, is_named: bool) -> None:
        """Removes the new levels, unless an image may name them by now."""
        claim, is_clear = self._commit.claim, False
        try:
            with contextlib.suppress(ShardwiseError):
                if claim.is_held and not is_named:
                    await each(lambda path: folder_of(self._folder(path)).remove(), self._begun)
                    await self._update_copies()
                    is_clear = True
        finally:
            await claim.release(finished=is_clear)
