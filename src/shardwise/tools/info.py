"""What is at a URL: the tree, each array's layout, and how much of it is stored."""

import contextlib
import math
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardwise import aio
from shardwise.aio.inventory import inventory
from shardwise.api.node import block
from shardwise.errors import (
    CorruptDataError,
    MetadataError,
    NotFoundError,
    NotListableError,
    StoreError,
)
from shardwise.format.summary import codec_names
from shardwise.plan.tiling import Position
from shardwise.traffic.tasks import gather

Report = dict[str, Any]

MOST_PROBES = 256  # requests for one array's indexes, or for sizes where nothing can be listed


def describe(url: str, storage_options: Mapping[str, Any] | None, sizes: bool = True) -> Report:
    """JSON-like. What cannot be found out is None, and the node's "problem" says why."""

    async def from_root() -> Report:
        return await _node(await aio.open(url, storage_options=storage_options), sizes)

    return block(from_root())


async def _node(node: aio.Array | aio.Group, sizes: bool) -> Report:
    report: Report = {
        "url": node.url,
        "node_type": "group" if isinstance(node, aio.Group) else "array",
        "zarr_format": node.zarr_format,
        "attributes": dict(node.attrs),
        "problem": None,
    }
    try:
        if isinstance(node, aio.Group):
            report["members"] = None
            report["members"] = await _members(node, sizes)
        else:
            report |= _layout(node) | {"stored": None}
            report["stored"] = await _stored(node) if sizes else None
    except (StoreError, CorruptDataError) as error:
        report["problem"] = str(error)
    return report


async def _members(group: aio.Group, sizes: bool) -> dict[str, Report]:
    async def member(name: str) -> Report:
        try:
            return await _node(await group.getitem(name), sizes)
        except (MetadataError, StoreError) as error:
            return {"url": f"{group.url}/{name}", "node_type": None, "problem": str(error)}

    names = await group.keys()
    return dict(zip(names, await gather(member, names)))


def _layout(array: aio.Array) -> Report:
    return {
        "shape": array.shape,
        "dtype": str(array.dtype),
        "nbytes": array.nbytes,
        "chunks": array.chunks,
        "shards": array.shards,
        "codecs": codec_names(array._document),
        "fill_value": array._document.get("fill_value"),
        "dimension_names": array.dimension_names,
    }


async def _stored(array: aio.Array) -> Report:
    counts = array._metadata.object_counts
    sizes = await _object_sizes(array)
    # Seeded, so that the same array gets the same report.
    sample = random.Random(0).sample(sorted(sizes), min(len(sizes), MOST_PROBES))
    sample = sample if array.shards else []
    present = await gather(lambda position: _present_chunks(array, position), sample)
    room = sum(map(array._metadata.cells_in_bounds, sample))
    return {
        "bytes": sum(sizes.values()),
        "objects": len(sizes),
        "possible_objects": math.prod(counts),
        "shards_sampled": len(sample),
        "shard_fullness": min(1.0, sum(present) / room) if room else None,
    }


async def _present_chunks(array: aio.Array, position: Position) -> int:
    index = await array._engine.reader.index(position)
    return 0 if index is None else int(np.count_nonzero(index[:, 0] >= 0))


async def _object_sizes(array: aio.Array) -> dict[Position, int]:
    found = await inventory(array._store, array._metadata, MOST_PROBES)
    metadata, positions = found.metadata, [*map(tuple, found.positions.tolist())]
    if found.certain:
        return dict(zip(positions, found.sizes.tolist()))
    sizes = {}

    async def probe(position: Position) -> None:
        with contextlib.suppress(NotFoundError):
            if (size := (await array._store.head(metadata.key(position))).size) is None:
                raise NotListableError(f"{array.url}: the host tells no sizes")
            sizes[position] = size

    await gather(probe, positions)
    return sizes
