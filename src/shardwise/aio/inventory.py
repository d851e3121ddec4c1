"""Which objects of an array are stored. A failure is never taken for absence."""

import array as compact
import contextlib
import itertools
import math
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

import numpy as np

from shardwise import runtime
from shardwise.errors import NotFoundError, NotListableError
from shardwise.format.chunk import Ints
from shardwise.format.documents import METADATA_NAMES
from shardwise.format.metadata import ArrayMetadata
from shardwise.store.contract import Entry
from shardwise.store.local import LocalStore
from shardwise.traffic.opened import OpenedStore
from shardwise.traffic.tasks import gather

MOST_PROBES = 20_000_000  # objects of one array to ask for, on a host that lists nothing
SCRATCH_SUFFIX = ".shardwise-partial"


class Inventory(NamedTuple):
    metadata: ArrayMetadata
    """With the key separator that the objects turned out to have."""
    positions: Ints
    """A row for each object within the array's shape; unless `certain`, all there could be."""
    sizes: Ints
    """In bytes, by row; -1 unless `certain`."""
    other_keys: list[str]
    """All else but the metadata. `metadata.position` tells the objects beyond the shape."""
    certain: bool
    """False on a host that cannot list."""


async def inventory(
    store: OpenedStore, metadata: ArrayMetadata, most_probes: int = MOST_PROBES
) -> Inventory:
    """Raises `NotListableError` only if there could be more than `most_probes` objects."""
    try:
        found = await _listed(store, metadata)
    except NotListableError:
        return await _unlisted(store, metadata, most_probes)
    if (nested := _nested(metadata)) and found.other_keys and not len(found.positions):
        again = await _listed(store, nested)
        return again if len(again.positions) else found
    return found


def _nested(metadata: ArrayMetadata) -> ArrayMetadata | None:
    """Old OME-Zarr put chunks in folders before `.zarray` had a field to say so."""
    declared = metadata.zarr_format == 3 or metadata.document.get("dimension_separator")
    if declared or len(metadata.shape) < 2:
        return None
    return ArrayMetadata(metadata.document | {"dimension_separator": "/"})


async def _listed(store: OpenedStore, metadata: ArrayMetadata) -> Inventory:
    numbers, sizes, others = compact.array("q"), compact.array("q"), list[str]()
    grid = metadata.object_counts
    first = metadata.key((0,) * len(grid))
    doubtful = [first]  # which also shows whether the array's folder is still there

    def place(key: str) -> tuple[int, ...] | None:
        position = metadata.position(key)
        return position if position is None or all(map(int.__lt__, position, grid)) else None

    async for key, size in _entries(store):
        if (position := place(key)) is not None:
            numbers.extend(position)
            sizes.append(size)
            if not size:  # as a broken link is listed
                doubtful.append(key)
        elif key.endswith("/"):
            if place(key[:-1]) is not None:
                doubtful.append(key[:-1])
        elif key not in METADATA_NAMES and not key.endswith(SCRATCH_SUFFIX):
            others.append(key)
            # It may stand where a folder of objects should be.
            if place(inside := key + "/0" * (first.count("/") - key.count("/"))) is not None:
                doubtful.append(inside)
    if direct := store.channel.direct:
        await runtime.current().work(direct.check_absent, store.folder, doubtful)
    positions = np.array(numbers, np.int64).reshape(len(sizes), len(grid))
    return Inventory(metadata, positions, np.array(sizes, np.int64), others, True)


async def _entries(store: OpenedStore) -> AsyncIterator[Entry]:
    """On a disk the folders too, since an empty one may stand where an object should be."""
    if not isinstance(disk := store.backend, LocalStore):
        async for entry in store.list():
            yield entry
        return

    def walk(folder: str) -> Iterator[Entry]:
        for key, size in disk.scan(folder, recursive=False):
            yield Entry(key.removeprefix(store.folder), size)
            if key.endswith("/"):
                yield from walk(key)

    entries = walk(store.prefix)
    while page := await runtime.current().work(lambda: [*itertools.islice(entries, 1000)]):
        for entry in page:
            yield entry


async def _unlisted(store: OpenedStore, metadata: ArrayMetadata, most: int) -> Inventory:
    grid = metadata.object_counts
    if (count := math.prod(grid)) > most:
        raise NotListableError(
            f"{store.url}: cannot be listed, and {count:,} objects are past the limit of "
            f"{most:,} to ask for one by one"
        )
    positions = np.indices(grid, np.int64).reshape(len(grid), count).T
    if nested := _nested(metadata):
        metadata = await _first_found(store, [metadata, nested], positions)
    return Inventory(metadata, positions, np.full(count, -1, np.int64), [], False)


async def _first_found(
    store: OpenedStore, choices: list[ArrayMetadata], positions: Ints
) -> ArrayMetadata:
    """The choice under whose keys an object turns up. Usually the first object settles it."""

    async def exists(key: str) -> bool:
        with contextlib.suppress(NotFoundError):
            await store.head(key)
            return True
        return False

    start = 0
    while len(some := positions[start : start + min(start + 1, 256)]):
        for choice in choices:
            if any(await gather(exists, [choice.key(tuple(row)) for row in some.tolist()])):
                return choice
        start += len(some)
    return choices[0]
