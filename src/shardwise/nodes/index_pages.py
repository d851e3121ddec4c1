"""A group's folders, from the index page that our service and many web servers make for it."""

import contextlib
import html
import re
from urllib.parse import unquote

from shardwise.errors import AccessDeniedError, MetadataError
from shardwise.format.documents import NODE_NAMES
from shardwise.nodes.files import read_bytes
from shardwise.storage.base import Storage

_TITLE = re.compile(r"<title>\s*(Index of|Directory listing)", re.IGNORECASE)
_LINK = re.compile(r"""<a\s[^<>]*?href=["'](?:\./)?([^"'/?#:]+/?)["']""", re.IGNORECASE)


async def folders_on_index_page(store: Storage) -> list[str] | None:
    """None unless a server made the page and it shows the metadata: any page may stand there."""
    with contextlib.suppress(AccessDeniedError, MetadataError):
        page = ((await read_bytes(store, "")).data or b"").decode(errors="replace")
        names = {unquote(html.unescape(link)) for link in _LINK.findall(page)} - {"./", "../"}
        if _TITLE.search(page) and not names.isdisjoint(NODE_NAMES):
            return [name for name in names if name.endswith("/") and "/" not in name[:-1]]
    return None
