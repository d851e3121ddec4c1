"""kerchunk's references. fsspec takes damaged ones, and generated ones, for absent chunks."""

import json
import posixpath
from collections.abc import Iterator
from typing import Any

from zarr.abc.store import Store
from zarr.storage import FsspecStore, WrapperStore

from shardwise.errors import CorruptDataError, StoreError
from shardwise.store.contract import as_folder

_RANGES, _INLINE = {"path", "offset", "size"}, {"raw"}
_IS_WHOLE = "_shardwise_has_all_references"  # noted on a file system, to look only once


def unwrapped(store: Store) -> Store:
    while isinstance(store, WrapperStore):
        store = store._store  # noqa: SLF001
    return store


def file_systems(store: Store, key: str) -> Iterator[tuple[Any, str]]:
    """The chain of fsspec's file systems behind a store, each with the path of a key in it."""
    if not isinstance(inner := unwrapped(store), FsspecStore):
        return
    fs, key = inner.fs, posixpath.join(inner.path, key)
    while fs is not None:
        yield fs, key
        own = vars(fs)  # some pass on every attribute that they lack
        key = fs._join(key) if "dir" in fs.protocol and "fs" in own else key  # noqa: SLF001
        fs = own.get("fs", own.get("sync_fs"))


def _reference_system(store: Store, key: str) -> tuple[Any, str] | None:
    """The file system of references behind a store, through any around it, and the key there."""
    for fs, path in file_systems(store, key):
        if "references" in vars(fs) and "simple_templates" in vars(fs):
            return fs, fs._strip_protocol(path).strip("/")  # noqa: SLF001
    return None


def _is_parquet(fs: Any) -> bool:
    return hasattr(fs.references, "zmetadata")


def check_reference(store: Store, key: str) -> None:
    """Raises if the store has a damaged reference for this chunk, or may have dropped it."""
    if not (found := _reference_system(store, key)):
        return
    fs, key = found
    if not _is_parquet(fs):
        if key not in fs.references:
            _check_none_dropped(fs)
    elif f"{posixpath.dirname(key)}/.zarray" in fs.references.zmetadata:
        _has_chunk(fs.references, key)


def _check_none_dropped(fs: Any) -> None:
    """Raises if JSON references have `gen` entries, which fsspec skips by default."""
    if fs.simple_templates and not hasattr(fs, _IS_WHOLE):
        given = _as_given(*fs.storage_args, **fs.storage_options)
        setattr(fs, _IS_WHOLE, not (given.get("version") and given.get("gen")))
    if not getattr(fs, _IS_WHOLE, True):
        raise StoreError(
            'these references have "gen" entries, whose chunks fsspec leaves out by default; '
            "open them with simple_templates=False"
        )


def _as_given(fo: Any, *_: Any, **options: Any) -> Any:
    """The references that a file system was made from. It keeps only what it took from them."""
    if not isinstance(fo, str):
        return fo
    import fsspec  # type: ignore[import-untyped]

    access = options.get("ref_storage_args") or options.get("target_options") or {}
    try:
        with fsspec.open(fo, "rb", protocol=options.get("target_protocol"), **access) as file:
            text = file.read()
    except FileNotFoundError:  # which must not pass for an absent chunk
        raise StoreError(
            'the JSON file of these references has gone, so it cannot be searched for "gen" '
            "entries, which fsspec leaves out; open them with simple_templates=False"
        ) from None
    return json.loads(text) if b'"gen"' in text else {}


def referenced_keys(store: Store, folder: str) -> list[str] | None:
    """The keys below a folder; None unless the store has references in Parquet files."""
    if not (found := _reference_system(store, folder)):
        return None
    if not _is_parquet(found[0]):
        _check_none_dropped(found[0])
        return None
    references, inner = found[0].references, as_folder(found[1])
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
        if not references.fs.exists(f"{references.root}/.zmetadata"):
            raise StoreError(f"{key}: the folder of Parquet references has gone") from None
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
