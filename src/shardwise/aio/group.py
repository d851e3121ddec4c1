"""The asynchronous group."""

from collections.abc import Mapping
from typing import Any, Unpack

from shardwise.aio.array import Array
from shardwise.aio.node import AsyncNode, call
from shardwise.handles.array import ArrayHandle
from shardwise.handles.creation import ArrayArguments
from shardwise.handles.group import GroupHandle


def wrap(handle: ArrayHandle | GroupHandle) -> "Array | Group":
    return Array(handle) if isinstance(handle, ArrayHandle) else Group(handle)


class Group(AsyncNode[GroupHandle]):
    """A Zarr group for asyncio programs. Its members are opened with its own options."""

    def __repr__(self) -> str:
        return f"<shardwise.aio.Group {self.url}>"

    async def getitem(self, path: str) -> "Array | Group":
        """The array or group at a path such as "labels/0". Raises a `KeyError`."""
        handle = self._handle
        return wrap(await handle.store.call(handle.member(path), handle.options.writable))

    async def delitem(self, path: str) -> None:
        """Delete an array, or a group with all that it holds. Raises a `KeyError`."""
        await call(self._handle.delete(path))

    async def keys(self) -> list[str]:
        """The names of the arrays and groups directly in this one, sorted."""
        return await call(self._handle.names())

    async def members(self) -> "list[tuple[str, Array | Group]]":
        return [(name, wrap(member)) for name, member in await call(self._handle.members())]

    async def create_array(self, name: str, **arguments: Unpack[ArrayArguments]) -> Array:
        """As `create_array`. Missing groups on the way are made."""
        return Array(await call(self._handle.begin_array(name, arguments)))

    async def create_group(
        self, name: str, *, attributes: Mapping[str, Any] | None = None, overwrite: bool = False
    ) -> "Group":
        return Group(await call(self._handle.create_group(name, attributes, overwrite)))

    async def require_group(self, name: str) -> "Group":
        """The group of that name, made if there is none."""
        return Group(await call(self._handle.require_group(name)))
