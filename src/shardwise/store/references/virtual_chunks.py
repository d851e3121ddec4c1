"""Where the virtual chunks of one icechunk snapshot lie, so that our own stores can read them."""

from typing import Any
from urllib.parse import unquote

from zarr.abc.store import RangeByteRequest

from shardwise.concurrency import runtime
from shardwise.concurrency.coalescing import Coalescer
from shardwise.errors import MissingExtraError
from shardwise.store.references.store import Span
from shardwise.store.registry import BUCKET_SCHEMES, scheme_of
from shardwise.store.zarr.reading import get

_VIRTUAL = 2  # of `icechunk.ChunkType`


class VirtualChunks:
    """`session` may open them, but follows links and "..", so no byte that it reads is used."""

    def __init__(self, session: Any) -> None:
        self._store, self._loads = session.store, Coalescer[None]()
        self._spans: dict[str, dict[str, Span]] = {}
        """By the path of the array, and by what follows "c" in the chunk's key."""

    async def span_of(self, key: str) -> Span:
        array, _, position = f"/{key}".rpartition("/c")
        if array not in self._spans:
            await self._loads.get(array, lambda: self._load(array))
        return self._spans[array][position]

    async def check_unchanged(self, key: str) -> None:
        """Raises if a chunk's file has changed. Only icechunk knows the ETag or date to expect."""
        await get(self._store, key, RangeByteRequest(0, 1))

    async def _load(self, array: str) -> None:
        if not hasattr(self._store, "array_chunk_iterator"):
            raise MissingExtraError("serving virtual chunks needs a newer icechunk")
        spans: dict[str, Span] = {}
        async for columns in self._store.array_chunk_iterator(array or "/"):
            spans |= await runtime.current().work(_spans_in, *columns[:5])
        self._spans[array] = spans


def _spans_in(
    positions: Any, kinds: Any, urls: list[str], offsets: Any, lengths: Any
) -> dict[str, Span]:
    # icechunk escapes a bucket's keys, which we take as they are.
    ours = {url: unquote(url) if scheme_of(url) in BUCKET_SCHEMES else url for url in {*urls}}
    rows = zip(positions.tolist(), kinds.tolist(), urls, offsets.tolist(), lengths.tolist())
    return {
        "".join(f"/{at}" for at in position): Span(ours[url], offset, length)
        for position, kind, url, offset, length in rows
        if kind == _VIRTUAL
    }
