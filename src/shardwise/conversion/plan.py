"""What a conversion will write, worked out before it writes anything."""

import functools
import hashlib
import json
import math
import posixpath
from typing import Any

import numpy as np

from shardwise.concurrency.budget import Budget
from shardwise.concurrency.tasks import each
from shardwise.conversion import arrays, grids, ome
from shardwise.conversion.contents import (
    Damage,
    array_at,
    holds_fill,
    item_size,
    list_contents,
    new_array_at,
)
from shardwise.conversion.jobs import CopyJob
from shardwise.conversion.levels import Levels, PlainImage
from shardwise.conversion.options import ConvertOptions
from shardwise.conversion.partition import Transfer
from shardwise.conversion.paths import within
from shardwise.conversion.survey import Survey, log
from shardwise.engine.inventory import Inventory
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import CorruptDataError, InvalidArgumentError, MetadataError
from shardwise.format import consolidated, documents, dtypes, masks, v2
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document
from shardwise.format.nodata import NoData
from shardwise.nodes.files import naming
from shardwise.storage.base import Storage
from shardwise.storage.check import Check
from shardwise.storage.folders import folder_of


class ConversionPlan:
    """The new documents, the jobs that copy the arrays, and the other files. Call `make` first.

    The new arrays take writes while the `claim` passes. A plan that is made only `to_compare` is
    never carried out, so it gives no warnings and allows types that v3 lacks.
    """

    def __init__(
        self,
        survey: Survey,
        target: Storage,
        options: ConvertOptions,
        budget: Budget,
        claim: Check | None = None,
        to_compare: bool = False,
    ) -> None:
        self.source = survey.store
        self.target = target
        self._survey = survey
        self._options = options
        self._budget = budget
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
        for path in sorted(self._old.keys() - groups):
            self._open_source(path)
        for path in groups:
            self._add_group(path)
        await each(self._add_array, self._sources, lambda: 16)
        self._check_axis_names()
        if self._options.levels:
            self._add_levels(groups)
        self.jobs.sort(key=lambda job: job.path)
        if not self._options.write_v2:
            for path in sorted(self.nodes):
                self._check_strict_json(path)
            for path in sorted(self._survey.consolidated, reverse=True):
                members = within(self.nodes, path)
                self.nodes[path] = consolidated.into_group(self.nodes[path], members)
        for path in self.nodes:  # so that none turns out too large when the rest is written
            for content in self.metadata_files(path).values():
                documents.serialize(content)
        return self

    def _warn_of_v2(self) -> None:
        if self._options.shard not in ("auto", "none"):
            log.warning("Zarr v2 has no shards, so the shard option has no effect")
        for path, node in self._old.items():
            for name in arrays.extensions(node):
                self._warn(path, f"Zarr v2 has no place for the optional field {name!r}; left out")

    def _open_source(self, path: str) -> None:
        try:
            array = array_at(self._store_of(path), self._old[path], self._budget)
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
        by_name = [it for it in (self._options.chunk, self._options.shard) if isinstance(it, dict)]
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
        images = [
            path
            for path in groups
            if "multiscales" in ome.fields_of(self.nodes[path], "")
            and ome.is_only_ome(self._old, path, self._name(path))
        ]
        if not images:
            raise InvalidArgumentError(
                f"{self.source.url}: holds no OME-Zarr image to add levels to; for a plain array, "
                "give its own URL"
            )
        levels = Levels(self.nodes, self._old, self._survey, self._options, self._plain)
        jobs = {job.path: job for job in self.jobs}
        for group in images:
            try:
                added, mended = levels.add_to(group, functools.partial(self._warn, group))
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
                    store = self.target.below(path)
                    jobs[path] = levels.job_for(level, jobs[level.base], axes, store)
                    if level.downsampling.nodata != NoData():  # the level's values depend on it too
                        self._versions[path] = repr(level.downsampling.nodata)
        self.jobs = [*jobs.values()]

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

    def _name(self, path: str) -> str:
        return posixpath.basename(self.source.below(path).prefix)

    def _warn(self, path: str, message: str) -> None:
        if not self._to_compare:
            log.warning("%s: %s", self._store_of(path).url, message)

    def _add_group(self, path: str) -> None:
        def shape_at(member: str) -> tuple[int, ...] | None:
            array = self._sources.get(posixpath.join(path, member))
            return None if array is None else array.metadata.shape

        old = self._old[path]
        attributes = old.get("attributes") or {}
        name = self._name(path)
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
        )
        options = self._options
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
            target = new_array_at(self.target.below(path), document, self._budget, self._claim)
        except MetadataError as error:
            raise InvalidArgumentError(
                f"{source.store.url}: with these options, {error}"
            ) from error
        self.nodes[path] = v2.as_stored(document)
        if chunks is None:
            return
        self._counts[path] = len(chunks)
        if fills_gaps:
            grid = grids.counts(source.metadata.shape, source.metadata.chunks)
            chunks = np.indices(grid).reshape(len(grid), math.prod(grid)).T
            listed = False
        itemsize = await item_size(source, found)
        transfer = Transfer(path, source, target, repack, listed, fills_gaps, itemsize)
        self.jobs.append(CopyJob(transfer, chunks))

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
        self.unsupported += problems
        keys = (found.metadata.key(tuple(position.tolist())) for position in found.positions)
        if digest := await folder_of(source.store).digest(keys):
            self._versions[path] = digest
        return found

    def metadata_files(self, path: str) -> dict[str, Document]:
        """A node's metadata files by name, in the order of writing."""
        files = documents.stored_files(self.nodes[path])
        if self._options.write_v2 and path in self._survey.consolidated:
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
            "source": str(folder_of(self.source).real_path() or self.source.url),
            **self._options.to_json(),
            "metadata": digest.hexdigest(),
            "chunks": dict(sorted(self._counts.items())),
            "versions": versions if folder_of(self.source).real_path() else None,
        }
