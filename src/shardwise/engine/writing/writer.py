"""A write, cut up by object: a covered one is replaced, and any other goes by compare-and-swap."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Use
from shardwise.concurrency.tasks import each
from shardwise.engine.options import Options
from shardwise.engine.progress import Advance
from shardwise.engine.reader import Reader
from shardwise.engine.writing.combining import Combiner
from shardwise.engine.writing.edges import EdgeWriter, ShapeReader
from shardwise.engine.writing.object_writer import ObjectWriter
from shardwise.errors import ConflictError, ShardwiseError
from shardwise.format.documents import own_file
from shardwise.format.shard import Encoded, assemble
from shardwise.plan.blocks import IN_BOUNDS, Part
from shardwise.plan.edit import Edit
from shardwise.plan.selection import Selection
from shardwise.plan.tiling import Position, Tiling
from shardwise.plan.values import Wanted
from shardwise.storage.check import Check
from shardwise.store.contract import Buffer, NoConditionsError

FEW_OBJECTS = 64  # for a tile; its planning takes as long as writing a dozen


class _Write(NamedTuple):
    """What one call has for one object."""

    part: Part
    covers: bool
    among: int
    """The number of objects that the call writes."""


class Writer:
    """Writes one array's values.

    Runs on the runtime's loop. It has no `read_shape` if nobody can change the shape.
    """

    def __init__(
        self,
        reader: Reader,
        budget: Budget,
        options: Options,
        check: Check | None,
        read_shape: ShapeReader | None,
    ) -> None:
        self._reader, self._budget, self._check = reader, budget, check
        self._metadata, store = reader.layout.metadata, reader.layout.store
        self.objects = ObjectWriter(reader, budget, options, check)
        self._edges = read_shape and EdgeWriter(reader.layout, self.objects, read_shape)
        self._combiner = runtime.current().shared(Combiner, Combiner[_Write])
        # Any two adapted stores may be one place, so all their writes to a key take turns.
        self._place = None if store.features.adapted else store.features.identity, store.prefix
        layout = reader.layout.identity, self._metadata.shape
        self._kind = (
            store.features.identity,
            store.single_writer,
            layout,
            options.order,
            self.objects.keep_empty,
            check and (check.guards_reads or check),  # a claim vouches for its own run alone
        )

    async def write(self, wanted: Wanted, advance: Advance, keep_going: bool) -> list[Position]:
        """As `StoredArray.write`."""
        if not (is_aligned := all(self._is_aligned(selection) for selection, _ in wanted)):
            await self._refuse_early(wanted)
        most = self._objects_per_tile(wanted) if is_aligned else 1
        async with self._check.writing() if self._check else contextlib.nullcontext():
            return await self._write(wanted, most, advance, keep_going)

    def _objects_per_tile(self, wanted: Wanted) -> int:
        """As many as the store takes together, yet so that each core gets a tile."""
        if (most := self._reader.layout.objects_per_tile(writing=True)) <= FEW_OBJECTS:
            return most
        count = sum(selection.touched(self._metadata.object_shape) for selection, _ in wanted)
        return min(most, max(FEW_OBJECTS, -(-count // runtime.current().tuning.cores)))

    async def _write(
        self, wanted: Wanted, most: int, advance: Advance, keep_going: bool
    ) -> list[Position]:
        metadata = self._metadata
        count, parts = (tiling := Tiling(metadata, most)).parts(wanted)
        spared, failures, rewritten = set[Position](), list[ShardwiseError](), list[Position]()

        async def write_object(part: Part) -> None:
            write = _Write(part, self._covers(part), count)
            if not write.covers:
                rewritten.append(part.tile)
            await self._combiner.submit((self._place, part.tile), self._kind, write, self._commit)

        async def write_tile(part: Part) -> None:
            async with self._budget.lease(Use.WRITE, 3 * tiling.objects * metadata.object_weight):
                spared.update(await runtime.current().work(self._put_tile, tiling, part))

        async def write_part(part: Part) -> None:
            try:
                await (write_object if most == 1 else write_tile)(part)
            except ShardwiseError as error:
                if not keep_going:
                    raise
                failures.append(error)
            if advance:
                advance(1 / count)

        await each(write_part, parts, lambda: self._reader.layout.store.width)
        if spared:
            rest = (part for part in Tiling(metadata).parts(wanted)[1] if part.tile in spared)
            await each(write_object, rest, lambda: self._reader.layout.store.width)
        if failures:
            raise failures[0]
        return rewritten

    async def _refuse_early(self, wanted: Wanted) -> None:
        """Refuses a partial write on a store without conditions before any shard is replaced."""
        store = self._reader.layout.store
        try:
            await store.require_swap(own_file(self._metadata.document))
        except NoConditionsError:
            if not all(map(self._covers, Tiling(self._metadata).parts(wanted)[1])):
                raise

    def _is_aligned(self, selection: Selection) -> bool:
        """Whether it covers every object that it touches."""
        return selection.is_aligned(self._metadata.object_shape, self._metadata.shape)

    def _covers(self, part: Part) -> bool:
        needed = self._metadata.cells_in_bounds(part.tile)
        if len(part.cells) < needed:
            return False
        return int(np.count_nonzero(np.bincount(part.cells[part.covers >= IN_BOUNDS]))) == needed

    async def _commit(self, writes: list[_Write]) -> None:
        part, _, among = writes[0]
        position = part.tile
        if len(writes) > 1:
            part = Part(position, [block for write in writes for block in write.part.blocks])
        with self._reader.layout.naming(position):
            if not any(write.covers for write in writes):
                store = self._reader.layout.store
                await store.until_no_conflict(functools.partial(self.objects.update, part))
            elif self._edges and self._metadata.overhangs(position):
                await self._edges.replace(part, among)
            else:
                await self.objects.replace(position, self.objects.batches(part), among)

    def _put_tile(self, tiling: Tiling, part: Part) -> list[Position]:
        """Stores a tile of small objects in one go. The part covers each one that it touches.

        Returns the edge objects that were left for `EdgeWriter`.
        """
        metadata, each_has = self._metadata, self._metadata.cells
        order = np.add.outer(np.arange(tiling.objects) * each_has, self.objects.order).ravel()
        edit = Edit(metadata, part, order, None, self.objects.keep_empty)
        cells, buffers, lengths = edit.encode_all()
        touched = np.flatnonzero(np.bincount(part.cells // each_has))
        cells = touched.searchsorted(cells // each_has) * each_has + cells % each_has
        chunks = [Encoded(cells, buffers, lengths)]
        bodies = assemble(metadata.sharding, chunks, len(touched), False)
        positions = tiling.positions(part.tile, touched)
        spare_edges = bool(self._edges) and any(
            map(int.__mod__, metadata.shape, metadata.object_shape)
        )
        files, spared = [*zip(map(metadata.key, positions), bodies)], list[Position]()
        if spare_edges:
            edges = [*map(metadata.overhangs, positions)]
            tried = itertools.compress(zip(positions, files), edges)
            spared = [position for position, file in tried if not self._put_if_new(file)]
            files = [file for file, is_edge in zip(files, edges) if not is_edge]
        self.objects.store.put_small(files)
        return spared

    def _put_if_new(self, file: tuple[str, Sequence[Buffer] | None]) -> bool:
        with contextlib.suppress(ConflictError, NoConditionsError):
            if file[1] is not None:
                self.objects.store.put_small([file], if_absent=True)
                return True
        return False
