"""The blocking group."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

from shardwise.api.array import Array
from shardwise.api.node import Node, block
from shardwise.errors import MetadataError, NoSuchMemberError
from shardwise.handles.array import ArrayHandle
from shardwise.handles.creation import ArrayArguments
from shardwise.handles.group import GroupHandle


def wrap(handle: ArrayHandle | GroupHandle) -> "Array | Group":
    return Array(handle) if isinstance(handle, ArrayHandle) else Group(handle)


class Group(Node[GroupHandle]):
    """A Zarr group. Its members are opened with its own options."""

    def __repr__(self) -> str:
        return f"<shardwise.Group {self.url}>"

    def __getitem__(self, path: str) -> "Array | Group":
        handle = self._handle
        return wrap(handle.store.block(handle.member(path), handle.options.writable))

    def __delitem__(self, path: str) -> None:
        block(self._handle.delete(path))

    def get(self, path: str, default: Any = None) -> Any:
        with contextlib.suppress(NoSuchMemberError):
            return self[path]
        return default

    def __contains__(self, path: str) -> bool:
        with contextlib.suppress(MetadataError):  # it is there, as `keys` says, but unreadable
            return self.get(path) is not None
        return True

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __bool__(self) -> bool:
        return True

    def keys(self) -> list[str]:
        """The names of the arrays and groups directly in this one, sorted."""
        return block(self._handle.names())

    def members(self) -> "list[tuple[str, Array | Group]]":
        return [(name, wrap(member)) for name, member in block(self._handle.members())]

    def arrays(self) -> list[tuple[str, Array]]:
        found = block(self._handle.members(but="group"))
        return [(name, Array(it)) for name, it in found if isinstance(it, ArrayHandle)]

    def groups(self) -> "list[tuple[str, Group]]":
        found = block(self._handle.members(but="array"))
        return [(name, Group(it)) for name, it in found if isinstance(it, GroupHandle)]

    def create_array(self, name: str, **arguments: Unpack[ArrayArguments]) -> Array:
        """As `shardwise.create_array`. Missing groups on the way are made."""
        return Array(block(self._handle.begin_array(name, arguments)))

    def create_group(
        self, name: str, *, attributes: Mapping[str, Any] | None = None, overwrite: bool = False
    ) -> "Group":
        return Group(block(self._handle.create_group(name, attributes, overwrite)))

    def require_group(self, name: str) -> "Group":
        """The group of that name, made if there is none."""
        return Group(block(self._handle.require_group(name)))
