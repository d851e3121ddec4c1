"""What a read does with the chunks that it finds: decode them into arrays, or hand them over."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Use
from shardwise.concurrency.runtime import on_a_loop
from shardwise.engine.chunk_request import ChunkRequest, load
from shardwise.engine.inventory import vanished
from shardwise.engine.layout import ShardLayout
from shardwise.format.chunk import TINY, DamagedChunkError, Ints
from shardwise.format.compressors import Buffer
from shardwise.format.dtypes import Array
from shardwise.format.filters import flat_bytes
from shardwise.plan.blocks import Part
from shardwise.plan.ranges import Located
from shardwise.plan.tiling import Position, Tiling
from shardwise.store.blocking import BufferReader, ObjectReader

DECODED_AT_ONCE = 1 << 20  # decoded in one go, by one thread
# Chunks are decoded and moved as a stack, unless they are this large or this few.
SINGLY, FEW = 256 << 10, 6
LARGE = 32 << 10  # from here on, it pays to keep a chunk from being copied whole

Chunk = tuple[tuple[int, int], list[int]]
"""A chunk's range of bytes, and the entries that want it."""


class Context(NamedTuple):
    """What the parts of one read share."""

    layout: ShardLayout
    tiling: Tiling
    budget: Budget
    advance: Callable[[float], None] | None = None
    """Takes the share of a tile that was just done."""
    missing: set[Position] | None = None
    """Takes the objects that do not exist."""
    needs_all: bool = False
    """Whether an absent chunk is an error."""


class Decode(ChunkRequest):
    _absent_entry: int | None = None
    _absent_objects: tuple[Position, ...] = ()

    def __init__(self, context: Context, part: Part) -> None:
        self._context, self._part = context, part
        self._metadata = context.layout.metadata
        self._codec = self._metadata.codec
        self.tile, self.cells, self.work = part.tile, part.cells, self._codec.nbytes
        self.tiling, self._trimmed = context.tiling, False
        self._singly = LARGE if part.singles else SINGLY  # a stack saves those no copying
        if self._metadata.dtype.hasobject:  # of any length
            self._singly = 0

    def _done(self, entries: Ints) -> None:
        if self._context.advance:
            self._context.advance(len(entries) / len(self.cells))

    def on_missing_chunks(self, entries: Ints) -> None:
        self._part.fill(entries, self._metadata.fill)
        if self._context.needs_all:
            self._absent_entry = int(entries.min())
        self._done(entries)

    def on_missing_objects(self, positions: Iterable[Position]) -> None:
        if self._context.missing is not None:
            self._absent_objects += tuple(positions)

    def start_again(self) -> None:
        self._absent_entry, self._absent_objects = None, ()

    def finish(self) -> None:
        if self._context.missing is not None:
            self._context.missing.update(self._absent_objects)
        if self._absent_entry is not None:
            raise self._context.layout.absent(*self._place_of(self._absent_entry))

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

    def on_chunks(self, found: Located, data: ObjectReader) -> None:
        count, decode, tuning = len(found.entries), self._decode_leased, runtime.current().tuning
        if (
            count * self.work <= tuning.inline_work
            and isinstance(data, BufferReader)
            and on_a_loop()
        ):
            return self._decode(found, data)  # a loop must never wait for memory
        # A small read is shared out too, as far as that is worth waking a worker.
        weight = self.work if self._codec.raw else self._codec.weight
        size = min(max(-(-count // tuning.cores) * weight, tuning.inline_work), DECODED_AT_ONCE)
        if count <= (step := max(1, size * (4 if self._codec.raw else 1) // weight)):
            return decode(found, data)
        if step > 1 and self._part.singles and self.work >= self._singly:
            return self._decode_singly(found, data, -(-count // step))
        # Entries that want one chunk stay in one batch, which decodes it once.
        edges = [*dict.fromkeys(found.starts.searchsorted(found.starts[::step]).tolist()), count]
        batches = map(found.pick, map(slice, edges, edges[1:]))
        most = self._context.budget.capacity // (2 * step * weight)
        if self.work <= TINY and not self._codec.decodes_in_place:  # which takes one call
            most = 1  # threads would only fight over the GIL
        runtime.current().spread(lambda batch: decode(batch, data), batches, most)

    def _decode_leased(self, found: Located, data: ObjectReader) -> None:
        at_once = 1 if self.work >= self._singly else len(found.entries)
        with self._context.budget.lease(Use.DECODE, 2 * at_once * self._context.layout.chunk_bytes):
            self._decode(found, data)

    def _decode(self, found: Located, data: ObjectReader) -> None:
        count, codec, into = len(found.entries), self._codec, None
        keep = self._keeper(data.settled) if self.keeps else None
        if codec.decodes_in_place and count * self.work > 2 * LARGE and not keep:
            into = self._part.as_stack(found.entries)
        if into is not None and into.flags.c_contiguous and into.dtype == codec.stored:
            if codec.raw and _tile_exactly(found.starts, found.stops, codec.nbytes):
                data.read_into(int(found.starts[0]), flat_bytes(into))
            else:
                self._decode_stack(found, data, into)
        elif count <= FEW or self._trimmed or self.work >= self._singly:
            self._decode_each(by_chunk(found), data)
        else:
            new = np.ones(count, bool)
            new[1:] = (found.starts[1:] != found.starts[:-1]) | (
                found.stops[1:] != found.stops[:-1]
            )
            stack = self._decode_stack(found.pick(new), data)
            self._part.store(found.entries, stack, new.cumsum() - 1)
            if keep:
                for row, entry in enumerate(found.entries[new].tolist()):
                    keep(entry, stack[row, ...])
        self._done(found.entries)

    def _keeper(self, settled: bool) -> Callable[[int, Array], None] | None:
        """What takes each entry's decoded chunk to a cache."""
        return None

    def _decode_stack(self, found: Located, data: ObjectReader, into: Array | None = None) -> Array:
        try:
            return self._codec.decode(load(data, found.starts, found.stops), into)
        except DamagedChunkError as error:
            raise self._damaged(found.entries[error.row], error) from error

    def _decode_each(self, chunks: Iterable[Chunk], data: ObjectReader) -> None:
        """One by one, so that each chunk is copied out while it is still in the CPU's cache."""
        keep = self._keeper(data.settled) if self.keeps else None
        for entry, chunk in self._each_decoded(chunks, data):
            self._part.store_one(entry, chunk, self._trimmed)
            if keep:
                keep(entry, chunk)

    def _each_decoded(
        self, chunks: Iterable[Chunk], data: ObjectReader
    ) -> Iterator[tuple[int, Array]]:
        decode = self._codec.view_rows if self._trimmed else self._codec.decode_one
        for (start, stop), entries in chunks:
            try:
                chunk = decode(data.read(start, stop))
            except DamagedChunkError as error:
                raise self._damaged(entries[0], error) from error
            self._context.layout.note_decoded(chunk)
            for entry in entries:
                yield entry, chunk

    def _decode_singly(self, found: Located, data: ObjectReader, threads: int) -> None:
        """Each thread takes the next chunk when it is free, so one that starts late does less."""
        chunks, budget = iter(by_chunk(found)), self._context.budget
        size = 2 * self._context.layout.chunk_bytes

        def take_some(_: int) -> None:
            try:
                with budget.lease(Use.DECODE, size):
                    self._decode_each(chunks, data)
            finally:
                collections.deque(chunks, 0)  # after an error, the others stop too

        runtime.current().spread(take_some, range(threads), budget.capacity // size)
        self._done(found.entries)

    def _damaged(self, entry: int, error: DamagedChunkError) -> Exception:
        position, cell = self._place_of(entry)
        return self._context.layout.damaged(position, error, cell)

    def _place_of(self, entry: int) -> tuple[Position, int]:
        """An entry's object, and its cell in that."""
        number, cell = divmod(int(self.cells[entry]), self._metadata.cells)
        return self.tiling.positions(self.tile, np.array([number]))[0], cell


def by_chunk(found: Located) -> list[Chunk]:
    """Groups the entries, so that each chunk is decoded once."""
    chunks: dict[tuple[int, int], list[int]] = {}
    ranges = zip(found.starts.tolist(), found.stops.tolist())
    for entry, span in zip(found.entries.tolist(), ranges):
        chunks.setdefault(span, []).append(entry)
    return [*chunks.items()]


def _tile_exactly(starts: Ints, stops: Ints, size: int) -> bool:
    return bool((starts[1:] == stops[:-1]).all() and (stops - starts == size).all())


class DecodeListed(Decode):
    """Reads chunks that were seen in the store, so an absent one is an error and not fill."""

    def on_missing_chunks(self, entries: Ints) -> None:
        raise vanished(self._context.layout.name(self._place_of(entries[0])[0]))


class Collect(ChunkRequest):
    """Chunks as they are stored, with None for an absent one."""

    def __init__(self, tiling: Tiling, position: Position, cells: Ints) -> None:
        self.tiling, self.tile, self.cells = tiling, position, cells
        self.chunks: list[Buffer | None] = [None] * len(cells)

    def on_missing_chunks(self, entries: Ints) -> None:
        for entry in entries.tolist():
            self.chunks[entry] = None

    def on_chunks(self, found: Located, data: ObjectReader) -> None:
        pieces = load(data, found.starts, found.stops).pieces()
        for entry, piece in zip(found.entries.tolist(), pieces):
            self.chunks[entry] = piece
