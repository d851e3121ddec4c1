"""Sharded Zarr arrays on S3, GCS, HTTP and local disk."""

from typing import TYPE_CHECKING

from shardwise import aio
from shardwise.api.array import Array
from shardwise.api.group import Group
from shardwise.api.opening import (
    consolidate_metadata,
    create_array,
    create_group,
    open,
    open_array,
    open_group,
)
from shardwise.errors import (
    ConflictError,
    CorruptDataError,
    MetadataError,
    NotFoundError,
    ShardwiseError,
    StoreError,
    TransientError,
)
from shardwise.integrations.batches import batches
from shardwise.integrations.dask import from_dask
from shardwise.store.contract import Entry, ObjectInfo, Reply, Store
from shardwise.traffic.folder import open_store

if TYPE_CHECKING:
    from shardwise.conversion.convert import convert
else:

    def __getattr__(name):
        """The converter is imported on first use."""
        if name != "convert":
            raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
        from shardwise.conversion.convert import convert

        return convert


__version__ = "0.1.0"

__all__ = [
    "Array",
    "ConflictError",
    "CorruptDataError",
    "Entry",
    "Group",
    "MetadataError",
    "NotFoundError",
    "ObjectInfo",
    "Reply",
    "ShardwiseError",
    "Store",
    "StoreError",
    "TransientError",
    "aio",
    "batches",
    "consolidate_metadata",
    "convert",
    "create_array",
    "create_group",
    "from_dask",
    "open",
    "open_array",
    "open_group",
    "open_store",
]
