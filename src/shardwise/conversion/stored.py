"""What an array has in its store."""

from typing import NamedTuple

import numpy as np

from shardwise.aio.array import Array
from shardwise.aio.inventory import Inventory, inventory
from shardwise.conversion import grids
from shardwise.conversion.survey import LIKE_A_CHUNK, is_scratch, sort_out
from shardwise.format.chunk import DamagedChunkError, Ints, Packed
from shardwise.format.compressors import Buffer
from shardwise.format.dtypes import Array as Values
from shardwise.format.metadata import ArrayMetadata
from shardwise.traffic.tasks import each


class Contents(NamedTuple):
    array: Array
    """Opened with the key separator that its objects have."""
    inventory: Inventory
    files: list[str]
    """Those that are no chunks."""
    stale: list[str]
    """Named like chunks, but not read as any."""
    problems: list[str]


async def contents(array: Array) -> Contents:
    store, found = array._store, await inventory(array._store, array._metadata)
    metadata, others = found.metadata, [key for key in found.other_keys if not is_scratch(key)]
    stale = sorted(key for key in others if LIKE_A_CHUNK.fullmatch(key))
    files, problems = sort_out(store, sorted({*others} - {*stale}))
    problems += sort_out(store, stale)[1]
    # Beside real objects they are leftovers, unless the metadata does not say which are real.
    guessed = array.zarr_format == 2 and not array._document.get("dimension_separator")
    misnamed = [key for key in stale if metadata.position(key) is None]
    if misnamed and (guessed or not len(found.positions)):
        problems.append(
            f"{array.url}: holds chunks such as {misnamed[0]}, but its keys are like "
            f"{metadata.key((0,) * len(array.shape))}"
        )
    return Contents(Array(store, metadata.document, array._options), found, files, stale, problems)


async def chunks_in(array: Array, position: Ints) -> Ints:
    """The chunks that a shard holds within the array's bounds, by place in the grid of chunks."""
    metadata = array._metadata
    index = await array._engine.reader.index(tuple(position.tolist()))
    cells = np.flatnonzero([] if index is None else index[:, 0] >= 0)
    grid, strides = np.array([metadata.grid, metadata.strides], np.int64)
    chunks: Ints = position * grid + cells[:, None] // strides % grid
    return chunks[(chunks < grids.counts(array.shape, array.chunks)).all(axis=1)]


async def list_chunks(array: Array, objects: Ints) -> Ints:
    """In the smallest type that fits, as they are held for the whole conversion."""
    small = np.min_scalar_type(max(grids.counts(array.shape, array.chunks), default=0))
    if array.shards is None:
        return objects.astype(small)
    found = [objects[:0].astype(small)]

    async def add(position: Ints) -> None:
        found.append((await chunks_in(array, position)).astype(small))

    await each(add, objects)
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
