"""Reading a tile of small objects in one go: they are laid end to end, and taken as one shard."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import numpy as np

from shardwise.engine.chunk_request import ChunkRequest, deliver, locate
from shardwise.engine.layout import ShardLayout
from shardwise.format.chunk import Ints, Packed
from shardwise.format.shard import DamagedShardError
from shardwise.plan.ranges import NOTHING
from shardwise.plan.tiling import Position
from shardwise.storage.batch import Batch
from shardwise.store.blocking import BufferReader, ObjectReader
from shardwise.store.contract import Buffer


async def read_small_objects(
    layout: ShardLayout, batch: Batch, request: ChunkRequest, on_replies: Callable[[], object]
) -> tuple[int, int]:
    """Delivers a tile's chunks. Returns how many objects were there, and how many were not."""
    metadata = layout.metadata
    numbers, cells = np.divmod(request.cells, metadata.cells)
    wanted, owners = np.unique(numbers, return_inverse=True)
    positions, entries = request.tiling.positions(request.tile, wanted), np.arange(len(cells))

    def deliver_all(bodies: Sequence[Buffer | None]) -> int:
        sizes = np.array([-1 if body is None else len(body) for body in bodies])
        data = b"".join(filter(None, bodies))
        rows = _joined_rows(layout, data, sizes, owners, cells)
        if missing := np.flatnonzero(sizes < 0).tolist():
            request.on_missing_objects(map(positions.__getitem__, missing))
        deliver(request, *locate(request, entries, rows, None), BufferReader(data))
        return len(missing)

    keys = [*map(metadata.key, positions)]
    async with batch.get_small(keys, metadata.largest_object + 1) as bodies:
        if bodies:
            on_replies()
            with contextlib.suppress(DamagedShardError):
                absent = await batch.compute(len(cells) * request.work, deliver_all, bodies)
                return len(keys) - absent, absent
    absent = 0  # one is odd, so each is taken by itself, which reads it or names it
    for number, position in enumerate(positions):
        mine = owners == number
        absent += not await _read_one(layout, batch, request, position, entries[mine], cells[mine])
    on_replies()
    return len(keys) - absent, absent


async def _read_one(
    layout: ShardLayout,
    batch: Batch,
    request: ChunkRequest,
    position: Position,
    entries: Ints,
    cells: Ints,
) -> bool:
    """False if the object is absent."""

    def deliver_from(whole: ObjectReader) -> None:
        data, index = layout.read_index(position, whole)
        deliver(request, *locate(request, entries, layout.rows(position, index, cells), None), data)

    key, size = layout.metadata.key(position), layout.metadata.object_bytes
    check = functools.partial(layout.check_size, position)
    with await batch.get_whole(key, size, check) as fetched:
        if fetched.data:
            await batch.compute(size, deliver_from, fetched.data)
            return True
    request.on_missing_objects([position])
    deliver(request, NOTHING, entries, None)
    return False


def _joined_rows(layout: ShardLayout, data: bytes, sizes: Ints, owners: Ints, cells: Ints) -> Ints:
    """Each entry's row of an index into the joined objects."""
    sharding, exists = layout.sharding, sizes >= 0
    stops = np.maximum(sizes, 0).cumsum()
    starts = stops - sizes
    indexes = np.full((len(sizes), layout.metadata.cells, 2), -1)
    if not sharding:
        indexes[exists, 0, 0], indexes[:, 0, 1] = 0, sizes
    elif exists.any():
        sharding.index_range(int(sizes[exists].min()))
        at = (starts if sharding.at_start else stops - sharding.index_size)[exists]
        indexes[exists] = sharding.decode_indexes(Packed(data, at, at + sharding.index_size))
    rows: Ints = indexes[owners, cells]
    if sharding:
        sharding.check(rows, sizes[owners])
    rows[:, 0] += np.where(rows[:, 0] >= 0, starts[owners], 0)
    return rows
