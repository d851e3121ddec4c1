"""Files on a POSIX disk: `pread` to read, and `staging` to write."""

import contextlib
import errno
import os
import shutil
import stat
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shardwise.errors import StoreError
from shardwise.store.blocking import Disk, Draft, ObjectReader
from shardwise.store.contract import (
    SCRATCH_SUFFIX,
    Buffer,
    Entry,
    Versioned,
    as_folder,
    scratch_name,
)
from shardwise.store.features import Features
from shardwise.store.local import paths
from shardwise.store.local.staging import (
    NAMELESS,
    FolderGuard,
    StagedFile,
    check_locks,
    create_quickly,
    guarded,
    locked,
    opened,
    outlast_stamp,
    status_at,
    translate,
    version_of,
)
from shardwise.store.threaded import ThreadedStore

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
_READ = os.O_RDONLY | os.O_NONBLOCK  # a named pipe must not hang the open


class LocalStore(ThreadedStore, Disk):
    def __init__(self, root: str, fsync: bool = False) -> None:
        self._root = root.removesuffix("/") + "/"
        self.url, self.fsync = root, fsync

    def features(self) -> Features:
        identity = (type(self), self._root, self.fsync)
        return Features(
            identity,
            streams_conditional_writes=True,
            blocking=self,
            disk=self,
            check_conditions=self._check_locks,
        )

    @property
    def _guard(self) -> FolderGuard | None:
        if not self.guard:
            return None
        return FolderGuard((self._root + self.guard.folder)[:-1] or "/", self.guard.at_once)

    async def _check_locks(self, key: str) -> None:
        folder = os.path.dirname(self._root + key)
        if os.path.isdir(folder):
            check_locks(folder)

    def open(self, key: str) -> ObjectReader | None:
        path = self._root + key
        try:
            descriptor = os.open(path, _READ)
        except OSError as error:
            if error.errno in _ABSENT:
                paths.check_links(path)
                return None
            raise translate(path, error) from error
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return OpenFile(path, descriptor, status)
        os.close(descriptor)
        return None

    def get_many(self, folder: str, keys: Iterable[str], most: int) -> list[bytes | None]:
        bodies: list[bytes | None] = []
        path = self._root + folder
        with opened(path) as inside:
            for key in keys:
                try:
                    descriptor = os.open(key, _READ, dir_fd=inside)
                    try:
                        bodies.append(os.read(descriptor, most))
                    finally:
                        os.close(descriptor)
                except OSError as error:
                    if error.errno not in _ABSENT:
                        raise translate(path + key, error) from error
                    bodies.append(None)
        return bodies

    def put_many(self, folder: str, bodies: Iterable[tuple[str, Sequence[Buffer]]]) -> None:
        """From the first file that exists already or fails, `put` takes over."""
        files, count = [*bodies], 0
        if NAMELESS and not self.fsync:
            with guarded(self._guard):
                count = create_quickly(self._root + folder, files)
        super().put_many(folder, files[count:])

    def check_absent(self, folder: str, keys: Iterable[str]) -> None:
        top = self._root + folder
        paths.check_absent(top[:-1], map(top.__add__, keys))

    def check_folder(self, folder: str) -> None:
        paths.check_folder((self._root + folder)[:-1])

    def draft(self, key: str) -> Draft:
        return StagedFile(self._root + key, self.fsync, self._guard)

    def version(self, key: str) -> str | None:
        try:
            return version_of(os.stat(self._root + key))
        except OSError:
            return None

    def remove(self, key: str, version: str | None = None, at_once: bool = False) -> None:
        path = self._root + key
        try:
            if version or os.path.lexists(path):
                with locked(os.path.dirname(path), self.fsync, bool(version), self._guard):
                    found = status_at(path, version)
                    # A folder is no object, and macOS calls unlinking one a denial.
                    if found and (not stat.S_ISDIR(found.st_mode) or os.path.islink(path)):
                        if not at_once:
                            outlast_stamp(path)
                        os.unlink(path)
            else:
                paths.check_links(path)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise translate(path, error) from error

    def move(self, key: str, new_key: str) -> None:
        try:
            with guarded(self._guard):
                os.rename(self._root + key, path := self._root + new_key)
            if self.fsync:
                with opened(os.path.dirname(path)) as folder:
                    os.fsync(folder)
        except OSError as error:
            raise translate(self._root + new_key, error) from error

    def clear(self, prefix: str, keep: Collection[str], markers: Collection[str]) -> None:
        def skip_if_gone(_function: object, _path: str, failure: tuple[Any, Any, Any]) -> None:
            if not isinstance(failure[1], FileNotFoundError):
                raise failure[1]

        try:
            entries = [it for it in os.scandir(self._root + prefix) if it.name not in keep]
            for entry in sorted(entries, key=lambda entry: entry.name in markers):
                # Another process may delete a file first, and the rest must still be removed.
                with contextlib.suppress(FileNotFoundError):
                    with guarded(self._guard):
                        if not entry.is_dir(follow_symlinks=False):
                            os.unlink(entry.path)
                            continue
                        retired = _retire(entry.path, markers)
                    shutil.rmtree(retired, onerror=skip_if_gone)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise translate(self._root + prefix, error) from error

    def scan(self, prefix: str, recursive: bool) -> Iterator[Entry]:
        folder = as_folder(prefix)
        try:
            with os.scandir(self._root + folder) as listing:
                found = [*listing]
        except OSError as error:
            if error.errno in _ABSENT:
                return paths.check_links((self._root + folder)[:-1])
            raise translate(self._root + folder, error) from error
        for entry in found:
            key = folder + entry.name
            if entry.is_symlink() and not paths.is_worth_listing(entry.path):
                continue
            if (broken := entry.is_symlink() and not os.path.exists(entry)) or not entry.is_dir():
                with contextlib.suppress(FileNotFoundError):
                    if not key.endswith(SCRATCH_SUFFIX):
                        yield Entry(key, 0) if broken else _listed(key, entry.stat())
            elif recursive:
                yield from self.scan(key, recursive)
            else:
                yield Entry(f"{key}/", 0)


def _listed(key: str, status: os.stat_result) -> Entry:
    """Where the clock counts whole seconds, a young file could change and keep its version."""
    changed = status.st_ctime_ns
    is_known = changed % 10**9 or time.time() - changed / 1e9 > 2
    return Versioned(key, status.st_size, f"{version_of(status)}-{changed:x}" if is_known else None)


def _retire(folder: str, markers: Collection[str]) -> str:
    """Moves a folder aside, so that a kill leaves no half that passes for whole. Returns where."""
    try:
        os.rename(folder, aside := os.path.join(os.path.dirname(folder), scratch_name()))
    except OSError:  # overlayfs and some FUSE mounts rename no folders
        for parent, _, names in os.walk(folder):
            for name in {*names}.intersection(markers):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(parent, name))
        return folder
    return aside


class OpenFile(ObjectReader):
    def __init__(self, path: str, descriptor: int, status: os.stat_result) -> None:
        self._path, self.descriptor = path, descriptor
        self.size, self.version = status.st_size, version_of(status)
        self._changed = status.st_ctime_ns

    @property
    def label(self) -> str:
        """A copy in place, as by `cp -p`, can keep all that the version is made of."""
        return f"{self.version}-{self._changed:x}"

    @property
    def settled(self) -> bool:  # type: ignore[override]
        """Whether the file system's clock has ticked. Before, a write in place leaves no trace."""
        return time.time() - self._changed / 1e9 > (0.05 if self._changed % 10**9 else 2)

    def read(self, start: int, stop: int) -> Buffer:
        if stop - start < 1 << 18:
            try:
                if len(data := os.pread(self.descriptor, stop - start, start)) == stop - start:
                    return data
            except OSError as error:
                raise translate(self._path, error) from error
        buffer = np.empty(stop - start, np.uint8).data  # NumPy asks for huge pages
        self.read_into(start, buffer)
        return buffer

    def read_into(self, start: int, target: memoryview) -> None:
        while len(target):
            try:
                count = os.preadv(self.descriptor, [target], start)
            except OSError as error:
                raise translate(self._path, error) from error
            if not count:
                raise StoreError(f"{self._path}: cut short by another program during the read")
            start, target = start + count, target[count:]

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close
