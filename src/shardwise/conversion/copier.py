"""Carrying out regions, in this process or on a cluster's worker. Runs on the runtime's loop."""

import contextlib
import functools
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Use
from shardwise.concurrency.tasks import ahead, each
from shardwise.conversion.chunk_maker import SPARSE, ChunkMaker
from shardwise.conversion.comparing import MismatchError, compare
from shardwise.conversion.contents import count_sound, fetch
from shardwise.conversion.overlap import folder_of
from shardwise.conversion.partition import Partition, Portion, Region
from shardwise.conversion.route import Route
from shardwise.errors import CorruptDataError
from shardwise.format.shard import Encoded
from shardwise.plan.blocks import Part
from shardwise.plan.tiling import Tiling

Action = Literal["copy", "check and copy", "copy and compare"]
"""To check is to decode the chunks that would be copied without it."""


@dataclass
class Outcome:
    damage: list[tuple[str, str]] = field(default_factory=list)
    """The path of an array, and what is wrong."""
    suspects: list[str] = field(default_factory=list)
    """Keys of the new objects in regions that failed the comparison."""

    def add(self, other: "Outcome") -> None:
        self.damage += other.damage
        self.suspects += other.suspects


class Copier:
    """Damage fails its region and is noted; any other error ends the run."""

    def __init__(self, action: Action, advance: Callable[[float], object]) -> None:
        self._action, self._advance = action, advance
        self._outcome, self._active = Outcome(), 0

    async def run(self, work: Iterable[tuple[Route, Iterable[Region]]]) -> Outcome:
        route = None

        def tasks() -> Iterable[tuple[Route, Partition, Region]]:
            nonlocal route
            for route, regions in work:
                partition = route.partition()
                yield from ((route, partition, region) for region in regions)

        await each(lambda it: self._carry_out(*it), tasks(), lambda: route.width if route else 2)
        return self._outcome

    async def _carry_out(self, route: Route, partition: Partition, region: Region) -> None:
        left, source = region.weight, route.source

        def advance(share: float) -> None:
            nonlocal left
            step = min(left, share * region.weight)  # a write that is retried starts over
            left -= step
            self._advance(step)

        async def check(portion: Portion) -> None:
            chunks, pieces = await fetch(source, portion.sources, route.certain)
            await runtime.current().work(count_sound, source, chunks, pieces)

        # KEEP is the only kind of lease whose holder may then wait for both read and write memory.
        async with source.budget.lease(Use.KEEP, partition.held):
            self._active += 1
            try:
                portions = partition.portions(region)
                if self._action == "check and copy" and route.repack and len(region.objects):
                    await each(check, portions, lambda: partition.ahead)
                if len(region.objects):
                    await self._write(route, partition, region, portions, advance)
                if self._action == "copy and compare":
                    await compare(source, route.target, route.halving, portions, partition.ahead)
            except MismatchError as error:
                self._outcome.damage.append((route.path, str(error)))
                self._outcome.suspects += error.keys
            except CorruptDataError as error:
                self._outcome.damage.append((route.path, str(error)))
            finally:
                self._active -= 1
        advance(1)

    async def _write(
        self,
        route: Route,
        partition: Partition,
        region: Region,
        portions: list[Portion],
        advance: Callable[[float], None],
    ) -> None:
        maker = ChunkMaker(route.source, partition, route.repack, route.certain)
        target = route.target

        def most() -> int:
            return min(partition.ahead, -(-route.width // self._active))

        async def streamed() -> AsyncGenerator[Encoded, None]:
            async with contextlib.aclosing(ahead(maker.make, portions, most)) as made:
                async for batches in made:
                    while batches:
                        yield batches.pop(0)
                    advance(1 / len(portions))

        if partition.groups_objects:
            await _write_several(route, maker, region, await maker.narrowed(portions[0]))
        else:
            await target.write_encoded(tuple(region.objects[0].tolist()), streamed, route.width)


async def _write_several(route: Route, maker: ChunkMaker, region: Region, portion: Portion) -> None:
    """Writes the objects of a region that is one portion: whole, or if it is sparse, by chunks."""
    target, metadata = route.target, route.target.metadata
    if folder := folder_of(target.store):  # a write fails if the array has no folder
        folder.mkdir(parents=True, exist_ok=True)

    async def batches(part: Part) -> AsyncGenerator[Encoded, None]:
        for batch in await maker.encode(part):
            yield batch

    async def write(part: Part) -> None:
        await target.write_encoded(part.tile, functools.partial(batches, part), route.width)

    if SPARSE * len(portion.chunks) >= len(region.objects) * metadata.cells:
        await target.write(await maker.read(portion, region.objects, metadata.object_shape))
    elif len(portion.chunks):
        waiting = {*map(tuple, region.objects.tolist())}
        parts = Tiling(metadata).parts(await maker.read(portion, portion.chunks, metadata.chunks))[
            1
        ]
        await each(write, (part for part in parts if part.tile in waiting), lambda: route.width)
