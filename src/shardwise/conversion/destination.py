"""The states of a destination, and the steps from one to the next.

Objects appear whole or not at all, so those that are there are the record of progress.
"""

import contextlib
from typing import Literal

from shardwise.concurrency.tasks import each
from shardwise.conversion import ome, overlap
from shardwise.conversion.marker import ERASING, MARKER, MarkerClaim
from shardwise.conversion.paths import ancestors
from shardwise.conversion.plan import ConversionPlan
from shardwise.conversion.survey import LIKE_A_CHUNK, Survey, is_leftover, log
from shardwise.conversion.zipping import pack
from shardwise.errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    MetadataError,
    NotFoundError,
)
from shardwise.format import documents
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import METADATA_NAMES, Document
from shardwise.nodes.consolidation import check_ancestors, tell_ancestors
from shardwise.nodes.creating import erase, erase_scratch
from shardwise.store.registry import holder_of_zip
from shardwise.traffic.folder import StoreFolder

State = Literal["empty", "to erase", "begun", "complete"]

UNPACKED = ".shardwise-unfinished"
# Fields of the marker that are not options, and so need not simply be equal to resume.
_NOT_OPTIONS = ("metadata", "chunks", "versions", "checksum")


async def _names(store: StoreFolder) -> set[str]:
    return {key async for key, _ in store.list(recursive=False) if key and not is_leftover(key)}


class Destination:
    """`store` is the folder that is written: for a zip, one beside it that is packed at the end."""

    def __init__(self, store: StoreFolder, zip_file: StoreFolder | None = None) -> None:
        self.store, self._zip_file, self.claim = store, zip_file, MarkerClaim(store)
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
        """Whether this run begins to replace an older Zarr: a folder's contents, or a zip file."""
        return self.state == "to erase" or (self.state == "empty" and self._old_zip is not None)

    async def inspect(self, resume: bool, overwrite: bool) -> None:
        """Finds the state, and changes nothing."""
        store = self.store
        if (folder := overlap.folder_of(store)) and folder.exists() and not folder.is_dir():
            raise AlreadyExistsError(f"{store.url}: is a file, and a Zarr needs a folder")
        if self._old_zip and not self.is_finished_zip:
            await Destination(self._old_zip).inspect(resume, overwrite)
        if not (names := await _names(store)):
            return
        if names.isdisjoint((MARKER, *METADATA_NAMES)):
            raise AlreadyExistsError(
                f"{store.url}: holds files such as {min(names)!r} but is no Zarr, so it is left "
                "alone even with --overwrite; choose a new or empty folder"
            )
        if not (resume or overwrite):
            raise AlreadyExistsError(
                f"{store.url}: holds an unfinished conversion; --resume finishes it, --overwrite "
                "starts again"
                if MARKER in names
                else f"{store.url}: there is data already; --overwrite replaces it"
            )
        marker = await self.claim.look()
        if overwrite or (marker and marker.get("erasing")):
            self.state = "to erase"
        else:
            self.state = "complete" if marker is None else "begun"

    @property
    def begun_without_checksum(self) -> bool:
        return self.state == "begun" and not (self.claim.seen or {}).get("checksum")

    def is_of_same_objects(self, plan: ConversionPlan) -> bool:
        """Whether the source's objects are known to be the ones that the marker's run saw."""
        versions = (self.claim.seen or {}).get("versions")
        return versions is not None and versions == plan.marker["versions"]

    def check_resumable(self, plan: ConversionPlan) -> None:
        old, new = self.claim.seen or {}, documents.parse(documents.serialize(plan.marker))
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

        keys = (key async for key, _ in self.store.list() if key and not key.endswith("/"))
        return [k async for k in keys if not (k in copies or is_leftover(k) or is_planned(k))]

    async def begin(self, plan: ConversionPlan) -> None:
        store, claim = self.store, self.claim
        if not self._zip_file:
            await check_ancestors(store)
        if self.state == "begun":
            await claim.take(claim.seen or {})
            return
        if self.state == "to erase":
            await claim.take(ERASING)
            await self._erase()
        await claim.take(plan.marker)
        if self.state == "empty":
            try:
                if await _names(store) != {MARKER}:  # another run finished since `inspect`
                    raise claim.lost()
                await overlap.check_unseen(plan.source, store, MARKER)
            except Exception:
                await store.delete(MARKER)
                raise

    async def _erase(self) -> None:
        store = self.store
        await each(store.delete, METADATA_NAMES)  # first, so that it never opens half gone
        await self._tell_ancestors()
        await erase(store, keep=MARKER)

    async def _tell_ancestors(self) -> None:
        for zarr_format in () if self._zip_file else (2, 3):
            await tell_ancestors(self.store, zarr_format, replaced=True)

    async def check_still_ours(self) -> None:
        """Raises if another run has taken over, which only a lock can prevent."""
        ours = self.claim.seen or {}
        theirs = await self.claim.look() or {}
        if self.claim.is_ours:
            return
        if theirs | {"run": None} != ours | {"run": None}:
            # It may hold our objects among its own, so it must not pass for complete.
            await self.store.write(MARKER, documents.serialize(ERASING))
        raise self.claim.lost()

    async def finish(self, files: dict[str, dict[str, Document]], root: Document) -> None:
        """Writes the nodes, the deepest first, so that one that opens is complete."""

        async def write(path: str) -> None:
            for name, content in files[path].items():
                await self.store.below(path).write(name, documents.serialize(content))

        depths = {path: path.count("/") + bool(path) for path in files}
        for depth in sorted({*depths.values()}, reverse=True):
            await each(write, [path for path in files if depths[path] == depth])
        if "" in files:
            await self._tell_ancestors()
            await self.check_still_ours()
            if self._zip_file:
                await self._pack(self._zip_file, ome.fields_of(root, "").get("version"))
            else:
                await self.store.delete(MARKER)

    async def _pack(self, file: StoreFolder, ome_version: object) -> None:
        if not ome_version and file.prefix.lower().endswith(".ozx"):
            log.warning("%s: holds no OME-Zarr 0.5, which readers of .ozx expect", file.url)
        await pack(self.store, file, ome_version)
        await erase(self.store, keep=MARKER)  # so that what a kill leaves is known to be ours
        await erase_scratch(self.store)
