"""What blocking arrays and groups share."""

import copy
from collections.abc import Coroutine, Iterator, Mapping, MutableMapping
from typing import Any, Self, TypeVar

from shardwise.concurrency import runtime
from shardwise.handles.node import NodeHandle, checked_attributes
from shardwise.handles.properties import H, NodeProperties

T = TypeVar("T")


def block(coroutine: Coroutine[Any, Any, T]) -> T:
    return runtime.current().block(coroutine)


class Attributes(MutableMapping[str, Any]):
    """A node's attributes. Each change is stored at once."""

    def __init__(self, owner: NodeHandle) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return copy.deepcopy(self._owner.attributes[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._owner.attributes)

    def __len__(self) -> int:
        return len(self._owner.attributes)

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __delitem__(self, name: str) -> None:
        if name not in self._owner.attributes:
            raise KeyError(name)
        block(self._owner.change_attributes(lambda old: {k: old[k] for k in old if k != name}))

    def __repr__(self) -> str:
        return repr(self._owner.attributes)

    def update(self, *args: Any, **named: Any) -> None:
        """Changes several attributes in one write."""
        new = checked_attributes(dict(*args, **named))
        block(self._owner.change_attributes(lambda old: old | new))

    def put(self, attributes: Mapping[str, Any]) -> None:
        """Replace them all."""
        new = checked_attributes(attributes)
        block(self._owner.change_attributes(lambda _: new))

    def asdict(self) -> dict[str, Any]:
        return copy.deepcopy(self._owner.attributes)


class Node(NodeProperties[H]):
    @property
    def attrs(self) -> Attributes:
        return Attributes(self._handle)

    def update_attributes(self, attributes: Mapping[str, Any]) -> Self:
        self.attrs.update(attributes)
        return self
