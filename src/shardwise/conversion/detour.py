"""Rechunking by way of a temporary array, where memory would force many passes over the source.

Its shards are blocks that are cheap to read from the source, and its chunks are where those meet
the blocks that are cheap to write.
"""

import hashlib

from shardwise.conversion import blocks, grids
from shardwise.conversion.contents import new_array_at
from shardwise.conversion.route import Route
from shardwise.conversion.survey import TEMPORARY
from shardwise.errors import MetadataError
from shardwise.format import creation, documents, dtypes, layout
from shardwise.traffic.folder import StoreFolder

WRITING = 1.5  # the cost of writing the temporary array, in passes over the source
_QUICK = ({"name": "blosc", "configuration": {"cname": "lz4", "clevel": 1}}, {"name": "crc32c"})


def detour(route: Route, destination: StoreFolder) -> tuple[Route, Route] | None:
    """The routes to the temporary array and from it, if they are cheaper than the direct one."""
    old, budget, direct = route.source.metadata, route.source.budget, route.partition()
    if direct.passes <= 2 + WRITING:
        return None
    written, room = direct.block, budget.capacity // 8
    stored = blocks.Stored.of(old, False, route.itemsize)
    read = blocks.cheapest(stored._replace(chunks=written), old.chunks, room).shape
    # A shard that ends inside the array must end where a source chunk does.
    chunks = tuple(
        min(side, wish) if side >= length else layout.nearest_divisor(side, min(side, wish))
        for side, wish, length in zip(read, written, old.shape)
    )
    shards = grids.times(grids.counts(read, chunks), chunks)
    try:
        document = creation.array_document(
            old.shape, old.dtype, chunks=chunks, shards=shards, compressors=_QUICK
        )
        document["fill_value"] = dtypes.fill_to_json(old.fill)
        # Named by its layout, as a run that resumes with other memory must not reuse it.
        digest = hashlib.sha256(documents.serialize(document | {"path": route.path}))
        store = destination.child(f"{TEMPORARY}/{digest.hexdigest()[:16]}")
        temporary = new_array_at(store, document, budget, route.target.check)
    except MetadataError:  # a type that only Zarr v2 has, or a layout past the limits
        return None
    there = route._replace(target=temporary, repack=False, fills_gaps=False)
    back = route._replace(source=temporary, certain=False)
    if there.partition().passes + WRITING + back.partition().passes >= direct.passes:
        return None
    return there, back
