"""Changing an array's shape, and erasing what a smaller one leaves out."""

from typing import Any

import numpy as np

from shardwise.aio.consolidation import check_ancestors
from shardwise.aio.engine import Engine
from shardwise.aio.files import change_file
from shardwise.aio.properties import Shape
from shardwise.aio.values import Wanted
from shardwise.errors import InvalidArgumentError, MetadataError, StoreError
from shardwise.format import documents
from shardwise.format.creation import as_shape
from shardwise.format.documents import Document
from shardwise.format.empty import all_fill
from shardwise.plan.selection import Selection, select
from shardwise.traffic.tasks import each


def resized(url: str, shape: Shape, wish: Any) -> Shape:
    try:  # here a lone number must not stand for every axis
        return as_shape(wish if np.iterable(wish) else [wish], "the new shape", 0, len(shape))
    except MetadataError as error:
        raise InvalidArgumentError(f"{url}: {error}") from error


def extended(url: str, shape: Shape, extra: Shape, axis: int) -> Shape:
    before, after = shape[:axis], shape[axis + 1 :]
    if len(extra) != len(shape) or extra != (*before, extra[axis], *after):
        raise InvalidArgumentError(f"{url}: cannot append {extra} to {shape} along axis {axis}")
    return resized(url, shape, (*before, shape[axis] + extra[axis], *after))


async def erase(engine: Engine, box: Selection) -> None:
    """Returns only if the box holds nothing but fill."""
    fill = engine.metadata.fill
    try:
        await engine.write([(box, np.broadcast_to(fill, box.shape))])
    except StoreError:  # a store that takes no write may never have taken one
        await engine.read([(box, found := np.empty(box.shape, fill.dtype))])
        if not all_fill(found[None], fill)[0]:
            raise


async def erase_outside(engine: Engine, shape: Shape) -> None:
    """Visits only stored objects, so that a sparse array costs what it holds."""

    async def keep(file: Document | None) -> Document | None:
        return file

    # Nothing is erased until the new shape can be written, wherever it has to go.
    await check_ancestors(engine.store, engine.metadata.zarr_format)
    await change_file(engine.store, documents.own_file(engine.metadata.document), keep, always=True)
    stored, gone, edges = await engine.stored_objects(), [], Wanted()
    metadata = engine.objects.metadata
    for position in stored:
        box = [slice(p * n, (p + 1) * n) for p, n in zip(position, metadata.object_shape)]
        if any(side.start >= length for side, length in zip(box, shape)):
            gone.append(metadata.key(position))
            continue
        for axis, length in enumerate(shape):
            beyond = *box[:axis], slice(length, box[axis].stop), *box[axis + 1 :]
            edge = select(beyond, metadata.shape)
            if 0 not in edge.shape:
                edges.append((edge, np.broadcast_to(metadata.fill, edge.shape)))
    await engine.write(edges)
    await each(engine.store.delete, gone)
