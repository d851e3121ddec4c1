"""Finding the nodes in a store. On disk and in memory, `find` never waits."""

import contextlib
import html
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from shardwise.concurrency.tasks import gather
from shardwise.errors import AccessDeniedError, CorruptDataError, MetadataError, NotListableError
from shardwise.format import consolidated, documents
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import NODE_NAMES, Document
from shardwise.nodes.files import naming, read_bytes, read_file
from shardwise.storage.base import Storage
from shardwise.storage.folders import folder_of
from shardwise.storage.opening import look_inside
from shardwise.store.contract import (
    SCRATCH_SUFFIX,
    Entry,
    UnreadableObjectError,
    is_bare_denial,
)

T = TypeVar("T")

_TITLE = re.compile(r"<title>\s*(Index of|Directory listing)", re.IGNORECASE)
_LINK = re.compile(r"""<a\s[^<>]*?href=["'](?:\./)?([^"'/?#:]+/?)["']""", re.IGNORECASE)


class Found(NamedTuple):
    document: Document
    nodes: Nodes | None = None
    """The nodes below a group, if its metadata is consolidated."""


def node_folder(store: Storage) -> Storage:
    """The folder of the node that a URL means, which may name its metadata file."""
    names_file = store.prefix.rpartition("/")[2] in documents.METADATA_NAMES
    return (store.parent() if names_file else None) or store


async def find(
    store: Storage, expect_group: bool = False, consolidated_too: bool = True
) -> Found | None:
    """The node in a folder, of either Zarr version. Version 3 wins."""
    files: dict[str, Document | Exception | None] = {}

    async def read(name: str) -> None:
        try:
            files[name] = (await read_file(store, name)).document
        except (AccessDeniedError, MetadataError) as error:
            files[name] = error  # it counts only if that file turns out to matter

    async def read_all(names: Sequence[str]) -> None:
        await store.together(read, [name for name in names if name not in files])

    def take(name: str, is_strict: bool = False) -> Document | None:
        found = files.get(name)
        # Some hosts say 403 for what is merely absent, and web hosts may do so for dot files alone.
        may_be_absent = files["zarr.json"] is not None or not (store.writable or name == ".zattrs")
        if may_be_absent and store.may_hide and not is_strict and is_bare_denial(found):
            return None
        if isinstance(found, Exception):
            raise found
        return found

    # A group is opened in one round trip whatever its version; a v3 array in one request.
    eager = expect_group and store.latency > 0
    await read_all(["zarr.json", ".zmetadata"] if eager else ["zarr.json"])
    if (document := take("zarr.json")) is not None:
        with naming(store.locate("zarr.json")):
            if document.get("zarr_format") != 3:
                raise MetadataError(
                    f"zarr_format must be 3, not {document.get('zarr_format')!r:.80}"
                )
            return Found(documents.check_node(document), consolidated.from_group(document))
    if not (eager and isinstance(files[".zmetadata"], dict)):
        await read_all([".zarray", ".zgroup", ".zattrs"])
        if take(".zarray") is None and consolidated_too:
            await read_all([".zmetadata"])
    nodes = None
    if (zmetadata := take(".zmetadata")) is not None:
        if consolidated.is_for_references(zmetadata) and not store.features.adapted:
            return None
        with naming(store.locate(".zmetadata")):
            nodes = consolidated.from_zmetadata(zmetadata)
            if (root := nodes.pop("", None)) and ".zgroup" not in files:
                return Found(documents.check_node(root), nodes)
        await read_all([".zarray", ".zgroup", ".zattrs"])
    for kind, name in documents.V2_NAMES.items():
        if (fields := take(name)) is not None:
            document = documents.from_v2(kind, fields, take(".zattrs"))
            with naming(store.locate(name)):
                if document.get("zarr_format") != 2:
                    raise MetadataError(
                        f"zarr_format must be 2, not {fields.get('zarr_format')!r:.80}"
                    )
                return Found(documents.check_node(document), nodes)
    take("zarr.json", is_strict=True)
    return None


async def here_or_inside(
    store: Storage, search: Callable[[Storage], Awaitable[T | None]]
) -> tuple[Storage, T | None]:
    """Searches a path, and failing that the zip file, references or repository that it leads into.

    Returns where it searched last, and what it found. A local path was looked into when resolved.
    """
    try:
        if (found := await search(store)) is not None or not store.latency:
            return store, found
        inside = await look_inside(store)
    except AccessDeniedError as error:  # as some hosts answer for what is absent
        if not (store.latency and is_bare_denial(error) and (inside := await look_inside(store))):
            raise
    return (inside, await search(inside)) if inside else (store, None)


async def children(store: Storage, unreadable: dict[str, str] | None = None) -> Nodes:
    """The nodes stored directly in a group. A damaged one raises, or is noted in `unreadable`."""

    async def find_one(name: str) -> Found | None:
        try:
            return await find(store.child(name), consolidated_too=False)
        except (MetadataError, CorruptDataError, UnreadableObjectError) as error:
            if unreadable is None:
                raise
            unreadable[name] = str(error)
            return None

    def may_be_member(entry: Entry) -> bool:
        if entry.key.endswith("/"):
            return not entry.key.endswith(f"{SCRATCH_SUFFIX}/")
        # Looking into a broken link raises.
        return folder_of(store).may_be_broken_link(entry) and not entry.key.startswith(".")

    try:
        listed = [entry async for entry in store.list(recursive=False)]
    except NotListableError:
        if store.features.adapted or (folders := await _folders_on_index_page(store)) is None:
            raise
        listed = [Entry(folder, 0) for folder in folders]
    if not listed:
        store.check_still_there()
    names = sorted(entry.key.removesuffix("/") for entry in listed if may_be_member(entry))
    found = await gather(find_one, names)
    return {name: node.document for name, node in zip(names, found) if node}


async def _folders_on_index_page(store: Storage) -> list[str] | None:
    """Lists a group's folders from the index page that many web servers make for it.

    None unless a server made the page and it shows the metadata: any page may stand there.
    """
    with contextlib.suppress(AccessDeniedError, MetadataError):
        page = ((await read_bytes(store, "")).data or b"").decode(errors="replace")
        names = {unquote(html.unescape(link)) for link in _LINK.findall(page)} - {"./", "../"}
        if _TITLE.search(page) and not names.isdisjoint(NODE_NAMES):
            return [name for name in names if name.endswith("/") and "/" not in name[:-1]]
    return None


async def descendants(store: Storage) -> Nodes:
    nodes = await children(store)
    groups = [name for name, node in nodes.items() if node["node_type"] == "group"]
    found = await gather(lambda name: descendants(store.child(name)), groups)
    for name, below in zip(groups, found):
        nodes |= {f"{name}/{path}": node for path, node in below.items()}
    return nodes
