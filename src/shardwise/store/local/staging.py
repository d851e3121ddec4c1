"""Replacing files atomically, in such a way that a path never has the same version twice."""

import contextlib
import errno
import fcntl
import itertools
import operator
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shardwise.errors import AccessDeniedError, ConflictError, NotFoundError, StoreError
from shardwise.store.blocking import Draft
from shardwise.store.contract import Buffer, NoConditionsError, scratch_name
from shardwise.store.local import mounts

CLOCK_TICK = 0.011  # seconds; the coarsest step of the stamps that Linux gives files
MOST_BUFFERS = 1024  # IOV_MAX
# A file with no name vanishes with a killed writer, and is made without locking its folder.
NAMELESS = getattr(os, "O_TMPFILE", 0) if os.path.isdir("/proc/self/fd") else 0
_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)  # exFAT, SMB, FUSE
_NO_LOCKS = (*_NO_LINKS, errno.EBADF, errno.EINVAL, errno.ENOLCK)


class FolderGuard(NamedTuple):
    """`check` looks at a file in `folder`. That file changes only under the folder's lock."""

    folder: str
    check: Callable[[], None]


class StagedFile(Draft):
    """A temporary file in the target's folder, which `commit` links or renames into place."""

    def __init__(self, path: str, fsync: bool, guard: FolderGuard | None) -> None:
        self._path, self._fsync, self._guard = path, fsync, guard
        self._folder = path.rpartition("/")[0] or "/"
        self._name: str | None = None
        self._can_link = True
        try:
            try:
                self._descriptor = self._create()
            except FileNotFoundError:
                with guarded(guard):
                    _make_folder(self._folder, fsync)
                    self._descriptor = self._create()
        except OSError as error:
            raise translate(path, error) from error

    def _create(self) -> int:
        if NAMELESS:
            try:
                return os.open(self._folder, NAMELESS | os.O_WRONLY, 0o666)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                    raise
        self._name = self._new_name()
        return os.open(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def _new_name(self) -> str:
        return f"{self._folder}/{scratch_name()}"

    def _link(self, path: str) -> None:
        if self._name:
            os.link(self._name, path)
        else:  # naming a folder's descriptor makes Python call linkat, which can follow the link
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
            raise translate(self._path, error) from error

    def commit(self, if_absent: bool = False, version: str | None = None) -> str:
        try:
            if self._fsync:
                os.fsync(self._descriptor)
            if not version:
                with guarded(self._guard):
                    is_linked = self._link_if_absent()
            if version or not is_linked:
                self._commit_under_lock(if_absent, version)
            return version_of(os.fstat(self._descriptor))
        except OSError as error:
            if self._guard and error.errno == errno.ENOENT and not isinstance(error, NotFoundError):
                raise ConflictError(f"{self._path}: its array was replaced meanwhile") from error
            raise translate(self._path, error) from error

    def _link_if_absent(self) -> bool:
        """Linking fails if the name is taken, so it needs no lock."""
        try:
            self._link(self._path)
        except FileExistsError:
            # NFS also reports this when it resends a link request that had succeeded.
            if not self._name or os.fstat(self._descriptor).st_nlink < 2:
                return False
        except OSError as error:
            if not (self._name and error.errno in _NO_LINKS):
                raise
            self._can_link = False
            return False
        if self._fsync:
            _sync_folder(self._folder)
        return True

    def _commit_under_lock(self, if_absent: bool, version: str | None) -> None:
        if if_absent and self._can_link:
            raise _changed(self._path)
        with locked(self._folder, self._fsync, bool(if_absent or version), self._guard):
            # Others link without the lock, so a rename must never be what creates the file.
            while not (old := status_at(self._path, version)) and self._can_link:
                if self._link_if_absent():
                    return
            if old and if_absent:
                raise _changed(self._path)
            # Inode numbers are reused, so only a later mtime guarantees a new version.
            step = 1000
            while old and os.fstat(self._descriptor).st_mtime_ns <= old.st_mtime_ns and step < 1e10:
                moment = old.st_mtime_ns + step
                os.utime(self._descriptor, ns=(moment, moment))
                step *= 10  # the disk may have rounded the stamp down
            if not self._name:
                self._link(name := self._new_name())
                self._name = name
            os.replace(self._name, self._path)
            self._name = None

    def close(self) -> None:
        os.close(self._descriptor)
        if self._name:
            with contextlib.suppress(OSError):
                os.unlink(self._name)


def create_quickly(top: str, files: Sequence[tuple[str, Sequence[Buffer]]]) -> int:
    """Creates files below a folder, with four system calls each, and returns how many it made.

    It stops at the first that exists already or fails, and leaves no trace of that one.
    """
    count, flags = 0, NAMELESS | os.O_WRONLY
    named = [(*key.rpartition("/"), body) for key, body in files]
    with opened(top), opened("/proc/self/fd") as own, contextlib.suppress(OSError):
        for folder, run in itertools.groupby(named, operator.itemgetter(0)):
            if not os.access(path := top + folder, os.F_OK):
                _make_folder(path, fsync=False)
            with opened(path) as inside:
                for _, _, name, body in run:
                    descriptor = os.open(".", flags, 0o666, dir_fd=inside)
                    try:
                        if os.writev(descriptor, body) != sum(map(len, body)):
                            return count
                        os.link(str(descriptor), name, src_dir_fd=own, dst_dir_fd=inside)
                    finally:
                        os.close(descriptor)
                    count += 1
    return count


@contextlib.contextmanager
def opened(folder: str) -> Iterator[int]:
    """A folder's descriptor. Resolving a small file's whole path takes as long as reading it."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise translate(folder, error) from error
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def status_at(path: str, version: str | None) -> os.stat_result | None:
    """The status of the file or broken link, if any. Raises unless it is at a given `version`."""
    found = None
    for get_status in (os.stat, os.lstat):
        with contextlib.suppress(FileNotFoundError):
            found = found or get_status(path)
    if version not in (None, found and version_of(found)):
        raise _changed(path)
    return found


def _changed(path: str) -> ConflictError:
    return ConflictError(f"{path}: changed by another writer")


def outlast_stamp(path: str) -> None:
    """Before a delete, let the clock pass the file's mtime, so no new file repeats its version."""
    if 0 < (left := os.lstat(path).st_mtime + CLOCK_TICK - time.time()) < 2 * CLOCK_TICK:
        time.sleep(left)


@contextlib.contextmanager
def guarded(guard: FolderGuard | None) -> Iterator[None]:
    """Raises unless the guard passes, and keeps its file as it is meanwhile."""
    if not guard:
        yield
        return
    try:
        descriptor = os.open(guard.folder, os.O_RDONLY)
    except OSError:
        guard.check()
        raise
    try:
        with _lock(guard.folder, descriptor, fcntl.LOCK_SH, required=False):
            guard.check()
            yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(folder: str, fsync: bool, required: bool, guard: FolderGuard | None) -> Iterator[None]:
    """Lock a folder while changing its files. A file's own lock would not survive its replacement.

    Unless the lock is `required`, go ahead on a file system that has none: no conditional write
    can be under way there.
    """
    is_one_lock = guard and guard.folder == folder
    with guarded(None if is_one_lock else guard), opened(folder) as descriptor:
        with _lock(folder, descriptor, fcntl.LOCK_EX, required):
            if guard and is_one_lock:
                guard.check()
            yield
        if fsync:
            os.fsync(descriptor)


def check_locks(folder: str) -> None:
    """Raises `NoConditionsError` where a folder cannot be locked. It never waits."""
    with (
        opened(folder) as descriptor,
        contextlib.suppress(BlockingIOError),
        _lock(folder, descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, required=True),
    ):
        pass


@contextlib.contextmanager
def _lock(folder: str, descriptor: int, how: int, required: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            if required and (kind := mounts.with_local_locks(os.fstat(descriptor).st_dev)):
                raise OSError(errno.ENOLCK, f"on {kind}, a lock holds on one machine only")
            fcntl.flock(descriptor, how)
            # Closing would not unlock, if a fork has a copy.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            if required:
                raise NoConditionsError.because(
                    f"{folder}: this file system cannot lock a folder ({error.strerror}), so "
                    "writes of others could be lost"
                ) from error
        yield


def _make_folder(folder: str, fsync: bool) -> None:
    parent = os.path.dirname(folder)
    if not os.path.isdir(parent):
        _make_folder(parent, fsync)
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder)
    if fsync:
        _sync_folder(parent)


def _sync_folder(folder: str) -> None:
    with opened(folder) as descriptor:
        os.fsync(descriptor)


def version_of(status: os.stat_result) -> str:
    return f"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_size:x}"


def translate(path: str, error: OSError) -> StoreError:
    if isinstance(error, StoreError):
        return error
    denied = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
    return (AccessDeniedError if denied else StoreError)(error.errno, f"{path}: {error.strerror}")
