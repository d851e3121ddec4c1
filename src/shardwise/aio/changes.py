"""Changing one field of a stored node. Runs on the runtime's loop."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from shardwise.aio.consolidation import tell_ancestors
from shardwise.aio.files import change_file, naming, read_file
from shardwise.errors import MetadataError, NotFoundError, ShardwiseError
from shardwise.format import documents
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.traffic.opened import OpenedStore
from shardwise.traffic.tasks import outlast


def check_same_node(store: OpenedStore, known: Document, stored: Document | None) -> Document:
    """`stored` is the node's own file, just read. Raises if the node is no longer the `known`."""
    name = store.locate(documents.own_file(known))
    if stored is None:
        raise NotFoundError(f"{name}: no longer exists")
    with naming(name):
        same = stored.get("node_type", known["node_type"]) == known["node_type"]
        now = {"node_type": known["node_type"]} | stored
        if same and known["node_type"] == "array" and _fixed_part(now) != _fixed_part(known):
            documents.check_node(now)
            same = ArrayMetadata(now).layout == ArrayMetadata(known).layout
        if not same:
            raise MetadataError("was replaced after it was opened; refresh() it, or open it again")
    return stored


def _fixed_part(document: Document) -> str:
    return repr({k: v for k, v in sorted(document.items()) if k not in ("shape", "attributes")})


async def change_field(
    store: OpenedStore, document: Document, field: str, change: Callable[[Any], object]
) -> Any:
    """As `changing`, with nothing else to do. A cancellation lets it finish."""

    async def run() -> Any:
        async with changing(store, document, field, change) as value:
            return value

    return await outlast(run())


@contextlib.asynccontextmanager
async def changing(
    store: OpenedStore, document: Document, field: str, change: Callable[[Any], object]
) -> AsyncIterator[Any]:
    """Change a field and its consolidated copies, and give its new value. Other fields stay.

    If that or the block fails, the field is put back, unless another writer has changed it since.
    """
    before = after = None

    def note_and_change(old: Any) -> object:
        nonlocal before
        before = old
        return change(old)

    async def make() -> None:
        nonlocal after
        after = await _swap_field(store, document, field, note_and_change)

    async def undo() -> None:
        def back(now: Any) -> object:
            return now if repr(now) != repr(after) else {} if before is None else before

        with contextlib.suppress(ShardwiseError):  # the first error counts
            await _swap_field(store, document, field, back)
            await tell_ancestors(store, document["zarr_format"])

    try:
        await outlast(make())  # or after Ctrl-C we could not know whether it was made
        await tell_ancestors(store, document["zarr_format"])
        yield after
    except BaseException:
        if after is not None:
            await outlast(undo())
        raise


async def _swap_field(
    store: OpenedStore, document: Document, field: str, change: Callable[[Any], object]
) -> Any:
    name = documents.own_file(document)

    async def change_zattrs(old: Document | None) -> Document:
        check_same_node(store, document, (await read_file(store, name))[0])
        return documents.expect(change(old), dict, "attributes")

    async def change_own(old: Document | None) -> Document:
        old = check_same_node(store, document, old)
        return old | {field: change(old.get(field))}

    if document["zarr_format"] == 2 and field == "attributes":
        return await change_file(store, ".zattrs", change_zattrs) or {}
    return (await change_file(store, name, change_own, once=field == "shape") or {})[field]
