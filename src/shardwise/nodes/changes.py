"""Changing the attributes of a stored node. Runs on the runtime's loop."""

from collections.abc import Callable

from shardwise.concurrency.waiting import shield_steps
from shardwise.format import documents
from shardwise.format.documents import Document
from shardwise.nodes.checks import check_same_node
from shardwise.nodes.consolidation import check_ancestors, tell_ancestors
from shardwise.nodes.files import change_file, read_file
from shardwise.storage.base import Storage


async def change_attributes(
    store: Storage, document: Document, change: Callable[[Document], Document]
) -> Document:
    """Change them and their consolidated copies, and return them. All other fields stay."""

    async def make() -> Document:
        stored = await store_attributes(store, document, change)
        await tell_ancestors(store, document["zarr_format"])
        return stored

    # Check first: the change cannot be undone, as others may build on it at once.
    await check_ancestors(store, document["zarr_format"])
    return await shield_steps(make())


async def store_attributes(
    store: Storage, document: Document, change: Callable[[Document], Document]
) -> Document:
    """As `change_attributes`, in the node's own file alone."""
    name = documents.own_file(document)

    async def change_zattrs(old: Document | None) -> Document:
        check_same_node(store, document, (await read_file(store, name)).document)
        return change(old or {})

    async def change_own(old: Document | None) -> Document:
        old = check_same_node(store, document, old)
        return old | {"attributes": change(old.get("attributes") or {})}

    if document["zarr_format"] == 2:
        return await change_file(store, ".zattrs", change_zattrs) or {}
    stored: Document = (await change_file(store, name, change_own) or {})["attributes"]
    return stored
