"""What an array has in its store."""

import array as compact
import math
from typing import NamedTuple

import numpy as np

from shardwise.aio.array import Array
from shardwise.conversion import grids
from shardwise.errors import MetadataError, NotListableError
from shardwise.format.chunk import DamagedChunkError, Ints, Packed
from shardwise.format.compressors import Buffer
from shardwise.format.documents import METADATA_NAMES
from shardwise.format.dtypes import Array as Values
from shardwise.format.metadata import ArrayMetadata
from shardwise.traffic.tasks import each

MOST_PROBES = 20_000_000  # objects of one array to ask for, on a host that lists nothing


class Listing(NamedTuple):
    objects: Ints
    """Their positions; unless `certain`, all that there could be."""
    other_keys: list[str]
    certain: bool


async def list_objects(array: Array) -> Listing:
    metadata, numbers, count, others = array._metadata, compact.array("q"), 0, []
    grid = metadata.object_counts
    try:
        async for key, _ in array._store.list():
            position = metadata.position(key)
            if position is not None and all(map(int.__lt__, position, grid)):
                numbers.extend(position)
                count += 1
            elif key not in METADATA_NAMES and not key.endswith("/"):
                others.append(key)
    except NotListableError:
        if (count := math.prod(grid)) > MOST_PROBES:
            raise MetadataError(
                f"{array.url}: cannot be listed, and {count:,} objects are past the limit of "
                f"{MOST_PROBES:,} to ask for one by one"
            ) from None
        return Listing(np.indices(grid).reshape(len(grid), count).T, [], False)
    return Listing(np.array(numbers, np.int64).reshape(count, len(grid)), others, True)


async def chunks_in(array: Array, position: Ints) -> Ints:
    """The chunks that a shard holds within the array's bounds, by place in the grid of chunks."""
    metadata = array._metadata
    index = await array._engine.reader.index(tuple(position.tolist()))
    cells = np.flatnonzero([] if index is None else index[:, 0] >= 0)
    grid, strides = np.array([metadata.grid, metadata.strides], np.int64)
    chunks: Ints = position * grid + cells[:, None] // strides % grid
    return chunks[(chunks < grids.counts(array.shape, array.chunks)).all(axis=1)]


async def list_chunks(array: Array, listing: Listing) -> Ints:
    """In the smallest type that fits, as they are held for the whole conversion."""
    small = np.min_scalar_type(max(grids.counts(array.shape, array.chunks), default=0))
    if array.shards is None:
        return listing.objects.astype(small)
    found = [listing.objects[:0].astype(small)]

    async def add(position: Ints) -> None:
        found.append((await chunks_in(array, position)).astype(small))

    await each(add, listing.objects)
    return np.concatenate(found)


def cells_of(metadata: ArrayMetadata, chunks: Ints) -> Ints:
    grid, strides = np.array([metadata.grid, metadata.strides], np.int64)
    return chunks % grid @ strides  # type: ignore[no-any-return]


async def read_encoded(array: Array, chunks: Ints) -> tuple[Ints, list[Buffer]]:
    """Those of the chunks that are there, and their bytes."""
    found = await array._engine.reader.read_encoded([*map(tuple, chunks.tolist())])
    present = [row for row, piece in enumerate(found) if piece is not None]
    return chunks[present], [piece for piece in found if piece is not None]


def decode(array: Array, chunks: Ints, pieces: list[Buffer]) -> Values:
    """A stack of chunks. The error for a damaged one names it."""
    lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
    stops, data = lengths.cumsum(), pieces[0] if len(pieces) == 1 else b"".join(pieces)
    try:
        return array._metadata.codec.decode(Packed(data, stops - lengths, stops))
    except DamagedChunkError as error:
        position, cell = array._metadata.find_chunk(tuple(chunks[error.row].tolist()))
        raise array._engine.objects.damaged(position, error, cell) from error
