"""Writing a tile of small objects whole, to disk or memory, in one plain function."""

import numpy as np

from shardwise.aio.objects import Objects
from shardwise.format.chunk import Ints
from shardwise.plan.blocks import Part
from shardwise.plan.edit import Edit
from shardwise.plan.tiling import Tiling
from shardwise.store.direct import DirectStore


def write_tile(
    objects: Objects, store: DirectStore, tiling: Tiling, order: Ints, keep_empty: bool, part: Part
) -> None:
    """The part must cover every object that it touches. `order` is that of one object's cells."""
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
    keys = map(objects.metadata.key, tiling.positions(part.tile, touched))
    stored = []
    for key, body, chunks in zip(keys, bodies, np.diff(firsts).tolist()):
        if chunks:
            stored.append((key, body))
        else:
            store.remove(folder + key)
    store.put_many(folder, stored)
    counts.requests += len(bodies)
    counts.bytes_written += len(data) + len(stored) * (sharding.index_size if sharding else 0)
