"""What `--levels` adds to a hierarchy: for each image, the arrays that it lacks."""

import copy
import posixpath
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardwise.conversion import ome
from shardwise.conversion.halving import Halving
from shardwise.conversion.pyramid import Pyramid
from shardwise.conversion.wishes import Wishes
from shardwise.errors import MetadataError
from shardwise.format import dtypes
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata


class NewLevel(NamedTuple):
    path: str
    base: str
    """The path of the level that it is made from."""
    shape: Shape
    halving: Halving


class Levels:
    """`nodes` are the new documents. Images must be given before their labels."""

    def __init__(
        self, nodes: Nodes, wishes: Wishes, missing: Mapping[str, object], spatial: list[int] | None
    ) -> None:
        self._nodes, self._wishes, self._missing, self._spatial = nodes, wishes, missing, spatial
        self._counts: dict[str, int] = {}

    def add_to(self, group: str, warn: ome.Warn) -> list[NewLevel]:
        """Names them in the group's document, which stays as it was if this raises."""
        document = copy.deepcopy(self._nodes[group])
        fields, added = ome.fields_of(document, ""), list[NewLevel]()
        parent, in_labels, _ = f"/{group}".rpartition("/labels/")
        labels = self._wishes.labels or "image-label" in fields or in_labels
        count = None if isinstance(self._wishes.levels, str) else self._wishes.levels
        if in_labels:  # the specification asks for as many levels as the image has
            count = self._counts.get(parent[1:], count)
        for image in ome.objects(fields.get("multiscales")):
            taken = {path for path in self._nodes if path.startswith(group)}
            taken = {posixpath.relpath(path, group or ".") for path in taken if path}
            taken |= {posixpath.basename(level.path) for level in added}
            added += self._grow(group, image, count, bool(labels), taken)
            if count and len(image["datasets"]) < count:
                warn(f"is one pixel wide at {len(image['datasets'])} levels, so gets no more")
            self._counts.setdefault(group, len(image["datasets"]))
        self._nodes[group] = document
        return added

    def _grow(
        self, group: str, image: Document, count: int | None, labels: bool, taken: set[str]
    ) -> Iterator[NewLevel]:
        image["datasets"] = datasets = ome.objects(image.get("datasets"))

        def last() -> str:
            return posixpath.join(group, ome.path_of(datasets[-1])) if datasets else ""

        while len(datasets) > 1 and last() in self._missing:  # named, but never written
            datasets.pop()
        if self._nodes.get(base := last(), {}).get("node_type") != "array":
            raise MetadataError("its last level is no array that can be read")
        metadata = ArrayMetadata(self._nodes[base])
        if dtypes.kind_of(metadata.dtype) not in ("biuf" if labels else "biufc"):
            raise MetadataError(f"values of type {metadata.dtype} cannot be averaged")
        pyramid = Pyramid(image, metadata.shape, self._spatial)
        if len(datasets) == 1:
            image.setdefault("type", "mode" if labels else "mean")
        for name, shape, factors in pyramid.grow(count, metadata.chunks, taken):
            path = posixpath.join(group, name)
            yield NewLevel(path, base, shape, Halving(factors, labels))
            base = path
