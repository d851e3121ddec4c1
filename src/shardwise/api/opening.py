"""Opening and creating arrays and groups, blocking."""

from collections.abc import Mapping
from typing import Any, Literal, Unpack

from shardwise import aio, runtime
from shardwise.aio import opening
from shardwise.aio.opening import CreateArguments, Mode, OpenArguments
from shardwise.api.array import Array
from shardwise.api.group import Group, wrap
from shardwise.api.node import block
from shardwise.traffic.opened import StoreLike


def open(url: StoreLike, mode: Mode = "r", **arguments: Unpack[OpenArguments]) -> Array | Group:
    """The array or group at a URL, whichever it is."""
    store, options = opening.prepare(url, mode, arguments)
    run = runtime.inline if store.channel.direct else block
    return wrap(run(opening.load(store, options, expect_group=False)))


def open_array(url: StoreLike, mode: Mode = "r", **arguments: Unpack[OpenArguments]) -> Array:
    """Open a Zarr v3 or v2 array; with mode "r+", for writing too."""
    if isinstance(node := open(url, mode, **arguments), Group):
        raise block(opening.not_an_array(node._inner))
    return node


def open_group(
    url: StoreLike,
    mode: Literal["r", "r+", "a", "w", "w-"] = "r",
    *,
    use_consolidated: bool | None = True,
    **arguments: Unpack[OpenArguments],
) -> Group:
    """Mode "a" creates the group if need be, "w" replaces what is there, and "w-" will not."""
    return Group(block(aio.open_group(url, mode, use_consolidated=use_consolidated, **arguments)))


def create_array(url: StoreLike, **arguments: Unpack[CreateArguments]) -> Array:
    """Create a Zarr v3 array from `shape` and `dtype`, or from `data`. It is sharded by default."""
    return Array(block(opening.plan_array(url, arguments).carry_out()))


def create_group(
    url: StoreLike,
    *,
    attributes: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    **arguments: Unpack[OpenArguments],
) -> Group:
    """Create a Zarr v3 group."""
    return Group(
        block(aio.create_group(url, attributes=attributes, overwrite=overwrite, **arguments))
    )


def consolidate_metadata(
    url: StoreLike, *, storage_options: Mapping[str, Any] | None = None
) -> Group:
    """Copy the metadata of all nodes below a group into it, so that one request opens them all."""
    return Group(block(aio.consolidate_metadata(url, storage_options=storage_options)))
