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
    _load_parquet_references(store, key)
    try:
        return await store.get(key, buffer_prototype, span)
    except Exception as error:
        if not _CHUNK_NAME.search(key) and _refuses_name(str(error), posixpath.basename(key)):
            return None
        raise


async def get_size(store: Store, key: str) -> int:
    _load_parquet_references(store, key)
    return await store.getsize(key)


def _refuses_name(message: str, name: str) -> bool:
    """icechunk and kerchunk's Parquet files raise for a name that they cannot hold."""
    # The latter take any name but those of Zarr v2's metadata for a chunk's numbers.
    numbers = () if name.startswith(".z") else name.split(".")
    refusals = [f"invalid literal for int() with base 10: {number!r}" for number in numbers]
    return any(refusal in message for refusal in ("invalid zarr key format", *refusals))


def _load_parquet_references(store: Any, key: str) -> None:
    """Into fsspec's cache. Left to itself, it finds no chunks in a file that it cannot parse."""
    while isinstance(store, WrapperStore):
        store = store._store  # noqa: SLF001
    references: Any = getattr(getattr(store, "fs", None), "references", None)
    if not (hasattr(references, "zmetadata") and _CHUNK_NAME.search(key)):
        return
    key = posixpath.join(store.path, key).lstrip("/")
    if f"{(array := posixpath.dirname(key))}/.zarray" not in references.zmetadata:
        return
    record = references._key_to_record(key)[0]  # noqa: SLF001
    damaged = CorruptDataError(f"{key}: the Parquet file with this chunk's reference is damaged")
    try:
        parsed = references.open_refs(array, record)
    except FileNotFoundError:  # none is written for chunks that were never stored
        return
    except (OSError, ImportError):
        raise
    except Exception:
        # If it was the fetch that failed, as with HTTP 503, it fails again or the file parses.
        references.fs.cat_file(references.url.format(field=array, record=record))
        try:
            parsed = references.open_refs(array, record)
        except Exception as error:
            raise damaged from error
    if parsed is None:
        raise damaged
