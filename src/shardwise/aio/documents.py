"""Reading and changing the metadata of nodes. On disk and in memory, reading never waits."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple

from shardwise.errors import AccessDeniedError, MetadataError, NotFoundError
from shardwise.format import consolidated, documents
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document
from shardwise.traffic.opened import OpenedStore
from shardwise.traffic.tasks import gather


class Found(NamedTuple):
    document: Document
    nodes: Nodes | None = None
    """Below a group, if its metadata is consolidated."""


@contextlib.contextmanager
def naming(where: str) -> Iterator[None]:
    try:
        yield
    except MetadataError as error:
        raise MetadataError(f"{where}: {error}") from error


async def read_file(store: OpenedStore, name: str) -> tuple[Document | None, str | None]:
    """A JSON file and its version; None if there is none."""
    key, channel = store.folder + name, store.channel
    with naming(store.locate(name)):
        if channel.direct:
            if (handle := channel.direct.open(key)) is None:
                return None, None
            with handle:
                documents.check_size(handle.size)
                return documents.parse(bytes(handle.read(0, handle.size))), handle.version
        try:
            data, _, info = await channel.fetch(key, check=documents.check_size)
        except NotFoundError:
            return None, None
        documents.check_size(len(data))
        return documents.parse(bytes(data)), info.version


async def find(store: OpenedStore, expect_group: bool = False) -> Found | None:
    """The node in a folder, of either Zarr version. Version 3 wins."""
    files: dict[str, Document | Exception | None] = {}

    async def read(name: str) -> None:
        try:
            files[name] = (await read_file(store, name))[0]
        except (AccessDeniedError, MetadataError) as error:
            files[name] = error  # it counts only if that file turns out to matter

    async def read_all(names: Sequence[str]) -> None:
        missing = [name for name in names if name not in files]
        if store.channel.direct or len(missing) == 1:
            for name in missing:
                await read(name)
        else:
            await gather(read, missing)

    def take(name: str, denied_is_absent: bool = True) -> Document | None:
        found = files.get(name)
        # Some hosts say 403 for what is merely absent.
        if isinstance(found, AccessDeniedError) and denied_is_absent:
            return None
        if isinstance(found, Exception):
            raise found
        return found

    # A group is opened in one round trip whatever its version; a v3 array in one request.
    eager = expect_group and not store.channel.direct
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
        if take(".zarray") is None:
            await read_all([".zmetadata"])
    nodes = None
    if (zmetadata := take(".zmetadata")) is not None:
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
    take("zarr.json", denied_is_absent=False)
    return None


async def change_file(
    store: OpenedStore, name: str, change: Callable[[Document | None], Awaitable[Document | None]]
) -> Document | None:
    """Compare and swap a JSON file. `change` may be called again, also on its own result."""

    async def attempt() -> Document | None:
        old, version = await read_file(store, name)
        # By repr, since to Python 1, 1.0 and True are equal.
        if (new := await change(old)) is None or repr(new) == repr(old):
            return old
        with naming(store.locate(name)):
            data = documents.serialize(new)
        await store.channel.write(store.folder + name, [data], old is None, version)
        return documents.parse(data)

    return await store.channel.until_no_conflict(attempt)


async def change_field(
    store: OpenedStore, document: Document, field: str, change: Callable[[object], object]
) -> object:
    """Change one field of a stored node, and return it. All others stay, known to us or not."""
    v2_attributes = document["zarr_format"] == 2 and field == "attributes"
    name = ".zattrs" if v2_attributes else [*documents.stored_files(document)][-1]

    async def apply(old: Document | None) -> Document | None:
        if v2_attributes:
            return documents.expect(change(old), dict, "attributes")
        if old is None:
            raise NotFoundError(f"{store.locate(name)}: no longer exists")
        return old | {field: change(old.get(field))}

    stored = await change_file(store, name, apply) or {}
    await tell_ancestors(store, document["zarr_format"])
    return stored if v2_attributes else stored[field]


async def tell_ancestors(store: OpenedStore, zarr_format: int, replaced: bool = False) -> None:
    """Bring the node up to date in the consolidated metadata of the groups that it is in."""
    name = "zarr.json" if zarr_format == 3 else ".zmetadata"
    # A v2 group is listed in its own `.zmetadata`.
    group = store.parent() if zarr_format == 3 else store
    while group is not None:
        path = store.prefix.removeprefix(group.prefix).lstrip("/")

        async def update(file: Document | None, path: str = path) -> Document | None:
            if file is None:
                return None
            v3 = zarr_format == 3
            nodes = consolidated.from_group(file) if v3 else consolidated.from_zmetadata(file)
            if nodes is None:
                return None
            gone = [p for p in nodes if p == path or (replaced and p.startswith(f"{path}/"))]
            nodes = {p: node for p, node in nodes.items() if p not in gone}
            if (found := await find(store)) and found.document["zarr_format"] == zarr_format:
                nodes[path] = found.document
            return (
                consolidated.into_group(file, nodes)
                if v3
                else file | consolidated.to_zmetadata(nodes)
            )

        try:
            marker, _ = await read_file(group, "zarr.json" if zarr_format == 3 else ".zgroup")
        except (AccessDeniedError, MetadataError):  # beyond what is ours
            return
        if marker is None and group is not store:
            return
        if zarr_format == 2 or (marker or {}).get("consolidated_metadata"):
            await change_file(group, name, update)
        group = group.parent()
