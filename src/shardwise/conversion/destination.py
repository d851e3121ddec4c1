"""A conversion's destination: finding its state, claiming it, and putting the result in place.

Objects appear whole or not at all, so those that are there are the record of progress.
"""

import contextlib
from typing import NamedTuple

from shardwise.concurrency.waiting import shield_with_grace
from shardwise.conversion import ome, overlap
from shardwise.conversion.contents import Damage
from shardwise.conversion.options import ConvertOptions
from shardwise.conversion.paths import ancestors
from shardwise.conversion.plan import ConversionPlan
from shardwise.conversion.steps import Flags, State, Step, steps_for
from shardwise.conversion.survey import LIKE_A_CHUNK, Survey, is_leftover, log
from shardwise.conversion.zipping import pack
from shardwise.errors import (
    AlreadyExistsError,
    ConflictError,
    InvalidArgumentError,
    MetadataError,
    NotFoundError,
)
from shardwise.format import documents
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import METADATA_NAMES, Document
from shardwise.nodes import recovery, replacing
from shardwise.nodes.claim import MARKER, read_task
from shardwise.nodes.commit import Commit, Files
from shardwise.nodes.consolidation import check_ancestors
from shardwise.nodes.parents import Parents, parents_of
from shardwise.storage.base import Storage
from shardwise.storage.folders import folder_of
from shardwise.storage.zips import as_zip_file
from shardwise.store.contract import scratch_name

UNPACKED = ".shardwise-unfinished"
# Fields of the marker that need not simply be equal to resume.
_MAY_DIFFER = ("metadata", "chunks", "versions", "checksum")


class SourceChangedError(InvalidArgumentError):
    """An unfinished first copy cannot be resumed, only because its source has changed."""


class Location(NamedTuple):
    """Where a run works. A zip is made in a folder beside it, which is packed at the end."""

    store: Storage
    zip_file: Storage | None = None
    old_zip: Storage | None = None
    """The inside of the zip file that the run replaces."""

    @classmethod
    async def of(cls, target: Storage, resume: bool) -> "Location":
        if target.writable and not target.features.deletes:
            raise InvalidArgumentError(
                f"{target.url}: this store cannot delete files, which a conversion needs; "
                "for a zip file, give a path that ends in .zip"
            )
        if target.writable and target.features.transactional:
            raise InvalidArgumentError(
                f"{target.url}: icechunk takes no conversion, which stores files of its own; "
                "give a folder or a bucket"
            )
        if (file := as_zip_file(target)) is None:
            target.check_writable()
            return cls(target)
        file.check_writable()
        if folder_of(file).is_made() or await _names(file):
            log.warning("%s: is a folder already, so it stays one and becomes no zip", target.url)
            return cls(file)
        unpacked = file.with_suffix(UNPACKED)
        try:
            holder, name = file.as_object()
            await holder.stat(name)
        except NotFoundError:
            return cls(unpacked, file)
        if resume and await _names(target) and not await _names(unpacked):
            return cls(target)  # it is finished, and only to be compared
        return cls(unpacked, file, old_zip=target)

    async def state(self) -> State:
        if folder_of(self.store).is_file():
            raise AlreadyExistsError(f"{self.store.url}: is a file, and a Zarr needs a folder")
        names = await _names(self.store)
        task = await read_task(self.store) if MARKER in names else {}
        return State(
            self.store.url, names - {MARKER}, task, bool(self.zip_file), bool(self.old_zip)
        )


async def _names(store: Storage) -> set[str]:
    """Lists a folder, without subfolders that hold no object, unless they are on a disk."""
    names = {key async for key, _ in store.list(recursive=False) if key and not is_leftover(key)}
    if not names.isdisjoint(METADATA_NAMES):
        return names
    return {name for name in names if not name.endswith("/") or await folder_of(store).exists(name)}


class Destination:
    """A location in a known state, and the steps that follow from it. Make one with `inspect`."""

    def __init__(self, location: Location, state: State, steps: Step, parents: Parents) -> None:
        self.store, self.zip_file, _ = location
        self.steps = steps
        self._state = state
        self._parents = parents
        staged = scratch_name() if Step.REPLACE in steps else None
        if Step.RESUME in steps:
            staged = recovery.staged_in(self.store, state.task)
        self.commit = Commit(self.store, parents, staged)

    @classmethod
    async def inspect(cls, location: Location, flags: Flags) -> "Destination":
        """Finds the state. Unless in a dry run, it first finishes what is past resuming."""
        if location.old_zip and flags.update:
            raise InvalidArgumentError(
                f"{location.old_zip.url}: a zip file cannot be updated; use --overwrite alone"
            )
        if location.old_zip:
            steps_for(await Location(location.old_zip).state(), flags)  # raises if it must stay
        state = await location.state()
        if state.needs_recovery and not flags.dry_run:
            await recovery.finish_what_was_left(location.store)
            state = await location.state()
        steps = steps_for(state, flags)
        parents = Parents()
        if location.store.writable and not location.zip_file:
            parents = await parents_of(location.store, may_write=not flags.dry_run)
        return cls(location, state, steps, parents)

    def adapt(self, options: ConvertOptions) -> ConvertOptions:
        """Adapts the options to the run that is resumed, and to the format of the group above."""
        task = self._state.task
        resumes = Step.RESUME in self.steps
        if resumes:
            options = options._replace(checksum=bool(task.get("checksum")), grows=task.get("grows"))
        if not self._parents.group:
            return options
        is_v2 = self._parents.zarr_format == 2
        if resumes:
            is_v2 &= bool(task.get("write_v2"))
        elif Step.WRITE not in self.steps:
            is_v2 &= "zarr.json" not in self._state.names
        elif options.write_v2 or options.shard not in ("auto", "none"):
            self._parents.format_for(self.store, 2 if options.write_v2 else 3)
        if is_v2 and not options.write_v2:
            log.warning("%s: lies in a Zarr v2 group, so it is Zarr v2 too", self.store.url)
        in_v2_group = is_v2 and (not resumes or bool(task.get("in_v2_group")))
        return options._replace(write_v2=options.write_v2 or is_v2, in_v2_group=in_v2_group or None)

    def is_of_same_objects(self, plan: ConversionPlan) -> bool:
        """Whether the source's objects are known to be the ones that the marker's run saw."""
        versions = self._state.task.get("versions")
        return versions is not None and versions == plan.marker["versions"]

    def check_resumable(self, plan: ConversionPlan) -> None:
        """Raises unless the marker's run had the same source and options."""
        old, new = self._state.task, documents.parse(documents.serialize(plan.marker))
        changes = [
            f"{name} was {old.get(name)}, not {value}"
            for name, value in new.items()
            if name not in _MAY_DIFFER and old.get(name) != value
        ]
        # Fewer chunks are allowed, so that the user can remove a damaged one and resume.
        before = documents.expect(old.get("chunks"), dict, "chunks")
        grown = any(count > before.get(path, count) for path, count in new["chunks"].items())
        # A marker without versions has a digest of an earlier release's plan, which may differ
        # for the same source. Its objects are compared with the source instead.
        same = old.get("metadata") == new["metadata"] or (
            "versions" not in old and before.keys() <= plan.nodes.keys()
        )
        kind = InvalidArgumentError if changes or self._state.is_node else SourceChangedError
        if not changes and (grown or not same):
            changes.append("the source has changed since")
        if changes:
            raise kind(
                f"{self.store.url}: cannot resume, as {' and '.join(changes)}; "
                "--overwrite alone starts again"
            )

    async def has_nodes_of(self, plan: ConversionPlan) -> bool:
        def texts(nodes: Nodes) -> dict[str, bytes]:
            return {p: documents.serialize(dict(sorted(d.items()))) for p, d in nodes.items()}

        with contextlib.suppress(MetadataError, NotFoundError):
            return texts((await Survey.of(self.store)).nodes) == texts(plan.nodes)
        return False

    async def extra_files(self, plan: ConversionPlan) -> list[Damage]:
        """Names the files that are not metadata, chunks or copies of the source's."""
        copies = {MARKER, *plan.files}

        def is_expected(key: str) -> bool:
            if not key or key.endswith("/") or key in copies or is_leftover(key):
                return True
            node = max(plan.nodes.keys() & ancestors(key), key=len)
            name = key[len(node) :].lstrip("/")
            is_array = plan.nodes[node]["node_type"] == "array"
            return name in METADATA_NAMES or bool(is_array and LIKE_A_CHUNK.fullmatch(name))

        extra = [key async for key, _ in plan.target.list() if not is_expected(key)]
        return [Damage(key, f"{plan.target.locate(key)}: is not in the source") for key in extra]

    async def begin(self, plan: ConversionPlan) -> None:
        """Takes the claim. Call `stop` after it, unless `finish` has put the root in place."""
        claim = self.commit.claim
        task = plan.marker | ({"staged": self.commit.staged} if self.commit.staged else {})
        if not self.zip_file:
            await self.commit.make_parents()
            await check_ancestors(self.store)
        if Step.REPLACE in self.steps:
            await recovery.take(claim, task, read_first=True, overwrite=True)
            return
        # With no task yet, a run that finds the place changed leaves no trace.
        await claim.take({}, read_first=True)
        is_same = bool(claim.task) or await _names(self.store) - {MARKER} == self._state.names
        if claim.task != self._state.task or not is_same:
            raise ConflictError(f"{self.store.url}: another writer is at work there, or just was")
        if Step.ERASE in self.steps:
            await claim.go_on_to({"erasing": True})
            await replacing.withdraw(claim)
            await replacing.clear(claim)
        if Step.CREATE in self.steps:
            await overlap.check_unseen(plan.source, self.store, MARKER, claim.run.encode())
        if Step.RESUME not in self.steps:
            await claim.go_on_to(task)

    async def stop(self, error: BaseException | None) -> None:
        """Ends an unfinished run. What it has made stays, to be resumed."""
        claim = self.commit.claim
        if error and "step" in claim.task:
            await self.commit.abandon(error)
        else:
            await shield_with_grace(claim.release(finished=not claim.task))

    async def discard(self) -> None:
        """Ends a run that was to replace data, and clears what it has made."""
        if self.zip_file:
            await self._erase_unpacked()
        else:
            await recovery.give_up(self.commit.claim)

    async def finish(self, files: dict[str, Files], root: Document) -> None:
        """Writes the metadata of these nodes, and with the root's puts the whole in place."""
        await self.commit.write_nodes({path: it for path, it in files.items() if path})
        if "" in files and self.zip_file:
            await self._pack(self.zip_file, files[""], ome.fields_of(root, "").get("version"))
        elif "" in files:
            await self.commit.publish(files[""])

    async def _pack(self, file: Storage, root: Files, ome_version: object) -> None:
        if not ome_version and file.prefix.lower().endswith(".ozx"):
            log.warning("%s: holds no OME-Zarr 0.5, which readers of .ozx expect", file.url)
        await self.commit.write_nodes({"": root})
        await self.commit.claim.check.afresh()
        await pack(self.store, file, ome_version)
        await self._erase_unpacked()

    async def _erase_unpacked(self) -> None:
        await folder_of(self.commit.claim.guarded).erase([MARKER])  # a kill leaves it ours
        await self.commit.claim.release(finished=True)
        folder_of(self.store).remove_if_empty()
