"""The blocking group."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

from shardwise import aio
from shardwise.aio.creation import ArrayArguments
from shardwise.api.array import Array
from shardwise.api.node import Node, block
from shardwise.errors import NoSuchMemberError


def wrap(node: aio.Array | aio.Group) -> "Array | Group":
    return Array(node) if isinstance(node, aio.Array) else Group(node)


class Group(Node[aio.Group]):
    """A Zarr group. Its members are opened with its own options."""

    def __repr__(self) -> str:
        return f"<shardwise.Group {self.url}>"

    def __getitem__(self, path: str) -> "Array | Group":
        return wrap(block(self._inner.getitem(path)))

    def get(self, path: str, default: Any = None) -> Any:
        with contextlib.suppress(NoSuchMemberError):
            return self[path]
        return default

    def __contains__(self, path: str) -> bool:
        return self.get(path) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __bool__(self) -> bool:
        return True

    def keys(self) -> list[str]:
        """The names of the arrays and groups directly in this one, sorted."""
        return block(self._inner.keys())

    def members(self) -> "list[tuple[str, Array | Group]]":
        return [(name, wrap(member)) for name, member in block(self._inner.members())]

    def arrays(self) -> list[tuple[str, Array]]:
        return [(name, node) for name, node in self._members("array") if isinstance(node, Array)]

    def groups(self) -> "list[tuple[str, Group]]":
        return [(name, node) for name, node in self._members("group") if isinstance(node, Group)]

    def _members(self, kind: str) -> "list[tuple[str, Array | Group]]":
        return [(name, wrap(member)) for name, member in block(self._inner._members(kind))]

    def create_array(self, name: str, **arguments: Unpack[ArrayArguments]) -> Array:
        """As `shardwise.create_array`. Missing groups on the way are made."""
        return Array(block(self._inner._begin_array(name, arguments)))

    def create_group(
        self, name: str, *, attributes: Mapping[str, Any] | None = None, overwrite: bool = False
    ) -> "Group":
        return Group(
            block(self._inner.create_group(name, attributes=attributes, overwrite=overwrite))
        )

    def require_group(self, name: str) -> "Group":
        """The group of that name, made if there is none."""
        return Group(block(self._inner.require_group(name)))
