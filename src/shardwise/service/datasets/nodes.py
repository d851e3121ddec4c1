"""The open arrays of a data set, kept for their shard indexes and checked against the store."""

import asyncio
import re
import time
from dataclasses import dataclass

from shardwise.engine.options import Options
from shardwise.engine.stored_array import StoredArray
from shardwise.format.documents import Document, own_file
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.files import naming
from shardwise.nodes.finding import Found, find
from shardwise.service.protocol.exchange import HTTPError
from shardwise.traffic.folder import StoreFolder

MOST_NODES = 128
MOST_LOOKS = 12  # folders that are tried, to find the array that a key belongs to
TRUSTED_FOR = 2.0  # seconds

_CHUNK_KEY_PART = re.compile(r"(?:c|[0-9]+)(?:\.[0-9]+)*")


@dataclass
class _Known:
    found: Found
    array: StoredArray | None
    """None for a group."""
    asked_at: float


class OpenNodes:
    def __init__(self, store: StoreFolder, options: Options) -> None:
        self._store, self._options = store, options
        self._max_age = 0 if store.features.blocking else options.max_age
        self._trusted_for = max(TRUSTED_FOR, self._max_age)
        self._known: dict[str, _Known] = {}
        self._asking: dict[str, asyncio.Task[object]] = {}

    def folder(self, path: str) -> StoreFolder:
        store = self._store.below(path)
        store.channel = self._store.channel  # one set of counts for the whole data set
        return store

    async def load(self, path: str) -> tuple[Found | None, StoredArray | None]:
        """The node at that path, as it was at most `max_age` ago, and its array if it is one."""
        if (known := self._known.get(path)) and time.monotonic() - known.asked_at < self._max_age:
            return known.found, known.array
        return await self._load(path)

    async def _load(self, path: str) -> tuple[Found | None, StoredArray | None]:
        """Asks the store. An array whose metadata is unchanged keeps its indexes."""
        asked_at, store = time.monotonic(), self.folder(path)
        table = self._known  # if `distrust` replaces it meanwhile, this answer is not kept
        found = await find(store)
        known, array = table.pop(path, None), None
        if found is None:
            return None, None
        if found.document["node_type"] == "array":
            array = known.array if known and _same(known.found.document, found.document) else None
            with naming(store.locate(own_file(found.document))):
                array = array or StoredArray(store, ArrayMetadata(found.document), self._options)
        table[path] = _Known(found, array, asked_at)
        if len(table) > MOST_NODES:
            del table[next(iter(table))]
        return found, array

    def differs(self, path: str, document: Document) -> bool:
        """Whether an array is open at that path with other metadata than this."""
        known = self._known.get(path)
        return bool(known and known.array and not _same(known.found.document, document))

    def distrust(self) -> None:
        """Forget every node, and those that are being loaded."""
        self._known = {}

    async def _recent(self, path: str) -> StoredArray | None:
        """Requests share one look at the metadata, which is renewed before they have to wait."""
        known = self._known.get(path)
        if self._store.features.blocking and (known is None or known.array is not None):
            return (await self._load(path))[1]
        age = time.monotonic() - known.asked_at if known else self._trusted_for
        if age > self._trusted_for / 2 and path not in self._asking:
            self._asking[path] = asyncio.create_task(self._load(path))
            self._asking[path].add_done_callback(lambda task: self._asked(path, task))
        if age >= self._trusted_for:
            await asyncio.shield(self._asking[path])
            known = self._known.get(path)
        return known.array if known else None

    def _asked(self, path: str, task: "asyncio.Task[object]") -> None:
        del self._asking[path]
        if not task.cancelled() and task.exception():
            self._known.pop(path, None)

    def owner_at_hand(self, key: str) -> tuple[StoredArray, str] | None:
        """As `owner`, for a usual key of an array that is not yet due for another look."""
        path, c, rest = f"/{key}".rpartition("/c/")
        known = self._known.get(path[1:]) if c else None
        if known and known.array and time.monotonic() - known.asked_at < self._max_age / 2:
            return known.array, f"c/{rest}"
        return None

    async def owner(self, key: str, afresh: bool) -> tuple[StoredArray, str] | None:
        """The array that a key may be a chunk of, and the rest of the key."""
        parts = key.split("/")
        first = len(parts)
        while first and _CHUNK_KEY_PART.fullmatch(parts[first - 1]):
            first -= 1
        splits = [("/".join(parts[:at]), "/".join(parts[at:])) for at in range(first, len(parts))]
        splits.sort(key=lambda split: not split[1].startswith("c"))  # the usual keys first
        known = [split for split in splits if (k := self._known.get(split[0])) and k.array]
        for looks, (path, rest) in enumerate(splits if afresh else known or splits):
            if looks == MOST_LOOKS:
                raise HTTPError(400, f"no array is in the first {looks} folders that could hold it")
            array = (await self._load(path))[1] if afresh else await self._recent(path)
            if array is not None:
                return array, rest
        return None


def _same(one: Document, other: Document) -> bool:
    return repr(one) == repr(other)  # to `==`, a fill value of 0.0 is one of -0.0
