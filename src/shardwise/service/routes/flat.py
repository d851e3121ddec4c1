"""/flat: the same hierarchy as if unsharded, each inner chunk an object of its own."""

import contextlib

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import CorruptDataError, MetadataError, NotFoundError
from shardwise.format import consolidated, documents
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.files import naming, read_file
from shardwise.plan.tiling import Position
from shardwise.service.datasets.mounts import Mount
from shardwise.service.protocol.content import BINARY, send_bytes
from shardwise.service.protocol.exchange import Exchange, Response
from shardwise.service.protocol.small_response import SmallResponse
from shardwise.service.routes import raw
from shardwise.service.routes.gathering import Gatherer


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


async def answer(gatherer: Gatherer, exchange: Exchange, mount: Mount, key: str) -> Response:
    path, _, name = key.rpartition("/")
    if name == "zarr.json":
        return await _metadata(exchange, mount, path)
    # What remembered metadata cannot explain may be an array that has grown or been replaced.
    for afresh in (False, True):
        if (owner := await mount.nodes.owner(key, afresh)) is None:
            continue
        array, rest = owner
        if not array.metadata.shards:
            break
        chunk = array.metadata.position(rest)
        if chunk is None or any(
            c * n >= end for c, n, end in zip(chunk, array.metadata.chunks, array.metadata.shape)
        ):
            if afresh:
                raise NotFoundError
            continue
        async with mount.memory.hold(array.metadata.codec.nbytes):
            try:
                if (data := await gatherer.read(array, chunk)) is not None:
                    _check_length(array, chunk, len(data))
            except CorruptDataError:
                if afresh:
                    raise
                continue
            if data is None:
                raise NotFoundError
            return await send_bytes(exchange, data, BINARY)
    stored = raw.answer(exchange, mount, key)
    return stored if isinstance(stored, SmallResponse) else await stored


def _check_length(array: StoredArray, chunk: Position, length: int) -> None:
    """All that can be told without decoding. A lenient client would show such bytes as values."""
    chain = array.metadata.codec.chain
    if not length or (chain.exact and length != chain.encoded_size):
        raise array.damaged(chunk, f"it cannot have {length} bytes")


async def _metadata(exchange: Exchange, mount: Mount, path: str) -> Response:
    folder = mount.nodes.folder(path)
    if (document := (await read_file(folder, "zarr.json")).document) is None:
        raise NotFoundError
    mount.nodes.note(path, document)
    with naming(folder.locate("zarr.json")):
        data = documents.serialize(flatten(documents.check_node(document)))
    return await send_bytes(exchange, data, "application/json")
