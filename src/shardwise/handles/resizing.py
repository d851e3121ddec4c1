"""Changing an array's shape, and erasing what a smaller one leaves out."""

from typing import Any

import numpy as np

from shardwise.concurrency.tasks import each
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import InvalidArgumentError, MetadataError, StoreError
from shardwise.format import documents
from shardwise.format.creation import as_shape
from shardwise.format.empty import all_fill
from shardwise.format.layout import Shape
from shardwise.nodes.consolidation import check_ancestors
from shardwise.nodes.files import rewrite_unchanged
from shardwise.plan.selection import Selection, select
from shardwise.plan.values import Wanted


def resized(shape: Shape, wish: Any) -> Shape:
    try:  # here a lone number must not stand for every axis
        return as_shape(wish if np.iterable(wish) else [wish], "the new shape", 0, len(shape))
    except MetadataError as error:
        raise InvalidArgumentError(str(error)) from error


def extended(shape: Shape, extra: Shape, axis: int) -> Shape:
    before, after = shape[:axis], shape[axis + 1 :]
    if len(extra) != len(shape) or extra != (*before, extra[axis], *after):
        raise InvalidArgumentError(f"cannot append {extra} to {shape} along axis {axis}")
    return resized(shape, (*before, shape[axis] + extra[axis], *after))


async def erase(array: StoredArray, box: Selection) -> None:
    """Sets a box to the fill value. A failed write is no error if the box is empty anyway."""
    fill = array.metadata.fill
    try:
        await array.write([(box, np.broadcast_to(fill, box.shape))])
    except StoreError:
        await array.read([(box, found := np.empty(box.shape, fill.dtype))])
        if not all_fill(found[None], fill)[0]:
            raise


async def erase_outside(array: StoredArray, shape: Shape) -> None:
    """Visits only stored objects, so that a sparse array costs what it holds."""
    # Nothing is erased until the new shape can be written, wherever it has to go.
    await check_ancestors(array.store, array.metadata.zarr_format)
    await rewrite_unchanged(array.store, documents.own_file(array.metadata.document))
    found, gone, edges = await array.inventory(most_probes=0), [], Wanted()
    metadata = found.metadata
    beyond_already = filter(None, map(metadata.position, found.other_keys))
    for position in (*map(tuple, found.positions.tolist()), *beyond_already):
        box = [slice(p * n, (p + 1) * n) for p, n in zip(position, metadata.object_shape)]
        if any(side.start >= length for side, length in zip(box, shape)):
            gone.append(metadata.key(position))
            continue
        for axis, length in enumerate(shape):
            beyond = *box[:axis], slice(length, box[axis].stop), *box[axis + 1 :]
            edge = select(beyond, metadata.shape)
            if 0 not in edge.shape:
                edges.append((edge, np.broadcast_to(metadata.fill, edge.shape)))
    await array.write(edges)
    try:
        await each(array.store.delete, gone)
    finally:
        array.distrust()
