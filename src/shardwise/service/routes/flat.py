"""/flat: the same hierarchy as if unsharded, each inner chunk an object of its own."""

import asyncio
import contextlib
import posixpath

from shardwise.concurrency import runtime
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import CorruptDataError, MetadataError, NotFoundError
from shardwise.format import consolidated, documents
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.checks import GoneError, OutdatedError
from shardwise.nodes.files import naming, read_file
from shardwise.plan.tiling import Position
from shardwise.service.datasets.folders import nodes_below
from shardwise.service.datasets.mounts import Mount
from shardwise.service.protocol.content import BINARY, JSON, ResponsePlan, send_bytes, version_of
from shardwise.service.protocol.exchange import PIECE, Answer, Exchange, Response
from shardwise.service.protocol.small_response import SmallResponse
from shardwise.service.routes import listing, raw
from shardwise.storage.versions import NEVER, now
from shardwise.store.blocking import BufferReader
from shardwise.store.contract import Buffer

NEAR = 16  # chunks along each axis; those further apart would only wait for one another
WINDOW = 0.002  # seconds in which the rest of a viewer's burst gathers, behind its first request
CONSOLIDATING_SECONDS = 2.0  # how long a group's metadata may wait for that of its members


def flatten(document: Document) -> Document:
    """A node's metadata without the shards."""
    if document.get("node_type") == "group":
        if (nodes := consolidated.from_group(document)) is None:
            return document
        for path, node in nodes.items():
            with contextlib.suppress(MetadataError):  # that array's fault, and not the group's
                nodes[path] = flatten(documents.check_node(node))
        field = document["consolidated_metadata"] | {"metadata": nodes}
        return document | {"consolidated_metadata": field}
    metadata = ArrayMetadata(document)
    if not metadata.sharding:
        return document
    return document | {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [*metadata.chunks]}},
        "codecs": [codec.stored for codec in metadata.codec_chain.of_chunks()],
    }


def answer(exchange: Exchange, mount: Mount, key: str) -> Answer:
    path, _, name = key.rpartition("/")
    if name == "zarr.json":
        return _metadata(exchange, mount, path)
    if name == ".zmetadata":
        return _zmetadata(exchange, mount, path)
    return _from_memory(exchange, mount, key) or _chunk(exchange, mount, key.rstrip("/"))


def _from_memory(exchange: Exchange, mount: Mount, key: str) -> SmallResponse | None:
    if (owner := mount.nodes.peek_owner(key)) is None:
        return None
    array, rest = owner
    chunk = array.metadata.position(rest)
    if chunk is None or not (found := array.peek_encoded(chunk)) or len(found[0]) > PIECE:
        return None
    data, label = found
    _check_length(array, chunk, len(data))
    mount.counts.bytes_from_memory += len(data)
    # The digest would take a fifth of the answer's time.
    kept, name = runtime.current().budget.chunks, (mount.identity, key, label, array.scope)
    if (version := kept.get(name)) is None:
        kept.put(name, version := version_of(data), len(key))
    return ResponsePlan(exchange, len(data), version, BINARY).at_once(BufferReader(data))


async def _as_stored(exchange: Exchange, mount: Mount, key: str) -> Response:
    stored = raw.answer(exchange, mount, key)
    return stored if isinstance(stored, SmallResponse) else await stored


async def _chunk(exchange: Exchange, mount: Mount, key: str) -> Response:
    # What remembered metadata cannot explain may be an array that has grown or been replaced.
    for afresh in (False, True):
        if (owner := await mount.nodes.owner(key, afresh)) is None:
            continue
        try:
            if response := await _chunk_of(exchange, mount, key, *owner):
                return response
            if afresh:
                raise NotFoundError
        except (CorruptDataError, OutdatedError, GoneError):
            if afresh or exchange.begun is not None:
                raise
    if listing.CHUNK_OF_V3.search(key):
        await mount.objects.head(key)
        raise GoneError  # it is stored ahead of its metadata, and may be a whole shard
    return await _as_stored(exchange, mount, key)


async def _chunk_of(
    exchange: Exchange, mount: Mount, key: str, array: StoredArray, rest: str
) -> Response | None:
    """Finds the chunk that a key names. None if the array has no such chunk."""
    metadata = array.metadata
    if not metadata.shards:
        return await _unsharded_chunk(exchange, mount, key, array)
    chunk = metadata.position(rest)
    if chunk is None or any(
        c * n >= end for c, n, end in zip(chunk, metadata.chunks, metadata.shape)
    ):
        return None
    async with mount.memory.hold(exchange, metadata.codec.nbytes) as lower:
        if (data := await _read_gathered(mount, array, chunk)) is None:
            raise NotFoundError
        _check_length(array, chunk, len(data))
        lower(len(data))
        return await send_bytes(exchange, data, BINARY)


async def _read_gathered(mount: Mount, array: StoredArray, chunk: Position) -> Buffer | None:
    """Reads a chunk. Requests for its neighbours that come with it join the same read."""

    async def read_all(chunks: list[Position]) -> dict[Position, Buffer | None]:
        found = await array.read_encoded(chunks)
        # Copies, since a view would keep the whole merged range alive for one slow client.
        return {at: None if data is None else bytes(data) for at, data in zip(chunks, found)}

    if not array.store.latency:
        return (await array.read_encoded([chunk]))[0]
    area = array, array.metadata.find_chunk(chunk)[0], tuple(at // NEAR for at in chunk)
    chunks: dict[Position, Buffer | None] = await mount.under_way.gather(
        area, chunk, read_all, window=WINDOW
    )
    return chunks[chunk]


async def _unsharded_chunk(
    exchange: Exchange, mount: Mount, key: str, array: StoredArray
) -> Response:
    """Passes an object on as it comes, once a check of the metadata has covered its reply."""
    check, max_age = array.check, array.options.max_age
    assert check
    began, slack = NEVER if max_age else now(), max(max_age, check.slack)

    async def confirm() -> None:
        await check.confirm(began, now(), slack)

    async with check.in_use():
        if not check.is_immediate:
            check.ask(began, now(), slack)  # beside the request, so it costs no round trip
        exchange.before_streaming = confirm
        try:
            response = await _as_stored(exchange, mount, key)
        except NotFoundError:
            await confirm()
            raise
        finally:
            exchange.before_streaming = None
        if exchange.begun is None:
            await confirm()
        return response


def _check_length(array: StoredArray, chunk: Position, length: int) -> None:
    """Raises for a chunk of the wrong length, which a lenient client would show as values."""
    chain = array.metadata.codec.chain
    if not length or (chain.exact and length != chain.encoded_size):
        raise array.damaged(chunk, f"it cannot have {length} bytes")


async def _metadata(exchange: Exchange, mount: Mount, path: str) -> Response:
    folder = mount.nodes.folder(path)
    if (document := (await read_file(folder, "zarr.json")).document) is None:
        await mount.nodes.check_not_unfinished(path)
        raise NotFoundError
    with naming(folder.locate("zarr.json")):
        document = documents.check_node(document)
        if document["node_type"] == "group" and consolidated.from_group(document) is None:
            nodes = await _nodes_below(mount, path, 3)
            document = document if nodes is None else consolidated.into_group(document, nodes)
        stored, document = document, flatten(document)
    return await _send_made(exchange, mount, posixpath.join(path, "zarr.json"), document, stored)


async def _send_made(
    exchange: Exchange, mount: Mount, key: str, document: Document, stored: Document
) -> Response:
    version = version_of(data := documents.serialize(document))
    mount.note_shown(key, version, stored)
    return await send_bytes(exchange, data, JSON, version=version)


async def _zmetadata(exchange: Exchange, mount: Mount, path: str) -> Response:
    key = posixpath.join(path, ".zmetadata")
    with contextlib.suppress(NotFoundError):
        return await _as_stored(exchange, mount, key)
    found, array = await mount.nodes.load(path)
    is_group = found and not array and found.document["zarr_format"] == 2
    if not (found and is_group) or (nodes := await _nodes_below(mount, path, 2)) is None:
        raise NotFoundError
    document = consolidated.to_zmetadata(nodes | {"": found.document})
    return await _send_made(exchange, mount, key, document, found.document)


async def _nodes_below(mount: Mount, path: str, zarr_format: int) -> Nodes | None:
    """Walks a group. None if that fails or takes too long; the client then lists it itself."""

    async def walk() -> Nodes | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CONSOLIDATING_SECONDS):
                return await nodes_below(mount.nodes, path, zarr_format)
        return None

    nodes: Nodes | None = await mount.under_way.get((path, zarr_format), walk, fresh=True)
    return nodes
