"""Reading a key of a store of zarr-python, so that None means "absent" and nothing else."""

import posixpath
import re
from typing import Any

from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer
from zarr.core.buffer.cpu import buffer_prototype
from zarr.storage import WrapperStore

from shardwise.errors import CorruptDataError

_CHUNK_NAME = re.compile(r"(^|[./])(c|[0-9]+)$")


async def get(store: Store, key: str, span: ByteRequest | None = None) -> Buffer | None:
    try:
        found = await store.get(key, buffer_prototype, span)
    except Exception as error:
        # icechunk and kerchunk's Parquet files raise for a name that they cannot hold.
        refusal = "invalid literal for int" if _in_parquet(store) else "invalid zarr key format"
        if refusal in str(error) and not _CHUNK_NAME.search(key):
            return None
        raise
    if found is None and (inner := _in_parquet(store)):
        _check_references(inner.fs.references, posixpath.join(inner.path, key).lstrip("/"))
    return found


def _in_parquet(store: Any) -> Any:
    """The store inside any wrappers, if it reads kerchunk's references from Parquet files."""
    while isinstance(store, WrapperStore):
        store = store._store  # noqa: SLF001
    references = getattr(getattr(store, "fs", None), "references", None)
    return store if hasattr(references, "zmetadata") else None


def _check_references(references: Any, key: str) -> None:
    """fsspec takes a file of references that it cannot parse for one that names no chunks."""
    try:
        references[key]
    except KeyError as error:
        if isinstance(cause := error.__cause__, ValueError | TypeError):
            raise CorruptDataError(
                f"{key}: the Parquet file with this chunk's reference cannot be read: {cause}"
            ) from cause
