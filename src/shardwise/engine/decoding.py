"""What a read does with the chunks that it finds: decode them into arrays, or hand them over."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Use
from shardwise.concurrency.pool import CORES
from shardwise.concurrency.runtime import on_a_loop
from shardwise.engine.inventory import vanished
from shardwise.format.chunk import TINY, DamagedChunkError, Ints
from shardwise.format.compressors import Buffer
from shardwise.format.dtypes import Array
from shardwise.format.filters import flat_bytes
from shardwise.plan.blocks import Part
from shardwise.plan.tiling import Position, Tiling
from shardwise.source.demand import INLINE_WORK, Demand, Located, load
from shardwise.source.objects import Objects
from shardwise.store.blocking import BufferHandle, Handle

DECODED_AT_ONCE = 1 << 20  # decoded in one go, by one thread
# Chunks are decoded and moved as a stack, unless they are this large or this few.
SINGLY, FEW = 256 << 10, 6
LARGE = 32 << 10  # from here on, it pays to keep a chunk from being copied whole


class Context(NamedTuple):
    """What the parts of one read share."""

    objects: Objects
    tiling: Tiling
    budget: Budget
    advance: Callable[[float], None] | None = None
    """Takes the share of a tile that was just done."""
    missing: set[Position] | None = None
    """Takes the objects that do not exist."""


class Decode(Demand):
    def __init__(self, context: Context, part: Part) -> None:
        self._context, self._part = context, part
        self._metadata = context.objects.metadata
        self._codec = self._metadata.codec
        self.tile, self.cells, self.work = part.tile, part.cells, self._codec.nbytes
        self.tiling, self._trimmed = context.tiling, False
        self._singly = LARGE if part.singles else SINGLY  # a stack saves those no copying
        if self._metadata.dtype.hasobject:  # of any length
            self._singly = 0

    def _done(self, entries: Ints) -> None:
        if self._context.advance:
            self._context.advance(len(entries) / len(self.cells))

    def absent(self, entries: Ints) -> None:
        self._part.fill(entries, self._metadata.fill)
        self._done(entries)

    def lacks(self, positions: Iterable[Position]) -> None:
        if self._context.missing is not None:
            self._context.missing.update(positions)

    def reduce(self, found: Located, label: str | None) -> Located:
        worth_trimming = self._codec.raw and self.work >= LARGE and len(found.entries)
        return self._trim(found) if worth_trimming else found

    def _trim(self, found: Located) -> Located:
        """Of an uncompressed chunk, only the selected stretch of its first axis is needed."""
        self._trimmed = bool(self._codec.shape and (found.stops - found.starts == self.work).all())
        if not self._trimmed:  # a wrong length is for the decoder to report
            return found
        length = self._codec.shape[0]
        first, last = (self._part.extents(length)[found.entries] * (self.work // length)).T
        trimmed = Located(found.entries, found.starts + first, found.starts + last)
        return trimmed.pick(trimmed.starts.argsort(kind="stable"))

    def present(self, found: Located, held: Handle) -> None:
        count, decode = len(found.entries), self._decode_leased
        if count * self.work <= INLINE_WORK and isinstance(held, BufferHandle) and on_a_loop():
            return self._decode(found, held)  # a loop must never wait for memory
        # A small read is shared out too, as far as that is worth waking a worker.
        size = min(max(-(-count // CORES) * self.work, INLINE_WORK), DECODED_AT_ONCE)
        if count <= (step := max(1, size * (4 if self._codec.raw else 1) // self.work)):
            return decode(found, held)
        # Entries that want one chunk stay in one batch, which decodes it once.
        edges = [*dict.fromkeys(found.starts.searchsorted(found.starts[::step]).tolist()), count]
        batches = map(found.pick, map(slice, edges, edges[1:]))
        most = self._context.budget.capacity // (2 * step * self.work)
        if self.work <= TINY and not self._codec.raw:  # threads would only fight over the GIL
            most = 1
        runtime.current().spread(lambda batch: decode(batch, held), batches, most)

    def _decode_leased(self, found: Located, held: Handle) -> None:
        at_once = 1 if self.work >= self._singly else len(found.entries)
        with self._context.budget.lease(
            Use.DECODE, 2 * at_once * self._context.objects.chunk_bytes
        ):
            self._decode(found, held)

    def _decode(self, found: Located, held: Handle) -> None:
        count, codec, into = len(found.entries), self._codec, None
        keep = self._keeper(held.settled) if self.keeps else None
        if codec.decodes_in_place and count * self.work > 2 * LARGE and not keep:
            into = self._part.as_stack(found.entries)
        if into is not None and into.flags.c_contiguous and into.dtype == codec.stored:
            if codec.raw and _tile_exactly(found.starts, found.stops, codec.nbytes):
                held.read_into(int(found.starts[0]), flat_bytes(into))
            else:
                self._decode_stack(found, held, into)
        elif count <= FEW or self._trimmed or self.work >= self._singly:
            for entry, chunk in self._each_decoded(found, held):
                self._context.objects.note_decoded(chunk)
                self._part.store_one(entry, chunk, self._trimmed)
                if keep:
                    keep(entry, chunk)
        else:
            new = np.ones(count, bool)
            new[1:] = (found.starts[1:] != found.starts[:-1]) | (
                found.stops[1:] != found.stops[:-1]
            )
            stack = self._decode_stack(found.pick(new), held)
            self._part.store(found.entries, stack, new.cumsum() - 1)
            if keep:
                for row, entry in enumerate(found.entries[new].tolist()):
                    keep(entry, stack[row, ...])
        self._done(found.entries)

    def _keeper(self, settled: bool) -> Callable[[int, Array], None] | None:
        """What takes each entry's decoded chunk to a cache."""
        return None

    def _decode_stack(self, found: Located, held: Handle, into: Array | None = None) -> Array:
        try:
            return self._codec.decode(load(held, found.starts, found.stops), into)
        except DamagedChunkError as error:
            raise self._damaged(found.entries[error.row], error) from error

    def _each_decoded(self, found: Located, held: Handle) -> Iterator[tuple[int, Array]]:
        """One by one, so that each chunk is copied out while it is still in the CPU's cache."""
        decode, last = self._codec.view_rows if self._trimmed else self._codec.decode_one, None
        columns = found.entries.tolist(), found.starts.tolist(), found.stops.tolist()
        for entry, start, stop in zip(*columns):
            if (start, stop) != last:
                try:
                    chunk, last = decode(held.read(start, stop)), (start, stop)
                except DamagedChunkError as error:
                    raise self._damaged(entry, error) from error
            yield entry, chunk

    def _damaged(self, entry: int, error: DamagedChunkError) -> Exception:
        number, cell = divmod(int(self.cells[entry]), self._metadata.cells)
        (position,) = self.tiling.positions(self.tile, np.array([number]))
        return self._context.objects.damaged(position, error, cell)


def _tile_exactly(starts: Ints, stops: Ints, size: int) -> bool:
    return bool((starts[1:] == stops[:-1]).all() and (stops - starts == size).all())


class DecodeListed(Decode):
    """Reads chunks that were seen in the store, so an absent one is an error and not fill."""

    def absent(self, entries: Ints) -> None:
        number = self.cells[entries[:1]] // self._metadata.cells
        raise vanished(self._context.objects.name(self.tiling.positions(self.tile, number)[0]))


class Collect(Demand):
    """Chunks as they are stored, with None for an absent one."""

    def __init__(self, tiling: Tiling, position: Position, cells: Ints) -> None:
        self.tiling, self.tile, self.cells = tiling, position, cells
        self.chunks: list[Buffer | None] = [None] * len(cells)

    def absent(self, entries: Ints) -> None:
        for entry in entries.tolist():
            self.chunks[entry] = None

    def present(self, found: Located, held: Handle) -> None:
        pieces = load(held, found.starts, found.stops).pieces()
        for entry, piece in zip(found.entries.tolist(), pieces):
            self.chunks[entry] = piece
