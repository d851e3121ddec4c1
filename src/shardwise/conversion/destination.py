"""The states of a destination, and the steps from one to the next.

Objects appear whole or not at all, so those that are there are the record of progress.
"""

import contextlib
from typing import Literal

from shardwise.concurrency.waiting import outlast
from shardwise.conversion import ome, overlap
from shardwise.conversion.paths import ancestors
from shardwise.conversion.plan import ConversionPlan
from shardwise.conversion.survey import LIKE_A_CHUNK, Survey, is_leftover, log
from shardwise.conversion.wishes import Wishes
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
from shardwise.format.documents import METADATA_NAMES, NODE_NAMES, Document
from shardwise.nodes import recovery, replacing
from shardwise.nodes.claim import MARKER, read_task
from shardwise.nodes.commit import Commit, Files
from shardwise.nodes.consolidation import check_ancestors
from shardwise.nodes.parents import Parents, parents_of
from shardwise.store.contract import scratch_name
from shardwise.store.registry import holder_of_zip
from shardwise.traffic.folder import StoreFolder

State = Literal["empty", "to erase", "to replace", "begun", "complete"]
"""What is there: nothing, an unfinished run to clear, a node, a run to resume, or its result."""

UNPACKED = ".shardwise-unfinished"
# Fields of the marker that are not options, and so need not simply be equal to resume.
_NOT_OPTIONS = ("metadata", "chunks", "versions", "checksum")


async def _names(store: StoreFolder) -> set[str]:
    """Without folders that hold no object, unless they are the user's own on a disk."""
    names = {key async for key, _ in store.list(recursive=False) if key and not is_leftover(key)}
    if store.features.disk or not names.isdisjoint(METADATA_NAMES):
        return names
    return {name for name in names if not name.endswith("/") or await store.holds_objects(name)}


class Destination:
    """`store` is the node's folder: for a zip, one beside it that is packed at the end."""

    def __init__(self, store: StoreFolder, zip_file: StoreFolder | None = None) -> None:
        self.store, self._zip_file, self._parents = store, zip_file, Parents()
        self.commit = Commit(store, self._parents)
        self._task: Document = {}
        """What the marker said."""
        self._names = set[str]()
        self._old_zip: StoreFolder | None = None
        self.state: State = "empty"

    @classmethod
    async def at(cls, store: StoreFolder, resume: bool) -> "Destination":
        if store.writable and not store.features.deletes:
            raise InvalidArgumentError(
                f"{store.url}: this store cannot delete files, which a conversion needs; "
                "for a zip file, give a path that ends in .zip"
            )
        if (backend := holder_of_zip(store.backend, store.prefix)) is None:
            return cls(store)
        file = StoreFolder(backend, store.prefix, store.channel.single_writer)
        file.check_writable()
        folder = overlap.folder_of(file)
        if folder.is_dir() if folder else await _names(file):
            log.warning("%s: is a folder already, so it stays one and becomes no zip", store.url)
            return cls(file)
        self = cls(StoreFolder(backend, store.prefix + UNPACKED, file.channel.single_writer), file)
        with contextlib.suppress(NotFoundError):
            await file.channel.head(file.prefix)
            self._old_zip = store
        if self._old_zip and resume and await _names(store) and not await _names(self.store):
            self = cls(store)  # only to be compared
            self._old_zip = store
        return self

    @property
    def is_finished_zip(self) -> bool:
        return self._old_zip is self.store

    @property
    def replaces_data(self) -> bool:
        """Whether this run replaces an older Zarr: a folder's contents, or a zip file."""
        is_new_zip = self._old_zip is not None and not self.is_finished_zip
        return is_new_zip or self.commit.staged is not None

    async def inspect(self, resume: bool, overwrite: bool, may_write: bool) -> None:
        """Finds the state. If it `may_write`, it first finishes what is past resuming."""
        store, staged = self.store, None
        if (folder := overlap.folder_of(store)) and folder.exists() and not folder.is_dir():
            raise AlreadyExistsError(f"{store.url}: is a file, and a Zarr needs a folder")
        if self._old_zip and not self.is_finished_zip:
            await Destination(self._old_zip).inspect(resume, overwrite, may_write=False)
        await self._look()
        if may_write and not self._zip_file and await self._is_past_resuming():
            await recovery.finish_what_was_left(store)
            await self._look()
        names, task = self._names - {MARKER}, self._task
        is_node = not (self._zip_file or names.isdisjoint(NODE_NAMES))
        is_unfinished = bool(task) and (not is_node or {"source", "staged"} <= task.keys())
        if names and not task and names.isdisjoint(METADATA_NAMES):
            raise AlreadyExistsError(
                f"{store.url}: holds files such as {min(names)!r} but is no Zarr, so it is left "
                "alone even with --overwrite; choose a new or empty folder"
            )
        if (names or task) and not (resume or overwrite):
            raise AlreadyExistsError(
                f"{store.url}: holds an unfinished conversion; --resume finishes it, --overwrite "
                "starts again"
                if is_unfinished
                else f"{store.url}: there is data already; --overwrite replaces it"
            )
        if not (names or task):
            self.state = "empty"
        elif resume and is_unfinished and task.get("source"):
            self.state, staged = "begun", recovery.staged_in(store, task)
        elif resume and not is_unfinished:
            self.state = "complete"
        elif self._zip_file or (is_unfinished and not is_node):
            self.state = "to erase"
        else:
            self.state, staged = "to replace", scratch_name()
        if store.writable and not self._zip_file:
            self._parents = await parents_of(store, may_write)
        self.commit = Commit(store, self._parents, staged)

    async def _look(self) -> None:
        self._names = await _names(self.store)
        self._task = await read_task(self.store) if MARKER in self._names else {}

    async def _is_past_resuming(self) -> bool:
        task, is_node = self._task, not self._names.isdisjoint(NODE_NAMES)
        if "source" not in task:
            return bool(task) and not is_node
        return ("step" in task or not is_node) if "staged" in task else is_node

    def fit(self, wishes: Wishes) -> Wishes:
        """The wishes, in the Zarr format of the group that the destination lies in."""
        if not self._parents.group:
            return wishes
        is_v2 = self._parents.zarr_format == 2
        if self.state == "begun":
            is_v2 &= bool(self._task.get("write_v2"))
        elif self.state == "complete":
            is_v2 &= "zarr.json" not in self._names
        elif wishes.write_v2 or wishes.shard not in ("auto", "none"):
            self._parents.format_for(self.store, 2 if wishes.write_v2 else 3)
        if is_v2 and not wishes.write_v2:
            log.warning("%s: lies in a Zarr v2 group, so it is Zarr v2 too", self.store.url)
        is_as_before = self.state == "begun" and not self._task.get("in_v2_group")
        in_v2_group = (is_v2 and not is_as_before) or None
        return wishes._replace(write_v2=wishes.write_v2 or is_v2, in_v2_group=in_v2_group)

    @property
    def begun_without_checksum(self) -> bool:
        return self.state == "begun" and not self._task.get("checksum")

    def is_of_same_objects(self, plan: ConversionPlan) -> bool:
        """Whether the source's objects are known to be the ones that the marker's run saw."""
        versions = self._task.get("versions")
        return versions is not None and versions == plan.marker["versions"]

    def check_resumable(self, plan: ConversionPlan) -> None:
        old, new = self._task, documents.parse(documents.serialize(plan.marker))
        changes = [
            f"{name} was {old.get(name)}, not {value}"
            for name, value in new.items()
            if name not in _NOT_OPTIONS and old.get(name) != value
        ]
        # Fewer chunks are allowed, so that the user can remove a damaged one and resume.
        before = documents.expect(old.get("chunks"), dict, "chunks")
        grown = any(count > before.get(path, count) for path, count in new["chunks"].items())
        # A marker without versions has a digest of an earlier release's plan, which may differ
        # for the same source. Its objects are compared with the source instead.
        same = old.get("metadata") == new["metadata"] or (
            "versions" not in old and before.keys() <= plan.nodes.keys()
        )
        if not changes and (grown or not same):
            changes.append("the source has changed since")
        if changes:
            raise InvalidArgumentError(
                f"{self.store.url}: cannot resume, as {' and '.join(changes)}; "
                "--overwrite starts again"
            )

    async def has_nodes_of(self, plan: ConversionPlan) -> bool:
        def texts(nodes: Nodes) -> dict[str, bytes]:
            return {p: documents.serialize(dict(sorted(d.items()))) for p, d in nodes.items()}

        with contextlib.suppress(MetadataError, NotFoundError):
            return texts((await Survey.of(self.store)).nodes) == texts(plan.nodes)
        return False

    async def extra_files(self, plan: ConversionPlan) -> list[str]:
        """The destination's files that are not metadata, chunks or copies of the source's."""
        copies = {MARKER, *plan.files}

        def is_planned(key: str) -> bool:
            node = max(plan.nodes.keys() & ancestors(key), key=len)
            name, is_array = key[len(node) :].lstrip("/"), plan.nodes[node]["node_type"] == "array"
            return name in METADATA_NAMES or bool(is_array and LIKE_A_CHUNK.fullmatch(name))

        keys = (key async for key, _ in plan.target.list() if key and not key.endswith("/"))
        return [k async for k in keys if not (k in copies or is_leftover(k) or is_planned(k))]

    async def begin(self, plan: ConversionPlan) -> None:
        """Takes the claim. Call `stop` after it, unless `finish` has put the root in place."""
        store, claim, staged = self.store, self.commit.claim, self.commit.staged
        task = plan.marker | ({"staged": staged} if staged else {})
        if not self._zip_file:
            await self.commit.make_parents()
            await check_ancestors(store)
        if self.state == "to replace":
            await recovery.take(claim, task, look_first=True, overwrite=True)
            return
        # With no task yet, a run that finds the place changed leaves no trace.
        await claim.take({}, look_first=True)
        is_same = bool(claim.task) or await _names(store) | {MARKER} == self._names | {MARKER}
        if claim.task != self._task or not is_same:
            raise ConflictError(f"{store.url}: another writer is at work there, or just was")
        if self.state == "to erase":
            await claim.go_on_to({"erasing": True})
            await replacing.withdraw(claim)
            await replacing.clear(claim)
        if self.state == "empty":
            await overlap.check_unseen(plan.source, store, MARKER, claim.run.encode())
        if self.state != "begun":
            await claim.go_on_to(task)

    async def stop(self, error: BaseException | None) -> None:
        """Ends an unfinished run. What it has made stays, to be resumed."""
        claim = self.commit.claim
        if error and "step" in claim.task:
            await self.commit.abandon(error)
        else:
            await outlast(claim.release(finished=not claim.task))

    async def discard(self) -> None:
        """Ends a run that was to replace data, and clears what it has made."""
        if self._zip_file:
            await self._erase_unpacked()
        else:
            await recovery.give_up(self.commit.claim)

    async def finish(self, files: dict[str, Files], root: Document) -> None:
        """Writes the metadata of these nodes, and with the root's puts the whole in place."""
        await self.commit.write_nodes({path: it for path, it in files.items() if path})
        if "" in files and self._zip_file:
            await self._pack(self._zip_file, files[""], ome.fields_of(root, "").get("version"))
        elif "" in files:
            await self.commit.publish(files[""])

    async def _pack(self, file: StoreFolder, root: Files, ome_version: object) -> None:
        if not ome_version and file.prefix.lower().endswith(".ozx"):
            log.warning("%s: holds no OME-Zarr 0.5, which readers of .ozx expect", file.url)
        await self.commit.write_nodes({"": root})
        await self.commit.claim.check.afresh()
        await pack(self.store, file, ome_version)
        await self._erase_unpacked()

    async def _erase_unpacked(self) -> None:
        await replacing.erase(self.commit.claim.guarded, [MARKER])  # what a kill leaves stays ours
        await self.commit.claim.release(finished=True)
        replacing.remove_if_empty(self.store)
