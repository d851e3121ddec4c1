"""`shardwise verify`: decode every index and chunk of a hierarchy."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardwise import runtime
from shardwise.aio.array import Array
from shardwise.aio.files import read_file
from shardwise.aio.inventory import Inventory
from shardwise.aio.node import DEFAULT_MEMORY, Options
from shardwise.conversion import stored
from shardwise.conversion.marker import MARKER
from shardwise.conversion.survey import Survey, below, node_at
from shardwise.errors import (
    AccessDeniedError,
    CorruptDataError,
    MetadataError,
    NotFoundError,
    StoreError,
)
from shardwise.format.chunk import Ints
from shardwise.traffic.gate import Gate
from shardwise.traffic.opened import OpenedStore, StoreLike
from shardwise.traffic.tasks import each

BATCH_BYTES = 4 << 20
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
    progress: Callable[[float, float], object] = max,
) -> Findings:
    """`progress` is told the decoded bytes that were just done, and the total."""
    return runtime.current().block(_Check(progress).run(node_at(url, storage_options)))


class _Check:
    def __init__(self, progress: Callable[[float, float], object]) -> None:
        self._found, self._progress, self._budget = Findings(), progress, Gate(DEFAULT_MEMORY)
        self._listed: list[tuple[Array, Inventory]] = []

    async def run(self, store: OpenedStore) -> Findings:
        found = self._found
        with contextlib.suppress(AccessDeniedError, MetadataError):  # some hosts hide dot files
            if (await read_file(store, MARKER))[0]:
                return Findings(problems=[f"{store.url}: is an unfinished conversion"])
        survey = await Survey.of(store)
        found.problems += survey.problems

        async def add(path: str) -> None:
            try:
                array = Array(below(store, path), survey.nodes[path], Options())
                contents = await stored.contents(array)
                self._listed.append((contents.array, contents.inventory))
                found.problems += contents.problems
            except (MetadataError, StoreError) as error:
                found.problems.append(str(error))

        await each(
            add, [path for path, node in survey.nodes.items() if node["node_type"] == "array"]
        )
        found.arrays = len(self._listed)
        total = sum(len(held.positions) * held.metadata.object_bytes for _, held in self._listed)
        width = 2 * runtime.CORES if store.channel.direct else 64
        await each(lambda task: self._check(*task, total), self._objects(), lambda: width)
        found.problems.sort()
        return found

    def _objects(self) -> Iterator[tuple[Array, Ints, bool]]:
        while self._listed:  # an array goes, with its cache of indexes, once it is done
            array, held = self._listed.pop()
            yield from ((array, position, held.certain) for position in held.positions)

    async def _check(self, array: Array, position: Ints, certain: bool, total: int) -> None:
        metadata, count = array._metadata, 0
        step = max(1, min(BATCH_BYTES // metadata.codec.nbytes, BATCH_CHUNKS))

        async def decode(chunks: Ints) -> None:
            nonlocal count
            async with self._budget.hold(3 * len(chunks) * metadata.codec.nbytes):
                present, pieces = await stored.read_encoded(array, chunks)
                if certain and len(present) < len(chunks):
                    name = array._store.locate(metadata.key(tuple(position.tolist())))
                    raise CorruptDataError(f"{name}: is listed, but cannot be found")
                if pieces:
                    await runtime.current().work(stored.decode, array, present, pieces)
                    count += len(pieces)

        try:
            chunks = (
                await stored.chunks_in(array, position) if metadata.sharding else position[None]
            )
            if certain and not len(chunks):  # an empty shard, or one that has gone
                await array._store.head(metadata.key(tuple(position.tolist())))
            batches = [chunks[at : at + step] for at in range(0, len(chunks), step)]
            await each(decode, batches, lambda: 2 * runtime.CORES)
        except (CorruptDataError, NotFoundError) as error:
            self._found.problems.append(str(error))
        self._found.objects += count > 0
        self._found.chunks += count
        self._progress(metadata.object_bytes, total)
