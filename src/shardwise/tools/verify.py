"""`shardwise verify`: decode every index and chunk of a hierarchy."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.tasks import each
from shardwise.conversion.contents import (
    array_at,
    contents,
    count_sound,
    damaged_members,
    has_checksum,
    scan,
)
from shardwise.conversion.survey import Survey, node_at
from shardwise.engine.inventory import Inventory
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import (
    ConflictError,
    CorruptDataError,
    MetadataError,
    StoreError,
)
from shardwise.nodes.recovery import describe, task_left
from shardwise.nodes.replacing import is_published
from shardwise.tools.outdated import outdated_entries
from shardwise.traffic.folder import StoreFolder, StoreLike


@dataclass
class Findings:
    arrays: int = 0
    objects: int = 0
    chunks: int = 0
    unchecked: int = 0
    """The chunks among those whose metadata names no checksum."""
    is_listed: bool = True
    """False if only the members that the metadata names were seen."""
    problems: list[str] = field(default_factory=list)
    """One for each object that is damaged, and each node that cannot be read."""


def verify(
    url: StoreLike,
    storage_options: Mapping[str, Any] | None = None,
    progress: Callable[[float, float], object] = lambda *_: None,
) -> Findings:
    """`progress` is told the decoded bytes that were just done, and the total."""
    return runtime.current().block(_Check(progress).run(node_at(url, storage_options)))


async def why_unfinished(store: StoreFolder) -> str | None:
    why = describe(await task_left(store))
    return f"{store.url}: {why}" if why and not await is_published(store) else None


class _Check:
    def __init__(self, progress: Callable[[float, float], object]) -> None:
        self._found, self._progress = Findings(), progress
        self._budget = Budget(runtime.DEFAULT_MEMORY)
        self._listed: list[tuple[StoredArray, Inventory]] = []

    async def run(self, store: StoreFolder) -> Findings:
        found = self._found
        if why := await why_unfinished(store):
            return Findings(problems=[why])
        survey = await Survey.of(store)
        found.is_listed = survey.is_listed
        found.problems += [*survey.problems, *outdated_entries(survey, layouts_only=True)]

        async def add(path: str) -> None:
            try:
                array = array_at(store.below(path), survey.nodes[path], self._budget)
                held = await contents(array)
                self._listed.append((array, held.inventory))
                found.problems += held.problems
            except (MetadataError, StoreError) as error:
                found.problems.append(str(error))

        await each(
            add, [path for path, node in survey.nodes.items() if node["node_type"] == "array"]
        )
        found.arrays = len(self._listed)
        total = sum(len(held.positions) * held.metadata.object_bytes for _, held in self._listed)
        if self._listed:
            last, _ = self._listed[-1]  # they share one store
            await each(lambda task: self._check(*task, total), self._objects(), lambda: last.width)
        named = {problem.partition(": ")[0] for problem in found.problems}
        members = await damaged_members(store)
        found.problems += [
            problem for problem in members if problem.partition(": ")[0] not in named
        ]
        found.problems.sort()
        return found

    def _objects(self) -> Iterator[tuple[StoredArray, Inventory, int]]:
        for array, held in self._listed:
            yield from ((array, held, row) for row in range(len(held.positions)))

    async def _check(self, array: StoredArray, held: Inventory, row: int, total: int) -> None:
        try:
            count = sum(await scan(array, held, row, count_sound))
            self._found.objects += count > 0
            self._found.chunks += count
            if not (has_checksum(array.metadata) or array.store.features.container):
                self._found.unchecked += count
        except (ConflictError, CorruptDataError) as error:
            self._found.problems.append(str(error))
        self._progress(array.metadata.object_bytes, total)
