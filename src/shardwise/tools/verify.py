"""`shardwise verify`: decode every index and chunk of a hierarchy."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Use
from shardwise.concurrency.pool import CORES
from shardwise.concurrency.tasks import each
from shardwise.conversion.contents import array_at, contents, count_sound
from shardwise.conversion.survey import Survey, node_at
from shardwise.engine.inventory import Inventory
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import (
    ConflictError,
    CorruptDataError,
    MetadataError,
    StoreError,
)
from shardwise.format.chunk import Ints
from shardwise.nodes.recovery import describe, task_left
from shardwise.nodes.replacing import is_published
from shardwise.store.contract import UnreadableObjectError
from shardwise.traffic.folder import StoreFolder, StoreLike

CHECKED_AT_ONCE = 4 << 20
BATCH_CHUNKS = 4096


@dataclass
class Findings:
    arrays: int = 0
    objects: int = 0
    chunks: int = 0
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
        found.problems += survey.problems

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
        if store.features.container and not found.problems:
            keys = [key async for key, _ in store.list()]
            await each(lambda key: self._read_through(store, key), keys, lambda: 4 * CORES)
        found.problems.sort()
        return found

    async def _read_through(self, store: StoreFolder, key: str) -> None:
        """A zip's checksum also covers the files, and the gaps in shards, that no array reads."""
        try:
            async for _ in (await store.read(key)).stream():
                pass
        except (CorruptDataError, UnreadableObjectError) as error:
            self._found.problems.append(str(error))

    def _objects(self) -> Iterator[tuple[StoredArray, Ints, bool]]:
        for array, held in self._listed:
            yield from ((array, position, held.certain) for position in held.positions)

    async def _check(self, array: StoredArray, position: Ints, certain: bool, total: int) -> None:
        metadata, count = array.metadata, 0
        step = max(1, min(CHECKED_AT_ONCE // metadata.codec.nbytes, BATCH_CHUNKS))

        async def decode(chunks: Ints) -> None:
            nonlocal count
            async with self._budget.lease(Use.KEEP, 2 * len(chunks) * metadata.codec.nbytes):
                sound = await count_sound(array, chunks, certain or bool(metadata.sharding))
            count += sound

        try:
            chunks = await array.stored_chunks(position[None], certain)
            batches = [chunks[at : at + step] for at in range(0, len(chunks), step)]
            await each(decode, batches, lambda: 2 * CORES)
        except (ConflictError, CorruptDataError) as error:
            self._found.problems.append(str(error))
        self._found.objects += count > 0
        self._found.chunks += count
        self._progress(metadata.object_bytes, total)
