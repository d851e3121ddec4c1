"""Everything in a hierarchy: by listing it, or else by following its metadata."""

import collections
import contextlib
import itertools
import logging
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardwise.aio.documents import Found, find, read_file
from shardwise.aio.opening import prepare
from shardwise.conversion import ome
from shardwise.errors import InvalidArgumentError, MetadataError, NotFoundError, NotListableError
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import METADATA_NAMES
from shardwise.store.contract import check_key
from shardwise.traffic.opened import OpenedStore, StoreLike
from shardwise.traffic.tasks import each

OME_XML = "OME/METADATA.ome.xml"
LIKE_A_CHUNK = re.compile(r"(c|[0-9]+)([./][0-9]+)*")

log = logging.getLogger("shardwise")


def node_at(url: StoreLike, storage_options: Mapping[str, Any] | None) -> OpenedStore:
    """The folder that opening the URL would look in."""
    return prepare(url, "r", {"storage_options": storage_options})[0]


def below(store: OpenedStore, path: str) -> OpenedStore:
    return store.child(path) if path else store


def ancestors(path: str) -> list[str]:
    """From the root, whose path is empty, to the parent."""
    parts = path.split("/") if path else []
    return ["/".join(parts[:depth]) for depth in range(len(parts))]


@dataclass
class Survey:
    store: OpenedStore
    nodes: Nodes = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    """Those beside the nodes, such as OME-XML."""
    consolidated: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)
    """What is there, but is left out."""
    _named: set[str] = field(default_factory=set)

    @classmethod
    async def of(cls, store: OpenedStore) -> "Survey":
        self = cls(store)
        if (root := await find(store)) is None:
            raise NotFoundError(
                f"{store.url}: no Zarr array or group there (no zarr.json, .zgroup or .zarray)"
            )
        if self._add("", root):
            try:
                await self._list("")
            except NotListableError:
                await self._follow("", root)
                if "" not in self.nodes:
                    raise NotListableError(self.problems[0]) from None
                log.warning("%s cannot be listed: only what its metadata names is seen", store.url)
        parents = {parent for path in self.nodes for parent in ancestors(path)}
        await each(self._imply_group, sorted(parents - self.nodes.keys()))
        self._name_orphans()
        self.nodes = dict(sorted(self.nodes.items()))
        return self

    def _add(self, path: str, found: Found) -> bool:
        """Whether it is a group."""
        self.nodes[path] = found.document
        if found.nodes:
            self.consolidated.add(path)
        return bool(found.document["node_type"] == "group")

    async def _list(self, path: str) -> None:
        names = [entry.key async for entry in below(self.store, path).list(recursive=False)]
        own = METADATA_NAMES if path in self.nodes else ()

        async def visit(name: str) -> None:
            try:
                child = check_key(posixpath.join(path, name.removesuffix("/")))
                if not name.endswith("/"):
                    self.files.append(child)
                elif not (found := await find(self.store.child(child))) or self._add(child, found):
                    await self._list(child)
            except (MetadataError, InvalidArgumentError) as error:
                self.problems.append(str(error))

        await each(visit, [name for name in names if name and name not in own])

    async def _imply_group(self, path: str) -> None:
        store = self.store.child(path)
        log.warning("%s: holds arrays but has no group metadata; taken as a group", store.url)
        attributes, _ = await read_file(store, ".zattrs")
        self.nodes[path] = {"node_type": "group", "attributes": attributes}
        with contextlib.suppress(ValueError):
            self.files.remove(f"{path}/.zattrs")

    def _name_orphans(self) -> None:
        """A folder with nothing but chunks is an array that has lost its metadata."""
        folders = collections.defaultdict[str, list[str]](list)
        for key in self.files:
            folders[next((p for p in ancestors(key) if p not in self.nodes), "")].append(key)
        self.files = folders.pop("", [])
        for folder, keys in folders.items():
            names = {key[len(folder) + 1 :] for key in keys} - {".zattrs"}
            if names and all(map(LIKE_A_CHUNK.fullmatch, names)):
                self.problems.append(
                    f"{self.store.locate(folder)}: holds chunks, but no .zarray or zarr.json"
                )
            else:
                self.files += keys

    async def _follow(self, path: str, group: Found) -> None:
        attributes = ome.fields_of(group.document)
        tables = ome.texts((group.document.get("attributes") or {}).get("tables"))
        named = {*ome.members(attributes), *tables, *(group.nodes or ())}
        if not (named or attributes or self._is_described(path)):
            del self.nodes[path]
            self.problems.append(
                f"{below(self.store, path).url}: cannot be listed, and has neither OME-Zarr nor "
                "consolidated metadata to name its members"
            )
            return
        # Groups on the way to a member have attributes too.
        usual = {parent for name in named for parent in ancestors(name)[1:]}
        if "multiscales" in attributes:
            usual |= {"labels", "tables"}
        if "bioformats2raw.layout" in attributes:
            usual.add("OME")
            with contextlib.suppress(NotFoundError):
                await self.store.head(xml := posixpath.join(path, OME_XML))
                self.files.append(xml)
        self._named |= {posixpath.join(path, name) for name in named}
        await each(lambda name: self._ask(path, name, name in named), sorted(named | usual))
        if "bioformats2raw.layout" in attributes and "plate" not in attributes:
            series = ome.fields_of(self.nodes.get(posixpath.join(path, "OME"), {})).get("series")
            await each(lambda name: self._ask(path, name, True), ome.texts(series))
            for number in itertools.count():
                if not await self._ask(path, str(number), False):
                    break

    def _is_described(self, path: str) -> bool:
        """Whether the metadata of a group further up tells what is in this one."""
        return (
            posixpath.basename(path) == "OME"
            or not self.consolidated.isdisjoint(ancestors(path))
            or any(name.startswith(f"{path}/") for name in self._named)
        )

    async def _ask(self, parent: str, name: str, promised: bool) -> bool:
        if (path := posixpath.join(parent, name)) in self.nodes:
            return True
        try:
            found = await find(store := self.store.child(path))
        except (MetadataError, InvalidArgumentError) as error:
            self.problems.append(str(error))
            return False
        if found is None and promised:
            log.warning("%s: is named in the metadata, but is not there", store.url)
        if found and path not in self.nodes and self._add(path, found):
            await self._follow(path, found)
        return found is not None
