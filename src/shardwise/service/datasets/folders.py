"""What a data set's folders hold, within limits: for clients that cannot list, and readiness."""

import contextlib
import posixpath
from typing import Any

from shardwise.concurrency.tasks import gather
from shardwise.errors import (
    AccessDeniedError,
    MetadataError,
    NotFoundError,
    NotListableError,
    ShardwiseError,
)
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import NODE_NAMES
from shardwise.nodes.files import read_file
from shardwise.nodes.finding import find
from shardwise.service.datasets.nodes import OpenNodes
from shardwise.service.protocol.exchange import HTTPError
from shardwise.storage.base import Storage
from shardwise.store.contract import SCRATCH_SUFFIX, ExplainedDenialError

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


async def check_holds_something(store: Storage) -> None:
    """Raises unless the store shows metadata at its top, or a folder with something in it."""
    first_error: Exception | None = None
    for name in *NODE_NAMES, ".zmetadata":
        try:
            if (await read_file(store, name)).data is not None:
                return
        except ExplainedDenialError:
            raise
        # For an absent key, a role that may not list gets a denial, and some web hosts send a page.
        except (AccessDeniedError, MetadataError, HTTPError) as error:
            first_error = first_error or error
    empty = NotFoundError(f"{store.url}: holds nothing that can be found; is its name mistyped?")
    try:
        if not await names_in(store, 0):
            raise empty
    except AccessDeniedError as denial:
        raise first_error or denial from None
    except NotListableError:
        if first_error or not await _is_web_folder(store):
            raise first_error or empty from None


async def _is_web_folder(store: Storage) -> bool:
    """A web host that says 404 for what is absent shows a folder's index, or forbids it."""
    try:
        await store.stat("")
    except NotFoundError:
        return False
    except AccessDeniedError:
        pass
    return True
