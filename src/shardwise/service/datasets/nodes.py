"""The open arrays of a data set, kept for their shard indexes and checked against the store."""

import functools
import posixpath
import re
from dataclasses import dataclass

from shardwise.concurrency.budget import Budget
from shardwise.concurrency.cache import Cache
from shardwise.concurrency.coalescing import Coalescer
from shardwise.engine.options import Options
from shardwise.engine.rectilinear import open_stored
from shardwise.engine.stored_array import StoredArray
from shardwise.format.documents import Document, own_file
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.nodata import coding_of
from shardwise.nodes.checks import ArrayCheck, GoneError, OutdatedError
from shardwise.nodes.files import naming
from shardwise.nodes.finding import Found, find
from shardwise.nodes.recovery import describe, tasks_above
from shardwise.service.protocol.exchange import HTTPError
from shardwise.storage.base import Storage
from shardwise.storage.versions import NEVER, Timestamp, is_fresh, now

MOST_NODES = 128
REMEMBERED_PATHS = 4 << 20  # bytes, for those of about 9,000 arrays
MOST_FOLDERS = 12  # folders that are tried, to find the array that a key belongs to

_CHUNK_KEY_PART = re.compile(r"(?:c|[0-9]+)(?:\.[0-9]+)*")


@dataclass
class _Known:
    found: Found
    array: StoredArray | None
    """None for a group."""
    validated_at: Timestamp
    unchanged_since: Timestamp | None
    """Of its metadata file, as it was then."""


class OpenNodes:
    def __init__(self, store: Storage, options: Options, budget: Budget | None = None) -> None:
        self._store, self._options, self._budget = store, options, budget
        self._max_age = options.max_age if store.latency else 0
        self._known: dict[str, _Known] = {}
        self._was_array = Cache[bool](REMEMBERED_PATHS)
        self._loads = Coalescer[tuple[Found | None, StoredArray | None]]()

    def folder(self, path: str) -> Storage:
        return self._store.below(path)

    async def load(self, path: str) -> tuple[Found | None, StoredArray | None]:
        """The node at that path, as it was at most `max_age` ago, and its array if it is one."""
        known, began = self._known.get(path), now()
        if known and is_fresh(known.validated_at, began, NEVER, self._max_age, began.time):
            return known.found, known.array
        return await self._load(path)

    async def load_finished(self, path: str) -> tuple[Found | None, StoredArray | None]:
        """As `load`, but raises for a node that is being made or replaced."""
        if (node := await self.load(path))[0]:
            return node
        await self.check_not_unfinished(path)
        return await self.load(path)  # a replacement may just have ended

    async def _load(self, path: str) -> tuple[Found | None, StoredArray | None]:
        """Asks the store. An array whose metadata is unchanged keeps its indexes."""
        asked_at, store = now(), self.folder(path)
        table = self._known  # if `invalidate` replaces it meanwhile, this answer is not kept
        found = await find(store)
        known, array = table.pop(path, None), None
        if found is None:
            return None, None
        if found.document["node_type"] == "array":
            array = known.array if known and _same(known.found.document, found.document) else None
            with naming(store.locate(own_file(found.document))):
                array = array or self._open(store, found.document)
        self._was_array.put(path, array is not None, len(path))
        table[path] = _Known(
            found, array, asked_at, store.unchanged_since(own_file(found.document))
        )
        if len(table) > MOST_NODES:
            del table[next(iter(table))]
        return found, array

    async def check_coding(self, array: StoredArray) -> None:
        """Raises if the values that were just read may have another scale, mask or units.

        The read's own check lets attributes change, but has noted whether the file is another.
        """
        path, document = (
            array.store.folder.removeprefix(self._store.folder),
            array.metadata.document,
        )
        known = self._known.get(path := path.removesuffix("/"))
        since = array.store.unchanged_since(own_file(document))
        if not (known and known.array is array and known.unchanged_since == since):
            found, _ = await self._load(path)
            if not found or coding_of(found.document) != coding_of(document):
                raise OutdatedError

    async def check_not_unfinished(self, path: str) -> None:
        """Raises if a path with no node, or a group above it, is being made or replaced."""
        for folder, task in await tasks_above(self.folder(path), self._store.prefix, MOST_FOLDERS):
            if describe(task) and not await find(folder):
                raise GoneError

    def _open(self, store: Storage, document: Document) -> StoredArray:
        check = ArrayCheck(store, document)
        return open_stored(store, ArrayMetadata(document), self._options, self._budget, check)

    def differs(self, path: str, document: Document) -> bool:
        """Whether an array is open at that path with other metadata than this."""
        known = self._known.get(path)
        return bool(known and known.array and not _same(known.found.document, document))

    def invalidate(self) -> None:
        """Forget every node, and those that are being loaded."""
        self._known = {}

    async def _remembered(self, path: str) -> StoredArray | None:
        """Returns the array at a path, however old: each read checks that it is the same."""
        if (known := self._known.get(path)) and known.array:
            return known.array
        return (await self._loads.get(path, functools.partial(self.load, path)))[1]

    def peek_owner(self, key: str) -> tuple[StoredArray, str] | None:
        """As `owner`, for a usual key of an array that is open."""
        path, c, rest = f"/{key}".rpartition("/c/")
        known = self._known.get(path[1:]) if c else None
        if known and known.array and self._max_age:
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
        for tried, (path, rest) in enumerate(splits if afresh else known or splits):
            if tried == MOST_FOLDERS:
                raise HTTPError(400, f"no array is in the first {tried} folders that could hold it")
            array = (await self._load(path))[1] if afresh else await self._remembered(path)
            if array is not None:
                return array, rest
        # A 404 would read as the fill value, and a shard that is left as a chunk.
        if any(self._was_array.get(path) for path, _ in splits):
            raise GoneError
        if splits:
            await self.check_not_unfinished(posixpath.dirname(key))
        return None


def _same(one: Document, other: Document) -> bool:
    return repr(one) == repr(other)  # to `==`, a fill value of 0.0 is one of -0.0
