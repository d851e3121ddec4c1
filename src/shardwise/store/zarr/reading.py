"""Reading a key of a store of zarr-python, so that None means "absent" and nothing else."""

import io
import os
import posixpath
import re

from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer
from zarr.core.buffer.cpu import buffer_prototype
from zarr.storage import ZipStore

from shardwise.store.zarr.file_caches import in_turn
from shardwise.store.zarr.references import check_reference, unwrapped

_CHUNK_NAME = re.compile(r"(^|[./])(c|[0-9]+)$")
# VirtualiZarr's refusal of a chunk key that is spelled with another separator than its array's.
_OTHER_SEPARATOR = re.compile(r"\bc([./])[0-9./]+' with separator '(?!\1).' did not match")
_NO_NODE = re.compile("node not found at|^'/")
_OUR_FILES = ".shardwise-"


async def get(store: Store, key: str, span: ByteRequest | None = None) -> Buffer | None:
    _prepare(store, key)
    try:
        return await in_turn(store, key, lambda: store.get(key, buffer_prototype, span))
    except Exception as error:
        if _cannot_hold(error, key):
            return None
        raise


async def get_size(store: Store, key: str) -> int:
    _prepare(store, key)
    try:
        return await store.getsize(key)
    except Exception as error:
        if _cannot_hold(error, key):
            raise FileNotFoundError(key) from error
        raise


def _prepare(store: Store, key: str) -> None:
    if _CHUNK_NAME.search(key):
        check_reference(store, key)
    archive = isinstance(inner := unwrapped(store), ZipStore) and getattr(inner, "_zf", None)
    if archive and archive.mode == "r" and type(getattr(archive.fp, "raw", None)) is io.FileIO:
        archive.fp = _OwnPosition(archive.fp)


class _OwnPosition:
    """A file that keeps its own position, since forked processes share the system's."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self._at = file, 0
        self.close, self.seekable = file.close, file.seekable

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, os.fstat(self._file.fileno()).st_size)[whence]
        return self._at

    def read(self, size: int) -> bytes:
        data = os.pread(self._file.fileno(), size, self._at)
        self._at += len(data)
        return data


def _cannot_hold(error: Exception, key: str) -> bool:
    """Stores that make up their keys, as icechunk and VirtualiZarr, raise for a foreign name."""
    if _CHUNK_NAME.search(key):
        return bool(_OTHER_SEPARATOR.search(str(error)))
    name = posixpath.basename(key)
    if name.startswith(_OUR_FILES) and isinstance(error, KeyError | ValueError):
        return True
    if name.endswith("c") and _NO_NODE.search(str(error)):  # icechunk 1 takes it for a chunk
        return True
    # kerchunk's Parquet files take any name but those of Zarr v2's metadata for a chunk's numbers.
    numbers = () if name.startswith(".z") else name.split(".")
    refusals = [f"invalid literal for int() with base 10: {number!r}" for number in numbers]
    return any(refusal in str(error) for refusal in ("invalid zarr key format", *refusals))
