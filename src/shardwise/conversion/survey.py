"""Everything in a hierarchy: by listing it, or else by following its metadata."""

import collections
import contextlib
import itertools
import logging
import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardwise.concurrency.tasks import each
from shardwise.conversion import ome
from shardwise.conversion.paths import ancestors
from shardwise.engine.inventory import vanished
from shardwise.errors import (
    InvalidArgumentError,
    MetadataError,
    NotFoundError,
    NotListableError,
    StoreError,
)
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import METADATA_NAMES, NODE_NAMES, Document
from shardwise.nodes.claim import MARKER
from shardwise.nodes.files import read_file
from shardwise.nodes.finding import Found, find, here_or_inside, node_folder
from shardwise.storage.base import Storage
from shardwise.storage.opening import StoreLike, frozen, resolve
from shardwise.store.contract import check_key, is_scratch
from shardwise.store.references.grants import only_grants
from shardwise.store.registry import BUCKET_SCHEMES, scheme_of

OME_XML = "OME/METADATA.ome.xml"
LEDGER = ".shardwise-source.json"
PROBE = ".shardwise-probe-"
TEMPORARY = ".shardwise-temporary"
LIKE_A_CHUNK = re.compile(r"(c|[0-9]+)([./][0-9]+)*")

log = logging.getLogger("shardwise")


def node_at(url: StoreLike, storage_options: Mapping[str, Any] | None) -> Storage:
    """Finds the folder that opening the URL would look in."""
    return node_folder(resolve(url, storage_options))


def source_and_copy(
    source: StoreLike, copy: StoreLike, storage_options: Mapping[str, Any] | None
) -> tuple[Storage, Storage]:
    """The options go to each URL that names a bucket; if neither does, to the source."""
    source_is_bucket, copy_is_bucket = (
        isinstance(url, str | os.PathLike) and scheme_of(url) in BUCKET_SCHEMES
        for url in (source, copy)
    )
    for_source = storage_options
    if copy_is_bucket and not source_is_bucket and isinstance(storage_options, Mapping):
        for_source = only_grants(storage_options)
    return (
        node_at(source, for_source),
        node_at(copy, storage_options if copy_is_bucket else None),
    )


async def exists(store: Storage, *keys: str) -> bool:
    """Whether any of these files is there."""
    for key in keys:
        with contextlib.suppress(NotFoundError):
            await store.head(key)
            return True
    return False


def is_leftover(key: str) -> bool:
    """Whether a file or folder is our own bookkeeping, or what a killed program has left."""
    is_temporary = key.partition("/")[0] == TEMPORARY
    return is_scratch(key) or is_temporary or posixpath.basename(key).startswith((LEDGER, PROBE))


async def check_attributes(store: Storage, node: Document, listed_size: int) -> None:
    """Raises if a node lacks attributes only because its listed .zattrs could not be read."""
    lacks = node["zarr_format"] == 2 and not node.get("attributes")
    if lacks and listed_size > len("{}\n") and (await read_file(store, ".zattrs")).document != {}:
        raise vanished(store.locate(".zattrs"))


def split_copyable(store: Storage, keys: list[str]) -> tuple[list[str], list[str]]:
    """Returns the listed files that can be copied, and what is wrong with the others."""
    files, problems = [], []
    for key in keys:
        folder, name = posixpath.split(key)
        if name == MARKER:
            problems.append(f"{store.below(folder).url}: is unfinished")
            continue
        try:
            store.check_absent([key])  # a broken link may stand for a file or for a whole node
            files.append(key)
        except StoreError as error:
            problems.append(str(error))
    return files, problems


@dataclass
class Survey:
    store: Storage
    nodes: Nodes = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    """Files that belong to no array and are not Zarr metadata, such as OME-XML."""
    consolidated: dict[str, Nodes] = field(default_factory=dict)
    """For each group that has such metadata, what it says."""
    problems: list[str] = field(default_factory=list)
    """What is there or should be, but is left out."""
    missing: dict[str, str] = field(default_factory=dict)
    """For each node that the metadata names but that is not there, its entry in `problems`."""
    is_listed: bool = True
    """False on a host that shows only what is asked for by name."""
    is_narrowed: bool = False
    _named: set[str] = field(default_factory=set)
    """Paths at which the metadata promises a node."""
    unreadable: set[str] = field(default_factory=set)
    """The paths of the nodes that have an entry in `problems`."""
    unfinished: set[str] = field(default_factory=set)
    """The folders that have a marker, and no node."""

    @classmethod
    async def of(cls, store: Storage, likely: Iterable[str] = ()) -> "Survey":
        """Surveys a store. One that cannot be listed is also asked for the `likely` nodes.

        The survey's own `store` is the one to go on with.
        """

        async def search(where: Storage) -> tuple[Storage, Found] | None:
            found = await find(where := await frozen(where))
            return (where, found) if found else None

        if (outcome := (await here_or_inside(store, search))[1]) is None:
            raise NotFoundError(
                f"{store.url}: no Zarr array or group there (no zarr.json, .zgroup or .zarray)"
            )
        store, root = outcome
        self = cls(store)
        if self._add("", root):
            try:
                await self._list("")
            except NotListableError:
                self.is_listed = False
                await self._follow("", root)
                if "" not in self.nodes:
                    raise NotListableError(self.problems[0]) from None
                await each(lambda path: self._ask("", path), {*likely} - self.unreadable)
                log.warning("%s cannot be listed: only what its metadata names is seen", store.url)
        published = [*self.nodes]
        parents = {parent for path in self.nodes for parent in ancestors(path)}
        await each(self._imply_group, sorted(parents - self.nodes.keys()))
        beside_nodes = {posixpath.join(path, MARKER) for path in published}
        files = [it for it in self.files if it not in beside_nodes]
        self.unfinished = {at for at, name in map(posixpath.split, files) if name == MARKER}
        self.files, unreadable = split_copyable(store, files)
        self.problems += unreadable
        self._name_orphans()
        self._name_missing()
        self.nodes = dict(sorted(self.nodes.items()))
        return self

    def narrow(self, kept: set[str], above: set[str]) -> None:
        """Forgets all but these nodes with what they hold, and the bare groups `above` them."""
        self.is_narrowed = True
        urls = tuple(self.store.locate(path) + end for path in kept for end in "/:")
        self.nodes = {path: it for path, it in self.nodes.items() if path in kept or path in above}
        self.consolidated = {p: it for p, it in self.consolidated.items() if p in self.nodes}
        self.files = [key for key in self.files if not kept.isdisjoint(ancestors(key))]
        self.problems = [problem for problem in self.problems if problem.startswith(urls)]
        self.missing = {path: it for path, it in self.missing.items() if path in kept}

    def _add(self, path: str, found: Found) -> bool:
        """Records a node, and returns whether it is a group."""
        self.nodes[path] = found.document
        if found.nodes:
            self.consolidated[path] = found.nodes
        is_group: bool = found.document["node_type"] == "group"
        if is_group:
            self._named |= {posixpath.join(path, name) for name in self._members(path, found)}
        return is_group

    def name_of(self, path: str) -> str:
        """The name of a node's folder, which the root has too."""
        return posixpath.basename(self.store.below(path).prefix)

    def _fields(self, path: str, document: Document) -> Document:
        return ome.fields_of(document, self.name_of(path))

    def _members(self, path: str, group: Found) -> set[str]:
        """The paths below a group that its metadata names."""
        tables = (group.document.get("attributes") or {}).get("tables")
        tables = ome.texts(tables) if posixpath.basename(path) == "tables" else []
        named = {*ome.members(self._fields(path, group.document)), *tables, *(group.nodes or ())}
        return named - {"", "."}

    def _report(self, path: str, problem: object) -> None:
        self.unreadable.add(path)
        self.problems.append(str(problem))

    def _name_missing(self) -> None:
        for path, node in self.nodes.items():
            series = ome.texts(self._fields(path, node).get("series")) if path else []
            self._named |= {posixpath.join(posixpath.dirname(path), name) for name in series}
        for path in sorted(self._named - self.nodes.keys()):
            if self.unreadable.isdisjoint((path, *ancestors(path))):
                where = self.store.locate(path)
                self.missing[path] = f"{where}: is named in the metadata, but is not there"
                self._report(path, self.missing[path])

    async def _list(self, path: str) -> None:
        store = self.store.below(path)
        names = {key: size async for key, size in store.list(recursive=False)}
        own = METADATA_NAMES if path in self.nodes else ()
        if own:
            await check_attributes(store, self.nodes[path], names.get(".zattrs", 0))
        elif unread := names.keys() & NODE_NAMES:
            raise vanished(store.locate(min(unread)))

        async def visit(name: str) -> None:
            child = posixpath.join(path, name.removesuffix("/"))
            try:
                check_key(child)
                if not name.endswith("/"):
                    self.files.append(child)
                    return
                found = await find(self.store.child(child))
                if not found or self._add(child, found):
                    await self._list(child)
            except (MetadataError, InvalidArgumentError) as error:
                self._report(child, error)

        await each(visit, [n for n in names if n and n not in own and not is_leftover(n)])

    async def _imply_group(self, path: str) -> None:
        store = self.store.child(path)
        log.warning("%s: holds arrays but has no group metadata; taken as a group", store.url)
        attributes = (await read_file(store, ".zattrs")).document
        self.nodes[path] = {"node_type": "group", "attributes": attributes}
        with contextlib.suppress(ValueError):
            self.files.remove(f"{path}/.zattrs")

    def _name_orphans(self) -> None:
        """Reports each folder with nothing but chunks: an array that has lost its metadata."""
        folders = collections.defaultdict[str, list[str]](list)
        for key in self.files:
            folders[next((p for p in ancestors(key) if p not in self.nodes), "")].append(key)
        self.files = folders.pop("", [])
        for folder, keys in folders.items():
            names = [key[len(folder) + 1 :] for key in keys if "/." not in key[len(folder) :]]
            if names and all(map(LIKE_A_CHUNK.fullmatch, names)):
                where = self.store.locate(folder)
                self._report(folder, f"{where}: holds chunks, but no .zarray or zarr.json")
            else:
                self.files += keys

    async def _follow(self, path: str, group: Found) -> None:
        """Asks for the members that a group's metadata names, and for the usual ones."""
        attributes = self._fields(path, group.document)
        named = self._members(path, group)
        told = named or attributes.keys() & {"bioformats2raw.layout", "labels"}
        if not (told or self._is_described(path)):
            del self.nodes[path]
            self._report(
                path,
                f"{self.store.below(path).url}: cannot be listed, and has neither OME-Zarr nor "
                "consolidated metadata to name its members",
            )
            return
        # Groups on the way to a member have attributes too.
        usual = {parent for name in named for parent in ancestors(name)[1:]}
        if "multiscales" in attributes:
            usual |= {"labels", "tables"}
        if "bioformats2raw.layout" in attributes:
            usual.add("OME")
            xml = posixpath.join(path, OME_XML)
            if await exists(self.store, xml):
                self.files.append(xml)
        await each(lambda name: self._ask(path, name), sorted(named | usual))
        if "bioformats2raw.layout" in attributes and "plate" not in attributes:
            listing = posixpath.join(path, "OME")
            series = self._fields(listing, self.nodes.get(listing, {})).get("series")
            await each(lambda name: self._ask(path, name), ome.texts(series))
            for number in itertools.count():
                if not await self._ask(path, str(number)):
                    break

    def _is_described(self, path: str) -> bool:
        """Whether the metadata of a group further up tells what is in this one."""
        return (
            posixpath.basename(path) == "OME"
            or not self.consolidated.keys().isdisjoint(ancestors(path))
            or any(name.startswith(f"{path}/") for name in self._named)
        )

    async def _ask(self, parent: str, name: str) -> bool:
        """Looks for a node by name, and returns whether it is there."""
        path = posixpath.join(parent, name)
        if path in self.nodes:
            return True
        try:
            found = await find(self.store.child(path))
        except (MetadataError, InvalidArgumentError) as error:
            self._report(path, error)
            return False
        if found and path not in self.nodes and self._add(path, found):
            await self._follow(path, found)
        return found is not None
