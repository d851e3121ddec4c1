"""What an array has in its store. A listed object that cannot be read never counts as absent."""

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Use
from shardwise.concurrency.tasks import each, gather
from shardwise.conversion import blocks, grids
from shardwise.conversion.downsampling import Downsampling
from shardwise.conversion.survey import (
    LIKE_A_CHUNK,
    check_attributes,
    is_leftover,
    log,
    split_copyable,
)
from shardwise.engine.inventory import Inventory, vanished
from shardwise.engine.options import Options
from shardwise.engine.rectilinear import open_stored
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import CorruptDataError, StoreError
from shardwise.format import dtypes
from shardwise.format.chain import Codec
from shardwise.format.chunk import Ints
from shardwise.format.compressors import Buffer
from shardwise.format.documents import Document, own_file
from shardwise.format.dtypes import Array
from shardwise.format.filters import CHECKSUMS
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.checks import ArrayCheck
from shardwise.nodes.claim import MARKER
from shardwise.nodes.files import naming
from shardwise.plan.selection import select
from shardwise.storage.base import Storage
from shardwise.storage.check import Check
from shardwise.storage.streams import COPY_MEMORY
from shardwise.storage.zips import is_in_zip
from shardwise.store.contract import UnreadableObjectError

# The gaps between a block's chunks are wanted by other blocks, which would fetch them again.
_EXACT_READS = Options(max_overfetch=1.1)
_UNPUBLISHED = dataclasses.replace(_EXACT_READS, is_unpublished=True)
AT_ONCE = 256 << 10  # bytes of small chunks that go through a codec in one call
SCANNED_AT_ONCE, MOST_SCANNED = 4 << 20, 4096  # bytes, and chunks
STRING_OVERHEAD = 64  # bytes
_CHECKING = (*CHECKSUMS, "gzip", "zlib", "bz2")


class Contents(NamedTuple):
    inventory: Inventory
    files: list[str]
    """Files in the array's folder that are not chunks."""
    stale: list[str]
    """Files that are named like chunks, but that a reader of the array never opens."""
    problems: list[str]


class Damage(NamedTuple):
    """What is wrong at a path. Neither it nor the groups above it get metadata."""

    path: str
    problem: str
    to_rewrite: Sequence[str] = ()
    """The keys below `path` of new objects to delete, so that resuming writes them again."""


def array_at(store: Storage, document: Document, budget: Budget) -> StoredArray:
    with naming(store.locate(own_file(document))):
        metadata = ArrayMetadata(document)
    return open_stored(store, metadata, _EXACT_READS, budget, ArrayCheck(store, document))


def new_array_at(
    store: Storage, document: Document, budget: Budget, claim: Check | None, is_empty: bool = True
) -> StoredArray:
    """Opens an array with metadata that is not stored yet. It takes writes while `claim` passes."""
    # Spelled out, since with null the writer would store the chunks that hold only the fill value.
    with naming(store.locate(own_file(document))):
        fill = dtypes.fill_to_json(ArrayMetadata(document).fill)
        metadata = ArrayMetadata(document | {"fill_value": fill})
    return StoredArray(store, metadata, _UNPUBLISHED if is_empty else _EXACT_READS, budget, claim)


def has_begun(array: StoredArray) -> bool:
    """Whether a new array can be read. On a disk, its folder comes with its first object."""
    try:
        array.store.check_still_there()
    except StoreError:
        return False
    return True


async def listing_of_new(array: StoredArray) -> Inventory:
    if has_begun(array):
        return await array.inventory()
    nothing = np.zeros((0, len(array.metadata.shape)), np.int64)
    return Inventory(array.metadata, nothing, np.zeros(0, np.int64), [], True, 0, np.zeros(0, "u8"))


async def chunks_of_new(array: StoredArray) -> Ints:
    return await array.stored_chunks((await listing_of_new(array)).positions, listed=True)


async def copy_files(source: Storage, target: Storage, keys: list[str], budget: Budget) -> None:
    async def copy_file(key: str) -> None:
        log.debug("%s: copied as it is", source.locate(key))
        await target.put_copy(source, key)

    await each(copy_file, keys, lambda: min(16, budget.limits.copied_files // COPY_MEMORY))


def keys_of(array: StoredArray, positions: Iterable[Ints]) -> list[str]:
    return [array.metadata.key(tuple(position.tolist())) for position in positions]


async def list_contents(array: StoredArray) -> Contents:
    store = array.store
    found = await array.inventory()
    metadata = found.metadata
    others = [key for key in found.other_keys if key != MARKER and not is_leftover(key)]
    await check_attributes(store, metadata.document, found.attributes_size)
    stale = sorted(key for key in others if LIKE_A_CHUNK.fullmatch(key))
    files, problems = split_copyable(store, sorted({*others} - {*stale}))
    problems += split_copyable(store, stale)[1]
    if key := _misnamed_chunk(found, [key for key in stale if metadata.position(key) is None]):
        problems.append(
            f"{store.url}: holds chunks such as {key}, but its keys are like "
            f"{metadata.key((0,) * len(metadata.shape))}"
        )
    return Contents(found, files, stale, problems)


def _misnamed_chunk(found: Inventory, keys: list[str]) -> str | None:
    """Finds a misspelled chunk key whose values would be lost, as no proper key replaces it."""
    metadata = found.metadata
    grid = metadata.object_counts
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


async def fetch(array: StoredArray, chunks: Ints, listed: bool) -> tuple[Ints, list[Buffer]]:
    """Returns those of the chunks that are there, and their bytes. A `listed` one must be."""
    found = await array.read_encoded(map(tuple, chunks.tolist()))
    present = np.array([piece is not None for piece in found], bool)
    if listed and not present.all():
        position, _ = array.metadata.find_chunk(tuple(chunks[present.argmin()].tolist()))
        raise vanished(array.store.locate(array.metadata.key(position)))
    return chunks[present], [piece for piece in found if piece is not None]


def on_regular_grid(array: ArrayMetadata, stored: Ints) -> Ints:
    """Uneven chunks are read by way of a regular grid. Returns its cells that hold any of them."""
    if not (array.edges and array.has_uneven_chunks):
        return stored
    whole = grids.whole(array.shape)
    return grids.distinct(grids.overlapping(stored, array.edges, whole, array.chunks)[1])


class ArrayView(NamedTuple):
    """An array's values, of which only some chunks are read. All else is the fill value."""

    array: StoredArray
    chunks: Ints
    """The positions of those chunks, which may include absent ones."""
    itemsize: int = 0
    """The memory that a value takes, where its type does not tell."""
    level: tuple[ArrayMetadata, Downsampling] | None = None
    """If given, the view and its `chunks` are of this level, as it follows from the array."""

    @property
    def metadata(self) -> ArrayMetadata:
        return self.level[0] if self.level else self.array.metadata

    @property
    def layout(self) -> blocks.Layout:
        is_remote = self.array.store.latency > 0
        return blocks.Layout.of(self.metadata, is_remote, self.itemsize)

    def within(self, box: grids.Box) -> "ArrayView":
        """The view of those of its chunks that reach into a box."""
        starts = self.chunks * np.array(self.metadata.chunks, np.int64)
        reaches = (starts < box.stop) & (starts + self.metadata.chunks > box.start)
        return self._replace(chunks=self.chunks[reaches.all(axis=1)])

    async def read(self, boxes: list[grids.Box], listed: bool = False) -> list[Array]:
        """Reads boxes into which all of `chunks` reach. A `listed` chunk must be there."""
        own = self.array.metadata
        outer = grids.bounding(boxes)
        stored = outer.covered_by(self.chunks, self.metadata.chunks)
        if stored == boxes or not stored:
            found = outputs = [np.empty(box.shape, own.dtype) for box in boxes]
        else:  # in one array, so that a chunk that several boxes share is read once
            values = np.empty(outer.shape, own.dtype)  # what is never touched takes no memory
            found = [values[box.slices_in(outer)] for box in boxes]
            outputs = [values[box.slices_in(outer)] for box in stored]
        if stored != boxes and sum(box.size for box in stored) < outer.size:
            await runtime.current().work(list, map(np.copyto, found, itertools.repeat(own.fill)))
        if stored and self.level:
            await _read_level(self.array, stored, outputs, self.level[1])
        elif stored:
            read = self.array.read_listed if listed else self.array.read
            await read([(select(box.slices, own.shape), it) for box, it in zip(stored, outputs)])
        return found


async def _read_level(
    array: StoredArray, boxes: list[grids.Box], outputs: list[Array], downsampling: Downsampling
) -> None:
    """Fills the outputs with these boxes of the array's next level, a piece at a time."""
    old = array.metadata
    large = [downsampling.source_of(box, old.shape) for box in boxes]
    if sum(box.size for box in large) * old.dtype.itemsize > array.budget.limits.level_piece:
        if len(boxes) > 1:
            for box, output in zip(boxes, outputs):
                await _read_level(array, [box], [output], downsampling)
            return
        spans = [
            n * (side > 1)
            for n, side in zip(grids.counts(large[0].shape, old.chunks), boxes[0].shape)
        ]
        if max(spans) > 1:
            for half in boxes[0].halves(int(np.argmax(spans))):
                await _read_level(
                    array, [half], [outputs[0][half.slices_in(boxes[0])]], downsampling
                )
            return
    found = [np.empty(box.shape, old.dtype) for box in large]
    await array.read([(select(box.slices, old.shape), it) for box, it in zip(large, found)])
    starts = [box.start for box in boxes]
    await runtime.current().work(list, map(downsampling.apply, found, outputs, starts))


def decoded(array: StoredArray, chunks: Ints, pieces: list[Buffer]) -> Iterator[tuple[Ints, Array]]:
    """Decodes a few chunks at a time, and yields their positions and their stacked values."""
    metadata = array.metadata
    step = 1 if metadata.dtype.hasobject else max(1, AT_ONCE // metadata.codec.nbytes)
    for at in range(0, len(chunks), step):
        yield chunks[at : at + step], array.decode(chunks[at : at + step], pieces[at : at + step])


def count_decodable(array: StoredArray, chunks: Ints, pieces: list[Buffer]) -> int:
    """Counts the chunks. Raises unless they all decode."""
    return sum(len(some) for some, _ in decoded(array, chunks, pieces))


async def scan(
    array: StoredArray,
    found: Inventory,
    row: int,
    function: Callable[[StoredArray, Ints, list[Buffer]], int],
) -> list[int]:
    """Calls a function with one object's encoded chunks, a few at a time, within the budget."""
    metadata = array.metadata
    results = []
    chunks = await array.stored_chunks(found.positions[row : row + 1], found.certain)
    size = metadata.codec.nbytes
    if metadata.dtype.hasobject:  # only the object's size says how long its strings are
        size = 1 + int(found.sizes[row]) // max(1, len(chunks)) if found.certain else 1 << 20
    step = max(1, min(SCANNED_AT_ONCE // size, MOST_SCANNED))

    async def visit(some: Ints) -> None:
        async with array.budget.lease(Use.KEEP, 2 * len(some) * size):
            some, pieces = await fetch(array, some, found.certain or bool(metadata.sharding))
            results.append(await runtime.current().work(function, array, some, pieces))

    await each(
        visit,
        [chunks[at : at + step] for at in range(0, len(chunks), step)],
        lambda: 2 * runtime.current().tuning.cores,
    )
    return results


async def item_size(array: StoredArray, found: Inventory) -> int:
    """Returns the memory that a value takes. Strings count as those of the largest chunk."""
    if not array.metadata.dtype.hasobject:
        return array.metadata.dtype.itemsize
    largest = 0

    async def measure(row: int) -> None:
        nonlocal largest
        with contextlib.suppress(CorruptDataError):  # it is named when it is read for its values
            sizes = await scan(array, found, row, _largest_decoded)
            largest = max([largest, *sizes])

    await each(measure, range(len(found.positions)), lambda: array.store.width)
    count = math.prod(map(min, array.metadata.chunks, array.metadata.shape))
    return STRING_OVERHEAD + 2 * largest // max(1, count)  # NumPy's copy, and Python's


def _largest_decoded(array: StoredArray, _: Ints, pieces: list[Buffer]) -> int:
    largest = 0
    for piece in pieces:
        with contextlib.suppress(Exception):  # damage is named when it is read for its values
            largest = max(largest, len(array.metadata.codec.chain.decode(piece)))
    return largest


async def holds_fill(array: StoredArray, found: Inventory) -> bool:
    """Whether any cell has the fill value, in a chunk that is stored or absent."""
    metadata = array.metadata
    whole = grids.whole(metadata.shape)

    def count_free(_: StoredArray, chunks: Ints, pieces: list[Buffer]) -> int:
        free = 0
        for some, stack in decoded(array, chunks, pieces):
            for at, is_fill in zip(some, stack == metadata.fill):
                box = whole.part(at, metadata.chunks)  # an edge chunk is padded
                free += not is_fill[box.slices_in(box)].any()
        return free

    needed = math.prod(grids.counts(metadata.shape, metadata.chunks))
    rows = range(len(found.positions))
    counts = await gather(lambda row: scan(array, found, row, count_free), rows)
    return sum(map(sum, counts)) < needed


def has_checksum(metadata: ArrayMetadata) -> bool:
    """Whether the metadata promises that a changed byte of an object is noticed."""

    def checks(codecs: list[Codec]) -> bool:
        return any(it.name in _CHECKING or it.settings.get("checksum") for it in codecs)

    shards = [codec.shard for codec in metadata.codec_chain.codecs if codec.shard]
    return checks(metadata.codec_chain.leaves()) and all(checks(it.indexes.codecs) for it in shards)


async def damaged_members(store: Storage) -> list[Damage]:
    """Names the damaged members of a zip. Each is read whole, as its checksum covers no less."""
    found = []

    async def read(key: str) -> None:
        try:
            async for _ in (await store.read(key)).stream():
                pass
        except (CorruptDataError, UnreadableObjectError) as error:
            found.append(Damage(key, str(error)))

    if is_in_zip(store):
        await each(read, [key async for key, size in store.list() if size], lambda: 8)
    return found
