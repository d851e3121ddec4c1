"""Reading a tile of small objects in one go: they are laid end to end, and taken as one shard."""

import numpy as np

from shardwise.engine.chunk_request import ChunkRequest, deliver, locate
from shardwise.engine.layout import ShardLayout
from shardwise.format.chunk import Ints, Packed
from shardwise.format.shard import DamagedShardError
from shardwise.plan.ranges import NOTHING
from shardwise.plan.tiling import Position
from shardwise.store.blocking import BufferReader


def read_small_objects(layout: ShardLayout, request: ChunkRequest) -> tuple[int, int]:
    """Delivers a tile's chunks. Returns how many objects were there, and how many were not."""
    metadata = layout.metadata
    numbers, cells = np.divmod(request.cells, metadata.cells)
    wanted, owners = np.unique(numbers, return_inverse=True)
    positions, most = request.tiling.positions(request.tile, wanted), metadata.largest_object + 1
    bodies = layout.store.get_small([*map(metadata.key, positions)], most)
    sizes = np.array([-1 if body is None else len(body) for body in bodies])
    if missing := np.flatnonzero(sizes < 0).tolist():
        request.on_missing_objects(map(positions.__getitem__, missing))
    data, entries = b"".join(filter(None, bodies)), np.arange(len(cells))
    try:
        if sizes.max() >= most:
            raise DamagedShardError
        rows = _joined_rows(layout, data, sizes, owners, cells)
    except DamagedShardError:  # one is odd, so each is taken by itself, which reads it or names it
        for number, position in enumerate(positions):
            _read_one(layout, request, position, entries[owners == number], cells[owners == number])
    else:
        deliver(request, *locate(request, entries, rows, None), BufferReader(data))
    return len(bodies) - len(missing), len(missing)


def _read_one(
    layout: ShardLayout, request: ChunkRequest, position: Position, entries: Ints, cells: Ints
) -> None:
    if (file := layout.store.open(layout.metadata.key(position))) is None:
        return deliver(request, NOTHING, entries, None)
    with file:
        data, index = layout.read_index(position, file)
        deliver(request, *locate(request, entries, layout.rows(position, index, cells), None), data)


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
