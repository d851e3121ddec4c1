"""Copying regions, in this process or on a cluster's worker. Runs on the runtime's loop."""

import contextlib
import functools
import struct
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import TypeAlias

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Use
from shardwise.concurrency.tasks import ahead, each, gather
from shardwise.conversion import grids
from shardwise.conversion.comparing import BadCopyError, blaming_the_copy, compare_boxes
from shardwise.conversion.contents import (
    ArrayView,
    Damage,
    count_decodable,
    decoded,
    fetch,
    keys_of,
)
from shardwise.conversion.partition import Partition, Portion, Region, Transfer
from shardwise.conversion.steps import Step
from shardwise.conversion.survey import exists
from shardwise.errors import CorruptDataError
from shardwise.format.chunk import Ints
from shardwise.format.compressors import Blosc, Buffer
from shardwise.format.dtypes import Array
from shardwise.format.empty import all_fill
from shardwise.format.layout import Shape
from shardwise.format.shard import Encoded
from shardwise.plan.blocks import Part
from shardwise.plan.edit import Edit
from shardwise.plan.selection import select
from shardwise.plan.tiling import Tiling
from shardwise.plan.values import Wanted
from shardwise.storage.folders import folder_of

SPARSE = 8  # a box of which stored chunks fill less than one part in this many
LEAST_NARROWED = 1 << 20  # values; fewer are sooner encoded than read twice

Advance: TypeAlias = Callable[[float], object]
"""Is told the decoded bytes that were just done, on any thread."""
Work: TypeAlias = Iterable[tuple[Transfer, Iterable[Region]]]


class Copier:
    """Writes and compares regions. Damage fails its region; any other error ends the run."""

    def __init__(self, steps: Step, advance: Advance) -> None:
        self._compares = Step.COMPARE in steps
        self._checks_repacked = Step.KEEP_OLD in steps and not self._compares
        self._advance = advance
        self._damage: list[Damage] = []
        self._active = 0

    async def run(self, work: Work) -> list[Damage]:
        transfer = None  # the latest, whose stores say how many regions to work on at once

        def tasks() -> Iterable[tuple[Partition, Region]]:
            nonlocal transfer
            for transfer, regions in work:
                partition = Partition(transfer)
                yield from ((partition, region) for region in regions)

        await each(lambda it: self._copy(*it), tasks(), lambda: transfer.width if transfer else 2)
        return self._damage

    async def _copy(self, partition: Partition, region: Region) -> None:
        transfer = partition.transfer
        left = region.weight

        def advance(share: float) -> None:
            nonlocal left
            step = min(left, share * region.weight)  # a write that is retried starts over
            left -= step
            self._advance(step)

        # KEEP is the only kind of lease whose holder may then wait for both read and write memory.
        async with transfer.source.budget.lease(Use.KEEP, partition.portion_bytes):
            self._active += 1
            try:
                portions = partition.portions(region)
                if len(region.objects):
                    await self._write(partition, region, portions, advance)
                if self._compares:
                    await self._compare(partition, portions)
            except CorruptDataError as error:
                self._damage.append(Damage(transfer.path, str(error)))
            finally:
                self._active -= 1
        advance(1)

    async def _write(
        self, partition: Partition, region: Region, portions: list[Portion], advance: Advance
    ) -> None:
        transfer = partition.transfer
        maker = _ChunkMaker(partition)

        def most() -> int:
            return min(partition.ahead, -(-transfer.width // self._active))

        async def streamed() -> AsyncGenerator[Encoded, None]:
            async with contextlib.aclosing(ahead(maker.make, portions, most)) as made:
                async for batches in made:
                    while batches:
                        yield batches.pop(0)
                    advance(1 / len(portions))

        if self._checks_repacked and transfer.repack:
            await each(maker.check, portions, lambda: partition.ahead)
        if partition.groups_objects:
            await maker.write_objects(region.objects, portions[0])
        else:
            position = tuple(region.objects[0].tolist())
            await transfer.target.write_encoded(position, streamed, transfer.width)

    async def _compare(self, partition: Partition, portions: list[Portion]) -> None:
        """Checks that a region's objects hold the source's values, and no other chunks."""
        target = partition.transfer.target
        metadata = target.metadata
        chunks = np.concatenate([portion.chunks for portion in portions])
        objects = [*grids.grouped(chunks // np.array(metadata.grid, np.int64))]
        keys = keys_of(target, (position for position, _ in objects))
        # On a disk, an array with no object yet has no folder either, and cannot be read.
        is_blank = bool(target.store.features.disk) and not await exists(target.store, *keys)

        async def check_indexes() -> None:
            for key, (position, rows) in zip(keys, objects):
                stored = await target.chunks_in(tuple(position.tolist()))
                if len(grids.distinct(np.concatenate([chunks[rows], stored]))) > len(rows):
                    name = target.store.locate(key)
                    raise CorruptDataError(f"{name}: holds chunks that the source does not")

        async def compare(portion: Portion) -> None:
            boxes = grids.whole(metadata.shape).covered_by(portion.chunks, metadata.chunks)
            copy = ArrayView(target, chunks[:0] if is_blank else portion.chunks)
            source = partition.transfer.source_view(portion.sources)
            await compare_boxes(copy, source, boxes, at_once=1)  # portions run side by side

        try:
            if metadata.sharding and not is_blank:
                with blaming_the_copy():
                    await check_indexes()
            await each(compare, portions, lambda: partition.ahead)
        except BadCopyError as error:
            self._damage.append(Damage(partition.transfer.path, str(error), keys))


class _ChunkMaker:
    """Makes new chunks: copied as they are, encoded anew, or cut from the source's values."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._transfer = partition.transfer
        self._source = partition.transfer.source
        self._new = partition.target

    async def check(self, portion: Portion) -> None:
        """Raises unless the portion's source chunks all decode."""
        chunks, pieces = await fetch(self._source, portion.sources, self._transfer.listed)
        await runtime.current().work(count_decodable, self._source, chunks, pieces)

    async def make(self, portion: Portion) -> list[Encoded]:
        """Returns the encoded chunks of a portion that lies in one object."""
        if self._partition.rechunks or self._transfer.downsampling:
            portion = await self._narrowed(portion)
            if not len(portion.chunks):
                return []
            (part,) = await self._parts(portion)
            return await self._encode(part)
        chunks, pieces = await fetch(self._source, portion.sources, self._transfer.listed)
        if not self._transfer.repack:
            return await runtime.current().work(self._recode, chunks, pieces)
        for row, piece in enumerate(pieces):
            if self._looks_truncated(piece):
                self._source.decode(chunks[row:], [piece])  # raises an error that names it
        lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
        return [Encoded(self._partition.cells_of(chunks), pieces, lengths)]

    async def write_objects(self, objects: Ints, portion: Portion) -> None:
        """Writes the objects that one portion spans: whole, or if it is sparse, by chunks."""
        transfer = self._transfer
        target = transfer.target
        portion = await self._narrowed(portion)
        folder_of(target.store).make()

        async def batches(part: Part) -> AsyncGenerator[Encoded, None]:
            for batch in await self._encode(part):
                yield batch

        async def write(part: Part) -> None:
            await target.write_encoded(part.tile, functools.partial(batches, part), transfer.width)

        if SPARSE * len(portion.chunks) >= len(objects) * self._new.cells:
            await target.write(await self._read(portion, objects, self._new.object_shape))
            return
        waiting = {*map(tuple, objects.tolist())}
        if len(portion.chunks):
            parts = (part for part in await self._parts(portion) if part.tile in waiting)
            await each(write, parts, lambda: transfer.width)
        if not target.options.is_unpublished:  # it may hold values that have since been erased
            is_empty = ~grids.among(objects, portion.chunks // np.array(self._new.grid, np.int64))
            await each(target.erase_object, map(tuple, objects[is_empty].tolist()))

    def _looks_truncated(self, piece: Buffer) -> bool:
        """Judges a chunk by its length. Other damage is not seen."""
        codec = self._source.metadata.codec
        if codec.chain.exact and not codec.stored.hasobject:
            return len(piece) != codec.chain.encoded_size
        if codec.chain.steps and isinstance(codec.chain.steps[-1], Blosc):
            return len(piece) < 16 or struct.unpack_from("<I", piece, 12)[0] != len(piece)
        return not len(piece)

    def _recode(self, chunks: Ints, pieces: list[Buffer]) -> list[Encoded]:
        return [
            Encoded(self._partition.cells_of(some), *self._new.codec.encode(stack))
            for some, stack in decoded(self._source, chunks, pieces)
        ]

    async def _encode(self, part: Part) -> list[Encoded]:
        edit = Edit(self._new, part, self._partition.order, None, keep_empty=False)
        return await gather(functools.partial(runtime.current().work, edit.encode), edit.batches)

    async def _narrowed(self, portion: Portion) -> Portion:
        """Drops the new chunks that get no value, if stored chunks fill little of the portion."""
        if self._transfer.downsampling:
            return portion
        whole = grids.whole(self._new.shape)
        size = sum(box.size for box in whole.covered_by(portion.chunks, self._new.chunks))
        outer = whole.around(portion.chunks, self._new.chunks)
        stored = outer.covered_by(portion.sources, self._source.metadata.chunks)
        if size < max(LEAST_NARROWED, SPARSE * sum(box.size for box in stored)):
            return portion
        view = self._transfer.source_view(portion.sources)
        values = await view.read(stored, self._transfer.listed)
        found = await runtime.current().work(lambda: [*map(self._with_values, stored, values)])
        return portion._replace(chunks=grids.distinct(np.concatenate(found)))

    def _with_values(self, box: grids.Box, values: Array) -> Ints:
        """Finds the new chunks in which these values are not all the fill value."""
        has_value = ~all_fill(values.ravel(), self._new.fill).reshape(values.shape)
        return grids.with_any(box, has_value, self._new.chunks)

    async def _parts(self, portion: Portion) -> Iterable[Part]:
        """Reads the values of a portion's new chunks, and groups them by object."""
        wanted = await self._read(portion, portion.chunks, self._new.chunks)
        return Tiling(self._new).parts(wanted)[1]

    async def _read(self, portion: Portion, positions: Ints, piece: Shape) -> Wanted:
        """Reads the values of these new chunks or objects."""
        boxes = grids.whole(self._new.shape).covered_by(positions, piece)
        view = self._transfer.source_view(portion.sources)
        found = await view.read(boxes, self._transfer.listed)
        return [(select(box.slices, self._new.shape), it) for box, it in zip(boxes, found)]
