"""The asynchronous API. It works from any event loop."""

from shardwise.aio.array import Array
from shardwise.aio.group import Group
from shardwise.aio.opening import (
    consolidate_metadata,
    create_array,
    create_group,
    open,
    open_array,
    open_group,
)

__all__ = [
    "Array",
    "Group",
    "consolidate_metadata",
    "create_array",
    "create_group",
    "open",
    "open_array",
    "open_group",
]
