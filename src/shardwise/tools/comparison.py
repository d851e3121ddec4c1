"""`shardwise verify --against`: the members, attributes and values of two hierarchies."""

import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.tasks import each
from shardwise.conversion import grids, ome
from shardwise.conversion.arrays import names_of
from shardwise.conversion.comparing import (
    ARRAYS_AT_ONCE,
    DifferenceError,
    compare_arrays,
    differing_files,
)
from shardwise.conversion.contents import ArrayView, damaged_members
from shardwise.conversion.downsampling import Downsampling
from shardwise.conversion.levels import INHERITED, holds_classes
from shardwise.conversion.options import ConvertOptions
from shardwise.conversion.paths import ancestors
from shardwise.conversion.plan import ConversionPlan
from shardwise.conversion.pyramid import METHODS, Level
from shardwise.conversion.survey import Survey, exists
from shardwise.errors import ConflictError, CorruptDataError, MetadataError
from shardwise.format import dtypes, masks
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.nodata import NoData
from shardwise.storage.base import Storage
from shardwise.tools.damage import as_text, outdated_entries, why_unfinished
from shardwise.tools.report import ByteProgress, Report

SHOWN = 80  # characters of a value
NAMES = "list of dimension names"
_INHERITED_FACTS = {"data type", NAMES, *(f"attribute {name!r}" for name in INHERITED)}


def _count(found: Report, problem: str | None) -> None:
    """Notes how the comparison of one array came out."""
    if problem:
        found.problems.append(problem)
    else:
        found.arrays += 1


class Tree:
    """A hierarchy as converting it would spell it, so that Zarr v2 and v3 can be equal."""

    def __init__(self, survey: Survey, plan: ConversionPlan) -> None:
        self.survey = survey
        self.documents = deepcopy(plan.nodes)
        self.nodes = {*survey.nodes}
        """Their paths, also of those that cannot be read."""
        self.files = dict.fromkeys(plan.files, survey.store)
        """The files that are not Zarr's own, each with the folder that its key is relative to."""
        self.problems = [*plan.unsupported, *(it.problem for it in plan.damage)]
        self.views = {job.path: job.transfer.source_view(job.chunks) for job in plan.jobs}

    @classmethod
    async def of(cls, store: Storage, budget: Budget, likely: Iterable[str] = ()) -> "Tree":
        survey = await Survey.of(store, likely)
        options = ConvertOptions(None, "none", (), write_v2=False)
        plan = ConversionPlan(survey, survey.store, options, budget, to_compare=True)
        return cls(survey, await plan.make())

    @property
    def members(self) -> set[str]:
        return {*self.nodes, *self.files}

    async def ask_for(self, keys: Iterable[str]) -> None:
        """Finds those of the files that a host has but does not list."""

        async def ask(key: str) -> None:
            if await exists(self.survey.store, key):
                self.files[key] = self.survey.store

        if self.survey.store.may_hide:
            await each(ask, {*keys} - self.files.keys())

    def facts(self, path: str) -> dict[str, str]:
        """What must be equal in both, as text."""
        document = self.documents[path]
        facts: dict[str, Any] = {"kind": document["node_type"]}
        attributes: Document = dict(document["attributes"])
        if document["node_type"] == "array":
            metadata = ArrayMetadata(document)
            facts |= {"shape": metadata.shape, "data type": str(metadata.dtype)}
            names = names_of(metadata) or attributes.get("_ARRAY_DIMENSIONS")
            if attributes.get("_ARRAY_DIMENSIONS", ()) == names:  # as a plain copy to v3 leaves it
                del attributes["_ARRAY_DIMENSIONS"]
            if names and names != [None] * len(metadata.shape):
                facts[NAMES] = names
            masks.normalize(attributes, metadata.dtype)
        elif not path:  # in Zarr v2 labels are known by their folder's name, which a copy may lack
            attributes = ome.upgrade(attributes, "labels", lambda _: None, lambda _: None)
        if isinstance(fields := attributes.get("ome"), dict):
            attributes = {name: value for name, value in attributes.items() if name != "ome"}
            attributes |= {f"ome.{name}": _unversioned(value) for name, value in fields.items()}
        facts |= {f"attribute {name!r}": value for name, value in attributes.items()}
        return {key: as_text(value) for key, value in facts.items()}


def _unversioned(field: Any) -> Any:
    """Drops the version that each part had before OME-Zarr 0.5, and some writers still give."""
    if isinstance(field, list):
        return [*map(_unversioned, field)]
    return {k: v for k, v in field.items() if k != "version"} if isinstance(field, dict) else field


def _differing_facts(
    name: str, mine: dict[str, str], theirs: dict[str, str], where: str
) -> dict[str, str]:
    """A message for each of a node's facts that differs."""
    found = {}
    for key in {**theirs, **mine}:
        if mine.get(key) != theirs.get(key):
            ours, wanted = _excerpts(mine.get(key, "missing"), theirs.get(key, "missing"))
            found[key] = f"{name}: {key:.200} is {ours}, but {wanted} {where}"
    return found


def _excerpts(*texts: str) -> list[str]:
    """Two texts, with long ones cut down to the part around their first difference."""
    pairs = enumerate(itertools.zip_longest(*texts))
    first = next((at for at, (one, other) in pairs if one != other), 0)
    start = max(0, first - SHOWN // 2) if max(map(len, texts)) > SHOWN else 0
    end = start + SHOWN
    return ["..." * (start > 0) + text[start:end] + "..." * (len(text) > end) for text in texts]


def compare(copy: Storage, source: Storage, progress: ByteProgress = lambda *_: None) -> Report:
    return runtime.current().block(_compare(copy, source, progress))


async def _compare(copy: Storage, source: Storage, progress: ByteProgress) -> Report:
    for store in copy, source:
        if why := await why_unfinished(store):
            return Report(problems=[why])
    budget = runtime.current().new_budget(runtime.DEFAULT_MEMORY)
    old = await Tree.of(source, budget)
    new = await Tree.of(copy, budget, old.documents)
    copy, source = new.survey.store, old.survey.store
    if not old.survey.is_listed and new.documents.keys() - old.documents.keys():
        old = await Tree.of(source, budget, new.documents)
    found = Report()
    for store in copy, source:
        found.problems += [it.problem for it in await damaged_members(store)]
    # A copy that has the source's very metadata is true, however outdated that is.
    if len({as_text([it.survey.nodes, it.survey.consolidated]) for it in (new, old)}) > 1:
        found.problems += outdated_entries(new.survey)
    is_image = "" in old.views and "0" in ome.level_axes(ome.fields_of(new.documents[""], ""))
    levels = _take_added_levels(new, old, is_image)
    if is_image:
        if {*ome.members(ome.fields_of(new.documents[""], ""))} != {"0"}:
            found.left_out.append("the levels after the first, which --levels did not make")
        found.problems += new.problems
        new = await _level_zero(new, old, budget)
        copy = new.survey.store
    for one, other in (old, new), (new, old):
        await one.ask_for(other.files)
        found.problems += one.problems
        if not one.survey.is_listed:
            found.left_out.append(f"what no metadata names in {one.survey.store.url}")
    for one, other, fault in (old, new, "is missing"), (new, old, "is not in the source"):
        lacking = one.members - other.members
        found.problems += [
            f"{copy.below(path).url}: {fault}"
            for path in lacking
            if lacking.isdisjoint(ancestors(path))
        ]
    shared = sorted(new.documents.keys() & old.documents.keys())
    sizes = {path: len(it.chunks) * it.metadata.codec.nbytes for path, it in old.views.items()}
    total = sum(sizes.values())

    async def compare_node(path: str) -> None:
        def advance(share: float) -> None:
            progress(share * sizes[path], total)

        mine, theirs = new.facts(path), old.facts(path)
        has_values = path in new.views and path in old.views
        if has_values:
            _ignore_additions(mine, theirs, new.views[path], old.views[path], path)
        differing = _differing_facts(copy.below(path).url, mine, theirs, "in the source")
        found.problems += differing.values()
        if has_values and differing.keys().isdisjoint({"shape", "data type"}):
            _count(
                found, await _unequal(new.views[path], old.views[path], "in the source", advance)
            )

    async def compare_level(level: AddedLevel) -> None:
        found.problems += level.problems
        problems = []
        for expected in level.candidates:
            problems.append(await _unequal(level.view, expected, "by the level before"))
            if not problems[-1]:
                break
        if problems:
            _count(found, problems[-1] and problems[0])

    await each(compare_node, shared, lambda: ARRAYS_AT_ONCE)
    await each(compare_level, levels, lambda: ARRAYS_AT_ONCE)
    copies = {key: folder for key, folder in new.files.items() if key in old.files}
    found.problems += [it.problem for it in await differing_files(source, copies)]
    found.problems = sorted({*found.problems})
    return found


async def _level_zero(image: Tree, array: Tree, budget: Budget) -> Tree:
    """Opens the level of an image that was made around a plain array, to compare the two."""
    level = await Tree.of(image.survey.store.child("0"), budget)
    # In Zarr v2 only the image names the axes. It names them all anew if the array has not.
    names = image.documents.get("0", {}).get("dimension_names")
    level.documents[""].setdefault("dimension_names", names)
    if None in (array.documents[""].get("dimension_names") or ()):
        del array.documents[""]["dimension_names"]
    # A conversion puts the array's other files beside the levels.
    await image.ask_for(array.files)
    level.files = {key: at for key, at in image.files.items() if key in array.files} | level.files
    return level


async def _unequal(
    copy: ArrayView,
    source: ArrayView,
    where: str,
    advance: Callable[[float], object] = lambda _: None,
) -> str | None:
    """Says what keeps the values from being equal, if anything does."""
    try:
        await compare_arrays(copy, source, advance)
    except DifferenceError as found:
        ours, wanted = _excerpts(*map(repr, found.values))
        place = f"such as at {[*found.at]}"
        return f"{copy.array.store.url}: values differ, {place}: {ours}, but {wanted} {where}"
    except (ConflictError, CorruptDataError) as error:
        return str(error)
    return None


def _ignore_additions(
    mine: dict[str, str], theirs: dict[str, str], copy: ArrayView, source: ArrayView, path: str
) -> None:
    """Adjusts two arrays' facts, so that what a conversion adds does not count as a difference.

    The copy's own dimension names count, and not the mended ones that its facts hold.
    """
    new, old = copy.metadata, source.metadata
    names = names_of(new) or []
    if any(names) and names != names_of(old):
        mine[NAMES] = as_text(names)
    if NAMES not in theirs:
        mine.pop(NAMES, None)
    mask = f"attribute {masks.MASK!r}"
    # In Zarr v2, a lone array keeps its fill value, which xarray would take for a mask.
    if not path and (new.zarr_format, old.zarr_format) == (2, 3) and mask not in theirs:
        mine.pop(mask, None)


class AddedLevel(NamedTuple):
    """A level that the copy has and its source lacks."""

    view: ArrayView
    candidates: list[ArrayView]
    """What it may be: the means of the level before, or its most frequent values."""
    problems: list[str]
    """What is wrong with its metadata."""


def _take_added_levels(new: Tree, old: Tree, is_plain: bool) -> list[AddedLevel]:
    """Takes what `--levels` adds out of the copy. With `is_plain`, the source is level 0."""
    added = list[AddedLevel]()
    sources = {"0": old.views[""]} if is_plain else old.views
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
            if kept and new.views.keys() >= {*paths} and old.nodes.isdisjoint(paths[kept:]):
                source = sources[paths[kept - 1]].metadata.document
                added += _added_levels(new, group, image, paths, kept, source, is_ours)
                new.nodes -= {*paths[kept:]}
                image["datasets"] = datasets[:kept]
                if is_ours:
                    del image["type"]
    return added


def _added_levels(
    new: Tree,
    group: str,
    image: Document,
    paths: list[str],
    kept: int,
    source: Document,
    is_ours: bool,
) -> Iterator[AddedLevel]:
    """Yields an image's levels after the first `kept`. `source` is the last kept one's document."""
    datasets = ome.objects(image.get("datasets"))
    names = [axis.get("name") for axis in ome.objects(image.get("axes"))]
    last = ArrayMetadata(new.documents[paths[kept - 1]])
    fields = ome.fields_of(new.documents[group], "")
    follows_image = "/labels/" in f"/{group}"
    labels = follows_image or "image-label" in fields or holds_classes(image, last)
    # An image's own type does not tell whether its later levels were made with --labels.
    methods = [True] if labels else [False] if is_ours else [False, True]
    for at in range(kept, len(paths)):
        base, view = new.views[paths[at - 1]], new.views[paths[at]]
        old, own = base.metadata, view.metadata
        name = view.array.store.url
        mine, before = (
            {key: fact for key, fact in new.facts(path).items() if key in _INHERITED_FACTS}
            for path in (paths[at], paths[at - 1])
        )
        problems = [*_differing_facts(name, mine, before, "in the level before").values()]
        try:
            step = Level.of(datasets[at - 1], old.shape), Level.of(datasets[at], own.shape)
        except MetadataError as error:
            yield AddedLevel(view, [], [f"{name}: {error}"])
            continue
        factors = Level.factors_to(*step)
        is_halved = all(isinstance(factor, int) and factor <= 2 for factor in factors)
        if is_halved and not follows_image and step[0].scaled(factors)[1:] != step[1][1:]:
            problems.append(f"{name}: its scale or translation is not that of its values")
        is_alike = old.dtype == own.dtype and len(old.shape) == len(own.shape)
        candidates = []
        for is_mode in methods if is_alike and dtypes.kind_of(old.dtype) in "biufc" else ():
            if is_mode or is_halved:
                method = Downsampling(factors, is_mode, NoData.of(last, source, names))
                reached = method.reached(base.chunks, old, own)
                chunks = grids.distinct(np.concatenate([reached, view.chunks.astype(int)]))
                candidates.append(ArrayView(base.array, chunks, level=(own, method)))
        if not candidates:
            problems.append(
                f"{name}: is not in the source, and does not follow from the level before"
            )
        yield AddedLevel(view, candidates, problems)
