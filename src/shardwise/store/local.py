"""Files on a POSIX disk: `pread` to read, and a staged file and a rename to write."""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shardwise.errors import AccessDeniedError, ConflictError, StoreError
from shardwise.store import paths
from shardwise.store.contract import Buffer, Entry
from shardwise.store.direct import DirectStore, Draft, Handle

STAGED_SUFFIX = ".shardwise-partial"
CLOCK_TICK = 0.011  # seconds; the coarsest step of the stamps that Linux gives files
MOST_BUFFERS = 1024  # IOV_MAX
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
_READ = os.O_RDONLY | os.O_NONBLOCK  # a named pipe must not hang the open
# A file with no name vanishes with a killed writer, and is made without locking its folder.
_NAMELESS = getattr(os, "O_TMPFILE", 0) if os.path.isdir("/proc/self/fd") else 0


class LocalStore(DirectStore):
    def __init__(self, root: str, fsync: bool = False) -> None:
        self._root = root.removesuffix("/") + "/"
        self.url, self.fsync = root, fsync

    def open(self, key: str) -> Handle | None:
        path = self._root + key
        try:
            descriptor = os.open(path, _READ)
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise _translate(path, error) from error
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return _File(path, descriptor, status)
        os.close(descriptor)
        return None

    def get_many(self, folder: str, keys: Iterable[str], most: int) -> list[bytes | None]:
        bodies: list[bytes | None] = []
        path = self._root + folder
        with _opened(path) as inside:
            for key in keys:
                try:
                    descriptor = os.open(key, _READ, dir_fd=inside)
                    try:
                        bodies.append(os.read(descriptor, most))
                    finally:
                        os.close(descriptor)
                except OSError as error:
                    if error.errno not in _ABSENT:
                        raise _translate(path + key, error) from error
                    bodies.append(None)
        return bodies

    def put_many(self, folder: str, bodies: Iterable[tuple[str, Sequence[Buffer]]]) -> None:
        """New files take four system calls each. At any mishap, `put` takes over."""
        rest = iter(bodies)
        if _NAMELESS and not self.fsync:
            with _opened(self._root + folder) as inside, _opened("/proc/self/fd") as own:
                for key, buffers in rest:
                    if not _create_quickly(inside, own, key, buffers):
                        existed = os.path.lexists(self._root + folder + key)
                        self.put(folder + key, buffers)
                        if existed:  # so will the others
                            break
        super().put_many(folder, rest)

    def check_absent(self, folder: str, keys: Iterable[str]) -> None:
        top = self._root + folder
        paths.check_absent(top[:-1], map(top.__add__, keys))

    def draft(self, key: str) -> Draft:
        return _StagedFile(self._root + key, self.fsync)

    def remove(self, key: str) -> None:
        path = self._root + key
        try:
            if os.path.lexists(path):
                with _locked(os.path.dirname(path), self.fsync):
                    _outlast_stamp(path)
                    os.unlink(path)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise _translate(path, error) from error

    def clear(self, prefix: str) -> None:
        try:
            for entry in [*os.scandir(self._root + prefix)]:
                # What a link points to is not ours to remove.
                (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise _translate(self._root + prefix, error) from error

    def scan(self, prefix: str, recursive: bool) -> Iterator[Entry]:
        folder = f"{prefix.strip('/')}/".lstrip("/")
        try:
            with os.scandir(self._root + folder) as listing:
                found = [*listing]
        except OSError as error:
            if error.errno in _ABSENT:
                return
            raise _translate(self._root + folder, error) from error
        for entry in found:
            key = folder + entry.name
            if entry.is_symlink() and not paths.is_worth_listing(entry.path):
                continue
            if (broken := entry.is_symlink() and not os.path.exists(entry)) or not entry.is_dir():
                with contextlib.suppress(FileNotFoundError):
                    if not key.endswith(STAGED_SUFFIX):
                        yield Entry(key, 0 if broken else entry.stat().st_size)
            elif recursive:
                yield from self.scan(key, recursive)
            else:
                yield Entry(f"{key}/", 0)


class _File(Handle):
    def __init__(self, path: str, descriptor: int, status: os.stat_result) -> None:
        self._path, self._descriptor = path, descriptor
        self.size, self.version = status.st_size, _version(status)

    def read(self, start: int, stop: int) -> Buffer:
        if stop - start < 1 << 18:
            with contextlib.suppress(OSError):  # reported below
                if len(data := os.pread(self._descriptor, stop - start, start)) == stop - start:
                    return data
        buffer = np.empty(stop - start, np.uint8).data  # NumPy asks for huge pages
        self.read_into(start, buffer)
        return buffer

    def read_into(self, start: int, target: memoryview) -> None:
        while len(target):
            try:
                count = os.preadv(self._descriptor, [target], start)
            except OSError as error:
                raise _translate(self._path, error) from error
            if not count:
                raise StoreError(f"{self._path}: cut short by another program during the read")
            start, target = start + count, target[count:]

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close


class _StagedFile(Draft):
    def __init__(self, path: str, fsync: bool) -> None:
        self._path, self._fsync = path, fsync
        self._folder = path.rpartition("/")[0] or "/"
        self._name: str | None = None
        try:
            try:
                self._descriptor = self._create()
            except FileNotFoundError:
                _make_folder(self._folder, fsync)
                self._descriptor = self._create()
        except OSError as error:
            raise _translate(path, error) from error

    def _create(self) -> int:
        if _NAMELESS:
            try:
                return os.open(self._folder, _NAMELESS | os.O_WRONLY, 0o666)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                    raise
        self._name = self._new_name()
        return os.open(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def _new_name(self) -> str:
        return f"{self._folder}/.{secrets.token_hex(8)}{STAGED_SUFFIX}"

    def _link(self, path: str) -> None:
        # Naming a folder's descriptor makes Python call linkat, which can follow the link.
        os.link(f"/proc/self/fd/{self._descriptor}", path, src_dir_fd=self._descriptor)

    def append(self, buffers: Sequence[Buffer]) -> None:
        try:
            for first in range(0, len(buffers), MOST_BUFFERS):
                some = buffers[first : first + MOST_BUFFERS]
                written = os.writev(self._descriptor, some)
                for buffer in some:
                    while written < len(buffer):
                        written += os.write(self._descriptor, memoryview(buffer)[written:])
                    written -= len(buffer)
        except OSError as error:
            raise _translate(self._path, error) from error

    def commit(self, if_absent: bool = False, version: str | None = None) -> str:
        try:
            if self._fsync:
                os.fsync(self._descriptor)
            if self._name or version or not self._link_if_absent():
                self._replace(if_absent, version)
            return _version(os.fstat(self._descriptor))
        except OSError as error:
            raise _translate(self._path, error) from error

    def _stamp(self, moment: int) -> None:
        os.utime(self._descriptor, ns=(moment, moment))

    def _link_if_absent(self) -> bool:
        """Linking fails if the name is taken, so it needs no lock."""
        try:
            self._link(self._path)
        except FileExistsError:
            return False
        if self._fsync:
            _sync_folder(self._folder)
        return True

    def _replace(self, if_absent: bool, version: str | None) -> None:
        with _locked(self._folder, self._fsync):
            try:
                old = os.stat(self._path)
            except FileNotFoundError:
                old = None
            if (if_absent and old) or version not in (None, old and _version(old)):
                raise ConflictError(f"{self._path}: changed by another writer")
            if old:
                step = 1000
                while os.fstat(self._descriptor).st_mtime_ns <= old.st_mtime_ns and step < 1e10:
                    self._stamp(old.st_mtime_ns + step)  # the disk may round the stamp down
                    step *= 10
            elif not self._name and not os.path.lexists(self._path):
                # A rename could overwrite a file that was just linked, without the lock.
                if self._link_if_absent():
                    return
                if if_absent:
                    raise ConflictError(f"{self._path}: changed by another writer")
            if not self._name:
                self._name = self._new_name()
                self._link(self._name)
            os.replace(self._name, self._path)
            self._name = None

    def close(self) -> None:
        os.close(self._descriptor)
        if self._name:
            with contextlib.suppress(OSError):
                os.unlink(self._name)


def _create_quickly(inside: int, own: int, key: str, buffers: Sequence[Buffer]) -> bool:
    try:
        folder = key.rpartition("/")[0] or "."
        descriptor = os.open(folder, _NAMELESS | os.O_WRONLY, 0o666, dir_fd=inside)
        try:
            if os.writev(descriptor, buffers) != sum(map(len, buffers)):
                return False
            os.link(str(descriptor), key, src_dir_fd=own, dst_dir_fd=inside)
        finally:
            os.close(descriptor)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _opened(folder: str) -> Iterator[int]:
    """Walking the whole path for each small file would take as long as reading it."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise _translate(folder, error) from error
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _outlast_stamp(path: str) -> None:
    """Before deleting: a new file made in the same tick of the kernel could repeat its version."""
    if 0 < (left := os.lstat(path).st_mtime + CLOCK_TICK - time.time()) < 2 * CLOCK_TICK:
        time.sleep(left)


@contextlib.contextmanager
def _locked(folder: str, fsync: bool) -> Iterator[None]:
    """Hold a folder's lock while changing its files: the folder is never renamed, as they are."""
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            raise StoreError(
                f"{folder}: this file system cannot lock a folder ({error.strerror}), "
                "so concurrent writes could be lost"
            ) from error
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not, if a fork has a copy
        if fsync:
            os.fsync(descriptor)


def _make_folder(folder: str, fsync: bool) -> None:
    parent = os.path.dirname(folder)
    if not os.path.isdir(parent):
        _make_folder(parent, fsync)
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder)
    if fsync:
        _sync_folder(parent)


def _sync_folder(folder: str) -> None:
    with _opened(folder) as descriptor:
        os.fsync(descriptor)


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_size:x}"


def _translate(path: str, error: OSError) -> StoreError:
    if isinstance(error, StoreError):
        return error
    denied = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
    return (AccessDeniedError if denied else StoreError)(error.errno, f"{path}: {error.strerror}")
