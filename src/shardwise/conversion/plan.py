"""What a conversion will write, worked out before it writes anything."""

import functools
import hashlib
import json
import math
import posixpath
from typing import Any

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.tasks import each
from shardwise.conversion import arrays, grids, ome, safeguards
from shardwise.conversion.contents import (
    Damage,
    array_at,
    holds_fill,
    item_size,
    list_contents,
    new_array_at,
)
from shardwise.conversion.existing import ExistingCopy
from shardwise.conversion.jobs import CopyJob
from shardwise.conversion.ledger import (
    Ledger,
    address_of,
    digest_of_array,
    digest_of_listing,
    outlast_listing,
    stamped_listing,
    with_stamps,
)
from shardwise.conversion.levels import Levels, NewLevel, PlainImage, level_facts
from shardwise.conversion.members import Members
from shardwise.conversion.options import ConvertOptions
from shardwise.conversion.partition import Transfer
from shardwise.conversion.paths import ancestors, within
from shardwise.conversion.provenance import Provenance
from shardwise.conversion.survey import Survey, log
from shardwise.engine.inventory import Inventory
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import CorruptDataError, InvalidArgumentError, MetadataError
from shardwise.format import consolidated, documents, dtypes, masks, v2
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.nodata import NoData
from shardwise.nodes.files import naming
from shardwise.storage.base import Storage
from shardwise.storage.check import Check
from shardwise.storage.folders import folder_of


class ConversionPlan:
    """The new documents, the jobs that copy the arrays, and the other files. Call `make` first.

    The new arrays take writes while the `claim` passes. A plan that is made only `to_compare` is
    never carried out, so it gives no warnings and allows types that v3 lacks. One for an
    `existing` copy keeps what it can of that.
    """

    def __init__(
        self,
        survey: Survey,
        target: Storage,
        options: ConvertOptions,
        budget: Budget,
        claim: Check | None = None,
        to_compare: bool = False,
        existing: ExistingCopy | None = None,
    ) -> None:
        self._existing = existing
        self.source = survey.store
        self.target = target
        self._survey = survey
        self._options = options
        self._given = existing.given if existing else options
        """Without those that the copy remembers, which need not apply to anything this time."""
        self.budget = budget
        self._claim = claim
        self._to_compare = to_compare
        self.nodes: Nodes = {}
        self.jobs: list[CopyJob] = []
        self.files = [*survey.files]
        self.unsupported = [*survey.problems]
        """What is left out, and why. It does not keep the rest from being finished."""
        self.damage: list[Damage] = []
        self.stored_bytes: dict[str, int] = {}
        """The size of each source array that can be listed."""
        self.bases: dict[str, str] = {}
        """For each new level, the level that it is made from."""
        self.listings: dict[str, Inventory] = {}
        """For each new array, the objects that it is made from."""
        self.unchanged: dict[str, int] = {}
        """The arrays that are known to be level with their source, with their counts of objects."""
        self.kept: list[str] = []
        """The members and files of an existing copy that the source lacks."""
        self._consolidated = {
            *survey.consolidated,
            *(existing.survey.consolidated if existing else ()),
        }
        self._sources: dict[str, StoredArray] = {}
        self._axes: dict[str, list[Any]] = {}
        self._counts: dict[str, int] = {}
        self._versions: dict[str, str] = {}
        self._not_datasets: set[str] = set()
        self._old: Nodes = survey.nodes
        """The source's documents, by the paths that they will have."""
        self._plain: PlainImage | None = None
        root = survey.nodes[""]
        if options.levels and root["node_type"] == "array":
            self._plain = PlainImage.around(array_at(self.source, root, budget), options)
            self._old = {"": self._plain.group, "0": root}

    async def make(self) -> "ConversionPlan":
        """Lists the source's arrays, and works out what becomes of each node."""
        if self._options.write_v2:
            self._warn_of_v2()
        groups = [path for path, node in self._old.items() if node["node_type"] == "group"]
        if self._existing:
            safeguards.check_kinds(self._existing, self._old)
        for path in sorted(self._old.keys() - groups):
            self._open_source(path)
        for path in groups:
            self._add_group(path)
        await each(self._add_array, self._sources, lambda: 16)
        self._check_axis_names()
        if self._options.levels or self._existing:
            self._add_levels(groups)
        self.jobs.sort(key=lambda job: job.path)
        if existing := self._existing:
            if not existing.may_overwrite:
                provenance = Provenance(existing, self.source, self.nodes, self.bases)
                await provenance.check(self.jobs, self.files)
            await safeguards.check_replaced_folders(existing, self.files)
            safeguards.warn_of_shrinking(existing, self._sources)
            self._keep_others(existing)
        if not self._to_compare:
            await outlast_listing(self.source)
        if not self._options.write_v2:
            for path in sorted(self.nodes):
                self._check_strict_json(path)
            for path in sorted(self._consolidated, reverse=True):
                members = within(self.nodes, path)
                self.nodes[path] = consolidated.into_group(self.nodes[path], members)
        for path in self.nodes:  # so that none turns out too large when the rest is written
            for content in self.metadata_files(path).values():
                documents.serialize(content)
        return self

    def _keep_others(self, existing: ExistingCopy) -> None:
        """Keeps the copy's nodes that the source lacks, or that are left out this time."""
        others = {path for path, node in existing.nodes.items() if "zarr_format" in node}
        others -= self.nodes.keys()
        self.nodes |= {path: existing.nodes[path] for path in sorted(others)}
        safeguards.check_dimensions(existing, self.nodes, others)
        if not self._survey.is_narrowed:
            gone = others | ({*existing.survey.files} - {*self.files})
            self.kept = sorted(path for path in gone if others.isdisjoint(ancestors(path)))
            for path in self.kept:
                log.warning("%s: is not in the source, and stays", self.target.locate(path))

    def _warn_of_v2(self) -> None:
        if self._options.shard not in ("auto", "none"):
            log.warning("Zarr v2 has no shards, so the shard option has no effect")
        for path, node in self._old.items():
            for name in arrays.extensions(node):
                self._warn(path, f"Zarr v2 has no place for the optional field {name!r}; left out")

    def _open_source(self, path: str) -> None:
        try:
            array = array_at(self._store_of(path), self._old[path], self.budget)
            if not (self._options.write_v2 or self._to_compare):
                with naming(array.store.url):
                    dtypes.to_v3(array.metadata.dtype)
        except MetadataError as error:
            if not path or self._plain:
                raise
            self.unsupported.append(str(error))
            return
        self._sources[path] = array
        if not arrays.may_be_variable(array.metadata):
            self._not_datasets.add(posixpath.dirname(path))

    def _store_of(self, path: str) -> Storage:
        return self.source if self._plain else self.source.below(path)

    def _check_axis_names(self) -> None:
        """Refuses a name that no array has: a typo would waste a whole conversion."""
        by_name = [it for it in (self._given.chunk, self._given.shard) if isinstance(it, dict)]
        known = {
            name
            for path, array in (self._sources.items() if by_name else ())
            for name in self._axes.get(path) or arrays.names_of(array.metadata) or ()
            if isinstance(name, str)
        }
        for name in (name for sides in by_name for name in sides):
            if not arrays.axis_named(name, [*known]):
                raise InvalidArgumentError(
                    f"{self.source.url}: no array has an axis named {name!r:.80}; "
                    + (f"there are {', '.join(sorted(known)):.200}" if known else "none has names")
                )

    def _add_levels(self, groups: list[str]) -> None:
        images = [it for it in groups if ome.is_image(self._old, it, self._survey.name_of(it))]
        existing = self._existing
        known = {it: existing.added_levels(it, self._old[it]) for it in images} if existing else {}
        if not self._options.levels:
            images = [path for path in images if known[path][0]]
        elif self._given.levels and not images:
            raise InvalidArgumentError(
                f"{self.source.url}: holds no OME-Zarr image to add levels to; for a plain array, "
                "give its own URL"
            )
        levels = Levels(
            self.nodes,
            self._old,
            self._survey,
            self._options,
            self._plain,
            self._new_level,
            existing.apart_from_levels() if existing else (),
        )
        jobs = {job.path: job for job in self.jobs}
        for group in images:
            try:
                added, mended = levels.add_to(
                    group, functools.partial(self._warn, group), *known.get(group, ())
                )
            except MetadataError as error:
                problem = f"{self._store_of(group).url}: cannot get levels: {error}"
                if self._plain:
                    raise InvalidArgumentError(problem) from None
                self.unsupported.append(problem)
                continue
            for problem in mended:
                self.unsupported.remove(problem)
            for level in added:
                if level.base in jobs:  # a damaged level has none
                    path = level.path
                    self.bases[path] = level.base
                    self._axes[path] = axes = self._axes[level.base]
                    jobs[path] = levels.job_for(level, jobs[level.base], axes)
                    if level.downsampling.nodata != NoData():  # the level's values depend on it too
                        self._versions[path] = repr(level.downsampling.nodata)
        self.jobs = [*jobs.values()]

    def _new_level(
        self, level: NewLevel, like: ArrayMetadata, options: ConvertOptions, context: arrays.Context
    ) -> StoredArray:
        if existing := self._existing and self._existing.arrays.get(level.path):
            options, context = options._replace(chunk=None), context._replace(existing=existing)
        document = arrays.converted(like, options, context, warn=lambda _: None).document
        return self._new_array(level.path, document)

    def _new_array(self, path: str, document: Document) -> StoredArray:
        """Notes an array's new document, and opens it where its objects go."""
        store, claim, is_empty = self.target.below(path), self._claim, True
        if existing := self._existing:
            if path in self.bases:
                may_differ = self.bases[path] in existing.replacements
            else:
                before = existing.ledgers.get(path, Ledger({})).source
                may_differ = not before or before != digest_of_listing(self.listings[path])
            compares_codecs = self._options_for(path).compression is not None
            commit, document = existing.place(path, document, compares_codecs, may_differ)
            is_empty, claim = commit is not existing.commit, commit.claim.check
            store = commit.target if is_empty else store.with_receipts()
        self.nodes[path] = v2.as_stored(document)
        return new_array_at(store, document, self.budget, claim, is_empty)

    def _options_for(self, path: str) -> ConvertOptions:
        return self._existing.options_for(path, self._options) if self._existing else self._options

    def _check_strict_json(self, path: str) -> None:
        for name, value in self.nodes[path]["attributes"].items():
            try:
                json.dumps(value, allow_nan=False)
            except ValueError:
                self._warn(
                    path,
                    f"the attribute {name!r:.80} holds NaN or an infinity, which JSON lacks; it is "
                    "kept, so strict readers such as tensorstore will refuse this zarr.json",
                )

    def _warn(self, path: str, message: str) -> None:
        if not self._to_compare:
            log.warning("%s: %s", self._store_of(path).url, message)

    def _add_group(self, path: str) -> None:
        def shape_at(member: str) -> tuple[int, ...] | None:
            array = self._sources.get(posixpath.join(path, member))
            return None if array is None else array.metadata.shape

        old = self._old[path]
        attributes = old.get("attributes") or {}
        name = self._survey.name_of(path)
        warn = functools.partial(self._warn, path)
        is_ome = ome.is_only_ome(self._old, path, name)
        if self._options.write_v2:
            attributes = ome.downgrade(attributes, warn) if is_ome else attributes
            new = {"zarr_format": 2, "attributes": attributes}
        else:
            attributes = ome.upgrade(attributes, name, shape_at, warn) if is_ome else attributes
            new = {"zarr_format": 3, "attributes": attributes} | arrays.extensions(old)
        self.nodes[path] = new | {"node_type": "group"}
        for level, axes in ome.level_axes(ome.fields_of(new, name)).items():
            self._axes.setdefault(posixpath.join(path, level), axes if is_ome else [])

    async def _add_array(self, path: str) -> None:
        source = self._sources[path]
        found = await self._list(path)
        if self._existing and await self._keep_if_unchanged(path, self._existing):
            return
        try:
            chunks = await source.stored_chunks(found.positions, found.certain)
        except CorruptDataError as error:
            self.damage.append(Damage(path, str(error)))
            chunks = None
        listed = found.certain or source.metadata.shards is not None
        in_group = bool(path or self._options.in_v2_group)
        context = arrays.Context(
            self._axes.get(path),
            in_group,
            in_dataset=in_group and posixpath.dirname(path) not in self._not_datasets,
            stored_chunks=len(chunks) if listed and chunks is not None else None,
            is_plain=self._plain is not None,
            existing=self._existing.arrays.get(path) if self._existing else None,
        )
        options = self._options_for(path)
        if self._to_compare and source.metadata.dtype.names:
            options = options._replace(write_v2=True)
        try:
            document, repack, fills_gaps, lost_mask = arrays.converted(
                source.metadata, options, context, functools.partial(self._warn, path)
            )
            if lost_mask is not None and await holds_fill(source, found):
                if not self._to_compare:
                    raise MetadataError(masks.lost_in_v3(lost_mask, "--write-v2"))
                document["attributes"][masks.MASK] = repr(lost_mask.item())  # so v3 differs
            target = self._new_array(path, document)
        except MetadataError as error:
            raise InvalidArgumentError(
                f"{source.store.url}: with these options, {error}"
            ) from error
        repack &= (
            not self._existing
            or ArrayMetadata(document).codec.identity == target.metadata.codec.identity
        )
        if chunks is None:
            return
        self._counts[path] = len(chunks)
        if fills_gaps:
            grid = grids.counts(source.metadata.shape, source.metadata.chunks)
            chunks = np.indices(grid).reshape(len(grid), math.prod(grid)).T
            listed = False
        itemsize = await item_size(source, found)
        transfer = Transfer(path, source, target, repack, listed, fills_gaps, itemsize)
        self.jobs.append((CopyJob if fills_gaps else CopyJob.over)(transfer, chunks))

    async def _keep_if_unchanged(self, path: str, existing: ExistingCopy) -> bool:
        """Whether the versions show that an array is level. Then not even an index is read."""
        source, ledger = self._sources[path], existing.ledgers.get(path, Ledger({}))
        if not (path in existing.arrays and ledger.array and ledger.is_from(source.store)):
            return False
        self.nodes[path], claim = existing.nodes[path], existing.commit.claim.check
        target = new_array_at(self.target.below(path), self.nodes[path], self.budget, claim, False)
        stored = await stamped_listing(target)
        job = CopyJob(Transfer(path, source, target), stored.positions[:0])
        if ledger.array != digest_of_array(self.facts(job), self.listings[path], stored):
            return False
        self.unchanged[path] = len(stored.positions)
        self.jobs.append(job)
        return True

    def facts(self, job: CopyJob) -> object:
        """What a new array follows from, besides the objects of its source."""
        if (path := job.path) in self.bases:
            return level_facts(job.transfer, self.nodes[path])
        asked = self._options_for(path).asked()
        return self._old[path], self.nodes[path], self._axes.get(path), asked

    async def ledger_of(self, job: CopyJob, target: Inventory | None = None) -> Ledger:
        """For an array that is level with its source now. `target` is its listing, if at hand.

        Only an array that nobody can open yet may be listed here, after the work.
        """
        path = job.path
        source = self.listings.get(path) or await stamped_listing(job.transfer.source)
        if target is None:
            target = source if source.stamps is None else await stamped_listing(job.transfer.target)
        ledger = Ledger.of(job, source, target, self._options_for(path).asked(), self.facts(job))
        return ledger._replace(members=self.members.get(path, ()))

    @functools.cached_property
    def members(self) -> dict[str, list[str]]:
        """What each copied array's ledger is to name."""
        published = self._existing.ledgers if self._existing else {}
        old_files = self._existing.survey.files if self._existing else ()
        staying = {*self.nodes, *self.files, *old_files}
        paths = [job.path for job in self.jobs if job.path not in self.bases]
        paths.sort(key=lambda path: path not in published)  # whose ledger is found after a kill
        groups = [path for path, node in self._old.items() if node["node_type"] == "group"]
        return Members(published, self.source).renewed(paths, [*self.files, *groups], staying)

    async def _list(self, path: str) -> Inventory:
        source = self._sources[path]
        declared = source.metadata
        found, files, stale, problems = await list_contents(source)
        if found.metadata is not declared:
            self._warn(path, "its chunks are in folders, though .zarray does not say so")
        if stale:
            self._warn(path, f"{len(stale)} files such as {stale[0]} are no chunks of it; left out")
        self.files += [key if self._plain else posixpath.join(path, key) for key in files]
        if found.certain:
            self.stored_bytes[path] = int(found.sizes.sum())
        if self._existing:  # or the copy would lose the chunks that are not found
            self.damage += [Damage(path, problem) for problem in problems]
        else:
            self.unsupported += problems
        # On a web host this takes a request for each possible object, which only updates repay.
        if self._options.grows or (found.certain and not self._to_compare):
            found = await with_stamps(source, found)
        self.listings[path] = found
        self._versions[path] = digest_of_listing(found) or runtime.current().token()
        return found

    def metadata_files(self, path: str) -> dict[str, Document]:
        """A node's metadata files by name, in the order of writing."""
        files = documents.stored_files(self.nodes[path])
        if self._options.write_v2 and path in self._consolidated:
            listed = consolidated.to_zmetadata(within(self.nodes, path) | {"": self.nodes[path]})
            files |= {".zmetadata": listed}
        return {name: content for name, content in files.items() if content}

    @functools.cached_property
    def marker(self) -> Document:
        """What a later run must agree with to resume this one."""
        digest = hashlib.sha256()
        for path in sorted(self.nodes):
            pair = {"path": path, "old": self._old.get(path), "new": self.nodes[path]}
            digest.update(documents.serialize(pair))
        versions = hashlib.sha256(repr(sorted(self._versions.items())).encode()).hexdigest()
        return {
            "source": address_of(self.source),
            **self._options.to_json(),
            "metadata": digest.hexdigest(),
            "chunks": dict(sorted(self._counts.items())),
            "versions": versions if folder_of(self.source).real_path() else None,
        }
