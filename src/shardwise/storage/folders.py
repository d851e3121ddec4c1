"""Work on a folder as a whole. On a disk it is a real one; elsewhere, a prefix of keys."""

import contextlib
import errno
import itertools
import os
import posixpath
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable, Iterator
from pathlib import Path
from typing import Any

from shardwise.concurrency import runtime
from shardwise.concurrency.semaphore import Lease, Semaphore
from shardwise.concurrency.tasks import each
from shardwise.errors import StoreError
from shardwise.format.documents import METADATA_NAMES, NODE_NAMES
from shardwise.storage.base import Storage
from shardwise.storage.late_writes import heed_notices
from shardwise.store.blocking import Disk
from shardwise.store.contract import Entry, Versioned, folders_above, is_scratch, listed_version
from shardwise.store.local.paths import is_worth_listing

LOOP = -1  # as the size of a link to a folder that holds it
STREAMED_AT_ONCE = 8  # objects, where the store cannot copy them itself
# Of a folder: on overlayfs and FUSE, or because a late write has made one in its place.
_NO_RENAMING = (errno.EXDEV, errno.ENOTSUP, errno.ENOSYS, errno.ENOTEMPTY)

Step = Coroutine[Any, Any, None]


def folder_of(store: Storage) -> "Folder":
    disk = store.features.disk
    return DiskFolder(store, disk) if disk else Folder(store)


class Folder:
    """The keys with one prefix, in a bucket or in memory. An empty `name` means the folder."""

    def __init__(self, store: Storage) -> None:
        self._store = store

    # What is there

    def real_path(self) -> Path | None:
        """Returns its place on disk, with links resolved, if it has one."""
        return None

    def is_link(self, name: str = "") -> bool:
        return False

    def may_be_broken_link(self, entry: Entry) -> bool:
        return False

    def is_made(self) -> bool:
        """Whether it exists in its own right, even with no object in it."""
        return False

    def is_file(self) -> bool:
        """Whether a file stands in its place, so that it cannot be made."""
        return False

    async def exists(self, name: str = "") -> bool:
        return await self._store.holds_objects(name)

    async def existing(self, names: Collection[str]) -> list[str]:
        """Returns those of the files that are there, ahead of a `clear_node`."""
        # All is listed, as a listing that fails must do so while there is still an array.
        return [key async for key, _ in self._store.list() if key in names]

    def walk(self) -> AsyncIterator[Entry]:
        """Lists all that could stand in an object's place: on a disk, folders and loops too."""
        return self._store.list()

    # Making and removing

    def make(self) -> None:
        """Makes the folder, where a write would fail without one."""

    def remove_if_empty(self) -> None:
        """Undoes `make`."""

    async def erase(self, keep: Collection[str] = ()) -> None:
        """Removes what is in a folder that nobody reads, but for the entries named in `keep`."""
        store = self._store
        keys = [key async for key, _ in store.list() if key.partition("/")[0] not in keep]
        # A staged node counts as complete for as long as it has its metadata.
        await each(store.delete, [key for key in keys if _rank(key)])
        await each(store.delete, [key for key in keys if not _rank(key)])

    async def remove(self) -> None:
        """Removes a folder that nobody reads, with all that is in it."""
        await self.erase()

    async def remove_subfolder(self, name: str) -> None:
        """Removes a folder of chunks, so that a chunk could take its name."""
        keys = [key async for key, _ in self._store.list(name)]
        await each(self._store.delete, keys)
        await self._remove_folders(keys)

    async def clear_node(
        self,
        marker: str,
        staged: str | None,
        delete: Callable[[str], Step],
        before_objects: Callable[[], Step],
    ) -> None:
        """Removes what a withdrawn node has left, but for its marker and the staged folder.

        Where objects go one by one, `delete` does it, and those stay that will be written over.
        """

        def is_old(key: str) -> bool:
            return key.partition("/")[0] not in (marker, staged)

        store = self._store
        metadata = [key async for key, _ in store.list() if is_old(key) and _rank(key)]
        for _, of_one_rank in itertools.groupby(sorted(metadata, key=_rank, reverse=True), _rank):
            await each(delete, [*of_one_rank])
        await store.let_readers_notice()
        await before_objects()
        keys = [key async for key, _ in store.list()]  # anew, as writes may have landed meanwhile
        if await heed_notices(store, keys):  # those of its members
            keys = [key async for key, _ in store.list()]
        old = [key for key in keys if is_old(key)]
        new = {key.partition("/")[2] for key in keys if not is_old(key)}
        # On some stores, a swap that was under way brings a deleted file back.
        await each(delete, [key for key in old if posixpath.basename(key) in NODE_NAMES])
        await each(delete, [key for key in old if not _rank(key) and key not in new])
        await self._remove_folders([*metadata, *old], new)

    async def _remove_folders(self, gone: Iterable[str], kept: Iterable[str] = ()) -> None:
        """Removes the folders of keys that have gone. One that stays can be in a chunk's way."""

        async def remove(folder: str) -> None:
            with contextlib.suppress(StoreError):
                await self._store.delete(folder)

        folders = {it for key in gone for it in folders_above(key)}
        folders -= {it for key in kept for it in folders_above(key)}
        for depth in sorted({folder.count("/") for folder in folders}, reverse=True):
            await each(remove, sorted(it for it in folders if it.count("/") == depth))

    async def move_up(self, staged: str, roots: bool) -> None:
        """Moves out of a subfolder the file that makes it a node if `roots`, or else all others."""
        store, source = self._store, self._store.child(staged)
        streaming = Semaphore(STREAMED_AT_ONCE)

        async def copy(entry: Entry) -> None:
            if not await store.copy_within(source, entry.key, entry.size):
                async with Lease(streaming, 1):
                    await store.put_copy(source, entry.key)
            if not roots:  # so that the bucket never holds all of it twice
                with contextlib.suppress(StoreError):
                    await source.delete(entry.key)

        await _move_by_rank(copy, source, roots, recursive=not roots)


class DiskFolder(Folder):
    """A folder of a file system, which can be empty, be a link, and be renamed."""

    def __init__(self, store: Storage, disk: Disk) -> None:
        super().__init__(store)
        self._disk = disk

    def _path(self, name: str = "") -> str:
        return self._store.locate(name.removesuffix("/")) if name else self._store.url

    def real_path(self) -> Path:
        return Path(os.path.realpath(self._path()))

    def is_link(self, name: str = "") -> bool:
        return os.path.islink(self._path(name))

    def may_be_broken_link(self, entry: Entry) -> bool:
        return not entry.size  # it is listed as an empty file

    def is_made(self) -> bool:
        return os.path.isdir(self._path())

    def is_file(self) -> bool:
        return os.path.exists(self._path()) and not self.is_made()

    async def exists(self, name: str = "") -> bool:
        return os.path.exists(self._path(name))

    async def existing(self, names: Collection[str]) -> list[str]:
        return [name for name in names if os.path.lexists(self._path(name))]

    async def walk(self) -> AsyncIterator[Entry]:
        entries = self._entries("")
        while page := await runtime.current().work(lambda: [*itertools.islice(entries, 1000)]):
            for entry in page:
                yield entry

    def _entries(self, subfolder: str) -> Iterator[Entry]:
        top = self._store.folder
        for entry in self._disk.scan(top + subfolder, recursive=False):
            key = entry.key.removeprefix(top)
            yield Versioned(key, entry.size, listed_version(entry))
            if key.endswith("/") and not is_scratch(key):
                yield from self._entries(key)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for link in [*os.scandir(self._path(subfolder))]:
                if link.is_symlink() and not is_worth_listing(link.path):  # the scan skipped it
                    yield Entry(subfolder + link.name, LOOP)

    def make(self) -> None:
        os.makedirs(self._path(), exist_ok=True)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self._path())

    async def erase(self, keep: Collection[str] = ()) -> None:
        await runtime.current().work(self._disk.clear, self._store.prefix, keep, METADATA_NAMES)

    async def remove(self) -> None:
        await each(self._store.delete, NODE_NAMES)  # which `erase` would leave until last
        await self.erase()
        self.remove_if_empty()

    async def remove_subfolder(self, name: str) -> None:
        await folder_of(self._store.child(name.removesuffix("/"))).remove()

    async def clear_node(
        self,
        marker: str,
        staged: str | None,
        delete: Callable[[str], Step],
        before_objects: Callable[[], Step],
    ) -> None:
        await before_objects()
        await self.erase([marker, staged or marker])

    async def move_up(self, staged: str, roots: bool) -> None:
        source = self._store.child(staged)

        async def rename(entry: Entry) -> None:
            key = entry.key.removesuffix("/")
            os.makedirs(os.path.dirname(self._path(key)), exist_ok=True)
            old, new = source.folder + key, self._store.folder + key
            await runtime.current().work(self._disk.move, old, new)

        try:
            await _move_by_rank(rename, source, roots, recursive=False)
        except StoreError as error:
            if error.errno not in _NO_RENAMING:
                raise
            await _move_by_rank(rename, source, roots, recursive=True)


async def _move_by_rank(
    move: Callable[[Entry], Step], source: Storage, roots: bool, recursive: bool
) -> None:
    listed = [it async for it in source.list(recursive=recursive) if not is_scratch(it.key)]
    entries = [it for it in listed if (it.key in NODE_NAMES) == roots]
    entries.sort(key=lambda entry: _rank(entry.key))
    for _, of_one_rank in itertools.groupby(entries, lambda entry: _rank(entry.key)):
        await each(move, [*of_one_rank])


def _rank(key: str) -> tuple[int, ...]:
    """The order of publishing: objects, then metadata from the deepest up, own files last."""
    name = posixpath.basename(key)
    return (-key.count("/"), name in NODE_NAMES) if name in METADATA_NAMES else ()
