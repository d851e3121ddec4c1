"""Telling by its contents that a path leads into a zip file, references or a repository."""

import contextlib
import json
import posixpath

from shardwise.errors import MetadataError, StoreError, TransientError
from shardwise.format import consolidated, documents
from shardwise.storage.base import Storage
from shardwise.store.contract import Store, folders_above
from shardwise.store.references.grants import Grants
from shardwise.store.references.icechunk import ICECHUNK_FILES, IcechunkStore

MOST_ABOVE = 6  # folders; a plate's labels lie five deep
SNIFFED = 256  # bytes
_NAMES = "", *ICECHUNK_FILES, ".zmetadata"  # of the files that are looked at, below each path
_ICECHUNK = "ICE\N{ICE CUBE}CHUNK".encode()


async def container_at(store: Storage) -> tuple[Store, str] | None:
    """Returns the backend and the prefix within what a path leads into. Locally it never waits."""
    if store.features.adapted or store.features.referenced:
        return None
    paths = ["", *folders_above(store.prefix), store.prefix][: -MOST_ABOVE - 2 : -1]
    if container := store.features.container:  # its name has already led into that file
        paths = [path for path in paths if path != container[1]]
    places = [(path, name) for path in dict.fromkeys(paths) for name in _NAMES if path or name]
    found = await store.together(lambda place: _kind_shown(store, *place), places)
    kinds = [(path, kind) for (path, _), kind in zip(places, found) if kind]
    return _opened(store, *kinds[0]) if kinds else None


async def _kind_shown(store: Storage, path: str, name: str) -> str | None:
    """Names the kind of container that a file shows to be at a path."""
    root, key = store.root(), posixpath.join(path, name).rstrip("/")
    try:
        if name == ".zmetadata":
            file = await root.read_file(key, documents.check_size)
            is_likely = file and b'"record_size"' in file.data
            is_it = (
                file and is_likely and consolidated.is_for_references(documents.parse(file.data))
            )
            return "parquet" if is_it else None
        with contextlib.closing(await root.read(key, 0, SNIFFED)) as reply:
            first = bytes(await reply.read())
    except TransientError:
        raise
    except (StoreError, MetadataError):
        return None
    if name:
        is_it = first.startswith(_ICECHUNK) if name == "repo" else b'"snapshot"' in first
        return "icechunk" if is_it else None
    if first.startswith((b"PK\3\4", b"PK\5\6")):
        return "zip"
    text = first.decode(json.detect_encoding(first), "ignore").lstrip()
    is_metadata = posixpath.basename(key) in documents.METADATA_NAMES
    return "json" if text.startswith("{") and not is_metadata else None


def _opened(store: Storage, path: str, kind: str) -> tuple[Store, str]:
    from shardwise.store.references.json_file import JSONReferences
    from shardwise.store.references.parquet import ParquetReferences
    from shardwise.store.zip.store import ZipStore

    if kind == "zip":
        return ZipStore(store.backend, path, is_zip=True), store.prefix
    view = {"icechunk": IcechunkStore, "json": JSONReferences, "parquet": ParquetReferences}[kind]
    inside = store.prefix.removeprefix(path).lstrip("/")
    return view(store.backend, path, store.grants or Grants()), inside
