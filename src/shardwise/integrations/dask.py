"""From a dask array to a new stored one."""

import math
from typing import Any, Unpack

from shardwise.api import dask_writes
from shardwise.api.array import Array
from shardwise.api.dask_blocks import import_dask_array
from shardwise.api.node import block
from shardwise.errors import InvalidArgumentError
from shardwise.handles.creation import names_of
from shardwise.handles.opening import CreateArguments, new_array
from shardwise.plan.values import unwrapped
from shardwise.storage.opening import StoreLike


def from_dask(source: Any, url: StoreLike, **arguments: Unpack[CreateArguments]) -> Array:
    """Compute a dask array into a new array, writing each shard once. As `create_array`."""
    dask_array = import_dask_array()
    names, source = names_of(source), unwrapped(source)
    if not isinstance(source, dask_array.Array):
        raise InvalidArgumentError(
            f"from_dask takes a dask array, not {type(source).__name__}; try create_array(data=...)"
        )
    if any(math.isnan(length) for length in source.shape):
        raise InvalidArgumentError("the shape is unknown; call compute_chunk_sizes() first")
    if taken := {"shape", "data"} & arguments.keys():
        raise TypeError(f"from_dask() takes the {min(taken)} from the dask array")
    if arguments.get("dtype") is None:
        arguments["dtype"] = source.dtype
    if names:
        arguments.setdefault("dimension_names", names)
    new = new_array(url, arguments | {"shape": source.shape})
    if new.replaces_first:
        raise InvalidArgumentError(
            "from_dask cannot overwrite in this store, as the old array would be gone before the "
            "new one is computed; delete it first, or choose another name"
        )
    try:
        array = block(new.begin())
        if source.size:
            dask_writes.store(source, array, array.select(...))
        return Array(block(new.publish()))
    except BaseException as error:
        block(new.abandon(error))
        raise
