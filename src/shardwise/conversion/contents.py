"""What an array has in its store. A listed object that cannot be read never counts as absent."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.conversion import grids
from shardwise.conversion.halving import Halving
from shardwise.conversion.survey import LIKE_A_CHUNK, check_attributes, is_leftover, sort_out
from shardwise.engine.inventory import Inventory, vanished
from shardwise.engine.options import Options
from shardwise.engine.stored_array import StoredArray
from shardwise.format import dtypes
from shardwise.format.chunk import Ints
from shardwise.format.compressors import Buffer
from shardwise.format.documents import Document, own_file
from shardwise.format.dtypes import Array
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.checks import ArrayCheck
from shardwise.nodes.claim import MARKER
from shardwise.nodes.files import naming
from shardwise.plan.selection import select
from shardwise.source.check import Check
from shardwise.traffic.folder import StoreFolder

# The gaps between a block's chunks are wanted by other blocks, which would fetch them again.
_FRUGAL = Options(max_overfetch=1.1)
_UNPUBLISHED = dataclasses.replace(_FRUGAL, is_unpublished=True)
AT_ONCE = 256 << 10  # bytes of small chunks that go through a codec in one call


class Contents(NamedTuple):
    inventory: Inventory
    files: list[str]
    """Files in the array's folder that are not chunks."""
    stale: list[str]
    """Files that are named like chunks, but that a reader of the array never opens."""
    problems: list[str]


def array_at(store: StoreFolder, document: Document, budget: Budget) -> StoredArray:
    with naming(store.locate(own_file(document))):
        metadata = ArrayMetadata(document)
    return StoredArray(store, metadata, _FRUGAL, budget, ArrayCheck(store, document))


def new_array_at(
    store: StoreFolder, document: Document, budget: Budget, claim: Check | None
) -> StoredArray:
    """An array that has no metadata in its store, and is written for as long as `claim` passes."""
    # Spelled out, since with null the writer would store the chunks that hold only the fill value.
    with naming(store.locate(own_file(document))):
        fill = dtypes.fill_to_json(ArrayMetadata(document).fill)
        metadata = ArrayMetadata(document | {"fill_value": fill})
    return StoredArray(store, metadata, _UNPUBLISHED, budget, claim)


async def contents(array: StoredArray) -> Contents:
    store, found = array.store, await array.inventory()
    metadata = found.metadata
    others = [key for key in found.other_keys if key != MARKER and not is_leftover(key)]
    await check_attributes(store, metadata.document, found.attributes_size)
    stale = sorted(key for key in others if LIKE_A_CHUNK.fullmatch(key))
    files, problems = sort_out(store, sorted({*others} - {*stale}))
    problems += sort_out(store, stale)[1]
    if key := _misnamed_chunk(found, [key for key in stale if metadata.position(key) is None]):
        problems.append(
            f"{store.url}: holds chunks such as {key}, but its keys are like "
            f"{metadata.key((0,) * len(metadata.shape))}"
        )
    return Contents(found, files, stale, problems)


def _misnamed_chunk(found: Inventory, keys: list[str]) -> str | None:
    """A wrongly spelled chunk key whose values would be lost, as no proper key replaces it."""
    metadata, grid = found.metadata, found.metadata.object_counts
    guessed = metadata.zarr_format == 2 and not metadata.document.get("dimension_separator")
    if not keys or guessed or not (found.certain and len(found.positions)):
        return min(keys, default=None)
    stored = {*map(tuple, found.positions.tolist())}
    for key in keys:
        position = tuple(map(int, re.findall("[0-9]+", key)))
        fits = len(position) == len(grid) and all(map(int.__lt__, position, grid))
        if fits and position not in stored:
            return key
    return None


def versions_digest(folder: str, found: Inventory) -> str:
    """A digest that changes when any object does. Only a disk tells that at little cost."""
    total = 0
    for position in found.positions:
        key = found.metadata.key(tuple(position.tolist()))
        status = os.stat(f"{folder}/{key}")
        text = f"{key} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        total += int.from_bytes(hashlib.sha256(text.encode()).digest())  # in any order
    return f"{total:x}"


async def fetch(array: StoredArray, chunks: Ints, listed: bool) -> tuple[Ints, list[Buffer]]:
    """Those of the chunks that are there, and their bytes."""
    found = await array.read_encoded(map(tuple, chunks.tolist()))
    present = np.array([piece is not None for piece in found], bool)
    if listed and not present.all():
        position, _ = array.metadata.find_chunk(tuple(chunks[present.argmin()].tolist()))
        raise vanished(array.store.locate(array.metadata.key(position)))
    return chunks[present], [piece for piece in found if piece is not None]


async def read_boxes(
    array: StoredArray, boxes: list[grids.Box], halving: Halving | None = None
) -> list[Array]:
    """With `halving`, the boxes and their values are those of the next level."""
    shape, dtype = array.metadata.shape, array.metadata.dtype
    large = [box.scaled(halving.factors, shape) for box in boxes] if halving else boxes
    found = [np.empty(box.shape, dtype) for box in large]
    await array.read([(select(box.slices, shape), values) for box, values in zip(large, found)])
    if not halving:
        return found
    small = [np.empty(box.shape, dtype) for box in boxes]
    await runtime.current().work(list, map(halving.apply, found, small))
    return small


def decoded(array: StoredArray, chunks: Ints, pieces: list[Buffer]) -> Iterator[tuple[Ints, Array]]:
    """Decodes a few chunks at a time, and yields their positions and their stacked values."""
    step = max(1, AT_ONCE // array.metadata.codec.nbytes)
    for at in range(0, len(chunks), step):
        yield chunks[at : at + step], array.decode(chunks[at : at + step], pieces[at : at + step])


async def count_sound(array: StoredArray, chunks: Ints, listed: bool) -> int:
    """How many of the chunks are there. Raises unless they all decode."""
    stacks = decoded(array, *await fetch(array, chunks, listed))
    return await runtime.current().work(sum, (len(some) for some, _ in stacks))
