"""Writing a tile of small objects whole, to disk or memory, in one plain function."""

from collections.abc import Sequence

import numpy as np

from shardwise.aio.objects import Objects
from shardwise.errors import ConflictError
from shardwise.format.chunk import Ints
from shardwise.plan.blocks import Part
from shardwise.plan.edit import Edit
from shardwise.plan.tiling import Position, Tiling
from shardwise.store.contract import Buffer, NoConditionsError
from shardwise.store.direct import DirectStore


def write_tile(
    objects: Objects,
    store: DirectStore,
    tiling: Tiling,
    order: Ints,
    keep_empty: bool,
    at_edge: bool,
    part: Part,
) -> list[Position]:
    """The part must cover every object that it touches. `order` is that of one object's cells.

    Returns the objects that it left alone, as they overhang and may hold what others appended.
    """
    sharding, per_object = objects.sharding, objects.metadata.cells
    order = np.add.outer(np.arange(tiling.objects) * per_object, order).ravel()
    cells, buffers, lengths = Edit(objects.metadata, part, order, None, keep_empty).encode_all()
    data = memoryview(buffers[0] if len(buffers) == 1 else b"".join(buffers))
    touched = np.flatnonzero(np.bincount(part.cells // per_object))
    owners = touched.searchsorted(cells // per_object)
    offsets = np.concatenate([[0], lengths.cumsum()])
    firsts = owners.searchsorted(np.arange(len(touched) + 1))
    edges = offsets[firsts].tolist()
    bodies = [[data[start:stop]] for start, stop in zip(edges, edges[1:])]  # noqa: RUF007
    if sharding:
        indexes = np.full((len(touched), per_object, 2), -1)
        lead = sharding.index_size if sharding.at_start else 0
        indexes[owners, cells % per_object, 0] = offsets[:-1] - offsets[firsts][owners] + lead
        indexes[owners, cells % per_object, 1] = lengths
        for body, index in zip(bodies, sharding.encode_indexes(indexes)):
            body.insert(0 if sharding.at_start else 1, index)
    counts, folder = objects.channel.counts, objects.store.folder
    positions, stored, left = tiling.positions(part.tile, touched), [], []
    for position, body, chunks in zip(positions, bodies, np.diff(firsts).tolist()):
        key = objects.metadata.key(position)
        if at_edge and objects.metadata.overhangs(position):
            if not (chunks and _create(store, folder + key, body)):
                left.append(position)
        elif chunks:
            stored.append((key, body))
        else:
            store.remove(folder + key)
    store.put_many(folder, stored)
    counts.requests += len(bodies)
    counts.bytes_written += len(data) + len(stored) * (sharding.index_size if sharding else 0)
    return left


def _create(store: DirectStore, key: str, body: Sequence[Buffer]) -> bool:
    try:
        store.put(key, body, if_absent=True)
    except (ConflictError, NoConditionsError):
        return False
    return True
