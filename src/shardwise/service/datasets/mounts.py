"""The data sets: their names, their stores, and which keys may be asked of them."""

import contextlib
import functools
import os
import posixpath
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

from shardwise.concurrency import runtime
from shardwise.concurrency.coalescing import Coalescer
from shardwise.engine.options import Options
from shardwise.errors import AccessDeniedError, InvalidArgumentError, MetadataError, NotFoundError
from shardwise.format.documents import Document
from shardwise.nodes.finding import find, here_or_inside, node_folder
from shardwise.service.datasets.confined import ConfinedStore
from shardwise.service.datasets.memory import Memory
from shardwise.service.datasets.nodes import OpenNodes
from shardwise.service.datasets.objects import CachedObjects
from shardwise.service.protocol.exchange import HTTPError
from shardwise.service.protocol.tokens import ALL
from shardwise.storage.base import Storage
from shardwise.storage.folders import folder_of
from shardwise.storage.opening import StoreLike, resolve, storage_for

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
    # Empty parts are dropped: zarr-python 3.1 adds a slash to an address that ends in one.
    key = re.sub("/+", "/", key).removeprefix("/")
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


@dataclass(frozen=True)
class MountSpec:
    """A data set as the operator named it. A reload leaves one that is equal as it is."""

    store: Storage = field(compare=False)
    identity: object = field(repr=False)
    max_age: int
    url: str = field(compare=False)
    """As it may be shown, before any link is followed."""


def open_mount(url: StoreLike, options: Mapping[str, Any], max_age: int) -> MountSpec:
    """It sends no request, so workers may be forked afterwards."""
    store = named = node_folder(resolve(url, options, confine=ConfinedStore))
    if path := folder_of(store).real_path():
        if not folder_of(store).is_made():
            raise NotFoundError(f"{store.url}: no such folder")
        store = storage_for(ConfinedStore(str(path)), "")
    return MountSpec(store, (str(url), options, str(path)), max_age, named.url)


def is_name(text: object) -> bool:
    """Whether it can be one part of a key."""
    return isinstance(text, str) and bool(re.fullmatch(_PART, text))


def check_name(name: str) -> str:
    if not is_name(name) or name == ALL:
        raise InvalidArgumentError(f"mounts.{name!r:.80}: a name must be one part of a URL's path")
    return name


def open_arguments(
    arguments: Sequence[str], options_for: Callable[[str], Mapping[str, Any]], max_age: int
) -> dict[str, MountSpec]:
    """From each `[NAME=]URL`."""
    mounts = {}
    for argument in arguments:
        named = None if os.path.exists(argument) else _NAMED.fullmatch(argument)
        url = named[2] if named else argument.strip()
        mount = open_mount(url, options_for(url), max_age)
        folder = mount.url.partition("|icechunk:")[0].rstrip("/")
        name = named[1] if named else folder.rpartition("/")[2]
        if not name or name in mounts:
            raise InvalidArgumentError(f"{mount.url}: needs a name of its own, as in NAME=URL")
        mounts[name] = mount
    return mounts


class Mount:
    """A data set as one worker serves it."""

    def __init__(
        self, name: str, spec: MountSpec, memory: Memory, options: Options, sockets: int
    ) -> None:
        self.name, self.spec, self.memory, self.sockets = name, spec, memory, sockets
        self._options, store = replace(options, max_age=spec.max_age), spec.store
        self._budget = runtime.current().budget.share()
        weakref.finalize(self, self._budget.end_share)  # after a reload, and its last request
        self.identity = object()  # in the cache, which must not keep a replaced mount alive
        self.under_way = Coalescer[Any]()
        """Work that a second client may wait for, rather than repeat."""
        self.is_identified = not store.latency or bool(store.features.referenced)
        """False until the store has shown whether the URL leads into a zip file or the like."""
        self._use(store)

    def _use(self, store: Storage) -> None:
        self.store = store = store.with_quota(self.sockets)
        self.counts = store.counts
        self.nodes = OpenNodes(store, self._options, self._budget)
        self.objects = CachedObjects(store, self._options, self._budget)

    async def identify(self) -> None:
        """Looks into the zip file, references or repository that the URL may lead into."""

        async def look() -> None:
            with contextlib.suppress(AccessDeniedError, MetadataError):
                store, _ = await here_or_inside(self.store, find)
                if store is not self.store:
                    self._use(store)
            self.is_identified = True

        await self.under_way.get(Mount.identify, look)

    def note_shown(self, key: str, version: str, document: Document) -> None:
        """/flat is sending metadata made from this stored document.

        Unless it is what was sent before, no older bytes or arrays may be trusted.
        """
        shown, path = runtime.current().budget.indexes, posixpath.dirname(key)
        if shown.get((self.identity, key)) != version or self.nodes.differs(path, document):
            self.objects.note_change()
            self.nodes.invalidate()
        shown.put((self.identity, key), version, len(key))
