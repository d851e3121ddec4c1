"""Carrying out tiles, in this process or on a cluster's worker. Runs on the runtime's loop."""

import asyncio
import collections
import itertools
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardwise import runtime
from shardwise.aio.array import Array
from shardwise.aio.node import Options
from shardwise.conversion import grids, stored
from shardwise.conversion.chunks import ChunkMaker
from shardwise.conversion.tiles import Tile, Tiler
from shardwise.errors import CorruptDataError
from shardwise.format.chunk import Ints
from shardwise.format.dtypes import Array as Values
from shardwise.format.filters import flat_bytes
from shardwise.format.shard import Encoded
from shardwise.traffic.gate import Gate
from shardwise.traffic.tasks import cancel_all, each

REMOTE_TILES = 128  # at a time, if memory allows


class Route(NamedTuple):
    """From one array to its new form, whose metadata is not stored yet. It pickles."""

    path: str
    source: Array
    target: Array
    repack: bool
    certain: bool

    def tiler(self, max_memory: int) -> Tiler:
        remote = (not array._store.channel.direct for array in (self.source, self.target))
        return Tiler(self.source._metadata, self.target._metadata, max_memory, *remote)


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

    def __init__(self, max_memory: int, verify: bool, advance: Callable[[float], object]) -> None:
        self._max_memory, self._verify, self._advance = max_memory, verify, advance
        # The last quarter is the source's, for the requests of a read that is decoded.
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
                if len(tile.objects):
                    await self._write(route, tiler, tile, blocks, advance)
                if self._verify:
                    await self._compare(route, tiler, blocks)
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
        blocks: list[Ints],
        advance: Callable[[float], None],
    ) -> None:
        metadata = route.target._metadata
        maker = ChunkMaker(route.source, metadata, route.repack, route.certain)
        # A writer of its own, whose budget is this tile's share.
        options = Options(writable=True, max_memory=tiler.write_memory * 4 // 3 + 1)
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

        if not tiler.rechunks or len(blocks) > 1:
            await writer.replace(tuple(tile.objects[0].tolist()), streamed)
            return
        decoded, waiting = await maker.read_around(blocks[0]), {*map(tuple, tile.objects.tolist())}

        async def write_object(group: tuple[Ints, Ints]) -> None:
            async def batches() -> AsyncGenerator[Encoded, None]:
                yield await runtime.current().work(maker.cut, decoded, blocks[0][group[1]])

            if (position := tuple(group[0].tolist())) in waiting:
                await writer.replace(position, batches)

        await each(write_object, grids.grouped(blocks[0] // metadata.grid))

    async def _compare(self, route: Route, tiler: Tiler, blocks: list[Ints]) -> None:
        options = Options(max_memory=tiler.memory)
        target = Array(route.target._store, route.target._document, options)
        metadata, chunks = target._metadata, np.concatenate(blocks)
        owners = chunks // np.array(metadata.grid, np.int64)
        try:
            for position, rows in grids.grouped(owners) if metadata.sharding else ():
                held = np.concatenate([chunks[rows], await stored.chunks_in(target, position)])
                if len(grids.distinct(held)) > len(rows):
                    name = target._store.locate(metadata.key(tuple(position.tolist())))
                    raise CorruptDataError(f"{name}: holds chunks that the source does not")
            await each(
                lambda b: _compare_block(route.source, target, b), blocks, lambda: tiler.ahead
            )
        except CorruptDataError:
            positions = map(tuple, grids.distinct(owners).tolist())
            self._outcome.suspects += [target._store.folder + metadata.key(p) for p in positions]
            raise


async def _compare_block(source: Array, target: Array, chunks: Ints) -> None:
    boxes = [grids.whole(target.shape).part(chunk, target.chunks).slices for chunk in chunks]
    old, new = await source.read_many(boxes), await target.read_many(boxes)
    same = await runtime.current().work(lambda: [*map(_identical, old, new)])
    if not all(same):
        chunk = tuple(chunks[same.index(False)].tolist())
        name = target._store.locate(target._metadata.key(target._metadata.find_chunk(chunk)[0]))
        raise CorruptDataError(f"{name}: chunk {chunk} differs from the source")


def _identical(old: Values, new: Values) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    old, new = np.asarray(old), np.asarray(new)
    if old.dtype.hasobject:
        return bool(np.array_equal(old, new))
    return bool(np.array_equal(flat_bytes(old), flat_bytes(new)))
