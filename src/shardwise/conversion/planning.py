"""What a conversion will write, worked out before it writes anything."""

import functools
import hashlib
import posixpath
from typing import Any, NamedTuple

from shardwise.aio.array import Array
from shardwise.aio.node import Options
from shardwise.conversion import arrays, ome, overlap, stored
from shardwise.conversion.copying import Route
from shardwise.conversion.destination import MARKER
from shardwise.conversion.options import Wishes
from shardwise.conversion.survey import LIKE_A_CHUNK, Survey, ancestors, below, log
from shardwise.errors import CorruptDataError, InvalidArgumentError, MetadataError
from shardwise.format import consolidated, documents
from shardwise.format.chunk import Ints
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document
from shardwise.traffic.opened import OpenedStore
from shardwise.traffic.tasks import each


class PlannedArray(NamedTuple):
    route: Route
    chunks: Ints
    """Those that the source has stored."""


class Plan:
    def __init__(self, survey: Survey, target: OpenedStore, wishes: Wishes) -> None:
        self.source, self.target, self._survey, self._wishes = survey.store, target, survey, wishes
        self.nodes: Nodes = {}
        self.arrays: list[PlannedArray] = []
        self.files = [key for key in survey.files if key != MARKER]
        self.unsupported = [*survey.problems]
        self.damage: list[tuple[str, str]] = []
        self._sources: dict[str, Array] = {}
        self._axes: dict[str, list[Any]] = {}

    @classmethod
    async def of(cls, source: OpenedStore, target: OpenedStore, wishes: Wishes) -> "Plan":
        self = cls(survey := await Survey.of(source), target, wishes)
        if wishes.write_v2 and wishes.shard not in ("auto", "none"):
            log.warning("Zarr v2 has no shards, so the shard option has no effect")
        for path, node in survey.nodes.items() if wishes.write_v2 else ():
            for name in arrays.extensions(node):
                self._warn(path, f"Zarr v2 has no place for the optional field {name!r}; left out")
        groups = [path for path, node in survey.nodes.items() if node["node_type"] == "group"]
        for path in sorted(survey.nodes.keys() - groups):
            try:
                self._sources[path] = Array(below(source, path), survey.nodes[path], Options())
            except MetadataError as error:
                if not path:
                    raise
                self.unsupported.append(str(error))
        for path in groups:
            self._add_group(path)
        await each(self._add_array, self._sources, lambda: 16)
        self.arrays.sort(key=lambda planned: planned.route.path)
        if not wishes.write_v2:
            for path in sorted(survey.consolidated, reverse=True):
                self.nodes[path] = consolidated.into_group(self.nodes[path], self._within(path))
        return self

    def _warn(self, path: str, message: str) -> None:
        log.warning("%s: %s", below(self.source, path).url, message)

    def _add_group(self, path: str) -> None:
        def shape_at(member: str) -> tuple[int, ...] | None:
            array = self._sources.get(posixpath.join(path, member))
            return None if array is None else array.shape

        old, warn = self._survey.nodes[path], functools.partial(self._warn, path)
        attributes = old.get("attributes") or {}
        if self._wishes.write_v2:
            new = {"zarr_format": 2, "attributes": ome.downgrade(attributes, warn)}
        else:
            name = posixpath.basename(below(self.source, path).prefix)
            attributes = ome.upgrade(attributes, name, shape_at, warn)
            new = {"zarr_format": 3, "attributes": attributes} | arrays.extensions(old)
        self.nodes[path] = new | {"node_type": "group"}
        for level, axes in ome.level_axes(ome.fields_of(new)).items():
            self._axes.setdefault(posixpath.join(path, level), axes)

    async def _add_array(self, path: str) -> None:
        source, warn = self._sources[path], functools.partial(self._warn, path)
        try:
            document, repack = arrays.converted(
                source._metadata, self._wishes, self._axes.get(path), bool(path), warn
            )
            target = Array(below(self.target, path), document, Options())
        except MetadataError as error:
            raise InvalidArgumentError(f"{source.url}: with these options, {error}") from error
        self.nodes[path] = document
        try:
            source, listing = await self._list(path, source)
            # Listing fills the array's cache of indexes, which need not be kept.
            chunks = await stored.list_chunks(_reopened(source, {}), listing)
        except CorruptDataError as error:
            self.damage.append((path, str(error)))
            return
        certain = listing.certain or source.shards is not None
        self.arrays.append(PlannedArray(Route(path, source, target, repack, certain), chunks))

    async def _list(self, path: str, source: Array) -> tuple[Array, stored.Listing]:
        listing = await stored.list_objects(source)
        undeclared = source.zarr_format == 2 and not source._document.get("dimension_separator")
        if undeclared and listing.other_keys and not len(listing.objects):
            nested = _reopened(source, {"dimension_separator": "/"})
            if len((again := await stored.list_objects(nested)).objects):
                self._warn(path, "its chunks are in folders, though .zarray does not say so")
                source, listing = nested, again
        if stale := [key for key in listing.other_keys if LIKE_A_CHUNK.fullmatch(key)]:
            self._warn(path, f"{len(stale)} files such as {stale[0]} are no chunks of it; left out")
        others = {*listing.other_keys} - {*stale, MARKER}
        self.files += [posixpath.join(path, key) for key in others]
        return source, listing

    def _within(self, group: str) -> Nodes:
        return {
            path[len(group) :].lstrip("/"): node
            for path, node in self.nodes.items()
            if group in ancestors(path)
        }

    def metadata_files(self, path: str) -> dict[str, Document]:
        """By name, in the order of writing."""
        files = documents.stored_files(self.nodes[path])
        if self._wishes.write_v2 and path in self._survey.consolidated:
            listed = consolidated.to_zmetadata(self._within(path) | {"": self.nodes[path]})
            files |= {".zmetadata": listed}
        return {name: content for name, content in files.items() if content}

    @functools.cached_property
    def marker(self) -> Document:
        """What a later run must agree with to resume this one."""
        digest = hashlib.sha256()
        for path in sorted(self.nodes):
            pair = {"path": path, "old": self._survey.nodes[path], "new": self.nodes[path]}
            digest.update(documents.serialize(pair))
        return {
            "source": str(overlap.folder_of(self.source) or self.source.url),
            **self._wishes._asdict(),
            "metadata": digest.hexdigest(),
            "chunks": {route.path: len(chunks) for route, chunks in self.arrays},
        }


def _reopened(array: Array, changes: Document) -> Array:
    return Array(array._store, array._document | changes, array._options)
