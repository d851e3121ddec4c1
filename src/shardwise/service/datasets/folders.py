"""What a data set's folders hold, within limits, for clients that cannot list a store."""

import contextlib
import posixpath
from typing import Any

from shardwise.concurrency.tasks import gather
from shardwise.errors import ShardwiseError
from shardwise.format.consolidated import Nodes
from shardwise.nodes.finding import find
from shardwise.service.datasets.nodes import OpenNodes
from shardwise.storage.base import Storage
from shardwise.store.contract import SCRATCH_SUFFIX

MOST_NAMES = 20_000
MOST_CONSOLIDATED = 500  # folders below a group


async def names_in(folder: Storage, most: int = MOST_NAMES) -> list[str]:
    """A subfolder's name ends in a slash. A result longer than `most` is incomplete."""
    names: list[str] = []
    listing: Any = folder.list(recursive=False)
    async with contextlib.aclosing(listing):
        async for key, _ in listing:
            if key and not key.removesuffix("/").endswith(SCRATCH_SUFFIX):
                names.append(key)
            if len(names) > most:
                break
    return names


async def nodes_below(nodes: OpenNodes, group: str, zarr_format: int) -> Nodes | None:
    """Every node below a group; or None if there are too many, or one cannot be read."""
    found: Nodes = {}
    groups, room = [""], MOST_CONSOLIDATED

    def folder(path: str) -> Storage:
        return nodes.folder(posixpath.join(group, path).removesuffix("/"))

    async def members(path: str) -> list[str]:
        nonlocal room
        if room < 0:
            return []
        names = await names_in(folder(path), 2 * MOST_CONSOLIDATED)
        folders = [posixpath.join(path, name[:-1]) for name in names if name.endswith("/")]
        room -= len(names if len(names) > 2 * MOST_CONSOLIDATED else folders)
        return folders

    with contextlib.suppress(ShardwiseError):
        while groups:
            paths = [path for some in await gather(members, groups) for path in some]
            if room < 0:
                return None
            level = await gather(lambda path: find(folder(path), consolidated_too=False), paths)
            for path, node in zip(paths, level):
                if node and node.document["zarr_format"] == zarr_format:
                    found[path] = node.document
            groups = [path for path in paths if found.get(path, {}).get("node_type") == "group"]
        return found
    return None
