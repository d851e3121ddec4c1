"""An array as a dask array, in blocks that line up with its shards."""

import math
import uuid
from types import ModuleType
from typing import Any

from shardwise.errors import MissingExtraError
from shardwise.format.layout import Shape
from shardwise.format.rectilinear import Edges
from shardwise.handles.properties import ArrayProperties, handle_of


def import_dask_array() -> ModuleType:
    try:
        import dask.array
    except ImportError as error:
        raise MissingExtraError('this needs dask: pip install "dask[array]"') from error
    return dask.array


def _grown(unit: Shape, bounds: Shape, itemsize: int) -> Shape:
    """The most whole units within the bounds that dask's `array.chunk-size` has room for."""
    import dask

    room = dask.utils.parse_bytes(dask.config.get("array.chunk-size")) // itemsize
    sides = [max(1, min(side, bound)) for side, bound in zip(unit, bounds)]
    counts = [max(1, -(-bound // side)) for side, bound in zip(sides, bounds)]
    left = max(1, room // math.prod(sides))
    for done, axis in enumerate(sorted(range(len(unit)), key=counts.__getitem__)):
        times = min(counts[axis], int(left ** (1 / (len(unit) - done)) + 1e-9))
        sides[axis], left = min(sides[axis] * times, max(1, bounds[axis])), left // times
    return tuple(sides)


def _cut(length: int, shard: int, block: int) -> Shape:
    """Lengths along an axis. Blocks smaller than a shard begin anew in each shard."""
    outer = max(shard, block)
    return tuple(
        min(block, start + outer - at, length - at)
        for start in range(0, length, outer)
        for at in range(start, min(start + outer, length), block)
    ) or (0,)


def _joined(edges: Edges, block: int) -> Shape:
    """Lengths along an axis of a rectilinear grid: as many whole objects as fit a block."""
    lengths = [0]
    for side in edges.sides_within():
        lengths += [0] * (0 < lengths[-1] > block - side)
        lengths[-1] += side
    return tuple(lengths)


def to_dask(array: ArrayProperties, chunks: Any) -> Any:
    """Makes a dask array. A block is whole shards or, if one is too large, whole chunks of one."""
    dask_array = import_dask_array()
    if isinstance(chunks, str) and chunks == "auto":
        shard, itemsize = array.shards or array.chunks, array.dtype.itemsize
        inside = tuple(map(min, shard, array.shape))
        block = _grown(array.chunks, inside, itemsize)
        if block == inside:
            block = _grown(shard, array.shape, itemsize)
        edges = handle_of(array).metadata.edges
        chunks = tuple(
            map(_joined, edges, block) if edges else map(_cut, array.shape, shard, block)
        )
    # A fresh name, since a scheduler would take a rewritten array for the one that it has cached.
    name = f"shardwise-{uuid.uuid4().hex}"
    meta = dask_array.utils.meta_from_array(None, array.ndim, array.dtype)
    return dask_array.from_array(array, chunks, name=name, meta=meta, asarray=True)
