"""Comparing a tile with its source, both as any reader would decode them."""

import contextlib
import hashlib
from collections.abc import Iterator

import numpy as np

from shardwise import runtime
from shardwise.aio.array import Array
from shardwise.aio.node import Options
from shardwise.conversion import grids, stored
from shardwise.conversion.tiles import Block, Tiler
from shardwise.errors import CorruptDataError, NotFoundError
from shardwise.format.dtypes import Array as Values
from shardwise.format.filters import flat_bytes
from shardwise.traffic.opened import OpenedStore
from shardwise.traffic.tasks import each


class MismatchError(Exception):
    """The new objects under `keys` are not to be trusted. Damage in the source alone is none."""

    def __init__(self, cause: CorruptDataError, keys: list[str]) -> None:
        super().__init__(str(cause))
        self.keys = keys


async def compare(source: Array, target: Array, tiler: Tiler, blocks: list[Block]) -> None:
    target = Array(target._store, target._document, Options(max_memory=tiler.memory))
    metadata, store, box = target._metadata, target._store, grids.whole(target.shape)
    chunks = np.concatenate([block.chunks for block in blocks])
    objects = [*grids.grouped(chunks // np.array(metadata.grid, np.int64))]
    keys = [metadata.key(tuple(position.tolist())) for position, _ in objects]
    # On a disk, an array with no object yet has no folder either, and cannot be read.
    blank = bool(store.channel.direct) and not await _has_any(store, keys)

    @contextlib.contextmanager
    def blaming_the_target() -> Iterator[None]:
        try:
            yield
        except CorruptDataError as error:
            raise MismatchError(error, [store.folder + key for key in keys]) from error

    async def compare_block(block: Block) -> None:
        boxes = [box.part(chunk, target.chunks).slices for chunk in block.chunks]
        with blaming_the_target():
            new = [] if blank else await target.read_many(boxes)
        old = await source.read_many(boxes)
        new = new or [np.broadcast_to(metadata.fill, np.shape(values)) for values in old]
        same = await runtime.current().work(lambda: [*map(_identical, old, new)])
        with blaming_the_target():
            if not all(same):
                chunk = tuple(block.chunks[same.index(False)].tolist())
                name = store.locate(metadata.key(metadata.find_chunk(chunk)[0]))
                raise CorruptDataError(f"{name}: chunk {chunk} differs from the source")

    with blaming_the_target():
        for key, (position, rows) in zip(keys, objects if metadata.sharding and not blank else ()):
            held = np.concatenate([chunks[rows], await stored.chunks_in(target, position)])
            if len(grids.distinct(held)) > len(rows):
                raise CorruptDataError(
                    f"{store.locate(key)}: holds chunks that the source does not"
                )
    await each(compare_block, blocks, lambda: tiler.ahead)


async def _has_any(store: OpenedStore, keys: list[str]) -> bool:
    for key in keys:
        with contextlib.suppress(NotFoundError):
            await store.head(key)
            return True
    return False


async def same_file(source: OpenedStore, target: OpenedStore, key: str) -> bool:
    async def digest(store: OpenedStore) -> bytes:
        found = hashlib.sha256()
        async for piece in (await store.read(key)).stream():
            found.update(piece)
        return found.digest()

    return await _has_any(target, [key]) and await digest(source) == await digest(target)


def _identical(old: Values, new: Values) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    old, new = np.asarray(old), np.asarray(new)
    if old.dtype.hasobject:
        return bool(np.array_equal(old, new))
    return bool(np.array_equal(flat_bytes(old), flat_bytes(new)))
