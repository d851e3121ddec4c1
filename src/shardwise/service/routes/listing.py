"""A folder as a page of links, which is how fsspec, and so zarr-python, lists a web host."""

import html
import posixpath
import re
from urllib.parse import quote

from shardwise.errors import AccessDeniedError, MetadataError, NotFoundError, NotListableError
from shardwise.format.documents import METADATA_NAMES
from shardwise.service.datasets.folders import MOST_NAMES, names_in
from shardwise.service.datasets.mounts import Mount
from shardwise.service.protocol.content import send_bytes
from shardwise.service.protocol.exchange import Exchange, HTTPError, Response

_HEADERS = {"Content-Security-Policy": "default-src 'none'", "Referrer-Policy": "no-referrer"}
CHUNK_OF_V3 = re.compile(r"(^|/)c([./][0-9]+)+$")


def may_be_folder(exchange: Exchange, key: str) -> bool:
    """Whether a key that is no object is worth listing. fsspec leaves out a folder's slash."""
    is_file = CHUNK_OF_V3.search(key) or key.endswith(METADATA_NAMES)
    return not is_file and "Range" not in exchange.request.headers


async def unless_chunk(exchange: Exchange, mount: Mount, key: str) -> Response:
    """Keys like 0.25 and 2024/01 may be groups. As absent chunks, they must not cost a listing."""
    try:
        owner = await mount.nodes.owner(key, afresh=False) if mount.store.latency else None
    except (MetadataError, HTTPError):
        raise NotFoundError from None
    if owner:
        raise NotFoundError
    return await answer(exchange, mount, key)


async def answer(exchange: Exchange, mount: Mount, path: str) -> Response:
    try:
        names = await names_in(mount.nodes.folder(path))
    except (AccessDeniedError, NotListableError):
        names = await _named_in_metadata(mount, path)
    if not names:
        raise NotFoundError
    if len(names) > MOST_NAMES:
        raise HTTPError(400, f"the folder holds more than the {MOST_NAMES:,} names that are listed")
    own = exchange.request.rel_url.raw_path.rpartition("/")[2]
    lines = ["<!doctype html>", "<title>Index of this folder</title>"]
    if own:  # asked for without its slash, so links would lead to the folder above
        lines.append(f'<base href="./{html.escape(own)}/">')
    lines += [f'<a href="{_link(name)}">{html.escape(name)}</a><br>' for name in sorted(names)]
    page = "\n".join(lines).encode(errors="replace")
    return await send_bytes(exchange, page, "text/html; charset=utf-8", _HEADERS)


async def _named_in_metadata(mount: Mount, path: str) -> list[str]:
    """Lists from metadata, where the store cannot. A client would take a 404 for an empty group."""
    is_numbered = posixpath.basename(path).isdecimal()
    found = None if is_numbered else (await mount.nodes.load(path))[0]
    if not found or found.document["node_type"] != "group":
        return []
    if found.nodes is None:
        raise HTTPError(502, "the store cannot be listed, so consolidate this group's metadata")
    return [f"{name}/" for name in found.nodes if "/" not in name]


def _link(name: str) -> str:
    """Clients take a link's text for the name, so no more is escaped than must be."""
    link = re.sub(r"""["'<>&#?%\\\x00-\x1f]|^ """, lambda match: quote(match[0]), name)
    return f"./{link}" if ":" in name or name.startswith("http") else link
