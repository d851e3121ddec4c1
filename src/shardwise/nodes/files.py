"""The JSON files that hold metadata: reading one, and changing one by compare-and-swap."""

import asyncio
import contextlib
import errno
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from shardwise.errors import (
    AccessDeniedError,
    ConflictError,
    MetadataError,
    StoreError,
    TransientError,
)
from shardwise.format import documents
from shardwise.format.documents import Document
from shardwise.storage.base import Storage
from shardwise.store.contract import NoConditionsError, ResentConflictError, is_bare_denial

MOST_REFUSALS = 4  # of a file that stays as it is; by then, a rival's write would have landed
MOST_LOST_FOLDERS = 12  # on disk, another writer may take an empty folder away at any moment


class File(NamedTuple):
    document: Document | None = None
    version: str | None = None
    data: bytes | None = None


@contextlib.contextmanager
def naming(where: str) -> Iterator[None]:
    """Put `where` in front of the message of any `MetadataError`."""
    try:
        yield
    except MetadataError as error:
        raise type(error)(f"{where}: {error}") from error


async def read_bytes(store: Storage, name: str) -> File:
    """As `read_file`, without parsing it."""
    with naming(store.locate(name)):
        found = await store.read_file(name, documents.check_size)
    return File(None, found.version, found.data) if found else File()


async def read_file(store: Storage, name: str) -> File:
    """Reads and parses a file. Its document is None if it is absent. Locally, it never waits."""
    file = await read_bytes(store, name)
    with naming(store.locate(name)):
        return file if file.data is None else file._replace(document=documents.parse(file.data))


async def read_of_ancestor(folder: Storage, name: str) -> Document | None:
    """Reads a file above a node. None also if it is damaged, or denied above `top`."""
    try:
        return (await read_file(folder, name)).document
    except AccessDeniedError as error:
        if not (folder.is_above_top and is_bare_denial(error)):
            raise
    except MetadataError:
        pass
    return None


async def swap_file(store: Storage, name: str, old: File, data: bytes) -> File:
    """One compare-and-swap. Raises `ConflictError` unless the file is still `old`."""
    exists = old.data is not None
    await store.require_swap(name, exists and old.version is None)
    version = await store.put(name, [data], not exists, old.version)
    return File(documents.parse(data), version, data)


async def swap_if_possible(store: Storage, name: str, old: File, data: bytes) -> str | None:
    """As `swap_file`, but a store without conditions takes a plain write. Returns the version."""
    refusals = 0
    while True:
        try:
            return await store.put(name, [data], old.data is None, old.version)
        except (AccessDeniedError, TransientError):
            raise
        except StoreError as error:
            stored, refusals = await read_bytes(store, name), refusals + 1
            if isinstance(error, ResentConflictError) and stored.data == data:
                return stored.version
            if stored.data != old.data:
                raise ConflictError(f"{store.locate(name)}: changed by another writer") from None
            # A server without conditions may answer with any error, but it does so every time.
            # Dropping the condition after one failure, or on a full disk, could replace a rival.
            is_hopeless = isinstance(error, NoConditionsError) or refusals > MOST_REFUSALS
            is_rival = isinstance(error, ConflictError)
            if is_hopeless and not error.errno and not (is_rival and await store.has_swaps(name)):
                return await store.put(name, [data])
            is_folder_lost = error.errno == errno.ENOENT and refusals <= MOST_LOST_FOLDERS
            if not is_folder_lost and (is_hopeless or error.errno is not None):
                raise
            old = stored
        await asyncio.sleep(0.02 * (refusals - 1))


async def change_file(
    store: Storage,
    name: str,
    change: Callable[[Document | None], Awaitable[Document | None]],
) -> Document | None:
    """Swap in what `change` makes of the file, unless that is None, and return the outcome.

    `change` is called again after a conflict. After a lost reply it may get its own result.
    """

    async def attempt() -> Document | None:
        old = await read_file(store, name)
        new = await change(old.document)
        if new is None or repr(new) == repr(old.document):  # to `==`, 1, 1.0 and True are equal
            return old.document
        with naming(store.locate(name)):
            data = documents.serialize(new)
        return (await swap_file(store, name, old, data)).document

    return await store.until_no_conflict(attempt)


async def rewrite_unchanged(store: Storage, name: str, new_version: bool = False) -> File:
    """Raises unless the file, if there is one, can be changed.

    With `new_version`, swaps that are under way fail. S3 makes its versions from the bytes, so that
    takes one more newline.
    """

    async def attempt() -> File:
        if (old := await read_file(store, name)).data is None:
            return old
        return await swap_file(store, name, old, old.data + b"\n" * new_version)

    return await store.until_no_conflict(attempt)
