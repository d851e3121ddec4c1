"""`shardwise verify --against`: the members, attributes and values of two hierarchies."""

from collections.abc import Callable
from dataclasses import dataclass, field

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.tasks import each
from shardwise.conversion import ome
from shardwise.conversion.arrays import names_of
from shardwise.conversion.comparing import differing_files
from shardwise.conversion.differences import Side, find_difference
from shardwise.conversion.paths import ancestors
from shardwise.conversion.survey import Survey
from shardwise.errors import ConflictError, CorruptDataError
from shardwise.format import masks
from shardwise.format.metadata import ArrayMetadata
from shardwise.tools.added_levels import AddedLevel, take_added_levels
from shardwise.tools.outdated import as_text, outdated_entries
from shardwise.tools.tree import NAMES, Tree, differing_facts, excerpts
from shardwise.tools.verify import why_unfinished
from shardwise.traffic.folder import StoreFolder

ARRAYS_AT_ONCE = 8


@dataclass
class Comparison:
    arrays: int = 0
    """Those whose values were compared, and found equal."""
    problems: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """What could not be compared."""

    def count(self, problem: str | None) -> None:
        if problem:
            self.problems.append(problem)
        else:
            self.arrays += 1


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
    old = await Tree.of(await Survey.of(source), budget)
    new = await Tree.of(await Survey.of(copy, old.documents), budget)
    if not old.survey.is_listed and new.documents.keys() - old.documents.keys():
        old = await Tree.of(await Survey.of(source, new.documents), budget)
    found, folders = Comparison(), [copy]
    # A copy that has the source's very metadata is true, however outdated that is.
    if len({as_text([it.survey.nodes, it.survey.consolidated]) for it in (new, old)}) > 1:
        found.problems += outdated_entries(new.survey)
    is_image = "" in old.sides and "0" in ome.level_axes(ome.fields_of(new.documents[""], ""))
    levels = take_added_levels(new, old, is_image)
    if is_image:
        if {*ome.members(ome.fields_of(new.documents[""], ""))} != {"0"}:
            found.left_out.append("the levels after the first, which --levels did not make")
        found.problems += new.problems
        image, new = new, await Tree.of(await Survey.of(copy := copy.child("0")), budget)
        folders.append(copy)
        # In Zarr v2 only the image names the axes. It names them all anew if the array has not.
        new.documents[""].setdefault(
            "dimension_names", image.documents.get("0", {}).get("dimension_names")
        )
        if None in (old.documents[""].get("dimension_names") or ()):
            del old.documents[""]["dimension_names"]
        # A conversion puts the array's other files beside the levels.
        await image.ask_for(old.files)
        new.files = {key: at for key, at in image.files.items() if key in old.files} | new.files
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
    total = sum(planned.weight for planned in old.plan.arrays)

    async def compare_node(path: str) -> None:
        name, mine, theirs = copy.below(path).url, new.facts(path), old.facts(path)
        if path in new.sides and path in old.sides:
            _excuse(mine, theirs, new.sides[path].metadata, old.sides[path].metadata, path)
        differing = differing_facts(name, mine, theirs, "in the source")
        found.problems += differing.values()
        if {"shape", "data type"} & {*differing} or not (path in new.sides and path in old.sides):
            return
        side = old.sides[path]
        weight = len(side.chunks) * side.metadata.codec.nbytes
        problem = await _unequal(
            new.sides[path], side, "in the source", lambda share: progress(share * weight, total)
        )
        found.count(problem)

    async def compare_level(level: AddedLevel) -> None:
        found.problems += level.problems
        problems = []
        for expected in level.candidates:
            problems.append(await _unequal(level.side, expected, "by the level before"))
            if not problems[-1]:
                break
        if problems:
            found.count(problems[-1] and problems[0])

    await each(compare_node, shared, lambda: ARRAYS_AT_ONCE)
    await each(compare_level, levels, lambda: ARRAYS_AT_ONCE)
    for folder in folders:
        keys = [key for key in old.files if new.files.get(key) is folder]
        found.problems += [problem for _, problem in await differing_files(source, folder, keys)]
    found.problems = sorted({*found.problems})
    return found


async def _unequal(
    copy: Side, source: Side, where: str, advance: Callable[[float], object] = lambda _: None
) -> str | None:
    """What keeps the values from being equal, if anything does."""
    try:
        difference = await find_difference(copy, source, advance)
    except (ConflictError, CorruptDataError) as error:
        return str(error)
    if not difference:
        return None
    ours, wanted = excerpts(*map(repr, difference.values))
    place = f"such as at {[*difference.at]}"
    return f"{copy.array.store.url}: values differ, {place}: {ours}, but {wanted} {where}"


def _excuse(
    mine: dict[str, str], theirs: dict[str, str], new: ArrayMetadata, old: ArrayMetadata, path: str
) -> None:
    """Adjusts two arrays' facts, so that what a conversion adds does not count as a difference.

    The copy's own dimension names count, and not the mended ones that its facts hold.
    """
    if any(names := names_of(new) or []) and names != names_of(old):
        mine[NAMES] = as_text(names)
    if NAMES not in theirs:
        mine.pop(NAMES, None)
    mask = f"attribute {masks.MASK!r}"
    # In Zarr v2, a lone array keeps its fill value, which xarray would take for a mask.
    if not path and (new.zarr_format, old.zarr_format) == (2, 3) and mask not in theirs:
        mine.pop(mask, None)
