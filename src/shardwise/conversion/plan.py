"""What a conversion will write, worked out before it writes anything."""

import functools
import hashlib
import json
import math
import os
import posixpath
from typing import Any, NamedTuple

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.tasks import each
from shardwise.conversion import arrays, encoding, grids, masks, ome, overlap, pyramid
from shardwise.conversion.contents import array_at, contents
from shardwise.conversion.copier import Route
from shardwise.conversion.levels import Levels, NewLevel
from shardwise.conversion.survey import Survey, ancestors, below, log, within
from shardwise.conversion.wishes import Wishes
from shardwise.engine.inventory import Inventory
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import CorruptDataError, InvalidArgumentError, MetadataError
from shardwise.format import consolidated, documents, dtypes
from shardwise.format.chunk import Ints
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.files import naming
from shardwise.traffic.folder import StoreFolder

_MEANING = {masks.MASK, *masks.PACKING, "units"}  # attributes that hold for each level


class PlannedArray(NamedTuple):
    route: Route
    chunks: Ints
    """Those to read from the source."""

    @property
    def weight(self) -> int:
        """Their decoded bytes."""
        return self.route.partition().weight(self.chunks)

    @property
    def new_chunks(self) -> Ints:
        return self.route.partition().reached(self.chunks, self.route.target.metadata.chunks)

    @property
    def objects(self) -> Ints:
        return self.route.partition().reached(self.chunks, self.route.target.metadata.object_shape)


class ConversionPlan:
    """`checksum` says whether chunks that are encoded to zstd get one."""

    def __init__(
        self, survey: Survey, target: StoreFolder, wishes: Wishes, budget: Budget, checksum: bool
    ) -> None:
        self.source, self.target, self._survey, self._wishes = survey.store, target, survey, wishes
        self._budget, self._checksum = budget, checksum
        self.nodes: Nodes = {}
        self.arrays: list[PlannedArray] = []
        self.files = [*survey.files]
        self.unsupported = [*survey.problems]
        self.damage: list[tuple[str, str]] = []
        self._sources: dict[str, StoredArray] = {}
        self._axes: dict[str, list[Any]] = {}
        self._counts: dict[str, int] = {}
        self._versions: dict[str, str] = {}
        self._not_datasets: set[str] = set()
        self.stored_bytes: dict[str, int] = {}
        """Of the source's arrays, where a listing tells."""
        self.bases: dict[str, str] = {}
        """For each new level, the level that it is made from."""
        self._is_plain = bool(wishes.levels) and survey.nodes[""]["node_type"] == "array"
        """Whether the source is an array that becomes level 0 of an image."""
        self._old: Nodes = survey.nodes
        self._spatial: list[int] | None = None
        self._to_compare = False
        """Then nothing is written, so it neither warns nor needs each type to be one of v3's."""
        self._gap: float | None = None

    @classmethod
    async def of(
        cls,
        survey: Survey,
        target: StoreFolder,
        wishes: Wishes,
        budget: Budget,
        checksum: bool,
        to_compare: bool = False,
    ) -> "ConversionPlan":
        self = cls(survey, target, wishes, budget, checksum)
        self._to_compare = to_compare
        if self._is_plain:
            self._wrap_in_image()
        if wishes.write_v2 and wishes.shard not in ("auto", "none"):
            log.warning("Zarr v2 has no shards, so the shard option has no effect")
        for path, node in self._old.items() if wishes.write_v2 else ():
            for name in arrays.extensions(node):
                self._warn(path, f"Zarr v2 has no place for the optional field {name!r}; left out")
        groups = [path for path, node in self._old.items() if node["node_type"] == "group"]
        for path in sorted(self._old.keys() - groups):
            try:
                array = array_at(self._store_of(path), self._old[path], budget)
                if not (wishes.write_v2 or to_compare):
                    with naming(array.store.url):
                        dtypes.to_v3(array.metadata.dtype)
                self._sources[path] = array
            except MetadataError as error:
                if not path or self._is_plain:
                    raise
                self.unsupported.append(str(error))
        self._not_datasets = {
            posixpath.dirname(path)
            for path, array in self._sources.items()
            if not _may_be_variable(array.metadata)
        }
        for path in groups:
            self._add_group(path)
        await each(self._add_array, self._sources, lambda: 16)
        self._check_axis_names()
        if wishes.levels:
            self._add_levels(groups)
        self.arrays.sort(key=lambda planned: planned.route.path)
        if not wishes.write_v2:
            for path in sorted(self.nodes):
                self._check_strict_json(path)
            for path in sorted(survey.consolidated, reverse=True):
                self.nodes[path] = consolidated.into_group(
                    self.nodes[path], within(self.nodes, path)
                )
        for path in self.nodes:  # so that none turns out too large when the rest is written
            for content in self.metadata_files(path).values():
                documents.serialize(content)
        return self

    def _store_of(self, path: str) -> StoreFolder:
        return self.source if self._is_plain else below(self.source, path)

    def _wrap_in_image(self) -> None:
        array = array_at(self.source, self._old[""], self._budget).metadata
        try:
            image, self._spatial = pyramid.image_around(array.shape, arrays.names_of(array))
        except MetadataError as error:
            raise InvalidArgumentError(f"{self.source.url}: cannot get levels: {error}") from None
        self._gap = masks.gap_of(array)
        fields: Document = {"version": "0.5", "multiscales": [image]}
        if self._wishes.labels:
            fields["image-label"] = {}
        group = {"zarr_format": 3, "node_type": "group", "attributes": {"ome": fields}}
        self._old = {"": group, "0": self._old[""]}

    def _check_axis_names(self) -> None:
        """A name that no array has is a slip, which would cost a whole conversion."""
        wishes = [it for it in (self._wishes.chunk, self._wishes.shard) if isinstance(it, dict)]
        known = {
            name
            for path, array in (self._sources.items() if wishes else ())
            for name in self._axes.get(path) or arrays.names_of(array.metadata) or ()
            if isinstance(name, str)
        }
        for name in (name for wish in wishes for name in wish):
            if not arrays.axis_named(name, [*known]):
                raise InvalidArgumentError(
                    f"{self.source.url}: no array has an axis named {name!r:.80}; "
                    + (f"there are {', '.join(sorted(known)):.200}" if known else "none has names")
                )

    def _add_levels(self, groups: list[str]) -> None:
        images = [
            path
            for path in groups
            if "multiscales" in ome.fields_of(self.nodes[path], "") and self._is_only_ome(path)
        ]
        if not images:
            raise InvalidArgumentError(
                f"{self.source.url}: holds no OME-Zarr image to add levels to; for a plain array, "
                "give its own URL"
            )
        # One of an image's labels, or one of its levels, may be given by its own URL.
        folders = self.source.prefix.split("/")[-3 if self._is_plain else -2 :]
        wishes = self._wishes._replace(labels=self._wishes.labels or "labels" in folders)
        levels = Levels(self.nodes, wishes, self._survey.missing, self._spatial)
        planned = {it.route.path: it for it in self.arrays}
        for group in images:
            named = {*ome.members(ome.fields_of(self.nodes[group], ""))}
            try:
                added = levels.add_to(group, functools.partial(self._warn, group))
            except MetadataError as error:
                problem = f"{self._store_of(group).url}: cannot get levels: {error}"
                if self._is_plain:
                    raise InvalidArgumentError(problem) from None
                self.unsupported.append(problem)
                continue
            named -= {*ome.members(ome.fields_of(self.nodes[group], ""))}
            mended = {posixpath.join(group, name) for name in named} | {it.path for it in added}
            for path in mended & self._survey.missing.keys():
                self.unsupported.remove(self._survey.missing[path])
            for level in added:
                if base := planned.get(level.base):  # or else it is damaged, and holds all back
                    planned[level.path] = self._add_level(level, base)

    def _add_level(self, level: NewLevel, base: PlannedArray) -> PlannedArray:
        old, path = base.route.target, level.path
        chunks = tuple(map(min, old.metadata.chunks, (max(1, n) for n in level.shape)))
        before = self.nodes[level.base]
        shared = {name: value for name, value in before["attributes"].items() if name in _MEANING}
        like = ArrayMetadata(before | {"shape": [*level.shape], "attributes": shared})
        self._axes[path], self.bases[path] = self._axes[level.base], level.base
        setting = arrays.Setting(self._axes[path], True, False, None, self._checksum, True)
        wishes = self._wishes._replace(chunk=chunks, compression=None)
        document = arrays.converted(like, wishes, setting, bool).document
        self.nodes[path] = encoding.as_stored(document)
        target = array_at(below(self.target, path), _with_fill(document), self._budget)
        covered = grids.times(chunks, level.halving.factors)
        box = grids.whole(old.metadata.shape)
        reached = grids.overlapping(base.new_chunks, old.metadata.chunks, box, covered)[1]
        halving = level.halving._replace(gap=self._gap)
        route = Route(path, old, target, repack=False, certain=False, halving=halving)
        self.arrays.append(planned := PlannedArray(route, grids.distinct(reached)))
        return planned

    def depth_of(self, planned: PlannedArray) -> int:
        """How many levels must be made before it."""
        path, depth = planned.route.path, 0
        while path in self.bases:
            path, depth = self.bases[path], depth + 1
        return depth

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
        return posixpath.basename(below(self.source, path).prefix)

    def _is_only_ome(self, path: str) -> bool:
        """False for a group whose OME fields, if it has any, another format lays claim to."""
        nodes = self._old

        def is_group(member: str) -> bool:
            return nodes.get(posixpath.join(path, member), {}).get("node_type") == "group"

        fields = ome.fields_of(nodes[path], self._name(path))
        labels = [name for name in ome.texts(fields.get("labels")) if name and is_group(name)]
        return (
            not any(ome.has_other_owner(nodes[group]) for group in (path, *ancestors(path)))
            and not ome.is_lookalike(fields, is_group)
            and all(self._is_only_ome(posixpath.join(path, name)) for name in labels)
        )

    def _warn(self, path: str, message: str) -> None:
        if not self._to_compare:
            log.warning("%s: %s", self._store_of(path).url, message)

    def _add_group(self, path: str) -> None:
        def shape_at(member: str) -> tuple[int, ...] | None:
            array = self._sources.get(posixpath.join(path, member))
            return None if array is None else array.metadata.shape

        old, warn = self._old[path], functools.partial(self._warn, path)
        attributes, name = old.get("attributes") or {}, self._name(path)
        is_ome = self._is_only_ome(path)
        if self._wishes.write_v2:
            attributes = ome.downgrade(attributes, warn) if is_ome else attributes
            new = {"zarr_format": 2, "attributes": attributes}
        else:
            attributes = ome.upgrade(attributes, name, shape_at, warn) if is_ome else attributes
            new = {"zarr_format": 3, "attributes": attributes} | arrays.extensions(old)
        self.nodes[path] = new | {"node_type": "group"}
        for level, axes in ome.level_axes(ome.fields_of(new, name)).items():
            self._axes.setdefault(posixpath.join(path, level), axes if is_ome else [])

    async def _add_array(self, path: str) -> None:
        source, found = self._sources[path], await self._list(path)
        try:
            chunks = await source.stored_chunks(found.positions, found.certain)
        except CorruptDataError as error:
            self.damage.append((path, str(error)))
            chunks = None
        certain = found.certain or source.metadata.shards is not None
        setting = arrays.Setting(
            self._axes.get(path),
            in_group=bool(path),
            in_dataset=bool(path) and posixpath.dirname(path) not in self._not_datasets,
            stored_chunks=len(chunks) if certain and chunks is not None else None,
            checksum=self._checksum,
            keeps_mask=self._gap is not None,
        )
        wishes = self._wishes
        if self._to_compare and source.metadata.dtype.names:
            wishes = wishes._replace(write_v2=True)
        try:
            document, repack, fills_gaps = arrays.converted(
                source.metadata, wishes, setting, functools.partial(self._warn, path)
            )
            target = array_at(below(self.target, path), _with_fill(document), self._budget)
        except MetadataError as error:
            raise InvalidArgumentError(
                f"{source.store.url}: with these options, {error}"
            ) from error
        self.nodes[path] = encoding.as_stored(document)
        if chunks is None:
            return
        self._counts[path] = len(chunks)
        if fills_gaps:
            grid = grids.counts(source.metadata.shape, source.metadata.chunks)
            chunks, certain = np.indices(grid).reshape(len(grid), math.prod(grid)).T, False
        route = Route(path, source, target, repack, certain, fills_gaps)
        self.arrays.append(PlannedArray(route, chunks))

    async def _list(self, path: str) -> Inventory:
        source = self._sources[path]
        declared = source.metadata
        found, files, stale, problems = await contents(source)
        if found.metadata is not declared:
            self._warn(path, "its chunks are in folders, though .zarray does not say so")
        if stale:
            self._warn(path, f"{len(stale)} files such as {stale[0]} are no chunks of it; left out")
        self.files += [key if self._is_plain else posixpath.join(path, key) for key in files]
        if found.certain:
            self.stored_bytes[path] = int(found.sizes.sum())
        self.unsupported += problems
        if folder := overlap.folder_of(source.store):
            self._versions[path] = await runtime.current().work(_versions, str(folder), found)
        return found

    def metadata_files(self, path: str) -> dict[str, Document]:
        """By name, in the order of writing."""
        files = documents.stored_files(self.nodes[path])
        if self._wishes.write_v2 and path in self._survey.consolidated:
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
            "source": str(overlap.folder_of(self.source) or self.source.url),
            **self._wishes._asdict(),
            "metadata": digest.hexdigest(),
            "chunks": dict(sorted(self._counts.items())),
            "versions": versions if overlap.folder_of(self.source) else None,
            "checksum": self._checksum,
        }


def _with_fill(document: Document) -> Document:
    """A null fill value spelled out, or the writer would store the chunks that hold only that."""
    return document | {"fill_value": dtypes.fill_to_json(ArrayMetadata(document).fill)}


def _may_be_variable(array: ArrayMetadata) -> bool:
    """Of an xarray data set. AnnData's arrays have an encoding type."""
    attributes = array.document.get("attributes") or {}
    is_named = array.dimension_names is not None or not array.shape
    return is_named and "encoding-type" not in attributes


def _versions(folder: str, found: Inventory) -> str:
    """A digest that changes when any object does. Only a disk tells that at little cost."""
    total = 0
    for position in found.positions:
        key = found.metadata.key(tuple(position.tolist()))
        status = os.stat(f"{folder}/{key}")
        text = f"{key} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        total += int.from_bytes(hashlib.sha256(text.encode()).digest())  # in any order
    return f"{total:x}"
