"""A remote source that keeps what it fetches in a folder, and looks there first.

For each array there is a folder. In it, each object has a file with its index, and each version
of an object a folder of *pieces*: files named for the range of its bytes that they hold.
"""

import functools
import hashlib
import json
import re
import threading

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Use
from shardwise.errors import CorruptDataError, InvalidArgumentError
from shardwise.format.chunk import Ints
from shardwise.plan.ranges import merge
from shardwise.plan.tiling import Position
from shardwise.source.cache_folder import CacheFolder
from shardwise.source.changes import now
from shardwise.source.check import Check
from shardwise.source.demand import NO_ENTRIES, Demand, Located, deliver
from shardwise.source.objects import Moment, Objects, ShardIndex
from shardwise.source.options import SourceOptions
from shardwise.source.remote import RemoteSource
from shardwise.store.blocking import BufferHandle

FORMAT = 1  # part of every name, so files of another format are never found, and age out
PIECE = 256 << 10  # bytes; one chunk is had by reading and checking its whole piece
LONGEST_HEADER = 8192
_PIECE_NAME = re.compile(r"([0-9]{1,18})-([0-9]{1,18})")


def _digest(*parts: object) -> str:
    return hashlib.blake2s(repr((FORMAT, *parts)).encode(), digest_size=16).hexdigest()


def cache_folder_of(options: SourceOptions) -> CacheFolder:
    settings = str(options.cache_dir), options.cache_dir_bytes
    make = functools.partial(CacheFolder, *settings)
    return runtime.current().shared((CacheFolder, settings), make)


class DiskCachedSource(RemoteSource):
    def __init__(
        self, objects: Objects, budget: Budget, options: SourceOptions, check: Check | None
    ) -> None:
        super().__init__(objects, budget, options, check)
        if (address := objects.store.features.address) is None:
            raise InvalidArgumentError(
                "cache_dir needs a name for the store that holds in every process: open it by its "
                "URL or, if you wrote its class, give that a url of its own"
            )
        self._files = cache_folder_of(options)
        self._array, self._keeps_all_indexes = _digest(address, objects.store.prefix), True
        self._longest_index = LONGEST_HEADER + 16 * self._metadata.cells

    def distrust(self) -> None:
        super().distrust()
        self._files.mark(self._array, now().time)

    def _index_name(self, position: Position) -> str:
        return f"{self._array}/{_digest(self.objects.layout, self._metadata.shape, position)}"

    def _pieces_folder(self, position: Position, label: str) -> str:
        return f"{self._array}/{_digest(self.objects.layout, position, label)}"

    async def _recall_index(self, position: Position) -> ShardIndex | None:
        if index := self.known.get(position):
            return index
        index = await runtime.current().work(self._load_index, position)
        if index is None or not self.known.is_usable(index):
            return None
        self.known.put(position, index)
        return index

    def _load_index(self, position: Position) -> ShardIndex | None:
        with self._budget.lease(Use.OPEN, 2 * self._longest_index):
            if (data := self._files.read(self._index_name(position), self._longest_index)) is None:
                return None
            header, _, rows = bytes(data).partition(b"\n")
        size, version, then, label = json.loads(header)
        asked = Moment(0 if then > self._files.marked(self._array) else -1, then)
        return ShardIndex(np.frombuffer(rows, "<i8").reshape(-1, 2), size, version, asked, label)

    async def _keep_index(self, position: Position, index: ShardIndex) -> None:
        await super()._keep_index(position, index)
        if self.known.is_usable(index):
            await runtime.current().work(self._store_index, position, index)

    def _store_index(self, position: Position, index: ShardIndex) -> None:
        header = json.dumps([index.size, index.version, index.asked.time, index.label])
        data = b"\n".join([header.encode(), index.rows.astype("<i8", copy=False).tobytes()])
        self._files.write(self._index_name(position), data)

    async def _recall_chunks(self, demand: Demand, label: str, found: Located) -> Located:
        stop = threading.Event()
        return await runtime.current().work(
            self._load_chunks, demand, label, found, stop, on_cancel=stop.set
        )

    def _load_chunks(
        self, demand: Demand, label: str, found: Located, stop: threading.Event
    ) -> Located:
        folder = self._pieces_folder(demand.tile, label)
        names = filter(None, map(_PIECE_NAME.fullmatch, self._files.names(folder)))
        if not (pieces := sorted((int(name[1]), int(name[2])) for name in names)):
            return found
        owners = _holding(np.array(pieces), found)
        missed, saved = owners < 0, list[int]()

        def load(owner: int) -> None:
            (start, end), mine = pieces[owner], np.flatnonzero(owners == owner)
            if stop.is_set():
                raise InterruptedError
            with self._budget.lease(Use.OPEN, end - start):
                data = self._files.read(f"{folder}/{start}-{end}", end - start)
                if data is None or len(data) != end - start:
                    missed[mine] = True
                    return
                try:
                    some = found.pick(mine)
                    deliver(demand, some, NO_ENTRIES, BufferHandle(data, start=start))
                    saved.append(some.size)
                except CorruptDataError:  # ask the store: the shard may have been repaired since
                    missed[mine] = True

        runtime.current().spread(load, np.unique(owners[~missed]).tolist())
        self._channel.counts.bytes_from_disk += sum(saved)
        return found.pick(missed)

    async def _keep_all_chunks(
        self, position: Position, index: ShardIndex, held: BufferHandle
    ) -> None:
        if index.label:
            starts, lengths = index.rows[index.rows[:, 0].argsort()].T
            inside = (starts >= held.start) & (lengths > 0) & (lengths <= held.size - starts)
            starts, stops = starts[inside], (starts + lengths)[inside]
            await self._keep_chunks(position, index.label, starts, stops, held)

    async def _keep_chunks(
        self, position: Position, label: str, starts: Ints, stops: Ints, held: BufferHandle
    ) -> None:
        def store() -> None:
            folder = self._pieces_folder(position, label)
            for start, stop, _ in merge(starts, stops, PIECE, PIECE):
                self._files.write(f"{folder}/{start}-{stop}", held.read(start, stop))

        await runtime.current().work(store)


def _holding(pieces: Ints, found: Located) -> Ints:
    """For each range, the number of a piece that holds all of it, or -1. Pieces may overlap."""
    reach = np.maximum.accumulate(pieces[:, 1])
    first_to_reach = reach.searchsorted(found.stops).clip(max=len(pieces) - 1)
    starts, stops = pieces[first_to_reach].T
    return np.where((starts <= found.starts) & (stops >= found.stops), first_to_reach, -1)
