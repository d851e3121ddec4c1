"""Bringing a finished copy level with its source: first its objects, and last its metadata.

Each object is replaced whole, so a reader meanwhile finds its old values or its new ones.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import each, gather
from shardwise.concurrency.waiting import shield_with_grace
from shardwise.conversion import overlap
from shardwise.conversion.changes import Changes, changes_in, differing_among
from shardwise.conversion.comparing import ARRAYS_AT_ONCE, differing_files
from shardwise.conversion.contents import Damage, chunks_of_new, copy_files
from shardwise.conversion.copier import Advance
from shardwise.conversion.existing import ExistingCopy
from shardwise.conversion.jobs import CopyJob, Schedule
from shardwise.conversion.ledger import (
    Ledger,
    as_text,
    digest_of_address,
    digest_of_array,
    digest_of_listing,
    stamped_listing,
)
from shardwise.conversion.paths import ancestors, within
from shardwise.conversion.plan import ConversionPlan
from shardwise.conversion.runner import Runner
from shardwise.conversion.steps import Step
from shardwise.conversion.survey import TEMPORARY, Survey, log
from shardwise.engine.options import Options
from shardwise.errors import ConflictError, CorruptDataError, StoreError
from shardwise.format import documents
from shardwise.format.consolidated import Nodes
from shardwise.format.layout import Shape
from shardwise.handles.array import ArrayHandle
from shardwise.nodes import recovery, replacing
from shardwise.nodes.claim import BusyError, Claim, read_task
from shardwise.nodes.commit import Files
from shardwise.nodes.consolidation import check_ancestors
from shardwise.storage.base import Storage
from shardwise.storage.folders import folder_of
from shardwise.storage.opening import resolve

UPDATING = {"updating": True}


async def claim_tree(claim: Claim, nodes: Nodes) -> None:
    """Claims a hierarchy for an update, and raises if another is running above or below it."""
    await recovery.take(claim, UPDATING, read_first=True)
    store = claim.store
    below = [store.child(path) for path in nodes if path and nodes[path]["node_type"] == "group"]
    others = [*zip(below, await gather(recovery.task_left, below))]
    others += (await recovery.tasks_above(store, "", recovery.MOST_ABOVE))[1:]
    for folder, task in others:
        if "updating" in task:
            await (theirs := Claim(folder)).take(UPDATING, True)  # which a live one refuses
            await theirs.release(finished=False)


class Update:
    """Carries out a plan that was made for an existing copy. It notes damage in the plan."""

    def __init__(self, plan: ConversionPlan, copy: ExistingCopy, reads_back: bool) -> None:
        self._plan, self._copy, self._reads_back = plan, copy, reads_back
        self._block, self._store = runtime.current().block, copy.store
        self._shapes: dict[str, Shape] = {path: old.shape for path, old in copy.arrays.items()}
        """Of the copy's arrays, as they are stored now."""
        self._ledgers = {**copy.ledgers}
        self._noted = {
            path: copy.ledgers[path]._replace(members=members)
            for path, members in plan.members.items()
            if path in plan.unchanged and members != copy.ledgers[path].members
        }
        """New ledgers for unchanged arrays, where files or groups have come or gone."""
        self._grown: dict[CopyJob, str | None] = {}
        """The members that got objects beyond their shape, each with the digest of its listing."""
        self._marked = set[str]()
        self.written = self.deleted = 0

    def run(self, client: Any, advance: Advance) -> None:
        """With nothing to do, it writes nothing at all."""
        plan, block = self._plan, self._block
        jobs, metadata = block(self._outdated_jobs()), dict(self._changed_metadata())
        files = block(self._changed_files())
        if plan.damage or not any([jobs, metadata, files, self._noted, self._copy.was_interrupted]):
            return
        try:
            block(self._begin(jobs))
            while jobs and not plan.damage:  # each level after the one that it is made from
                waiting = {job.path for job in jobs}
                ready = [job for job in jobs if plan.bases.get(job.path) not in waiting]
                jobs = [job for job in jobs if plan.bases.get(job.path) in waiting]
                self._update_objects(ready, client, advance)
            if not plan.damage:
                block(self._publish(files, metadata))
        except BaseException as error:
            block(self._end(error))
            raise
        block(self._end(None))

    # What is to do

    async def _outdated_jobs(self) -> list[CopyJob]:
        plan = self._plan

        async def has_changed(job: CopyJob) -> bool:
            if job.path not in plan.bases:
                return job.path not in plan.unchanged
            recorded = self._ledger(job.path).array
            sides = await gather(stamped_listing, [job.transfer.source, job.transfer.target])
            return not recorded or recorded != digest_of_array(plan.facts(job), *sides)

        changes = await gather(has_changed, plan.jobs)
        outdated = {job.path for job, is_outdated in zip(plan.jobs, changes) if is_outdated}
        while above := {level for level, base in plan.bases.items() if base in outdated} - outdated:
            outdated |= above
        return [job for job in plan.jobs if job.path in outdated]

    def _ledger(self, path: str) -> Ledger:
        is_of_use = path not in self._copy.replacements
        return (is_of_use and self._ledgers.get(path)) or Ledger({})

    def _changed_metadata(self) -> Iterator[tuple[str, Files]]:
        copy, plan = self._copy, self._plan
        for path in plan.nodes.keys() - copy.replacements.keys():
            node, files = copy.nodes.get(path, {}), plan.metadata_files(path)
            old = documents.stored_files(node) if "zarr_format" in node else {}
            if old.get(".zattrs"):
                files = {".zattrs": {}} | files
            changed = {
                name: it for name, it in files.items() if as_text(it) != as_text(old.get(name))
            }
            listed = as_text(copy.survey.consolidated.get(path)) == as_text(
                within(plan.nodes, path)
            )
            if listed and changed.keys() == {".zmetadata"} and not copy.was_interrupted:
                continue
            if changed:
                yield path, changed

    async def _changed_files(self) -> list[str]:
        plan, replaced = self._plan, self._copy.replacements.keys()
        kept = [key for key in plan.files if replaced.isdisjoint(ancestors(key))]
        return [
            it.path for it in await differing_files(plan.source, dict.fromkeys(kept, self._store))
        ]

    # Doing it

    async def _begin(self, jobs: list[CopyJob]) -> None:
        copy, plan = self._copy, self._plan
        await overlap.check_before_erasing(plan.source, self._store)
        await check_ancestors(self._store)
        if "" in self._shapes:  # resizing takes the same claim
            await self._shrink("")
        if "" not in copy.replacements:
            await claim_tree(copy.commit.claim, copy.nodes)
        for commit in copy.replacements.values():
            log.info("%s: has a new type, packing or layout, and is made anew", commit.store.url)
            await recovery.take(commit.claim, {"staged": commit.staged}, True, overwrite=True)
        if copy.was_interrupted:
            await each(self._unmark_if_left, [path for path in self._shapes if path])
        await each(self._mark, [job.path for job in jobs if self._grows(job)])
        await self._check_untouched()
        await each(self._shrink, [*self._shapes], lambda: 1)
        await folder_of(self._store.child(TEMPORARY)).remove()  # a killed run's is outdated
        await each(self._note_reach, [job for job in jobs if job.path not in copy.replacements])

    async def _mark(self, path: str) -> None:
        """Has assignments keep what lies beyond a member's shape, once no rival has the turn.

        Nobody holds the marker, since hundreds of members would each need renewals.
        """
        self._marked.add(path)
        claim = Claim(self._store.child(path))
        try:
            await recovery.take(claim, UPDATING, read_first=True)
        finally:
            await shield_with_grace(claim.release(finished=False))

    async def _is_marked(self, path: str) -> bool:
        return await read_task(self._store.child(path)) == UPDATING

    async def _unmark(self, path: str) -> None:
        if await self._is_marked(path):
            claim = Claim(self._store.child(path))
            try:
                await claim.take(UPDATING, read_first=True)
            finally:
                await shield_with_grace(claim.release(finished=claim.task == UPDATING))

    async def _unmark_if_left(self, path: str) -> None:
        with contextlib.suppress(BusyError):  # an update of that member alone is running
            await self._unmark(path)

    async def _note_reach(self, job: CopyJob) -> None:
        """Lets the next update tell what a kill has left of this one from other data."""
        path, target = job.path, job.transfer.target
        if old := self._copy.arrays.get(path):
            ledger = self._ledgers[path]
            if ledger.grid_with(old) == old.object_counts == ledger.grid_with(target.metadata):
                return
        else:
            origin = digest_of_address(job.transfer.source.store)
            ledger = Ledger({}, origin=origin, reach=(await Ledger.read(target.store)).reach)
        self._ledgers[path] = ledger._replace(array=None, reach=ledger.grid_with(target.metadata))
        await self._ledgers[path].write(self._guarded(path))

    async def _shrink(self, path: str) -> None:
        """Readers must not see what goes, so here the shape comes first."""
        if path in self._plan.nodes and self._is_open(path):
            kept = tuple(map(min, self._shapes[path], self._plan.nodes[path]["shape"]))
            if kept != self._shapes[path]:
                store = resolve(self._store.below(path), single_writer=True)
                await ArrayHandle(store, self._copy.nodes[path], Options(True)).resize(kept)
                self._shapes[path] = kept
                if path in self._marked:  # it grows along another axis, and has lost its marker
                    await self._mark(path)

    async def _check_untouched(self) -> None:
        """Raises if another writer has replaced or resized an array since the plan was made."""
        now = ExistingCopy(await Survey.of(self._store), self._copy.ledgers)
        for path in self._shapes.keys() & {job.path for job in self._plan.jobs}:
            old, new = self._copy.arrays[path], now.arrays.get(path)
            if not new or (old.layout, self._shapes[path]) != (new.layout, new.shape):
                raise self._conflict(path)

    async def _check_growth(self, job: CopyJob) -> None:
        """A rival's append or resize writes and erases beyond the shape too, even if it fails."""
        if not await self._is_marked(job.path):
            raise self._conflict(job.path)
        if digest_of_listing(await stamped_listing(job.transfer.target)) != self._grown[job]:
            raise self._conflict(job.path)

    def _conflict(self, path: str) -> ConflictError:
        url = self._store.below(path).url
        return ConflictError(f"{url}: another writer has changed it; update again")

    def _update_objects(self, jobs: list[CopyJob], client: Any, advance: Advance) -> None:
        plan, block = self._plan, self._block
        found: dict[CopyJob, Changes] = {}

        async def prepare(job: CopyJob) -> None:
            weight, source, path = job.weight, job.transfer.source, job.path
            if downsampling := job.transfer.downsampling:
                plan.listings[path] = await stamped_listing(source)
                metadata = source.metadata, job.transfer.target.metadata
                chunks = downsampling.reached(await chunks_of_new(source), *metadata)
                job = dataclasses.replace(job, chunks=chunks)
            shape = (
                self._shapes[path] if self._is_open(path) else job.transfer.target.metadata.shape
            )
            try:
                found[job] = await changes_in(job, plan.listings[path], self._ledger(path), shape)
                advance(max(0, weight - job.only(found[job].to_write).weight))
            except CorruptDataError as error:
                plan.damage.append(Damage(path, str(error)))

        async def finish(job: CopyJob) -> None:
            to_write, to_delete, _ = found[job]
            folder = self._copy.replacements.get(job.path)
            store = folder.guarded_target if folder else self._guarded(job.path)
            await each(store.delete, to_delete)
            log.debug(
                "%s: %d objects written, %d deleted", store.url, len(to_write), len(to_delete)
            )
            self.written, self.deleted = self.written + len(to_write), self.deleted + len(to_delete)
            if self._reads_back and len(await differing_among(job, to_write)):
                plan.damage.append(Damage(job.path, f"{store.url}: differs from the source"))
                return
            ledger = await plan.ledger_of(job, now := await stamped_listing(job.transfer.target))
            if self._grows(job):
                self._grown[job] = digest_of_listing(now)
                if self._grown[job] and not await found[job].are_all(now, job):
                    raise self._conflict(job.path)
            elif (
                ledger.array and self._is_open(job.path) and not await found[job].are_all(now, job)
            ):
                ledger = ledger.without_digests()
            await ledger._replace(reach=job.transfer.target.metadata.object_counts).write(store)

        block(each(prepare, jobs, lambda: ARRAYS_AT_ONCE))
        if not plan.damage:
            wanted = {job.transfer.target: changes.to_write for job, changes in found.items()}
            partial = [job.only(it.to_write) for job, it in found.items() if len(it.to_write)]
            runner = Runner(plan, Step.WRITE | Step.KEEP_OLD, client, advance, wanted)
            runner.run(Schedule(partial, plan.target))
        if not plan.damage:
            block(each(finish, [*found], lambda: ARRAYS_AT_ONCE))

    def _is_open(self, path: str) -> bool:
        """Whether an array is changed where it lies, so that others can read and write it."""
        return path in self._shapes and path not in self._copy.replacements

    def _grows(self, job: CopyJob) -> bool:
        """Whether it is an open member that gains cells. Our claim keeps the root's shape ours."""
        old, new = self._shapes.get(job.path, ()), job.transfer.target.metadata.shape
        return bool(job.path) and self._is_open(job.path) and any(map(operator.lt, old, new))

    def _guarded(self, path: str) -> Storage:
        return self._copy.commit.guarded_target.below(path)

    async def _publish(self, files: list[str], metadata: dict[str, Files]) -> None:
        copy, plan = self._copy, self._plan
        await self._check_untouched()
        await each(self._check_growth, self._grown, lambda: ARRAYS_AT_ONCE)
        for path, commit in copy.replacements.items():
            inside = [key[len(path) :].lstrip("/") for key in plan.files if path in ancestors(key)]
            await copy_files(plan.source.below(path), commit.guarded_target, inside, plan.budget)
            await commit.publish(plan.metadata_files(path))
        if "" not in copy.replacements:
            await each(self._write_ledger, self._noted)
            await copy_files(plan.source, copy.commit.guarded_target, files, plan.budget)
            await copy.commit.write_nodes({path: it for path, it in metadata.items() if path})
            await copy.commit.write_nodes({"": metadata.get("", {})})
            await replacing.tell_of_replacement(self._store)
            await each(self._check_growth, self._grown, lambda: ARRAYS_AT_ONCE)

    async def _write_ledger(self, path: str) -> None:
        await self._noted[path].write(self._guarded(path))

    async def _end(self, error: BaseException | None) -> None:
        """Gives up all claims. After an error the root's marker stays, for the next update."""
        claim, is_clear = self._copy.commit.claim, False
        try:
            for commit in self._copy.replacements.values():
                if commit.claim.is_held:
                    await commit.abandon(error or CorruptDataError())
            with contextlib.suppress(StoreError):  # the next update tries again
                if self._marked:  # else they may be the markers of an update that has taken over
                    await claim.check.afresh()
                await each(self._unmark, self._marked)
                is_clear = True
        finally:
            await shield_with_grace(claim.release(finished=is_clear and not error))
