"""Comparing a region with its source, both as any reader would decode them."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import each
from shardwise.conversion import grids
from shardwise.conversion.contents import read_boxes, read_stored
from shardwise.conversion.halving import Halving
from shardwise.conversion.partition import Portion
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import CorruptDataError, NotFoundError
from shardwise.format.dtypes import Array
from shardwise.format.filters import flat_bytes
from shardwise.traffic.folder import StoreFolder


class MismatchError(Exception):
    """The new objects under `keys` are damaged, or differ from the source."""

    def __init__(self, cause: CorruptDataError, keys: list[str]) -> None:
        super().__init__(str(cause))
        self.keys = keys


async def compare(
    source: StoredArray,
    target: StoredArray,
    halving: Halving | None,
    portions: list[Portion],
    at_once: int,
) -> None:
    metadata, store = target.metadata, target.store
    chunks = np.concatenate([portion.chunks for portion in portions])
    objects = [*grids.grouped(chunks // np.array(metadata.grid, np.int64))]
    keys = [metadata.key(tuple(position.tolist())) for position, _ in objects]
    # On a disk, an array with no object yet has no folder either, and cannot be read.
    blank = bool(store.features.blocking) and not await _has_any(store, keys)

    @contextlib.contextmanager
    def blaming_the_target() -> Iterator[None]:
        try:
            yield
        except CorruptDataError as error:
            raise MismatchError(error, [store.folder + key for key in keys]) from error

    async def compare_portion(portion: Portion) -> None:
        boxes = grids.whole(metadata.shape).covered_by(portion.chunks, metadata.chunks)
        with blaming_the_target():
            new = [] if blank else await read_boxes(target, boxes)
        if halving or source.metadata.chunks == metadata.chunks:
            old = await read_boxes(source, boxes, halving)
        else:
            old = await read_stored(source, boxes, portion.sources)
        new = new or [np.full(box.shape, metadata.fill) for box in boxes]
        differences = await runtime.current().work(lambda: [*map(first_unequal, old, new)])
        for box, at in zip(boxes, differences):
            if at is not None:
                with blaming_the_target():
                    raise differs_at(target, map(int.__add__, box.start, at))

    with blaming_the_target():
        for key, (position, rows) in zip(keys, objects if metadata.sharding and not blank else ()):
            held = np.concatenate([chunks[rows], await target.chunks_in(tuple(position.tolist()))])
            if len(grids.distinct(held)) > len(rows):
                raise CorruptDataError(
                    f"{store.locate(key)}: holds chunks that the source does not"
                )
    await each(compare_portion, portions, lambda: at_once)


async def _has_any(store: StoreFolder, keys: list[str]) -> bool:
    for key in keys:
        with contextlib.suppress(NotFoundError):
            await store.head(key)
            return True
    return False


async def differing_files(
    source: StoreFolder, target: StoreFolder, keys: Iterable[str]
) -> list[tuple[str, str]]:
    """The key of each file that the target lacks or holds other bytes for, with a message."""
    found = []

    async def digest(store: StoreFolder, key: str) -> bytes:
        total = hashlib.sha256()
        async for piece in (await store.read(key)).stream():
            total.update(piece)
        return total.digest()

    async def compare_file(key: str) -> None:
        if not await _has_any(target, [key]) or await digest(source, key) != await digest(
            target, key
        ):
            found.append((key, f"{target.locate(key)}: differs from the source"))

    await each(compare_file, keys, lambda: 16)
    return found


def differs_at(target: StoredArray, place: Iterable[int]) -> CorruptDataError:
    """The error that names the chunk and the object which hold a wrong value."""
    metadata = target.metadata
    chunk = tuple(at // side for at, side in zip(place, metadata.chunks))
    name = target.store.locate(metadata.key(metadata.find_chunk(chunk)[0]))
    return CorruptDataError(f"{name}: chunk {chunk} differs from the source")


def first_unequal(old: Array, new: Array) -> list[int] | None:
    """The first place where they differ. Bit for bit, so that a NaN equals itself."""
    if old.dtype.hasobject:
        differs = np.ravel(old != new)
    else:
        differs = np.asarray(flat_bytes(old)) != np.asarray(flat_bytes(new))
    if not differs.any():
        return None
    return [*map(int, np.unravel_index(differs.argmax() // (differs.size // old.size), old.shape))]
