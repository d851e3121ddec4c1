"""Carrying out tiles, in this process or on a cluster's worker. Runs on the runtime's loop."""

import asyncio
import collections
import itertools
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardwise import runtime
from shardwise.aio.array import Array
from shardwise.aio.node import Options
from shardwise.conversion import grids
from shardwise.conversion.chunks import ChunkMaker
from shardwise.conversion.comparing import MismatchError, compare
from shardwise.conversion.tiles import Block, Tile, Tiler
from shardwise.errors import CorruptDataError
from shardwise.format.chunk import Ints
from shardwise.format.shard import Encoded
from shardwise.traffic.gate import Gate
from shardwise.traffic.tasks import cancel_all, each

REMOTE_TILES = 128  # at a time, if memory allows

Job = Literal["read", "copy", "copy and compare"]


class Route(NamedTuple):
    """From one array to its new form, whose metadata is not stored yet. It pickles."""

    path: str
    source: Array
    target: Array
    repack: bool
    certain: bool
    fills_gaps: bool = False

    def tiler(self, max_memory: int) -> Tiler:
        old, new = self.source, self.target
        remote = not old._store.channel.direct, not new._store.channel.direct
        return Tiler(old._metadata, new._metadata, max_memory, *remote, self.fills_gaps)


@dataclass
class Outcome:
    damage: list[tuple[str, str]] = field(default_factory=list)
    """The path of an array, and what is wrong."""
    suspects: list[str] = field(default_factory=list)
    """Keys of the new objects in tiles that failed the comparison."""

    def add(self, other: "Outcome") -> None:
        self.damage += other.damage
        self.suspects += other.suspects


class Copier:
    """Damage fails its tile and is noted; any other error ends the run."""

    def __init__(self, max_memory: int, job: Job, advance: Callable[[float], object]) -> None:
        self._max_memory, self._job, self._advance = max_memory, job, advance
        # The last quarter is for what the allocator and the store's client keep.
        self._budget, self._active, self._width = Gate(max_memory * 3 // 4), 0, 2 * runtime.CORES
        self._outcome = Outcome()

    async def run(self, work: Iterable[tuple[Route, Iterable[Tile]]]) -> Outcome:
        def tasks() -> Iterable[tuple[Route, Tiler, Tile]]:
            for route, tiles in work:
                if not (route.source._store.channel.direct and route.target._store.channel.direct):
                    self._width = REMOTE_TILES
                # Opened anew, so that its cache of indexes goes once the array is done.
                options = Options(max_memory=max(1, self._max_memory // 4))
                source = Array(route.source._store, route.source._document, options)
                route, tiler = route._replace(source=source), route.tiler(self._max_memory)
                yield from ((route, tiler, tile) for tile in tiles)

        await each(lambda task: self._carry_out(*task), tasks(), lambda: self._width)
        return self._outcome

    async def _carry_out(self, route: Route, tiler: Tiler, tile: Tile) -> None:
        left = tile.weight

        def advance(share: float) -> None:
            nonlocal left
            step = min(left, share * tile.weight)  # a write that is retried starts over
            left -= step
            self._advance(step)

        async with self._budget.hold(tiler.memory):
            self._active += 1
            try:
                blocks = tiler.blocks(tile)
                if self._job == "read":
                    maker = ChunkMaker(route.source, tiler, route.repack, route.certain)
                    await each(maker.check, blocks, lambda: tiler.ahead)
                elif len(tile.objects):
                    await self._write(route, tiler, tile, blocks, advance)
                if self._job == "copy and compare":
                    await compare(route.source, route.target, tiler, blocks)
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
        tiler: Tiler,
        tile: Tile,
        blocks: list[Block],
        advance: Callable[[float], None],
    ) -> None:
        metadata = route.target._metadata
        maker = ChunkMaker(route.source, tiler, route.repack, route.certain)
        whole = tiler.rechunks and len(blocks) == 1  # and so it may hold several objects
        # A writer of its own, which gives three quarters of its budget to a streamed upload.
        share = tiler.memory if len(tile.objects) > 1 else tiler.write_memory * 4 // 3 + 1
        options = Options(writable=True, max_memory=share)
        writer = Array(route.target._store, metadata.document, options)._engine.writer

        async def streamed() -> AsyncGenerator[Encoded, None]:
            running, rest = collections.deque[asyncio.Task[Encoded]](), iter(blocks)
            try:
                while True:
                    ahead = min(tiler.ahead, -(-self._width // self._active))
                    for block in itertools.islice(rest, max(0, ahead - len(running))):
                        running.append(asyncio.create_task(maker.make(block)))
                    if not running:
                        return
                    yield await running[0]
                    running.popleft()
                    advance(1 / len(blocks))
            finally:
                await cancel_all(running)

        if not whole:
            await writer.replace(tuple(tile.objects[0].tolist()), streamed)
            return
        decoded, chunks = await maker.assemble(blocks[0]), blocks[0].chunks
        waiting = {*map(tuple, tile.objects.tolist())}

        async def write_object(group: tuple[Ints, Ints]) -> None:
            async def batches() -> AsyncGenerator[Encoded, None]:
                yield await runtime.current().work(maker.cut, decoded, chunks[group[1]])

            if (position := tuple(group[0].tolist())) in waiting:
                await writer.replace(position, batches)

        await each(write_object, grids.grouped(chunks // metadata.grid))
