"""Where the virtual chunks of one icechunk snapshot lie, so that our own stores can read them."""

from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray
from zarr.abc.store import RangeByteRequest

from shardwise.concurrency import runtime
from shardwise.concurrency.coalescing import Coalescer
from shardwise.errors import MissingExtraError, StoreError
from shardwise.store.references.store import Span
from shardwise.store.registry import BUCKET_SCHEMES, scheme_of
from shardwise.store.zarr.reading import get

_VIRTUAL = 2  # of `icechunk.ChunkType`


class _Table(NamedTuple):
    """A batch of chunks in columns, as an array may have millions. Sorted by position."""

    positions: NDArray[np.bytes_]
    urls: NDArray[np.object_]
    offsets: NDArray[np.uint64]
    lengths: NDArray[np.uint64]


class VirtualChunks:
    """`session` may open them, but follows links and "..", so no byte that it reads is used.

    `earlier` is of the same snapshot, with older credentials.
    """

    def __init__(self, session: Any, earlier: "VirtualChunks | None") -> None:
        self._store, self._loads = session.store, Coalescer[None]()
        self.tables: dict[str, list[_Table]] = earlier.tables if earlier else {}
        """By the path of the array."""

    async def span_of(self, key: str) -> Span:
        array, _, position = f"/{key}".rpartition("/c")
        if array not in self.tables:
            await self._loads.get(array, lambda: self._load(array))
        (wanted,) = _packed(np.array([[int(it) for it in position.split("/")[1:]]]))
        for positions, urls, offsets, lengths in self.tables[array]:
            if (at := positions.searchsorted(wanted)) < len(positions) and positions[at] == wanted:
                return Span(urls[at], int(offsets[at]), int(lengths[at]))
        raise StoreError(f"icechunk lists no virtual chunk {key}")

    async def check_unchanged(self, key: str) -> None:
        """Raises if a chunk's file has changed. Only icechunk knows the ETag or date to expect."""
        await get(self._store, key, RangeByteRequest(0, 1))

    async def _load(self, array: str) -> None:
        if not hasattr(self._store, "array_chunk_iterator"):
            raise MissingExtraError("serving virtual chunks needs a newer icechunk")
        batches, work = self._store.array_chunk_iterator(array or "/"), runtime.current().work
        self.tables[array] = [await work(_table, *columns[:5]) async for columns in batches]


def _packed(positions: NDArray[Any]) -> NDArray[np.bytes_]:
    """Each row as one value that sorts. A further column gives a scalar's chunk a value too."""
    rows = np.ones((len(positions), positions.shape[1] + 1), ">u4")
    rows[:, :-1] = positions
    return rows.view(f"S{rows.shape[1] * rows.itemsize}")[:, 0]


def _table(positions: Any, kinds: Any, urls: list[str], offsets: Any, lengths: Any) -> _Table:
    # icechunk escapes a bucket's keys, which we take as they are.
    ours = {url: unquote(url) if scheme_of(url) in BUCKET_SCHEMES else url for url in {*urls}}
    order = (packed := _packed(positions)).argsort()
    order = order[kinds[order] == _VIRTUAL]
    shared = np.array([ours[url] for url in urls], object)  # one string for each file
    return _Table(packed[order], shared[order], offsets[order], lengths[order])
