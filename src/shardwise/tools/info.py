"""What is at a URL: the tree, each array's layout, and how much of it is stored."""

import contextlib
import math
import random
from collections.abc import Mapping
from typing import Any

from shardwise.api.node import block
from shardwise.concurrency.tasks import gather
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import (
    CorruptDataError,
    MetadataError,
    NotFoundError,
    NotListableError,
    StoreError,
)
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.summary import codec_names
from shardwise.handles.array import ArrayHandle
from shardwise.handles.group import GroupHandle
from shardwise.handles.opening import load, prepare
from shardwise.plan.tiling import Position

Report = dict[str, Any]

MOST_PROBES = 256  # requests for one array's indexes, or for sizes where nothing can be listed


def describe(url: str, storage_options: Mapping[str, Any] | None, sizes: bool = True) -> Report:
    """JSON-like. What cannot be found out is None, and the node's "problem" says why."""

    async def from_root() -> Report:
        return await _node(
            await load(*prepare(url, "r", {"storage_options": storage_options})), sizes
        )

    return block(from_root())


async def _node(node: ArrayHandle | GroupHandle, sizes: bool) -> Report:
    report: Report = {
        "url": node.store.url,
        "node_type": "group" if isinstance(node, GroupHandle) else "array",
        "zarr_format": node.document["zarr_format"],
        "attributes": node.attributes,
        "problem": None,
    }
    try:
        if isinstance(node, GroupHandle):
            report["members"] = None
            report["members"] = await _members(node, sizes)
        else:
            report |= _layout(node.metadata) | {"stored": None}
            report["stored"] = await _stored(node.stored) if sizes else None
    except (StoreError, CorruptDataError) as error:
        report["problem"] = str(error)
    return report


async def _members(group: GroupHandle, sizes: bool) -> dict[str, Report]:
    async def member(name: str) -> Report:
        try:
            return await _node(await group.member(name), sizes)
        except (MetadataError, StoreError) as error:
            return {"url": f"{group.store.url}/{name}", "node_type": None, "problem": str(error)}

    names = await group.names()
    return dict(zip(names, await gather(member, names)))


def _layout(array: ArrayMetadata) -> Report:
    return {
        "shape": array.shape,
        "dtype": str(array.dtype),
        "nbytes": math.prod(array.shape) * array.dtype.itemsize,
        "chunks": array.chunks,
        "shards": array.shards,
        "chunk_grid": "rectilinear" if array.edges else "regular",
        "codecs": codec_names(array),
        "fill_value": array.document.get("fill_value"),
        "dimension_names": array.dimension_names,
    }


async def _stored(array: StoredArray) -> Report:
    counts = array.metadata.object_counts
    sizes = await _object_sizes(array)
    # Seeded, so that the same array gets the same report.
    sample = random.Random(0).sample(sorted(sizes), min(len(sizes), MOST_PROBES))
    sample = sample if array.metadata.shards else []
    present = [len(chunks) for chunks in await gather(array.chunks_in, sample)]
    room = sum(map(array.metadata.cells_in_bounds, sample))
    return {
        "bytes": sum(sizes.values()),
        "objects": len(sizes),
        "possible_objects": math.prod(counts),
        "shards_sampled": len(sample),
        "shard_fullness": min(1.0, sum(present) / room) if room else None,
    }


async def _object_sizes(array: StoredArray) -> dict[Position, int]:
    found = await array.inventory(MOST_PROBES)
    positions = [*map(tuple, found.positions.tolist())]
    if found.certain:
        return dict(zip(positions, found.sizes.tolist()))
    sizes = {}

    async def probe(position: Position) -> None:
        with contextlib.suppress(NotFoundError):
            size = (await array.store.head(found.metadata.key(position))).size
            if size is None:
                raise NotListableError(f"{array.store.url}: the host tells no sizes")
            sizes[position] = size

    await gather(probe, positions)
    return sizes
