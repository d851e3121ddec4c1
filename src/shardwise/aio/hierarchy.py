"""Making, listing, consolidating and clearing nodes. Runs on the runtime's loop."""

import contextlib
import os
import re

from shardwise import runtime
from shardwise.aio.documents import change_file, find, naming, read_file, tell_ancestors
from shardwise.errors import AlreadyExistsError, ConflictError, MetadataError
from shardwise.format import consolidated, documents
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document
from shardwise.store.local import LocalStore
from shardwise.traffic.opened import OpenedStore
from shardwise.traffic.tasks import each, gather

_CHUNK_KEY = re.compile(r"[0-9]+(/[0-9]+)*")


async def create(store: OpenedStore, document: Document, overwrite: bool) -> None:
    store.check_writable()
    with naming(store.url):
        data = documents.serialize(document)
    taken = AlreadyExistsError(f"{store.url}: there is data already; overwrite=True replaces it")
    # Chunks without metadata count too: they would show through as the new array's values.
    signs = {*documents.METADATA_NAMES, *(("c", "c/") if document["node_type"] == "array" else ())}
    async with contextlib.aclosing(store.list(recursive=False)) as entries:  # type: ignore[type-var]
        found = {entry.key async for entry in entries if entry.key in signs}
    if found and not overwrite:
        raise taken
    if found - {"c", "c/"}:
        await clear(store)
    elif found:
        await _clear_orphaned_chunks(store)
    if found - {"c", "c/", "zarr.json"}:
        await tell_ancestors(store, 2, replaced=True)
    retries = store.channel.counts.retries
    try:
        await store.channel.write(store.folder + "zarr.json", [data], if_absent=True)
    except ConflictError:
        resent = store.channel.counts.retries > retries  # so it may be our own, its reply lost
        if not (resent and (await read_file(store, "zarr.json"))[0] == documents.parse(data)):
            raise taken from None
    await tell_ancestors(store, 3, replaced=True)


async def clear(store: OpenedStore) -> None:
    """Remove everything below a folder. An array goes first, so that it never opens half gone."""
    if _is_link(store):
        raise AlreadyExistsError(
            f"{store.url}: is a symbolic link, and nothing is deleted through one; "
            "remove the link, or name the folder that it points to"
        )
    with contextlib.suppress(MetadataError):
        if (found := await find(store)) and found.document["node_type"] == "array":
            await each(store.delete, ["zarr.json", ".zarray"])
    if store.channel.direct:
        await runtime.current().work(store.channel.direct.clear, store.prefix)
    else:
        await each(store.delete, [entry.key async for entry in store.list()])


async def _clear_orphaned_chunks(store: OpenedStore) -> None:
    """The folder is no node, so only what is named like a chunk is ours to remove."""
    chunks = store.child("c")
    if not _is_link(chunks):
        for key in [entry.key async for entry in chunks.list()]:
            if not _CHUNK_KEY.fullmatch(key):
                raise AlreadyExistsError(
                    f"{chunks.locate(key)}: is no Zarr data, so overwrite=True will not delete it"
                )
    await clear(chunks)
    await store.delete("c")


def _is_link(store: OpenedStore) -> bool:
    return isinstance(store.backend, LocalStore) and os.path.islink(store.url)


async def children(store: OpenedStore) -> Nodes:
    """The nodes directly in a group, as they are stored."""
    names = sorted([e.key[:-1] async for e in store.list(recursive=False) if e.key.endswith("/")])
    found = await gather(lambda name: find(store.child(name)), names)
    return {name: node.document for name, node in zip(names, found) if node}


async def descendants(store: OpenedStore) -> Nodes:
    nodes = await children(store)
    groups = [name for name, node in nodes.items() if node["node_type"] == "group"]
    for name, below in zip(
        groups, await gather(lambda name: descendants(store.child(name)), groups)
    ):
        nodes |= {f"{name}/{path}": node for path, node in below.items()}
    return nodes


async def consolidate(store: OpenedStore, document: Document) -> Nodes:
    # Other readers expect one Zarr version throughout.
    found = (await descendants(store)).items()
    nodes = {path: node for path, node in found if node["zarr_format"] == document["zarr_format"]}

    async def rewrite(old: Document | None) -> Document:
        if document["zarr_format"] == 2:
            return consolidated.to_zmetadata(nodes | {"": document})
        return consolidated.into_group(old or document, nodes)

    await change_file(store, "zarr.json" if document["zarr_format"] == 3 else ".zmetadata", rewrite)
    return nodes
