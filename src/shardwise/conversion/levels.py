"""What `--levels` adds to a hierarchy: for each image, the arrays that it lacks."""

import copy
import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from shardwise.conversion import arrays, ome
from shardwise.conversion.downsampling import Downsampling
from shardwise.conversion.jobs import CopyJob
from shardwise.conversion.options import ConvertOptions
from shardwise.conversion.partition import Transfer
from shardwise.conversion.paths import ancestors
from shardwise.conversion.pyramid import Pyramid, image_around
from shardwise.conversion.survey import Survey
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import InvalidArgumentError, MetadataError
from shardwise.format import dtypes, masks, nodata, v2
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.nodata import NoData

_FLAGS = {"flag_values", "flag_masks", "flag_meanings"}  # CF's classes, which have no mean
INHERITED = {*nodata.ATTRIBUTES, *masks.PACKING, *_FLAGS, "units"}
"""The attributes that hold for every level."""


class PlainImage(NamedTuple):
    """The image that is made around a plain array, which becomes its level 0."""

    group: Document
    spatial: list[int]
    """The axes that levels halve."""

    @classmethod
    def around(cls, array: StoredArray, options: ConvertOptions) -> "PlainImage":
        metadata = array.metadata
        try:
            image, spatial = image_around(metadata.shape, arrays.names_of(metadata))
        except MetadataError as error:
            raise InvalidArgumentError(f"{array.store.url}: cannot get levels: {error}") from None
        fields: Document = {"version": "0.5", "multiscales": [image]}
        if options.labels:
            fields["image-label"] = {}
        group = {"zarr_format": 3, "node_type": "group", "attributes": {"ome": fields}}
        return cls(group, spatial)


class NewLevel(NamedTuple):
    path: str
    base: str
    """The path of the level that it is made from."""
    shape: Shape
    downsampling: Downsampling


NewArray = Callable[[NewLevel, ArrayMetadata, ConvertOptions, arrays.Context], StoredArray]
"""Makes a level's array from metadata like that of its base, and notes its document."""


def level_facts(transfer: Transfer, document: Document) -> object:
    """What a level follows from, besides the objects of its base."""
    return v2.as_stored(transfer.source.metadata.document), document, repr(transfer.downsampling)


class Levels:
    """Adds levels to `nodes`, the new documents. Images must be given before their labels."""

    def __init__(
        self,
        nodes: Nodes,
        old: Nodes,
        survey: Survey,
        options: ConvertOptions,
        plain: PlainImage | None,
        new_array: NewArray,
        taken: Iterable[str] = (),
    ) -> None:
        """No level gets a path that is `taken`, or at which the source has anything."""
        self._new_array = new_array
        self._taken = {
            *taken,
            *survey.files,
            *(it for key in survey.files for it in ancestors(key)),
        }
        self._taken |= survey.unreadable - survey.missing.keys()
        self._nodes = nodes
        self._old = old
        self._options = options
        self._missing = survey.missing
        self._spatial = plain.spatial if plain else None
        # The source may itself be one of an image's labels, or one level of those.
        folders = survey.store.prefix.split("/")[-3 if plain else -2 :]
        self._all_are_labels = options.labels or "labels" in folders
        self._pyramids: dict[str, Pyramid] = {}

    def add_to(
        self, group: str, warn: ome.Warn, least: int = 0, labels: bool = False
    ) -> tuple[list[NewLevel], list[str]]:
        """Names new levels in the group's document, which stays as it was if this raises.

        It gets the `least` number whatever the options say, and with `labels` it counts as such.

        Returns them, and the survey's problems that are now gone: levels that were named but
        never written.
        """
        document = copy.deepcopy(self._nodes[group])
        fields = ome.fields_of(document, "")
        added: list[NewLevel] = []
        named = {*ome.members(fields)}
        parent, in_labels, _ = f"/{group}".rpartition("/labels/")
        labels = bool(labels or self._all_are_labels or "image-label" in fields or in_labels)
        guide = self._pyramids.get(parent[1:]) if in_labels else None
        count = None if isinstance(self._options.levels, str) else self._options.levels or 1
        if guide:  # the specification asks for as many levels as the image has
            count = len(guide.shapes)
        for image in ome.objects(fields.get("multiscales")):
            added += self._grow(
                group, image, (least or 1, count), labels, guide, {it.path for it in added}
            )
            if count and len(image["datasets"]) < count:
                warn(f"is one pixel wide at {len(image['datasets'])} levels, so gets no more")
        self._nodes[group] = document
        dropped = {posixpath.join(group, name) for name in named - {*ome.members(fields)}}
        mended = (dropped | {level.path for level in added}) & self._missing.keys()
        return added, [self._missing[path] for path in mended]

    def job_for(self, level: NewLevel, base: CopyJob, axes: list[Any]) -> CopyJob:
        """Gives a level a document like that of its base, and finds the chunks it will have."""
        old = base.transfer.target
        before = self._nodes[level.base]
        chunks = tuple(map(min, old.metadata.chunks, (max(1, n) for n in level.shape)))
        kept = {
            name: it for name, it in (before.get("attributes") or {}).items() if name in INHERITED
        }
        like = ArrayMetadata(before | {"shape": [*level.shape], "attributes": kept})
        context = arrays.Context(axes, in_group=True, is_computed=True)
        target = self._new_array(level, like, self._options._replace(chunk=chunks), context)
        reached = level.downsampling.reached(base.new_chunks, old.metadata, target.metadata)
        return CopyJob(Transfer(level.path, old, target, downsampling=level.downsampling), reached)

    def _grow(
        self,
        group: str,
        image: Document,
        counts: tuple[int, int | None],
        labels: bool,
        guide: Pyramid | None,
        added: set[str],
    ) -> Iterator[NewLevel]:
        """Adds levels to one entry of `multiscales`, and yields them."""

        def is_taken(name: str) -> bool:
            path = posixpath.join(group, name)
            return path in self._nodes or path in added or path in self._taken

        image["datasets"] = datasets = ome.objects(image.get("datasets"))
        paths = [posixpath.join(group, ome.path_of(dataset)) for dataset in datasets]
        while len(paths) > 1 and paths[-1] in self._missing:  # named, but never written
            del datasets[-1], paths[-1]
        if not paths or self._nodes.get(paths[-1], {}).get("node_type") != "array":
            raise MetadataError("its last level is no array that can be read")
        base = paths[-1]
        metadata = ArrayMetadata(self._nodes[base])
        labels = labels or holds_classes(image, metadata)
        if dtypes.kind_of(metadata.dtype) not in ("biuf" if labels else "biufc"):
            raise MetadataError(f"values of type {metadata.dtype} cannot be averaged")
        shapes = [tuple(self._nodes.get(path, {}).get("shape", ())) for path in paths]
        pyramid = Pyramid(image, shapes, self._spatial)
        gaps = NoData.of(metadata, self._old.get(base, {}), pyramid.names)
        if len(datasets) == 1:
            image.setdefault("type", "mode" if labels else "mean")
        steps = (pyramid.grow(count, metadata.chunks, is_taken, guide) for count in counts)
        for name, shape, factors in itertools.chain.from_iterable(steps):
            path = posixpath.join(group, name)
            yield NewLevel(path, base, shape, Downsampling(factors, labels, gaps))
            base = path
        self._pyramids.setdefault(group, pyramid)


def holds_classes(image: Document, level: ArrayMetadata) -> bool:
    """Whether an image's method or a level's attributes say that its values have no mean."""
    attributes = level.document.get("attributes") or {}
    return image.get("type") == "mode" or not _FLAGS.isdisjoint(attributes)
