"""A folder's entries, from the index page that our service and many web servers make for it."""

import html
import re
from urllib.parse import unquote

from shardwise.format.documents import NODE_NAMES

LONGEST_PAGE = 16 << 20
_LINK = re.compile(r"""<a\s[^>]*?href=["'](?:\./)?([^"'/?#:]+/?)["']""", re.IGNORECASE)


def names_in(page: str) -> set[str] | None:
    """None unless it links to a node's metadata, since any other page may stand at that address."""
    names = {unquote(html.unescape(link)) for link in _LINK.findall(page)} - {"./", "../"}
    names = {name for name in names if "/" not in name[:-1]}
    return None if names.isdisjoint(NODE_NAMES) else names
