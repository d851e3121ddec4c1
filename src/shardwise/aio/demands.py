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

BATCH_BYTES = 1 << 20  # decoded in one go, by one thread
# Chunks are decoded and moved as a stack, unless they are this large or this few.
SINGLY, FEW = 256 << 10, 6
LARGE = 32 << 10  # from here on, it pays to keep a chunk from being copied whole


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

    def reduce(self, found: Located, version: str | None) -> Located:
        """The bytes that really have to be fetched."""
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
        self._trimmed = False

    def _done(self, entries: Ints) -> None:
        if self._context.advance:
            self._context.advance(len(entries) / len(self.cells))

    def absent(self, entries: Ints) -> None:
        self._part.fill(entries, self._metadata.fill)
        self._done(entries)

    def reduce(self, found: Located, version: str | None) -> Located:
        if self._context.cache is None:
            return self._trim(found) if self._codec.raw and self.work >= LARGE else found
        if version is None:
            return found
        missed = np.ones(len(found.entries), bool)
        for at, cell in enumerate(self.cells[found.entries].tolist()):
            if (chunk := self._context.cache.get((self.tile, version, cell))) is not None:
                self._part.store_one(int(found.entries[at]), chunk)
                missed[at] = False
        self._done(found.entries[~missed])
        return found.pick(missed)

    def _trim(self, found: Located) -> Located:
        """Of an uncompressed chunk, only the selected stretch of its first axis is needed."""
        self._trimmed = bool(self._codec.shape and (found.stops - found.starts == self.work).all())
        if not self._trimmed:  # a wrong length is for the decoder to report
            return found
        length = self._codec.shape[0]
        first, last = (self._part.extents(length)[found.entries] * (self.work // length)).T
        trimmed = Located(found.entries, found.starts + first, found.starts + last)
        return trimmed.pick(trimmed.starts.argsort(kind="stable"))

    def present(self, found: Located, source: Handle) -> None:
        step = max(1, BATCH_BYTES * (4 if self._codec.raw else 1) // self.work)
        count = len(found.entries)
        if count <= step:
            self._decode(found, source)
            return
        # Entries that want one chunk stay in one batch, which decodes it once.
        edges = [*dict.fromkeys(found.starts.searchsorted(found.starts[::step]).tolist()), count]
        batches = map(found.pick, map(slice, edges, edges[1:]))
        if self.work <= TINY and not self._codec.raw:  # threads would only fight over the GIL
            for batch in batches:
                self._decode(batch, source)
        else:
            runtime.current().spread(lambda batch: self._decode(batch, source), batches)

    def _decode(self, found: Located, source: Handle) -> None:
        count, codec, into = len(found.entries), self._codec, None
        if codec.decodes_in_place and count * self.work > 2 * LARGE and not self._context.cache:
            into = self._part.as_stack(found.entries)
        if into is not None and into.flags.c_contiguous and into.dtype == codec.stored:
            if codec.raw and _tile_exactly(found.starts, found.stops, codec.nbytes):
                source.read_into(int(found.starts[0]), flat_bytes(into))
            else:
                self._decode_stack(found, source, into)
        elif count <= FEW or self.work >= SINGLY or self._trimmed or self._context.cache:
            self._decode_each(found, source)
        else:
            new = np.ones(count, bool)
            new[1:] = (found.starts[1:] != found.starts[:-1]) | (
                found.stops[1:] != found.stops[:-1]
            )
            stack = self._decode_stack(found.pick(new), source)
            self._part.store(found.entries, stack, new.cumsum() - 1)
        self._done(found.entries)

    def _decode_stack(self, found: Located, source: Handle, into: Array | None = None) -> Array:
        try:
            return self._codec.decode(load(source, found.starts, found.stops), into)
        except DamagedChunkError as error:
            raise self._damaged(found.entries[error.row], error) from error

    def _decode_each(self, found: Located, source: Handle) -> None:
        """Each chunk is copied out while the processor still has it at hand."""
        cache, last = self._context.cache, None
        decode = self._codec.view_rows if self._trimmed else self._codec.decode_one
        for entry, *bounds in zip(*(column.tolist() for column in found)):
            if bounds != last:
                try:
                    chunk, last = decode(source.read(*bounds)), bounds
                except DamagedChunkError as error:
                    raise self._damaged(entry, error) from error
                if cache and source.version is not None:
                    name = self.tile, source.version, int(self.cells[entry])
                    cache.put(name, chunk.copy(), self.work)
            self._part.store_one(entry, chunk, self._trimmed)

    def _damaged(self, entry: int, error: DamagedChunkError) -> Exception:
        number, cell = divmod(int(self.cells[entry]), self._metadata.cells)
        (position,) = self._context.tiling.positions(self.tile, np.array([number]))
        return self._context.objects.damaged(position, error, cell)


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
