"""Sharded Zarr arrays on S3, GCS, Azure, HTTP and local disk."""

import importlib
from typing import TYPE_CHECKING

import shardwise.store.bucket.forks  # noqa: F401  # it has to see every fork from here on

if TYPE_CHECKING:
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
    from shardwise.conversion.convert import convert
    from shardwise.conversion.in_place import add_levels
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
    from shardwise.storage.opening import open_store
    from shardwise.store.contract import Entry, ObjectInfo, Reply, Store
    from shardwise.tools.verify import verify
else:
    # Names load on first use, since zarr-python imports every installed pipeline, used or not.
    _HOMES = {
        "Array": "api.array",
        "Group": "api.group",
        "add_levels": "conversion.in_place",
        "batches": "integrations.batches",
        "convert": "conversion.convert",
        "from_dask": "integrations.dask",
        "open_store": "storage.opening",
        "verify": "tools.verify",
        **dict.fromkeys(("Entry", "ObjectInfo", "Reply", "Store"), "store.contract"),
    }

    def __getattr__(name):
        if name in ("aio", "errors", "service", "zarr"):
            return importlib.import_module(f"shardwise.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
        home = "errors" if name.endswith("Error") else _HOMES.get(name, "api.opening")
        globals()[name] = getattr(importlib.import_module(f"shardwise.{home}"), name)
        return globals()[name]

    def __dir__():
        return [*__all__, "__version__", "errors"]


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
    "add_levels",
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
    "verify",
]
