"""Erasing what an array's objects hold beyond a shape. Runs on the runtime's loop.

The array that is given has the larger shape, up to which there may be something to erase.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Use
from shardwise.concurrency.tasks import each
from shardwise.engine.inventory import MOST_PROBES
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import AccessDeniedError, CorruptDataError
from shardwise.format.chunk import Ints
from shardwise.format.compressors import Buffer
from shardwise.format.empty import all_fill
from shardwise.format.layout import Shape
from shardwise.plan.selection import select
from shardwise.plan.tiling import Position
from shardwise.plan.values import Wanted

MOST_PROBED = 16  # objects; a listing tells of more, unless it would be the longer way
LISTED_AT_ONCE = 1000
DECODED_AT_ONCE = 4 << 20  # decoded bytes


async def erase_beyond(array: StoredArray, shape: Shape, is_likely_empty: bool) -> None:
    """Objects wholly beyond the shape are deleted; if it `is_likely_empty`, those with values."""
    metadata = array.metadata

    async def erase(position: Position) -> None:
        box = [slice(p * n, (p + 1) * n) for p, n in zip(position, metadata.object_shape)]
        is_outside = any(side.start >= length for side, length in zip(box, shape))
        if (is_likely_empty or not is_outside) and not await _holds_values(array, position, shape):
            return
        if is_outside:
            return await array.erase_object(position)
        edges = Wanted()
        for axis, length in enumerate(shape):
            beyond = *box[:axis], slice(length, box[axis].stop), *box[axis + 1 :]
            if 0 not in (edge := select(beyond, metadata.shape)).shape:
                edges.append((edge, np.broadcast_to(metadata.fill, edge.shape)))
        await array.write(edges)

    await each(erase, await _reaching_beyond(array, shape), lambda: array.store.width)


async def _reaching_beyond(array: StoredArray, shape: Shape) -> Iterable[Position]:
    """The objects that may be stored, and have cells beyond `shape` but within the array's."""
    metadata, counts = array.metadata, array.metadata.object_counts
    sides = zip(shape, metadata.shape, metadata.object_shape, counts)
    inside = [length // side if length < most else count for length, most, side, count in sides]
    pages = min(math.prod(inside) // LISTED_AT_ONCE, MOST_PROBED)
    if (beyond := math.prod(counts) - math.prod(inside)) > MOST_PROBED * (1 + pages):
        try:
            positions = (await array.inventory()).positions
            return map(tuple, positions[(positions >= inside).any(axis=1)].tolist())
        except AccessDeniedError:
            if beyond > MOST_PROBES:
                raise
    boxes = (
        [*map(range, inside[:axis]), range(inside[axis], count), *map(range, counts[axis + 1 :])]
        for axis, count in enumerate(counts)
    )
    return [at for box in boxes if all(box) for at in itertools.product(*box)]


async def _holds_values(array: StoredArray, position: Position, shape: Shape) -> bool:
    """Whether an object has anything but fill beyond `shape`. Damage shows no values."""
    metadata, nbytes = array.metadata, array.metadata.codec.nbytes

    def any_value(chunks: Ints, pieces: list[Buffer]) -> bool:
        stack = np.array(array.decode(chunks, pieces))
        for values, start in zip(stack, chunks * metadata.chunks):
            values[tuple(map(slice, (shape - start).clip(0)))] = metadata.fill
        return not all_fill(stack, metadata.fill).all()

    with contextlib.suppress(CorruptDataError):
        chunks = await array.chunks_in(position)
        chunks = chunks[(np.minimum((chunks + 1) * metadata.chunks, metadata.shape) > shape).any(1)]
        for first in range(0, len(chunks), step := max(1, DECODED_AT_ONCE // nbytes)):
            some = chunks[first : first + step]
            async with array.budget.lease(Use.KEEP, 3 * len(some) * nbytes):
                pieces = await array.read_encoded(map(tuple, some.tolist()))
                found = [piece for piece in pieces if piece is not None]
                some = some[[piece is not None for piece in pieces]]
                if len(some) and await runtime.current().work(any_value, some, found):
                    return True
    return False
