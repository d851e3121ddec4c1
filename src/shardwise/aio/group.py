"""The asynchronous group."""

import contextlib
from collections.abc import Coroutine, Mapping
from typing import Any, Unpack

from shardwise import runtime
from shardwise.aio import creation, hierarchy
from shardwise.aio.array import Array
from shardwise.aio.creation import ArrayArguments
from shardwise.aio.documents import children, find, naming
from shardwise.aio.node import Node, Options
from shardwise.errors import AlreadyExistsError, InvalidArgumentError, NoSuchMemberError
from shardwise.format import documents
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document
from shardwise.traffic.opened import OpenedStore


class Group(Node):
    """A Zarr group for asyncio programs. Its members are opened with its own options."""

    def __init__(
        self, store: OpenedStore, document: Document, options: Options, nodes: Nodes | None = None
    ) -> None:
        super().__init__(store, document, options)
        # A writer goes by the real nodes: acting on an outdated shape could lose data.
        self._nodes = None if options.writable else nodes

    def __repr__(self) -> str:
        return f"<shardwise.aio.Group {self.url}>"

    def _member(self, path: str, document: Document, nodes: Nodes | None = None) -> "Array | Group":
        store = self._store.child(path)
        with naming(store.url):
            documents.check_node(document)
        if document["node_type"] == "array":
            return Array(store, document, self._options)
        if self._nodes is not None and path in self._nodes:
            below = f"{path}/"
            nodes = {
                p.removeprefix(below): n for p, n in self._nodes.items() if p.startswith(below)
            }
        return Group(store, document, self._options, nodes)

    async def getitem(self, path: str) -> "Array | Group":
        """The array or group at a path such as "labels/0". Raises a `KeyError`."""
        if not (path := self._path(path)):
            return self
        if self._nodes and path in self._nodes:
            return self._member(path, self._nodes[path])
        finding = find(self._store.child(path))
        found = await (finding if self._store.channel.direct else runtime.current().call(finding))
        if found is None:
            raise NoSuchMemberError(f"{self.url} has no array or group {path!r}")
        return self._member(path, *found)

    async def _children(self) -> Nodes:
        if self._nodes is None:
            return await runtime.current().call(children(self._store))
        return {path: self._nodes[path] for path in sorted(self._nodes) if "/" not in path}

    async def keys(self) -> list[str]:
        """The names of the arrays and groups directly in this one, sorted."""
        return [*await self._children()]

    async def members(self) -> "list[tuple[str, Array | Group]]":
        return await self._members("array", "group")

    async def _members(self, *kinds: str) -> "list[tuple[str, Array | Group]]":
        """The others are not opened, so one that we cannot read is not in the way."""
        nodes = (await self._children()).items()
        skipped = {"array", "group"} - {*kinds}
        return [(n, self._member(n, d)) for n, d in nodes if d.get("node_type") not in [*skipped]]

    async def create_array(self, name: str, **arguments: Unpack[ArrayArguments]) -> Array:
        """As `create_array`. Missing groups on the way are made."""
        return await self._begin_array(name, arguments)

    def _begin_array(self, name: str, arguments: ArrayArguments) -> Coroutine[Any, Any, Array]:
        """Checks and converts on the caller's thread, since lazy data may itself need the loop."""
        plan = creation.ArrayPlan(self._new_child(name), self._options, arguments)

        async def finish() -> Array:
            await self._make_parents(name)
            return await plan.carry_out()

        return finish()

    async def create_group(
        self, name: str, *, attributes: Mapping[str, Any] | None = None, overwrite: bool = False
    ) -> "Group":
        store, document = self._new_child(name), creation.group_document(attributes)
        await self._make_parents(name)
        await runtime.current().call(hierarchy.create(store, document, overwrite))
        return Group(store, document, self._options)

    async def require_group(self, name: str) -> "Group":
        """The group of that name, made if there is none."""
        try:
            found = await self.getitem(name)
        except NoSuchMemberError:
            store, document = self._new_child(name), creation.group_document(None)
            await self._make_parents(name)
            with contextlib.suppress(AlreadyExistsError):  # another writer came first
                await runtime.current().call(hierarchy.create(store, document, False))
            found = await self.getitem(name)
        if not isinstance(found, Group):
            raise AlreadyExistsError(f"{found.url}: is an array, not a group")
        return found

    def _path(self, name: str) -> str:
        if not isinstance(name, str):
            raise InvalidArgumentError(f"{self.url}: a member's name is a str, not {name!r:.80}")
        return name.strip("/")

    def _new_child(self, name: str) -> OpenedStore:
        self._check_writable()
        if direct := self._store.channel.direct:
            direct.check_folder(self._store.folder)
        if self.zarr_format == 2:
            raise InvalidArgumentError(f"{self.url}: a Zarr v2 group cannot hold new v3 nodes")
        parts = self._path(name).split("/")
        if any(
            p in documents.METADATA_NAMES or p.startswith("__") or not p.strip(".") for p in parts
        ):
            raise InvalidArgumentError(f"{self.url}: Zarr allows no node named {name!r}")
        return self._store.child("/".join(parts))

    async def _make_parents(self, name: str) -> None:
        if parent := name.strip("/").rpartition("/")[0]:
            await self.require_group(parent)
