"""/catalog: what the page shows of a node; with a selection, its values as people read them."""

import contextlib
import json
import math
from typing import Any

from shardwise.concurrency import runtime
from shardwise.errors import AccessDeniedError, NotFoundError, NotListableError
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.finding import Found
from shardwise.service.datasets.folders import MOST_NAMES, names_in
from shardwise.service.datasets.mounts import Mount
from shardwise.service.protocol.content import BINARY, JSON, send_bytes
from shardwise.service.protocol.exchange import Exchange, HTTPError, Response
from shardwise.service.routes import slices
from shardwise.service.routes.meaning import Meaning

MOST_TEXTS = 20_000


async def answer(largest: int, exchange: Exchange, mount: Mount, path: str) -> Response:
    if "select" in exchange.request.query:
        return await slices.with_retry(mount, lambda: _values(largest, exchange, mount, path))
    found, array = await mount.nodes.load_finished(path)
    document = found.document if found else {}
    attributes = document.get("attributes") or {}
    body: dict[str, Any] = {
        "kind": document.get("node_type", "folder"),
        "zarr_format": document.get("zarr_format"),
        # A browser's parser refuses the bare NaN that Python's writers leave.
        "attributes": json.loads(json.dumps(attributes), parse_constant=str),
        # It would also round an integer of more than 53 bits.
        "attributes_text": json.dumps(attributes, indent=2, ensure_ascii=False),
    }
    if array is None:
        body |= await _members(mount, path, found)
    else:
        body |= _about(array.metadata)
    return await send_bytes(exchange, json.dumps(body).encode(), JSON)


def _about(metadata: ArrayMetadata) -> dict[str, Any]:
    meaning, wrapped = Meaning(metadata), metadata.sharding and metadata.sharding.wrappers
    return {
        **{name: getattr(metadata, name) for name in ("shape", "chunks", "shards")},
        "dtype": str(metadata.dtype),
        "itemsize": metadata.dtype.itemsize,
        "fill_value": str(metadata.fill[()]),
        "decoded_together": metadata.object_shape if wrapped else metadata.chunks,
        "dimension_names": meaning.names,
        "units": meaning.units,
        "has_numbers": meaning.has_numbers,
        "numbers_are_exact": meaning.numbers_are_exact,
    }


async def _members(mount: Mount, path: str, found: Found | None) -> dict[str, Any]:
    if found and found.nodes is not None:
        return {"members": sorted(name for name in found.nodes if "/" not in name)}
    with contextlib.suppress(AccessDeniedError, NotListableError):
        names = await names_in(mount.nodes.folder(path))
        if not (names or found):
            raise NotFoundError
        members = sorted(name[:-1] for name in names if name.endswith("/"))
        return {"members": members, "more": len(names) > MOST_NAMES}
    if path and not found:
        raise NotFoundError
    return {"members": [], "unlisted": True}


async def _values(largest: int, exchange: Exchange, mount: Mount, path: str) -> Response:
    query = exchange.request.query
    index, array = slices.parse_index(query["select"]), await slices.array_at(mount, path)
    chosen = slices.choose(largest, array.metadata, index)
    meaning, count = Meaning(array.metadata), math.prod(chosen.shape)
    as_text = "text" in query or not meaning.has_numbers
    if as_text and count > MOST_TEXTS:
        raise HTTPError(400, f"{count:,} values are past the limit of {MOST_TEXTS:,} for text")
    memory = count * (array.metadata.dtype.itemsize + (400 if as_text else 24))
    async with mount.memory.hold(exchange, slices.weight(array.metadata, chosen, memory)) as lower:
        values, work = await slices.read(mount, array, chosen), runtime.current().work
        if as_text:
            data, kind, headers = json.dumps(await work(meaning.texts, values)).encode(), JSON, {}
        else:
            values = await work(meaning.numbers, values)
            data, kind, headers = values.tobytes(), BINARY, {"X-Dtype": values.dtype.str}
        del values
        lower(len(data))
        return await send_bytes(exchange, data, kind, headers)
