"""The keys in a store of zarr-python, despite the faults in its own listings."""

import contextlib
from typing import Any, TypeGuard

from zarr.abc.store import Store
from zarr.storage import FsspecStore

from shardwise.store.zarr.references import referenced_keys


async def members(store: Store, folder: str) -> list[str]:
    """The keys of the files and folders that are directly in `folder`."""
    name = folder.removesuffix("/")
    if _is_top_of_references(store):
        names = await _names_in(store.fs, name)
    elif _has_plain_path(store) and store.path.strip("/"):
        # zarr cuts a path such as "data" off a member's name such as "data_raw".
        names = await _names_in(store.fs, f"{store.path.rstrip('/')}/{name}".rstrip("/"))
    else:
        names = [member async for member in store.list_dir(name)]
    return [folder + member for member in names]


async def has_members(store: Store, key: str) -> bool:
    itself = f"{key}/{key.rpartition('/')[2]}"  # some list a file as its own member
    try:
        return bool({*await members(store, f"{key}/")} - {key, itself})
    except NotImplementedError:  # VirtualiZarr, for an array
        return True


async def keys_below(store: Store, folder: str) -> list[str]:
    """The keys of all files in `folder`, at any depth."""
    if (referenced := referenced_keys(store, folder)) is not None:
        return referenced
    if _is_top_of_references(store):
        return [*await store.fs._find(folder.removesuffix("/"), detail=False)]  # noqa: SLF001
    try:
        keys = [key async for key in store.list_prefix(folder)]
    except NotImplementedError:  # VirtualiZarr lists only folder by folder
        keys = []
        for key in await members(store, folder):
            keys += await keys_below(store, f"{key}/") if await has_members(store, key) else [key]
    except Exception as error:
        if "bad key prefix" in str(error):  # icechunk, where there is no node
            return []
        raise
    return [key for key in keys if key.startswith(folder) and not key.endswith("/")]


def _has_plain_path(store: Store) -> TypeGuard[FsspecStore]:
    return isinstance(store, FsspecStore) and "://" not in store.path


def _is_top_of_references(store: Store) -> TypeGuard[FsspecStore]:
    """Whether it is the root of kerchunk's references, which zarr before 3.4 lists as empty."""
    return _has_plain_path(store) and hasattr(store.fs, "references") and store.path in ("", "/")


async def _names_in(fs: Any, path: str) -> list[str]:
    # kerchunk's Parquet files list nothing for a node that has only metadata.
    metadata = getattr(getattr(fs, "references", None), "zmetadata", ())
    found = [key for key in metadata if key.rpartition("/")[0] == path]
    with contextlib.suppress(FileNotFoundError):
        found += [entry.rstrip("/") for entry in await fs._ls(path, detail=False)]  # noqa: SLF001
    return [entry.rpartition("/")[2] for entry in found if entry != path]
