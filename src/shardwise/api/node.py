"""What blocking arrays and groups share."""

import copy
from collections.abc import Coroutine, Iterator, Mapping, MutableMapping
from typing import Any, Generic, Self, TypeVar

from shardwise import runtime
from shardwise.aio import node
from shardwise.traffic.channel import Stats

T = TypeVar("T")
Inner = TypeVar("Inner", bound=node.Node)


def block(coroutine: Coroutine[Any, Any, T]) -> T:
    return runtime.current().block(coroutine)


class Attributes(MutableMapping[str, Any]):
    """A node's attributes. Each change is stored at once."""

    def __init__(self, owner: node.Node) -> None:
        self._owner = owner

    @property
    def _known(self) -> dict[str, Any]:
        return self._owner._document.get("attributes") or {}

    def __getitem__(self, name: str) -> Any:
        return copy.deepcopy(self._known[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __delitem__(self, name: str) -> None:
        if name not in self._known:
            raise KeyError(name)
        block(self._owner._change_attributes(lambda old: {k: old[k] for k in old if k != name}))

    def __repr__(self) -> str:
        return repr(self._known)

    def update(self, *args: Any, **named: Any) -> None:
        """In one write."""
        block(self._owner.update_attributes(dict(*args, **named)))

    def put(self, attributes: Mapping[str, Any]) -> None:
        """Replace them all."""
        new = node.checked_attributes(attributes)
        block(self._owner._change_attributes(lambda _: new))

    def asdict(self) -> dict[str, Any]:
        return copy.deepcopy(self._known)


class Node(Generic[Inner]):
    def __init__(self, inner: Inner) -> None:
        self._inner = inner

    @property
    def url(self) -> str:
        return self._inner.url

    @property
    def zarr_format(self) -> int:
        return self._inner.zarr_format

    @property
    def read_only(self) -> bool:
        return self._inner.read_only

    @property
    def attrs(self) -> Attributes:
        return Attributes(self._inner)

    @property
    def stats(self) -> Stats:
        """Requests, bytes, retries and hedges since opening, and the present limit."""
        return self._inner.stats

    def update_attributes(self, attributes: Mapping[str, Any]) -> Self:
        self.attrs.update(attributes)
        return self
