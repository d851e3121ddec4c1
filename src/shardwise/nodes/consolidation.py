"""Keeping consolidated metadata equal to the nodes that it copies. Runs on the runtime's loop."""

from collections.abc import AsyncIterator, Awaitable, Callable

from shardwise.format import consolidated
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document
from shardwise.nodes.files import change_file, read_of_ancestor, rewrite_unchanged
from shardwise.nodes.finding import descendants, find
from shardwise.storage.base import Storage
from shardwise.storage.opening import resolve
from shardwise.store.contract import (
    NoConditionsError,
    as_folder,
    folders_above,
)

MOST_ROUNDS = 10  # if nodes still change after these, their writers update the copy themselves


async def consolidate(store: Storage, document: Document) -> None:
    """Write a group's consolidated metadata from the nodes that are stored below it."""
    zarr_format = document["zarr_format"]

    async def gather(_: Nodes | None) -> Nodes:
        itself = await _stored(store, [""]) if zarr_format == 2 else {}
        return itself | await descendants(store)

    await _update(store, zarr_format, gather)


async def tell_ancestors(store: Storage, zarr_format: int, replaced: bool = False) -> None:
    """Bring a node up to date in every copy above it; if `replaced`, what is below it too."""
    async for group in _consolidated_above(store, zarr_format):
        path = store.prefix.removeprefix(group.prefix).lstrip("/")

        async def renew(
            nodes: Nodes | None, group: Storage = group, path: str = path
        ) -> Nodes | None:
            if nodes is None:
                return None
            # Readers need every parent group listed, and its creator may not have added it yet.
            fresh = await _stored(group, [path, *{*folders_above(path)} - nodes.keys()])
            below = as_folder(path)
            if replaced and fresh.get(path, {}).get("node_type") == "group":
                fresh |= {below + p: node for p, node in (await descendants(store)).items()}
            gone = {p for p in nodes if p == path or (replaced and p.startswith(below))}
            return {p: node for p, node in nodes.items() if p not in gone} | fresh

        await _update(group, zarr_format, renew)


async def withdraw_from_ancestors(store: Storage) -> None:
    """Take a node, and all below it, out of every copy above."""
    for zarr_format in consolidated.FILES:
        async for group in _consolidated_above(store.parent(), zarr_format, from_itself=True):
            below = as_folder(store.prefix.removeprefix(group.prefix))

            async def drop(nodes: Nodes | None, below: str = below) -> Nodes | None:
                return nodes and {p: n for p, n in nodes.items() if not f"{p}/".startswith(below)}

            await _update(group, zarr_format, drop)


async def check_ancestors(store: Storage, *zarr_formats: int) -> None:
    """Raise if a copy above cannot be written. Call it before a change that cannot be undone."""
    for zarr_format in zarr_formats or consolidated.FILES:
        async for group in _consolidated_above(store.parent(), zarr_format, from_itself=True):
            await _even_without_conditions(
                rewrite_unchanged, group, consolidated.FILES[zarr_format]
            )


async def _stored(group: Storage, paths: list[str]) -> Nodes:
    nodes = {}
    for path in paths:
        if found := await find(group.below(path), consolidated_too=False):
            nodes[path] = found.document
    return nodes


async def _consolidated_above(
    store: Storage | None, zarr_format: int, from_itself: bool = False
) -> AsyncIterator[Storage]:
    """The groups that may hold a copy of a node, nearest first. A v2 group lists itself too."""
    group = store and (store if from_itself or zarr_format == 2 else store.parent())
    name = "zarr.json" if zarr_format == 3 else ".zgroup"
    while group is not None:
        marker = await read_of_ancestor(group, name)
        if marker is None and (from_itself or group is not store):
            return
        if marker is not None and (zarr_format == 2 or marker.get("consolidated_metadata")):
            yield group
        group = group.parent()


async def _update(
    group: Storage, zarr_format: int, change: Callable[[Nodes | None], Awaitable[Nodes | None]]
) -> None:
    """Repeats until nothing is left to change: a node may change after it has been read."""
    changed = False

    async def rewrite(file: Document | None) -> Document | None:
        nonlocal changed
        parse = consolidated.from_group if zarr_format == 3 else consolidated.from_zmetadata
        changed = False
        if file is None and zarr_format == 3:
            return None
        if (nodes := await change(None if file is None else parse(file))) is None:
            return None
        # Other readers expect one Zarr version throughout.
        nodes = {path: node for path, node in nodes.items() if node["zarr_format"] == zarr_format}
        if zarr_format == 3:
            new = consolidated.into_group(file or {}, nodes)
        else:
            new = (file or {}) | consolidated.to_zmetadata(nodes)
        changed = repr(new) != repr(file)
        return new

    for _ in range(MOST_ROUNDS):
        await _even_without_conditions(change_file, group, consolidated.FILES[zarr_format], rewrite)
        if not changed:
            return


async def _even_without_conditions(
    change: Callable[..., Awaitable[object]], group: Storage, *arguments: object
) -> None:
    """Fall back on a plain write: a copy can be rebuilt, and nobody else can swap it either."""
    try:
        await change(group, *arguments)
    except NoConditionsError:
        await change(resolve(group, single_writer=True), *arguments)
