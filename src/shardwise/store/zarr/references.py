"""kerchunk's references in Parquet files. fsspec takes most damage to those for absent chunks."""

import posixpath
from typing import Any

from zarr.abc.store import Store
from zarr.storage import WrapperStore

from shardwise.errors import CorruptDataError
from shardwise.store.contract import as_folder

_RANGES, _INLINE = {"path", "offset", "size"}, {"raw"}


def unwrapped(store: Store) -> Store:
    while isinstance(store, WrapperStore):
        store = store._store  # noqa: SLF001
    return store


def _references(store: Store, key: str) -> tuple[Any, str] | None:
    """The references behind a store, through any file systems around them, and the key there."""
    inner = unwrapped(store)
    fs, key = getattr(inner, "fs", None), posixpath.join(str(getattr(inner, "path", "")), key)
    while fs is not None:
        own = vars(fs)  # some pass on every attribute that they lack
        if hasattr(own.get("references"), "zmetadata"):
            return own["references"], fs._strip_protocol(key).strip("/")  # noqa: SLF001
        key = fs._join(key) if "dir" in fs.protocol else key  # noqa: SLF001
        fs = own.get("fs", own.get("sync_fs"))
    return None


def check_reference(store: Store, key: str) -> None:
    """Raises if the store has a damaged reference for this chunk."""
    if found := _references(store, key):
        references, key = found
        if f"{posixpath.dirname(key)}/.zarray" in references.zmetadata:
            _has_chunk(references, key)


def referenced_keys(store: Store, folder: str) -> list[str] | None:
    """The keys below a folder; None unless the store has references in Parquet files."""
    if not (found := _references(store, folder)):
        return None
    references, inner = found[0], as_folder(found[1])
    keys = [key for key in references.zmetadata if key.startswith(inner)]
    for array in [key.removesuffix("/.zarray") for key in keys if key.endswith("/.zarray")]:
        chunks = references._keys_in_field(array)  # noqa: SLF001
        keys += [key for key in chunks if _has_chunk(references, key)]
    return [folder + key.removeprefix(inner) for key in keys]


def _has_chunk(references: Any, key: str) -> bool:
    """A sound row holds a chunk, names a file that does, or is empty throughout."""
    record, row, _ = references._key_to_record(key)  # noqa: SLF001
    try:
        columns = _load(references, posixpath.dirname(key), record) or {}
    except FileNotFoundError:  # none is written for chunks that were never stored
        return False
    cells = {name: column[row] for name, column in columns.items() if row < len(column)}
    if {*cells} in (_RANGES, _INLINE, _RANGES | _INLINE):
        if isinstance(cells.get("raw"), bytes) or isinstance(cells.get("path"), str):
            return True
        if not (cells.get("offset") or cells.get("size")):
            return False
    raise CorruptDataError(
        f"{key}: the Parquet file with this chunk's reference is damaged; make the references anew"
    )


def _load(references: Any, array: str, record: int) -> dict[str, Any] | None:
    """The columns of a file, which stay in fsspec's cache; None if it does not parse."""
    try:
        return references.open_refs(array, record)  # type: ignore[no-any-return]
    except (OSError, ImportError):
        raise
    except Exception:
        # If it was the fetch that failed, as with HTTP 503, it fails again or the file parses.
        references.fs.cat_file(references.url.format(field=array, record=record))
    try:
        return references.open_refs(array, record)  # type: ignore[no-any-return]
    except Exception:
        return None
