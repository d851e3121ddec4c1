"""The data sets: their names, their stores, and which keys may be asked of them."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from shardwise.errors import InvalidArgumentError, NotFoundError
from shardwise.format.documents import METADATA_NAMES
from shardwise.plan.ranges import Span, merge
from shardwise.service.confined import ConfinedStore
from shardwise.service.exchange import HTTPError
from shardwise.service.memory import Memory
from shardwise.service.nodes import Nodes
from shardwise.service.ranges import Range
from shardwise.store.contract import Buffer, ObjectInfo
from shardwise.store.local import LocalStore
from shardwise.traffic.opened import OpenedStore, resolve
from shardwise.traffic.tasks import each

LONGEST_KEY = 1024  # bytes, as on S3
MOST_KEY_PARTS = 64

_NAMED = re.compile(r"\s*([\w][\w. -]*?)\s*=\s*(.*)", re.DOTALL)
_PART = r"(?!\.\.?(?:/|$))[^/\\\x00-\x1f\x7f\ud800-\udfff]{1,255}"
_KEY = re.compile(rf"{_PART}(?:/{_PART}){{0,{MOST_KEY_PARTS - 1}}}").fullmatch


@functools.lru_cache(1024)
def split_path(path: str) -> tuple[str, str]:
    """The data set's name, and a key that cannot lead out of it."""
    try:
        name, _, key = unquote(path, errors="strict").partition("/")
    except UnicodeError:
        raise HTTPError(400, "the path is not UTF-8") from None
    if key:
        _check_key(key.removesuffix("/"))
    return name, key


def _check_key(key: str) -> None:
    fits = key.isascii() or all(len(p.encode(errors="replace")) < 256 for p in key.split("/"))
    if not (fits and _KEY(key) and len(key.encode()) <= LONGEST_KEY):
        raise HTTPError(
            400,
            f"a key has at most {LONGEST_KEY} bytes, in at most {MOST_KEY_PARTS} parts of 1 to "
            "255; no part is '.' or '..', or holds a backslash or a control character",
        )


def open_stores(
    arguments: Sequence[str], options_for: Callable[[str], Mapping[str, Any]]
) -> dict[str, OpenedStore]:
    """From each `[NAME=]URL`. It sends no request, so workers may be forked afterwards."""
    stores = {}
    for argument in arguments:
        named = None if os.path.exists(argument) else _NAMED.fullmatch(argument)
        url = named[2] if named else argument.strip()
        store = resolve(url, options_for(url))
        if store.prefix.rpartition("/")[2] in METADATA_NAMES:
            store = store.parent() or store
        name = named[1] if named else store.url.rstrip("/").rpartition("/")[2]
        if isinstance(store.backend, LocalStore):
            if not os.path.isdir(store.url):
                raise NotFoundError(f"{store.url}: no such folder")
            store = OpenedStore(ConfinedStore(store.url), "")
        if not name or name in stores:
            raise InvalidArgumentError(f"{store.url}: needs a name of its own, as in NAME=URL")
        stores[name] = store
    return stores


class Mount:
    """A data set as one worker serves it."""

    def __init__(self, name: str, store: OpenedStore, memory: Memory) -> None:
        self.name, self.store, self.memory = name, store, memory
        self.direct, self.counts = store.channel.direct, store.channel.counts
        self.nodes = Nodes(store)

    async def fetch_ranges(
        self, key: str, ranges: list[Range], pinned: ObjectInfo
    ) -> dict[Range, Buffer]:
        """As `read_ranges`, but at the version that an ETag has promised. None may overlap."""
        channel, ordered, found = self.store.channel, sorted(ranges), dict[Range, Buffer]()
        starts, stops = np.array(ordered).T
        link, limit = channel.endpoint.link, channel.endpoint.limiter.limit
        total = int((stops - starts).sum())

        async def fetch(span: Span) -> None:
            data = await channel.fetch_long(self.store.folder + key, *span[:2], pinned, 0.01)
            for start, stop in ordered[span.ranges]:
                found[start, stop] = bytes(data[start - span.start : stop - span.start])

        await each(fetch, merge(starts, stops, link.gap(limit), link.longest(total)))
        return found
