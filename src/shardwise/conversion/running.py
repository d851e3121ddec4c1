"""A conversion from start to end."""

import contextlib
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardwise import runtime
from shardwise.aio.progress import Progress, tracking
from shardwise.conversion import cluster, destination, overlap, stored
from shardwise.conversion.copying import Copier, Outcome, Route
from shardwise.conversion.options import Shape, ShapeText, Wishes
from shardwise.conversion.planning import Plan, PlannedArray
from shardwise.conversion.survey import ancestors, log, node_at
from shardwise.conversion.tiles import Tile
from shardwise.errors import CorruptDataError, InvalidArgumentError, MetadataError
from shardwise.format.chunk import Ints
from shardwise.format.compressors import Buffer
from shardwise.plan.text import parse_size
from shardwise.store.memory import MemoryStore
from shardwise.traffic.opened import OpenedStore, StoreLike
from shardwise.traffic.tasks import each, gather

LEAST_MEMORY = 1 << 20
MOST_NAMED = 5  # problems in an error's message; all of them are logged


class ConvertedArray(NamedTuple):
    """The new form of one array."""

    path: str
    shape: Shape
    chunks: Shape
    shards: Shape | None
    objects: int
    """The most that it stores; fewer if some hold nothing."""
    repacked: bool
    """Whether its chunks are copied without being decoded."""
    memory: int
    """The bytes that making one object needs."""


def convert(
    source: StoreLike,
    destination: StoreLike,
    *,
    chunk: ShapeText | None = None,
    shard: ShapeText | None = "auto",
    compression: str | Sequence[str] | None = None,
    write_v2: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    verify: bool = False,
    dry_run: bool = False,
    max_memory: int | str = "512MiB",
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress = False,
) -> list[ConvertedArray]:
    """Copy a Zarr array or hierarchy into sharded Zarr v3, or with `write_v2` into Zarr v2.

    The arguments are the flags of `shardwise convert`. `storage_options` go to each URL that
    names a bucket; for two accounts, pass stores from `open_store`. Warnings go to the logger
    "shardwise". What cannot be converted raises, after all else has been converted.
    """
    buckets = [bool(re.match(r"\s*(s3|gc?s)://", str(url), re.I)) for url in (source, destination)]
    conversion = Conversion(
        node_at(source, storage_options if buckets[0] or not buckets[1] else None),
        node_at(destination, storage_options if buckets[1] else None),
        Wishes.parse(chunk, shard, compression, write_v2),
        resume,
        overwrite,
        max_memory,
    )
    if dry_run:
        conversion.raise_problems()
    else:
        with tracking(progress, "convert") as advance:
            total = conversion.total_bytes or 1
            conversion.run(verify, scheduler, lambda size: advance and advance(size / total))
    return conversion.describe()


class Conversion:
    """Making one reads both stores, and changes neither."""

    def __init__(
        self,
        source: OpenedStore,
        target: OpenedStore,
        wishes: Wishes,
        resume: bool,
        overwrite: bool,
        max_memory: int | str,
    ) -> None:
        if resume and overwrite:
            raise InvalidArgumentError("resume and overwrite exclude each other")
        self._max_memory = parse_size(max_memory, "max_memory")
        if self._max_memory < LEAST_MEMORY:
            raise InvalidArgumentError(f"max_memory must be 1MiB or more, not {max_memory} bytes")
        target.check_writable()
        overlap.check_names(source, target)
        block = runtime.current().block
        self._plan = plan = block(Plan.of(source, target, wishes))
        self.state = block(destination.inspect(target, plan.marker, plan.nodes, resume, overwrite))
        self.total_bytes = sum(len(c) * r.source._metadata.codec.nbytes for r, c in plan.arrays)
        """Decoded, of the chunks that are stored."""
        for route, _ in plan.arrays:
            if (needed := route.tiler(self._max_memory).memory) > self._max_memory:
                log.warning(
                    "%s: needs %d MiB, more than max_memory", route.source.url, needed >> 20
                )

    def describe(self) -> list[ConvertedArray]:
        found = []
        for route, chunks in self._plan.arrays:
            new, tiler = route.target, route.tiler(self._max_memory)
            layout = new.shape, new.chunks, new.shards, len(tiler.objects(chunks))
            found.append(ConvertedArray(route.path, *layout, route.repack, tiler.memory))
        return found

    def run(self, verify: bool, scheduler: str | None, advance: Callable[[float], object]) -> None:
        """`advance` is told the decoded bytes that were just done, on any thread."""
        plan, block = self._plan, runtime.current().block
        if scheduler and MemoryStore in (type(plan.source.backend), type(plan.target.backend)):
            raise InvalidArgumentError("a cluster's workers cannot reach memory://")
        with cluster.connect(scheduler) if scheduler else contextlib.nullcontext() as client:
            block(destination.begin(plan.target, plan.source, self.state, plan.marker))
            work = self._work(block(gather(self._finished, plan.arrays)), verify, advance)
            if client:
                outcome = cluster.run(client, work, self._max_memory, verify, advance)
            else:
                outcome = block(Copier(self._max_memory, verify, advance).run(work))
        plan.damage += outcome.damage
        if self.state != "complete":
            block(self._finish(outcome))
        self.raise_problems()

    async def _finished(self, planned: PlannedArray) -> Ints:
        route, chunks = planned
        if self.state == "complete":
            return route.tiler(self._max_memory).objects(chunks)
        if self.state == "begun":
            return (await stored.list_objects(route.target)).objects
        return chunks[:0]

    def _work(
        self, finished: list[Ints], verify: bool, advance: Callable[[float], object]
    ) -> Iterator[tuple[Route, Iterator[Tile]]]:
        def waiting(tiles: Iterator[Tile]) -> Iterator[Tile]:
            for tile in tiles:
                if verify or len(tile.objects):
                    yield tile
                else:
                    advance(tile.weight)

        for (route, chunks), done in zip(self._plan.arrays, finished):
            log.debug("%s: %d chunks, %d objects done", route.source.url, len(chunks), len(done))
            yield route, waiting(route.tiler(self._max_memory).tiles(chunks, done))

    async def _finish(self, outcome: Outcome) -> None:
        plan, channel = self._plan, self._plan.target.channel

        async def copy_file(key: str) -> None:
            log.debug("%s: copied as it is", plan.source.locate(key))
            await channel.write_stream(
                plan.target.folder + key, _File(plan.source, key), False, None
            )

        await each(channel.delete, outcome.suspects)  # so that resuming makes them again
        await each(copy_file, plan.files, lambda: max(1, min(16, self._max_memory >> 25)))
        held_back = {node for path, _ in plan.damage for node in (path, *ancestors(path))}
        ready = {path: plan.metadata_files(path) for path in plan.nodes.keys() - held_back}
        await destination.write_nodes(plan.target, ready)
        if not held_back:
            await plan.target.delete(destination.MARKER)

    def raise_problems(self) -> None:
        plan = self._plan
        if not (problems := [*sorted({text for _, text in plan.damage}), *plan.unsupported]):
            return
        named = "; ".join(problems[:MOST_NAMED])
        if len(problems) > MOST_NAMED:
            named += f"; and {len(problems) - MOST_NAMED} more, which are logged"
            for problem in problems[MOST_NAMED:]:
                log.error("%s", problem)
        if plan.damage:
            raise CorruptDataError(f"{plan.target.url} is not complete: {named}")
        raise MetadataError(f"cannot be converted, and is left out: {named}")


class _File:
    """The body of a write, which a retry can take again."""

    memory = 16 << 20

    def __init__(self, store: OpenedStore, key: str) -> None:
        self._store, self._key = store, key

    async def __aiter__(self) -> AsyncIterator[Buffer]:
        async for piece in (await self._store.read(self._key)).stream():
            yield piece
