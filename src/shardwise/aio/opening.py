"""Opening and creating arrays and groups, asynchronously."""

from collections.abc import Mapping
from typing import Any, Unpack

from shardwise.aio.array import Array
from shardwise.aio.group import Group, wrap
from shardwise.aio.node import call
from shardwise.handles import opening
from shardwise.handles.group import GroupHandle
from shardwise.handles.opening import CreateArguments, GroupMode, Mode, OpenArguments
from shardwise.storage.opening import StoreLike


async def open(
    url: StoreLike, mode: Mode = "r", **arguments: Unpack[OpenArguments]
) -> Array | Group:
    """The array or group at a URL, whichever it is."""
    store, options = opening.prepare(url, mode, arguments)
    return wrap(await store.call(opening.load(store, options), options.writable))


async def open_array(url: StoreLike, mode: Mode = "r", **arguments: Unpack[OpenArguments]) -> Array:
    """Open a Zarr v3 or v2 array; with mode "r+", for writing too."""
    store, options = opening.prepare(url, mode, arguments)
    if isinstance(
        handle := await store.call(opening.load(store, options), options.writable), GroupHandle
    ):
        raise await call(opening.not_an_array(handle))
    return Array(handle)


async def open_group(
    url: StoreLike,
    mode: GroupMode = "r",
    *,
    use_consolidated: bool | None = True,
    **arguments: Unpack[OpenArguments],
) -> Group:
    """Mode "a" creates the group if need be, "w" replaces what is there, and "w-" will not."""
    return Group(await call(opening.open_group(url, mode, use_consolidated, arguments)))


async def create_array(url: StoreLike, **arguments: Unpack[CreateArguments]) -> Array:
    """Create an array from `shape` and `dtype`, or from `data`. It is sharded by default."""
    return Array(await call(opening.new_array(url, arguments).create()))


async def create_group(
    url: StoreLike,
    *,
    attributes: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    **arguments: Unpack[OpenArguments],
) -> Group:
    """Create a group: in Zarr v3, unless it lies in a v2 group."""
    return Group(await call(opening.create_group(url, attributes, overwrite, arguments)))


async def consolidate_metadata(
    url: StoreLike, *, storage_options: Mapping[str, Any] | None = None
) -> Group:
    """Copy the metadata of all nodes below a group into it, so that one request opens them all."""
    return Group(await call(opening.consolidate_group(url, storage_options)))
