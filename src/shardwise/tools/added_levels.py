"""The levels that a copy has and its source lacks, and what each of them must hold."""

import itertools
import posixpath
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwise.conversion import grids, ome
from shardwise.conversion.differences import Side
from shardwise.conversion.halving import Halving
from shardwise.conversion.levels import INHERITED, holds_classes
from shardwise.conversion.pyramid import METHODS, Level
from shardwise.errors import MetadataError
from shardwise.format import dtypes
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.nodata import NoData
from shardwise.tools.tree import NAMES, Tree, differing_facts

_SHARED_FACTS = {"data type", NAMES, *(f"attribute {name!r}" for name in INHERITED)}


class AddedLevel(NamedTuple):
    side: Side
    candidates: list[Side]
    """What it may be: the means of the level before, or its most frequent values."""
    problems: list[str]
    """What is wrong with its metadata."""


def take_added_levels(new: Tree, old: Tree, is_plain: bool) -> list[AddedLevel]:
    """Takes what `--levels` adds out of the copy. With `is_plain`, the source is level 0."""
    added = list[AddedLevel]()
    sources = {"0": old.sides[""]} if is_plain else old.sides
    for group in new.documents.keys() & old.documents.keys():
        images, originals = (
            ome.objects(ome.fields_of(tree.documents[group], "").get("multiscales"))
            for tree in (new, old)
        )
        for image, original in zip(images, [{}] if is_plain else originals):
            datasets = ome.objects(image.get("datasets"))
            paths = [posixpath.join(group, ome.path_of(dataset)) for dataset in datasets]
            kept = len([*itertools.takewhile(sources.__contains__, paths)])
            is_ours = kept == 1 and "type" not in original and image.get("type") in METHODS
            if is_plain and not (is_ours and image.get("name") == "image"):
                continue
            if kept and new.sides.keys() >= {*paths} and old.nodes.isdisjoint(paths[kept:]):
                source = sources[paths[kept - 1]].metadata.document
                added += _levels(new, group, image, paths, kept, source, is_ours)
                new.nodes -= {*paths[kept:]}
                image["datasets"] = datasets[:kept]
                if is_ours:
                    del image["type"]
    return added


def _levels(
    new: Tree,
    group: str,
    image: Document,
    paths: list[str],
    kept: int,
    source: Document,
    is_ours: bool,
) -> Iterator[AddedLevel]:
    """`source` is the document of the last level that the source has."""
    datasets, axes = ome.objects(image.get("datasets")), ome.objects(image.get("axes"))
    last = ArrayMetadata(new.documents[paths[kept - 1]])
    fields = ome.fields_of(new.documents[group], "")
    follows_image = "/labels/" in f"/{group}"
    labels = follows_image or "image-label" in fields or holds_classes(image, last)
    # An image's own type does not tell whether its later levels were made with --labels.
    methods = [True] if labels else [False] if is_ours else [False, True]
    for at in range(kept, len(paths)):
        base, side = new.sides[paths[at - 1]], new.sides[paths[at]]
        name, old, own = side.array.store.url, base.metadata, side.metadata
        mine, before = (
            {key: fact for key, fact in new.facts(path).items() if key in _SHARED_FACTS}
            for path in (paths[at], paths[at - 1])
        )
        problems, candidates = (
            [*differing_facts(name, mine, before, "in the level before").values()],
            [],
        )
        try:
            step = Level.of(datasets[at - 1], old.shape), Level.of(datasets[at], own.shape)
        except MetadataError as error:
            yield AddedLevel(side, [], [f"{name}: {error}"])
            continue
        factors = Level.factors_to(*step)
        is_halved = all(isinstance(factor, int) and factor <= 2 for factor in factors)
        if is_halved and not follows_image and step[0].scaled(factors)[1:] != step[1][1:]:
            problems.append(f"{name}: its scale or translation is not that of its values")
        kind = dtypes.kind_of(old.dtype)
        is_comparable = kind in "biufc" and (old.dtype, len(old.shape)) == (
            own.dtype,
            len(own.shape),
        )
        for is_mode in methods if is_comparable else ():
            if is_mode or is_halved:
                gaps = NoData.of(last, source, [axis.get("name") for axis in axes])
                halving = Halving(factors, is_mode, gaps)
                chunks = np.concatenate(
                    [halving.reached(base.chunks, old, own), side.chunks.astype(int)]
                )
                candidates.append(Side(base.array, grids.distinct(chunks), level=(own, halving)))
        if not candidates:
            problems.append(
                f"{name}: is not in the source, and does not follow from the level before"
            )
        yield AddedLevel(side, candidates, problems)
