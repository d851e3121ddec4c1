"""Which objects of an array are stored. A failure is never taken for absence."""

import array as compact
import contextlib
import hashlib
import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import gather
from shardwise.errors import ConflictError, NotFoundError, NotListableError, StoreError
from shardwise.format.chunk import Ints
from shardwise.format.documents import METADATA_NAMES
from shardwise.format.metadata import ArrayMetadata
from shardwise.storage.base import Storage
from shardwise.storage.folders import LOOP, folder_of
from shardwise.store.contract import is_scratch, listed_version

MOST_PROBES = 20_000_000  # objects of one array to ask for, on a host that lists nothing
Stamps = NDArray[np.uint64]
_OTHER_SEPARATOR = str.maketrans("./", "/.")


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
    attributes_size: int = 0
    """The size of the array's .zattrs, if one was listed."""
    stamps: Stamps | None = None
    """By row, a digest of the object's key and version. None unless the listing gives all."""


def stamp(key: str, version: str) -> int:
    text = f"{key}\n{version}".encode(errors="surrogateescape")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


async def inventory(
    store: Storage, metadata: ArrayMetadata, most_probes: int = MOST_PROBES
) -> Inventory:
    """Raises `NotListableError` only if there could be more than `most_probes` objects."""
    try:
        found = await _listed(store, metadata)
    except NotListableError:
        return await _unlisted(store, metadata, most_probes)
    if metadata.separator_is_assumed and found.other_keys and not len(found.positions):
        again = await _listed(store, metadata.nested())
        return again if len(again.positions) else found
    return found


async def _listed(store: Storage, metadata: ArrayMetadata) -> Inventory:
    numbers, sizes, others = compact.array("q"), compact.array("q"), list[str]()
    grid = metadata.object_counts
    first = metadata.key((0,) * len(grid))
    attributes_size, stamps = 0, compact.array("Q")
    doubtful = [first]  # which also shows whether the array's folder is still there

    def place(key: str) -> tuple[int, ...] | None:
        position = metadata.position(key)
        return position if position is None or all(map(int.__lt__, position, grid)) else None

    def first_inside(key: str) -> str:
        return key + "/0" * (first.count("/") - key.count("/"))

    async for entry in folder_of(store).walk():
        key, size = entry
        if size == LOOP:
            if place(first_inside(key)) is not None:
                raise StoreError(f"{store.locate(key)}: is a link to a folder that holds it")
        elif (position := place(key)) is not None:
            numbers.extend(position)
            sizes.append(size)
            if version := listed_version(entry):
                stamps.append(stamp(key, version))
            if not size:  # as a broken link is listed
                doubtful.append(key)
        elif key.endswith("/"):
            if place(key[:-1]) is not None:
                doubtful.append(key[:-1])
        elif key == ".zattrs":
            attributes_size = size
        elif key not in METADATA_NAMES and not is_scratch(key):
            others.append(key)
            # It may stand where a folder of objects should be.
            if place(inside := first_inside(key)) is not None:
                doubtful.append(inside)
    await runtime.current().work(store.check_absent, doubtful)
    positions = np.array(numbers, np.int64).reshape(len(sizes), len(grid))
    found = Inventory(metadata, positions, np.array(sizes, np.int64), others, True, attributes_size)
    return (
        found._replace(stamps=np.array(stamps, np.uint64)) if len(stamps) == len(sizes) else found
    )


async def _unlisted(store: Storage, metadata: ArrayMetadata, most: int) -> Inventory:
    grid = metadata.object_counts
    if (count := math.prod(grid)) > most:
        raise NotListableError(
            f"{store.url}: cannot be listed, and {count:,} objects are past the limit of "
            f"{most:,} to ask for one by one"
        )
    positions = np.indices(grid, np.int64).reshape(len(grid), count).T
    others = await _misnamed(store, metadata, positions)
    if others and metadata.separator_is_assumed:
        metadata, others = metadata.nested(), []
    return Inventory(metadata, positions, np.full(count, -1, np.int64), others, False)


async def _misnamed(store: Storage, metadata: ArrayMetadata, positions: Ints) -> list[str]:
    """Keys with the other separator, if they turn up first. Usually one request settles it."""

    async def exists(key: str) -> bool:
        with contextlib.suppress(NotFoundError):
            await store.head(key)
            return True
        return False

    start, first = 0, metadata.key((0,) * len(metadata.shape))
    if first == first.translate(_OTHER_SEPARATOR):
        return []
    while len(some := positions[start : start + min(start + 1, 256)]):
        keys = [metadata.key(tuple(row)) for row in some.tolist()]
        if any(await gather(exists, keys)):
            break
        keys = [key.translate(_OTHER_SEPARATOR) for key in keys]
        if found := [*itertools.compress(keys, await gather(exists, keys))]:
            return found
        start += len(some)
    return []


def vanished(name: str) -> ConflictError:
    return ConflictError(f"{name}: is listed, but cannot be found, or has changed since")
