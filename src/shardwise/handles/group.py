"""An open group."""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Coroutine, Mapping
from typing import Any

from shardwise.engine.options import Options
from shardwise.errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    MetadataError,
    NoSuchMemberError,
)
from shardwise.format import documents
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document
from shardwise.handles.array import ArrayHandle
from shardwise.handles.creation import ArrayArguments, NewArray
from shardwise.handles.node import NodeHandle, checked_attributes
from shardwise.handles.timeouts import timed
from shardwise.nodes import commit
from shardwise.nodes.claim import read_task
from shardwise.nodes.files import naming
from shardwise.nodes.finding import Found, children, find
from shardwise.nodes.recovery import find_or_explain
from shardwise.storage.base import Storage
from shardwise.store.contract import folders_above


class GroupHandle(NodeHandle):
    """An open group. With consolidated metadata, `nodes` has the documents of all below it."""

    def __init__(
        self,
        store: Storage,
        document: Document,
        options: Options,
        nodes: Nodes | None = None,
        listed_in: Storage | None = None,
    ) -> None:
        super().__init__(store, document, options)
        self._listed_in = listed_in or store
        """The group whose consolidated metadata `nodes` comes from."""
        # A writer ignores consolidated metadata, since an outdated shape could lose data.
        self.nodes = None if options.writable else nodes

    @functools.cached_property
    def _nodes_by_child(self) -> dict[str, Nodes]:
        below = defaultdict[str, Nodes](dict)
        for path, node in (self.nodes or {}).items():
            child, _, rest = path.partition("/")
            if rest:
                below[child][rest] = node
        return below

    def _member(
        self, path: str, document: Document, nodes: Nodes | None = None
    ) -> "ArrayHandle | GroupHandle":
        store = self.store.child(path)
        with naming(store.url):
            documents.check_node(document)
        listed_in = self._listed_in if self.nodes and path in self.nodes else None
        if document["node_type"] == "array":
            return ArrayHandle(store, document, self.options, listed_in)
        if listed_in:
            child, _, inside = f"{path}/".partition("/")
            below = self._nodes_by_child.get(child, {}).items()
            nodes = {p.removeprefix(inside): node for p, node in below if p.startswith(inside)}
        return GroupHandle(store, document, self.options, nodes, listed_in)

    @timed
    async def member(self, path: str) -> "ArrayHandle | GroupHandle":
        """Opens a member. Unless it is writable it awaits only reads, and may run off the loop."""
        if not (path := self._path(path)):
            return self
        if self.nodes and path in self.nodes:
            return self._member(path, self.nodes[path])
        found = await find_or_explain(self.store.child(path), self.options.writable)
        if not isinstance(found, Found):
            why = f": it {found}" if found else ""
            raise NoSuchMemberError(f"{self.store.url} has no array or group {path!r}{why}")
        return self._member(path, *found)

    @timed
    async def _children(self, unreadable: dict[str, str]) -> Nodes:
        if self.nodes is None:
            return await children(self.store, unreadable)
        return {path: self.nodes[path] for path in sorted(self.nodes) if "/" not in path}

    async def names(self) -> list[str]:
        """The names of the direct members, whether or not we can read them."""
        unreadable = dict[str, str]()
        return sorted([*await self._children(unreadable), *unreadable])

    async def members(
        self, but: str | None = None
    ) -> "list[tuple[str, ArrayHandle | GroupHandle]]":
        """Leaves out nodes of the type `but`, and with a warning those that cannot be read."""
        found, unreadable = [], dict[str, str]()
        for name, document in (await self._children(unreadable)).items():
            try:
                if not but or document.get("node_type") != but:
                    found.append((name, self._member(name, document)))
            except MetadataError as error:
                unreadable[name] = str(error)
        for name, why in sorted(unreadable.items()):
            warnings.warn(f"the member {name!r} is left out: {why}", stacklevel=1)
        return found

    def begin_array(self, name: str, arguments: ArrayArguments) -> Coroutine[Any, Any, ArrayHandle]:
        """Checks on the caller's thread, and returns a coroutine for the loop."""
        new = NewArray(self._new_child(name), self.options, arguments)

        async def finish() -> ArrayHandle:
            await self._check_parents(name)
            return await new.create()

        return finish()

    @timed
    async def create_group(
        self, name: str, attributes: Mapping[str, Any] | None = None, overwrite: bool = False
    ) -> "GroupHandle":
        store, checked = self._new_child(name), checked_attributes(attributes)
        await self._check_parents(name)
        document = await commit.create_group(store, checked, overwrite)
        return GroupHandle(store, document, self.options)

    @timed
    async def require_group(self, name: str) -> "GroupHandle":
        with contextlib.suppress(NoSuchMemberError):
            return _as_group(await self.member(name))
        store = self._new_child(name)
        await self._check_parents(name)
        with contextlib.suppress(AlreadyExistsError):  # another writer came first
            await commit.create_group(store, {}, False)
        return _as_group(await self.member(name))

    @timed
    async def delete(self, name: str) -> None:
        store = self._child_to_change(name)
        with contextlib.suppress(MetadataError):  # a damaged node can go too
            if not (await find(store, consolidated_too=False) or await read_task(store)):
                raise NoSuchMemberError(f"{self.store.url} has no array or group {name!r}")
        await commit.remove(store)

    def _path(self, name: str) -> str:
        if not isinstance(name, str):
            raise InvalidArgumentError(
                f"{self.store.url}: a member's name is a str, not {name!r:.80}"
            )
        return name.strip("/")

    def _new_child(self, name: str) -> Storage:
        store, url = self._child_to_change(name), self.store.url
        if any(part.startswith("__") for part in name.split("/")):
            raise InvalidArgumentError(f"{url}: Zarr allows no node named {name!r}")
        return store

    def _child_to_change(self, name: str) -> Storage:
        self.check_writable()
        self.store.check_still_there()
        parts = self._path(name).split("/")
        if any(part in documents.METADATA_NAMES or not part.strip(".") for part in parts):
            raise InvalidArgumentError(f"{self.store.url}: Zarr allows no node named {name!r}")
        return self.store.child("/".join(parts))

    @timed
    async def _check_parents(self, name: str) -> None:
        """Raises if the nearest node above is an array. The commit makes the groups between."""
        for parent in reversed(folders_above(self._path(name))):
            with contextlib.suppress(NoSuchMemberError):
                _as_group(await self.member(parent))
                return


def _as_group(node: ArrayHandle | GroupHandle) -> GroupHandle:
    if not isinstance(node, GroupHandle):
        raise AlreadyExistsError(f"{node.store.url}: is an array, not a group")
    return node
