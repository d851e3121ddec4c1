"""`shardwise verify`: decode every index and chunk of a hierarchy."""

import contextlib
import json
from typing import Any

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import each
from shardwise.conversion.contents import (
    array_at,
    count_decodable,
    damaged_members,
    has_checksum,
    list_contents,
    scan,
)
from shardwise.conversion.paths import within
from shardwise.conversion.survey import Survey
from shardwise.engine.inventory import Inventory
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ConflictError, CorruptDataError, MetadataError, StoreError
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.recovery import describe, task_left
from shardwise.nodes.replacing import is_published
from shardwise.storage.base import Storage
from shardwise.storage.zips import is_in_zip
from shardwise.tools.report import ByteProgress, Report


def find_damage(store: Storage, progress: ByteProgress) -> Report:
    return runtime.current().block(_find_damage(store, progress))


async def _find_damage(store: Storage, progress: ByteProgress) -> Report:
    if why := await why_unfinished(store):
        return Report(problems=[why])
    survey = await Survey.of(store)
    store, found = survey.store, Report()
    if not survey.is_listed:
        found.left_out.append("members that no metadata names, since the host lists nothing")
    found.problems += [*survey.problems, *outdated_entries(survey, layouts_only=True)]
    budget = runtime.current().new_budget(runtime.DEFAULT_MEMORY)
    listed: list[tuple[StoredArray, Inventory]] = []

    async def list_array(path: str) -> None:
        try:
            array = array_at(store.below(path), survey.nodes[path], budget)
            contents = await list_contents(array)
            listed.append((array, contents.inventory))
            found.problems += contents.problems
        except (MetadataError, StoreError) as error:
            found.problems.append(str(error))

    async def check_object(array: StoredArray, stored: Inventory, row: int) -> None:
        try:
            count = sum(await scan(array, stored, row, count_decodable))
            found.objects += count > 0
            found.chunks += count
            if not (has_checksum(array.metadata) or is_in_zip(store)):
                found.without_checksum += count
        except (ConflictError, CorruptDataError) as error:
            found.problems.append(str(error))
        progress(array.metadata.object_bytes, total)

    await each(list_array, [p for p, node in survey.nodes.items() if node["node_type"] == "array"])
    found.arrays = len(listed)
    total = sum(len(stored.positions) * stored.metadata.object_bytes for _, stored in listed)
    if listed:
        last, _ = listed[-1]  # they share one store
        rows = (
            (array, stored, row) for array, stored in listed for row in range(len(stored.positions))
        )
        await each(lambda task: check_object(*task), rows, lambda: last.store.width)
    named = {problem.partition(": ")[0] for problem in found.problems}
    damaged = (it.problem for it in await damaged_members(store))
    found.problems += [problem for problem in damaged if problem.partition(": ")[0] not in named]
    found.problems.sort()
    return found


async def why_unfinished(store: Storage) -> str | None:
    why = describe(await task_left(store))
    return f"{store.url}: {why}" if why and not await is_published(store) else None


def outdated_entries(survey: Survey, layouts_only: bool = False) -> list[str]:
    """Names consolidated metadata that is not the members' own, since readers believe it.

    With `layouts_only`, it names only entries by which readers get other values.
    """
    problems = []
    for group, listed in survey.consolidated.items():
        whose = f"{survey.store.below(group).url}: its consolidated metadata"
        for name, own in within(survey.nodes, group).items():
            if name not in listed:
                if "zarr_format" in own and not layouts_only:  # an implied group has no format
                    problems.append(f"{whose} leaves out {name!r}")
            elif _meaning(listed[name], layouts_only) != _meaning(own, layouts_only):
                problems.append(f"{whose} for {name!r} is not that member's own")
    return problems


def _meaning(document: Document, layout_only: bool) -> tuple[object, ...]:
    """What a document means, however its writer spelled it."""
    layout = names = None
    with contextlib.suppress(MetadataError):
        if document.get("node_type") == "array":
            array = ArrayMetadata(document)
            layout = array.shape, array.dtype, array.layout
            names = array.dimension_names
    return (layout,) if layout_only else (layout, names, as_text(document.get("attributes") or {}))


def as_text(value: Any) -> str:
    """JSON that is equal for equal values, NaN included."""
    return json.dumps(_plain(value), sort_keys=True, ensure_ascii=False)


def _plain(value: Any) -> Any:
    """Turns 1.0 into 1, since JSON has one kind of number and writers spell it either way."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_plain, value)]
    return int(value) if isinstance(value, float) and value.is_integer() else value
