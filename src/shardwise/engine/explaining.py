"""What a read would fetch, worked out by the steps that a read takes."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from shardwise.concurrency.budget import Budget
from shardwise.engine.chunk_request import locate
from shardwise.engine.decoding import Context, Decode
from shardwise.engine.reader import Reader
from shardwise.plan.blocks import Part
from shardwise.plan.ranges import merge
from shardwise.plan.selection import Selection
from shardwise.plan.tiling import Tiling
from shardwise.plan.values import Wanted
from shardwise.storage.batch import Batch


@dataclass
class Explanation:
    """What a read would fetch, now that the indexes are known."""

    shards: int = 0
    """Shards touched, stored or not. In an unsharded array they are the chunks."""
    chunks: int = 0
    absent_chunks: int = 0
    index_requests: int = 0
    """What a newly opened array needs first."""
    requests: int = 0
    bytes: int = 0
    needed_bytes: int = 0
    """Without the gaps between merged ranges."""

    def __str__(self) -> str:
        return (
            f"{self.chunks} chunks ({self.absent_chunks} absent) in {self.shards} shards: "
            f"{self.index_requests} index requests, then {self.requests} requests for "
            f"{self.bytes:,} bytes ({self.needed_bytes:,} needed)"
        )


def placeholder(selection: Selection) -> Wanted:
    """A selection with an array that takes no memory."""
    nothing = np.broadcast_to(np.uint8(0), selection.shape)
    return [(selection, selection.align(nothing))] if nothing.size else []


async def explain(
    reader: Reader,
    budget: Budget,
    tiles: tuple[int, Iterable[Part]],
    told: Explanation,
    batch: Batch,
) -> None:
    """Adds to `told` what reading these parts would fetch."""
    layout, tiling = reader.layout, Tiling(reader.layout.metadata)
    batch.count, parts = tiles
    told.shards += batch.count
    told.index_requests += batch.count * layout.ranged

    async def add(part: Part) -> None:
        chunks = len(np.unique(part.cells))
        told.chunks += chunks
        if not layout.ranged:
            told.requests += 1
            if info := await batch.head(layout.metadata.key(part.tile)):
                told.bytes += info.size or 0
                told.needed_bytes += info.size or 0
            else:
                told.absent_chunks += chunks
        elif (index := await reader.fetch_index(batch, part.tile)) is None:
            told.absent_chunks += chunks
        else:
            request = Decode(Context(layout, tiling, budget), part)
            rows = layout.rows(part.tile, index, part.cells)
            found, absent = locate(request, np.arange(len(rows)), rows, None)
            spans = [*batch.spans(found)]
            told.absent_chunks += len(np.unique(part.cells[absent]))
            told.requests += len(spans)
            told.bytes += sum(stop - start for start, stop, _ in spans)
            told.needed_bytes += sum(b - a for a, b, _ in merge(*found[1:], 0, 2**62))

    await batch.each(add, parts, 1)
