"""/catalog: what the page shows of a node."""

import contextlib
import json
from typing import Any

from shardwise.errors import NotListableError
from shardwise.nodes.finding import Found
from shardwise.service.datasets.mounts import Mount
from shardwise.service.protocol.exchange import Exchange, Response

MOST_MEMBERS = 1000


async def answer(exchange: Exchange, mount: Mount, path: str) -> Response:
    found, array = await mount.nodes.load(path)
    document = found.document if found else {}
    told: dict[str, Any] = {
        "kind": document.get("node_type", "folder"),
        "zarr_format": document.get("zarr_format"),
        # A browser's parser refuses the bare NaN that Python's writers leave.
        "attributes": json.loads(json.dumps(document.get("attributes") or {}), parse_constant=str),
    }
    if array is None:
        members = sorted(await _members(mount, path, found))
        told |= {"members": members[:MOST_MEMBERS], "more": len(members) > MOST_MEMBERS}
    else:
        told |= {"dtype": str(array.metadata.dtype), "fill_value": str(array.metadata.fill[()])}
        told |= {
            n: getattr(array.metadata, n) for n in ("shape", "chunks", "shards", "dimension_names")
        }
    return exchange.reply_json(told)


async def _members(mount: Mount, path: str, found: Found | None) -> list[str]:
    if found and found.nodes is not None:
        return [name for name in found.nodes if "/" not in name]
    names = []
    listing: Any = mount.nodes.folder(path).list(recursive=False)
    with contextlib.suppress(NotListableError):
        async with contextlib.aclosing(listing):
            async for entry in listing:
                if entry.key.endswith("/"):
                    names.append(entry.key[:-1])
                if len(names) > MOST_MEMBERS:
                    break
    return names
