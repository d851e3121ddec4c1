"""/flat: the same hierarchy as if unsharded, each inner chunk an object of its own."""

import contextlib

from shardwise.aio.array import Array
from shardwise.aio.documents import naming, read_file
from shardwise.errors import CorruptDataError, MetadataError, NotFoundError
from shardwise.format import consolidated, documents
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.plan.tiling import Position
from shardwise.service import raw
from shardwise.service.content import BINARY, send_bytes
from shardwise.service.exchange import Exchange, Response
from shardwise.service.gathering import Gatherer
from shardwise.service.mounts import Mount
from shardwise.service.whole import Whole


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
    listed = [documents.extension(codec, "a codec") for codec in document["codecs"]]
    at = [name for name, _ in listed].index("sharding_indexed")
    # Transposes before the shard apply to each chunk alike. Codecs after it go with it.
    return document | {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [*metadata.chunks]}},
        "codecs": [*document["codecs"][:at], *listed[at][1]["codecs"]],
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
        if not array.shards:
            break
        chunk = array._metadata.position(rest)
        if chunk is None or any(
            c * n >= end for c, n, end in zip(chunk, array.chunks, array.shape)
        ):
            if afresh:
                raise NotFoundError
            continue
        async with mount.memory.hold(array._metadata.codec.nbytes):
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
    return stored if isinstance(stored, Whole) else await stored


def _check_length(array: Array, chunk: Position, length: int) -> None:
    """All that can be told without decoding. A lenient client would show such bytes as values."""
    chain = array._metadata.codec.chain
    if not length or (chain.exact and length != chain.encoded_size):
        position, cell = array._metadata.find_chunk(chunk)
        raise array._engine.objects.damaged(position, f"it cannot have {length} bytes", cell)


async def _metadata(exchange: Exchange, mount: Mount, path: str) -> Response:
    folder = mount.nodes.folder(path)
    if (document := (await read_file(folder, "zarr.json"))[0]) is None:
        raise NotFoundError
    mount.nodes.note(path, document)
    with naming(folder.locate("zarr.json")):
        data = documents.serialize(flatten(documents.check_node(document)))
    return await send_bytes(exchange, data, "application/json")
