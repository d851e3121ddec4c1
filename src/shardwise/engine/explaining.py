"""What a read would fetch, worked out by the steps that a read takes."""

from dataclasses import dataclass

import numpy as np

from shardwise.concurrency.budget import Budget
from shardwise.concurrency.tasks import each
from shardwise.engine.decoding import Context, Decode
from shardwise.errors import NotFoundError
from shardwise.plan.blocks import Part
from shardwise.plan.ranges import merge
from shardwise.plan.selection import Selection
from shardwise.plan.tiling import Tiling
from shardwise.source.demand import locate
from shardwise.source.source import Source


@dataclass
class Explanation:
    """What a read would fetch, now that the indexes are known."""

    shards: int = 0
    """Objects touched, stored or not. In an unsharded array they are the chunks."""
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


async def explain(source: Source, budget: Budget, selection: Selection) -> Explanation:
    if 0 in selection.shape:
        return Explanation()
    objects, tiling = source.objects, Tiling(source.objects.metadata)
    nothing = selection.align(np.broadcast_to(np.uint8(0), selection.shape))
    count, parts = tiling.parts([(selection, nothing)])
    told = Explanation(count, index_requests=count if objects.ranged else 0)

    async def add(part: Part) -> None:
        chunks = len(np.unique(part.cells))
        told.chunks += chunks
        if not objects.ranged:
            told.requests += 1
            try:
                size = (await objects.store.channel.head(objects.key(part.tile))).size or 0
                told.bytes, told.needed_bytes = told.bytes + size, told.needed_bytes + size
            except NotFoundError:
                told.absent_chunks += chunks
        elif (index := await source.index(part.tile)) is None:
            told.absent_chunks += chunks
        else:
            demand = Decode(Context(objects, tiling, budget), part)
            rows = objects.rows(part.tile, index, part.cells)
            found, absent = locate(demand, np.arange(len(rows)), rows, None)
            spans = [*source.spans(found, count)]
            told.absent_chunks += len(np.unique(part.cells[absent]))
            told.requests += len(spans)
            told.bytes += sum(stop - start for start, stop, _ in spans)
            told.needed_bytes += sum(b - a for a, b, _ in merge(*found[1:], 0, 2**62))

    await each(add, parts)
    return told
