"""What asynchronous arrays and groups share."""

import copy
from collections.abc import Coroutine, Mapping
from types import MappingProxyType
from typing import Any, TypeVar

from shardwise.concurrency import runtime
from shardwise.handles.node import checked_attributes
from shardwise.handles.properties import H, NodeProperties

T = TypeVar("T")


async def call(coroutine: Coroutine[Any, Any, T]) -> T:
    return await runtime.current().call(coroutine)


class AsyncNode(NodeProperties[H]):
    @property
    def attrs(self) -> Mapping[str, Any]:
        """As of opening or the last `refresh()`, with this object's own changes."""
        return MappingProxyType(copy.deepcopy(self._handle.attributes))

    async def update_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Set these, and keep the others as they are stored."""
        new = checked_attributes(attributes)
        await call(self._handle.change_attributes(lambda old: old | new))
