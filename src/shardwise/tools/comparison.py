"""`shardwise verify --against`: the members, attributes and values of two hierarchies."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.tasks import each
from shardwise.conversion import masks, ome
from shardwise.conversion.arrays import names_of
from shardwise.conversion.comparing import differing_files
from shardwise.conversion.differences import Side, find_difference
from shardwise.conversion.paths import ancestors, within
from shardwise.conversion.plan import ConversionPlan
from shardwise.conversion.survey import Survey, log
from shardwise.conversion.wishes import Wishes
from shardwise.errors import ConflictError, CorruptDataError, MetadataError
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.tools.verify import why_unfinished
from shardwise.traffic.folder import StoreFolder

ARRAYS_AT_ONCE = 8
NAMES = "list of dimension names"


@dataclass
class Comparison:
    arrays: int = 0
    """Those whose values were compared, and found equal."""
    problems: list[str] = field(default_factory=list)


def compare(
    copy: StoreFolder,
    source: StoreFolder,
    progress: Callable[[float, float], object] = lambda *_: None,
) -> Comparison:
    """`progress` is told the decoded bytes that were just done, and the total."""
    return runtime.current().block(_compare(copy, source, progress))


async def _compare(
    copy: StoreFolder, source: StoreFolder, progress: Callable[[float, float], object]
) -> Comparison:
    for store in copy, source:
        if why := await why_unfinished(store):
            return Comparison(problems=[why])
    budget = Budget(runtime.DEFAULT_MEMORY)
    new, old = await _Tree.of(copy, budget), await _Tree.of(source, budget)
    folders = [copy]
    if "" in old.sides and "0" in ome.level_axes(ome.fields_of(new.documents[""], "")):
        log.warning("%s: is an image, so its level 0 is compared with the array", copy.url)
        image, new = new, await _Tree.of(copy := copy.child("0"), budget)
        folders.append(copy)
        # A conversion puts the array's other files beside the levels.
        new.files = {key: at for key, at in image.files.items() if key in old.files} | new.files
    found = Comparison(problems=[*new.problems, *old.problems, *new.outdated_entries()])
    for one, other, fault in (old, new, "is missing"), (new, old, "is not in the source"):
        lacking = one.members - other.members
        found.problems += [
            f"{copy.below(path).url}: {fault}"
            for path in lacking
            if lacking.isdisjoint(ancestors(path))
        ]
    shared = sorted(new.documents.keys() & old.documents.keys())
    total = sum(planned.weight for planned in old.plan.arrays)

    async def compare_node(path: str) -> None:
        name, mine, theirs = copy.below(path).url, new.facts(path), old.facts(path)
        if path in new.sides and path in old.sides:
            _excuse(
                mine, theirs, new.sides[path].array.metadata, old.sides[path].array.metadata, path
            )
        differing = [key for key in {**theirs, **mine} if mine.get(key) != theirs.get(key)]
        found.problems += [
            f"{name}: {key} is {mine.get(key, 'missing'):.80}, "
            f"but {theirs.get(key, 'missing'):.80} in the source"
            for key in differing
        ]
        if {"shape", "data type"} & {*differing} or not (path in new.sides and path in old.sides):
            return
        side = old.sides[path]
        weight = len(side.chunks) * side.array.metadata.codec.nbytes
        try:
            difference = await find_difference(
                new.sides[path], side, lambda share: progress(share * weight, total)
            )
        except (ConflictError, CorruptDataError) as error:
            found.problems.append(str(error))
            return
        found.arrays += not difference
        if difference:
            ours, wanted = map(repr, difference.values)
            found.problems.append(
                f"{name}: values differ, such as at {[*difference.at]}: {ours:.80}, "
                f"but {wanted:.80} in the source"
            )

    await each(compare_node, shared, lambda: ARRAYS_AT_ONCE)
    for folder in folders:
        keys = [key for key in old.files if new.files.get(key) is folder]
        found.problems += [problem for _, problem in await differing_files(source, folder, keys)]
    found.problems.sort()
    return found


class _Tree:
    """A hierarchy as converting it would spell it, so that Zarr v2 and v3 can be equal."""

    def __init__(self, survey: Survey, plan: ConversionPlan) -> None:
        self.plan, self.documents, self._survey = plan, plan.nodes, survey
        self.files = dict.fromkeys(plan.files, survey.store)
        """The files that are not Zarr's own, each with the folder that its key is relative to."""
        self.problems = [*plan.unsupported, *(problem for _, problem in plan.damage)]
        self.sides = {route.path: Side(route.source, chunks) for route, chunks in plan.arrays}

    @classmethod
    async def of(cls, store: StoreFolder, budget: Budget) -> "_Tree":
        survey, wishes = await Survey.of(store), Wishes(None, "none", (), write_v2=False)
        return cls(
            survey, await ConversionPlan.of(survey, store, wishes, budget, False, to_compare=True)
        )

    @property
    def members(self) -> set[str]:
        return {*self._survey.nodes, *self.files}

    def facts(self, path: str) -> dict[str, str]:
        """What must be equal in both, as text."""
        document = self.documents[path]
        facts: dict[str, Any] = {"kind": document["node_type"]}
        attributes: Document = dict(document["attributes"])
        if document["node_type"] == "array":
            metadata = ArrayMetadata(document)
            facts |= {"shape": metadata.shape, "data type": str(metadata.dtype)}
            if names := names_of(metadata):
                facts[NAMES] = names
            masks.normalize(attributes, metadata.dtype)
        if isinstance(fields := attributes.get("ome"), dict):
            del attributes["ome"]
            attributes |= {f"ome.{name}": _unversioned(value) for name, value in fields.items()}
        facts |= {f"attribute {name!r:.80}": value for name, value in attributes.items()}
        return {key: _text(value) for key, value in facts.items()}

    def outdated_entries(self) -> list[str]:
        """Readers believe consolidated metadata, and never see the nodes' own."""
        problems = []
        for group, listed in self._survey.consolidated.items():
            whose = f"{self._survey.store.below(group).url}: its consolidated metadata"
            for name, own in within(self._survey.nodes, group).items():
                if name in listed and _essence(listed[name]) != _essence(own):
                    problems.append(f"{whose} for {name!r} is not that member's own")
                elif name not in listed and "zarr_format" in own:  # an implied group has none
                    problems.append(f"{whose} leaves out {name!r}")
        return problems


def _essence(document: Document) -> object:
    """What a document means, however its writer spelled it."""
    attributes = _text(document.get("attributes") or {})
    with contextlib.suppress(MetadataError):
        if document.get("node_type") == "array":
            array = ArrayMetadata(document)
            return attributes, array.shape, array.dtype, array.dimension_names, array.layout
    return attributes


def _excuse(
    mine: dict[str, str], theirs: dict[str, str], new: ArrayMetadata, old: ArrayMetadata, path: str
) -> None:
    """Adjusts two arrays' facts, so that what a conversion adds does not count as a difference.

    The copy's own dimension names count, and not the mended ones that its facts hold.
    """
    if (names := names_of(new)) and names != names_of(old):
        mine[NAMES] = _text(names)
    if NAMES not in theirs:
        mine.pop(NAMES, None)
    mask = f"attribute {masks.MASK!r}"
    # In Zarr v2, a lone array keeps its fill value, which xarray would take for a mask.
    if not path and (new.zarr_format, old.zarr_format) == (2, 3) and mask not in theirs:
        mine.pop(mask, None)


def _unversioned(field: Any) -> Any:
    """Before OME-Zarr 0.5 each part had a version, and some writers still give one."""
    if isinstance(field, list):
        return [*map(_unversioned, field)]
    return {k: v for k, v in field.items() if k != "version"} if isinstance(field, dict) else field


def _text(value: Any) -> str:
    return json.dumps(_plain(value), sort_keys=True)


def _plain(value: Any) -> Any:
    """JSON has one kind of number, and some writers spell 1.0 as 1."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_plain, value)]
    return int(value) if isinstance(value, float) and value.is_integer() else value
