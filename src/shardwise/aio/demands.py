"""What a reader does with the chunks that it finds: decode them into arrays, or hand them over."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardwise import runtime
from shardwise.aio.cache import Cache
from shardwise.aio.objects import Located, Objects, load
from shardwise.format.chunk import TINY, DamagedChunkError, Ints
from shardwise.format.compressors import Buffer
from shardwise.format.dtypes import Array
from shardwise.format.filters import flat_bytes
from shardwise.plan.blocks import Part
from shardwise.plan.tiling import Position, Tiling
from shardwise.store.direct import Handle

BATCH_BYTES = 1 << 20  # decoded at a time: enough to hide Python, few enough to stay in cache


class Demand(ABC):
    """The chunks wanted of one tile. After a shard has changed, its entries come again."""

    tile: Position
    cells: Ints
    work: int = 0
    """Bytes of work that each entry makes."""

    @abstractmethod
    def absent(self, entries: Ints) -> None: ...

    @abstractmethod
    def present(self, found: Located, source: Handle) -> None: ...

    def recall(self, found: Located, version: str | None) -> Located:
        """Serve what is cached, and return the rest."""
        return found


class Context(NamedTuple):
    """What the parts of one read share."""

    objects: Objects
    tiling: Tiling
    cache: Cache[Array] | None
    advance: Callable[[float], None] | None
    """Takes the share of a tile that was just done."""


class Decode(Demand):
    def __init__(self, context: Context, part: Part) -> None:
        self._context, self._part = context, part
        self._metadata = context.objects.metadata
        self._codec = self._metadata.codec
        self.tile, self.cells, self.work = part.tile, part.cells, self._codec.nbytes

    def _done(self, entries: Ints) -> None:
        if self._context.advance:
            self._context.advance(len(entries) / len(self.cells))

    def absent(self, entries: Ints) -> None:
        self._part.fill(entries, self._metadata.fill)
        self._done(entries)

    def recall(self, found: Located, version: str | None) -> Located:
        if self._context.cache is None or version is None:
            return found
        missed = np.ones(len(found.entries), bool)
        for at, cell in enumerate(self.cells[found.entries].tolist()):
            if (stack := self._context.cache.get((self.tile, version, cell))) is not None:
                self._part.store(found.entries[at : at + 1], stack, np.zeros(1, np.int64))
                missed[at] = False
        self._done(found.entries[~missed])
        return found.pick(missed)

    def present(self, found: Located, source: Handle) -> None:
        step = max(1, BATCH_BYTES * (4 if self._codec.raw else 1) // self.work)
        count = len(found.entries)
        if count == 1:
            self._decode(found, source)
            return
        # Entries that want one chunk stay in one batch, which decodes it once.
        new = np.ones(count, bool)
        new[1:] = (found.starts[1:] != found.starts[:-1]) | (found.stops[1:] != found.stops[:-1])
        edges = [*np.flatnonzero(new)[::step].tolist(), count]
        batches = map(slice, edges, edges[1:])
        if self.work <= TINY and not self._codec.raw:  # threads would only fight over the GIL
            for batch in batches:
                self._decode(found.pick(batch), source, new[batch])
        else:
            runtime.current().spread(lambda b: self._decode(found.pick(b), source, new[b]), batches)

    def _decode(self, found: Located, source: Handle, new: Array | None = None) -> None:
        entries, starts, stops = found
        codec, cache, into = self._codec, self._context.cache, None
        if new is not None and not new.all():
            starts, stops, rows = starts[new], stops[new], new.cumsum() - 1
        else:
            rows = np.arange(len(entries))
            if codec.plain and cache is None and len(entries) * self.work >= 1 << 17:
                into = self._part.as_stack(entries)
        if into is not None and not (into.flags.c_contiguous and into.dtype == codec.stored):
            into = None
        try:
            if into is None:
                stack = codec.decode(load(source, starts, stops))
                self._part.store(entries, stack, rows)
            elif codec.raw and _tile_exactly(starts, stops, codec.nbytes):
                source.read_into(int(starts[0]), flat_bytes(into))
            else:
                codec.decode(load(source, starts, stops), into)
        except DamagedChunkError as error:
            number, cell = divmod(self.cells[entries[rows == error.row][:1]], self._metadata.cells)
            (position,) = self._context.tiling.positions(self.tile, number)
            raise self._context.objects.damaged(position, error, int(cell[0])) from error
        if cache is not None and source.version is not None:
            for cell, row in dict(zip(self.cells[entries].tolist(), rows.tolist())).items():
                cache.put((self.tile, source.version, cell), stack[row : row + 1].copy(), self.work)
        self._done(entries)


def _tile_exactly(starts: Ints, stops: Ints, size: int) -> bool:
    return bool((starts[1:] == stops[:-1]).all() and (stops - starts == size).all())


class Collect(Demand):
    """Chunks as they are stored, with None for an absent one."""

    def __init__(self, position: Position, cells: Ints) -> None:
        self.tile, self.cells = position, cells
        self.chunks: list[Buffer | None] = [None] * len(cells)

    def absent(self, entries: Ints) -> None:
        for entry in entries.tolist():
            self.chunks[entry] = None

    def present(self, found: Located, source: Handle) -> None:
        pieces = load(source, found.starts, found.stops).pieces()
        for entry, piece in zip(found.entries.tolist(), pieces):
            self.chunks[entry] = piece
