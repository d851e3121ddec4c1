"""The new chunks of a tile: the caller's values laid over what was there."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardwise.concurrency import runtime
from shardwise.format.chunk import DamagedChunkError, Ints, Packed
from shardwise.format.compressors import Buffer
from shardwise.format.dtypes import Array
from shardwise.format.empty import all_fill
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.shard import Encoded
from shardwise.plan.blocks import SOME, WHOLE, Part, runs


class OldChunks(NamedTuple):
    index: Ints  # type: ignore[assignment]
    load: Callable[[Ints, Ints], Packed]
    """Gives the old bytes between those starts and stops."""


class Edit:
    """`order` lists the tile's cells as they are to be written. Any thread may encode any batch."""

    def __init__(
        self,
        metadata: ArrayMetadata,
        part: Part,
        order: Ints,
        old: OldChunks | None,
        keep_empty: bool,
        on_decoded: Callable[[Array], object] = len,
    ) -> None:
        self._on_decoded = on_decoded
        self._codec, self._fill = metadata.codec, metadata.fill
        self._part, self._old, self._keep_empty = part, old, keep_empty
        self._covers = np.full(len(order), -1, np.int8)  # -1 for a cell that is not written to
        self._covers[part.cells] = SOME
        self._covers[part.cells[part.covers == WHOLE]] = WHOLE
        # Strings may be of any length, so each chunk of them is a batch.
        most = runtime.current().tuning.batch_bytes
        weight = most if metadata.dtype.hasobject else self._codec.weight
        weights = np.where(self._covers >= 0, weight, old.index[:, 1] if old else -1)
        self.cells = order[weights[order] >= 0]
        places = np.empty(len(order), np.int64)
        places[self.cells] = np.arange(len(self.cells))
        self._entries = places[part.cells].argsort(kind="stable")
        self._places = places[part.cells[self._entries]]
        self.batches = [slice(0, len(self.cells))] if len(self.cells) else []
        if self.batches and (ends := weights[self.cells].cumsum())[-1] > most:
            self.batches = [*itertools.starmap(slice, runs((ends - 1) // most))]

    def encode_all(self) -> Encoded:
        return self.encode(slice(0, len(self.cells)))

    def encode(self, batch: slice) -> Encoded:
        """If an old chunk is damaged, the `row` of the `DamagedChunkError` is its cell."""
        cells = self.cells[batch]
        touched = self._covers[cells] >= 0
        if not touched.any():
            return self._copy(cells)
        stack = self._stack(batch, cells[touched], touched.cumsum() - 1)
        self._on_decoded(stack)
        stored = np.ones(len(cells), bool)
        if not self._keep_empty and (empty := all_fill(stack, self._fill)).any():
            stored[touched], stack = ~empty, stack[~empty]
            cells, touched = cells[stored], touched[stored]
        pieces, done = [], 0
        for start, stop in runs(touched):
            if touched[start]:
                new = stack[done : (done := done + stop - start)]
                pieces.append(Encoded(cells[start:stop], *self._codec.encode(new)))
            else:
                pieces.append(self._copy(cells[start:stop]))
        buffers: list[Buffer] = [buffer for piece in pieces for buffer in piece.buffers]
        return Encoded(cells, buffers, np.concatenate([cells[:0], *(p.lengths for p in pieces)]))

    def _load(self, cells: Ints) -> Packed:
        assert self._old
        offsets, lengths = self._old.index[cells].T
        return self._old.load(offsets, offsets + lengths)

    def _copy(self, cells: Ints) -> Encoded:
        chunks = self._load(cells)
        return Encoded(cells, [chunks.joined()], chunks.stops - chunks.starts)

    def _stack(self, batch: slice, cells: Ints, row_of_place: Ints) -> Array:
        """The new values of those cells; a view of the caller's array where that is possible."""
        part, dtype = self._part, self._fill.dtype
        found = slice(*self._places.searchsorted([batch.start, batch.stop]))
        entries, rows = self._entries[found], row_of_place[self._places[found] - batch.start]
        if len(entries) == len(cells) and part.blocks[0].array.dtype == dtype:
            if (stack := part.as_stack(entries)) is not None and stack.dtype == dtype:
                return stack
            if len(part.blocks) == 1 and part.blocks[0].cover == WHOLE:
                return part.blocks[0].take(entries)
        stack = np.empty((len(cells), *self._codec.shape), dtype)
        cut = self._covers[cells] != WHOLE
        stack[cut] = self._fill
        if self._old and (kept := cut & (self._old.index[cells, 0] >= 0)).any():
            try:
                stack[kept] = self._codec.decode(self._load(cells[kept]))
            except DamagedChunkError as error:
                raise DamagedChunkError(int(cells[kept][error.row]), error) from error
        for block, places, some in part.groups(entries, rows):
            block.load(places, stack, some)
        return stack
