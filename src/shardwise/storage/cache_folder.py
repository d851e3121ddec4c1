"""A bounded folder of checksummed files, which many processes share. Its methods block.

Readers and writers take no lock, so a process that is stopped, killed or forked holds up nobody.
A database would need locks, and SQLite's do not survive the fork of a data loader.
"""

import array
import contextlib
import fcntl
import logging
import os
import secrets
import stat
import threading
from collections.abc import Iterator

import numpy as np
from isal.isal_zlib import crc32

from shardwise.store.contract import Buffer

BLOCK = 4096  # bytes that a file or a folder takes at least
LEFT_AFTER_EVICTING = 0.8  # of the limit, so that listing all files is rare
MARK = "changed"

_LOG = logging.getLogger("shardwise")


class CacheFolder:
    """Names are relative paths. No method fails: what cannot be had is a miss.

    The *ledger* is a file with one byte for each block in use, so adding to it is one append.
    """

    def __init__(self, directory: str, limit: int) -> None:
        # A folder of our own, since the user's may be open to others, or hold other files.
        self._directory, self._root = directory, f"{directory}/shardwise-cache-{os.geteuid()}"
        self._ledger, self._most = f"{self._root}/ledger", limit // BLOCK
        self._evicting, self._has_warned = threading.Lock(), False

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(f"{self._root}/{folder}")
        except OSError:
            return []

    def read(self, name: str, longest: int) -> memoryview | None:
        path = f"{self._root}/{name}"
        with contextlib.suppress(OSError):
            self._check_private()
            with open(path, "rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                data = memoryview(file.read(size) if size <= longest + 4 else b"")
                if len(data) >= 4 and data[-4:] == _checksum(name, data[:-4]):
                    with contextlib.suppress(OSError):  # it may be mounted read-only
                        os.utime(file.fileno())
                    return data[:-4]
            os.unlink(path)
        return None

    def write(self, name: str, data: Buffer) -> None:
        path, blocks = f"{self._root}/{name}", (len(data) + 4) // BLOCK + 1
        if blocks > self._most // 2:
            return
        # Counted first, so that a kill leaves the count too high. Eviction removes any leftover.
        scratch = f"{self._root}/.{secrets.token_hex(8)}"
        with self._despite_failure():
            self._make_root()
            if not self._reserve(blocks):
                return
            try:
                with open(scratch, "xb", opener=_privately) as file:
                    file.writelines([data, _checksum(name, data)])
                try:
                    os.replace(scratch, path)
                except FileNotFoundError:
                    self._make_folders(name)
                    os.replace(scratch, path)
            except OSError:
                os.unlink(scratch)
                raise

    def mark(self, folder: str, time: float) -> None:
        """Note a time in a folder that exists. It stays for as long as any file there."""
        with contextlib.suppress(OSError):
            self._check_private()
            with open(f"{self._root}/{folder}/{MARK}", "ab", opener=_privately) as file:
                os.utime(file.fileno(), (time, time))

    def marked(self, folder: str) -> float:
        try:
            return os.stat(f"{self._root}/{folder}/{MARK}").st_mtime
        except OSError:
            return 0.0

    @contextlib.contextmanager
    def _despite_failure(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass  # it was evicted or deleted meanwhile
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                _LOG.warning("%s: cannot store in this cache_dir: %s", self._directory, error)

    def _check_private(self) -> None:
        """Refuse a folder that others can open, since they could plant values in it."""
        status = os.lstat(self._root)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(f"{self._root} is not a folder of this user's")
        if status.st_mode & 0o077:
            raise PermissionError(f"{self._root} is open to other users")

    def _make_root(self) -> None:
        try:
            self._check_private()
        except FileNotFoundError:
            for path in self._directory, self._root:
                os.makedirs(path, 0o700, exist_ok=True)
            self._check_private()

    def _make_folders(self, name: str) -> None:
        path = self._root
        for part in name.split("/")[:-1]:
            with contextlib.suppress(FileExistsError):
                os.mkdir(path := f"{path}/{part}", 0o700)
                self._reserve(1, may_evict=False)

    def _reserve(self, blocks: int, may_evict: bool = True) -> bool:
        """False if the folder is full, and another process is still making room."""
        with open(self._ledger, "ab", buffering=0, opener=_privately) as ledger:
            ledger.write(bytes(blocks))
            # A ledger that was empty may have been deleted, and the files must then be counted.
            if blocks < ledger.tell() <= self._most or not may_evict:
                return True
            with self._evicting:
                if blocks < (counted := os.fstat(ledger.fileno()).st_size) <= self._most:
                    return True
                try:
                    fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return counted <= self._most
                except OSError:
                    pass  # without locks, two may evict at once, which only evicts more
                try:
                    left = self._evict(int(self._most * LEFT_AFTER_EVICTING) - blocks)
                    added = max(0, os.fstat(ledger.fileno()).st_size - counted)
                    ledger.truncate(left + blocks + (added if counted <= self._most else 0))
                finally:
                    with contextlib.suppress(OSError):
                        fcntl.flock(ledger, fcntl.LOCK_UN)  # a forked child may share the file
            return True

    def _evict(self, most: int) -> int:
        """Remove what was used longest ago, and return the blocks that are left."""
        times, sizes = array.array("q"), array.array("q")  # paths would take too much memory
        for _, used_at, blocks in self._walk(self._root):
            times.append(used_at)
            sizes.append(blocks)
        if (left := sum(sizes)) <= most:
            return left
        order = np.argsort(times)
        enough = np.cumsum(np.take(sizes, order)).searchsorted(left - most)
        cutoff = times[order[min(int(enough), len(order) - 1)]]
        # Files of one tick of the clock are equally old, and not all of them may have to go.
        ties = left - most - int(np.sum(sizes, where=np.less(times, cutoff)))
        for entry, used_at, blocks in self._walk(self._root):
            with contextlib.suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    _remove_if_empty(entry.path)
                elif used_at < cutoff or (used_at == cutoff and ties > 0):
                    os.unlink(entry.path)
                    ties -= blocks * (used_at == cutoff)
                else:
                    continue
                left -= blocks
        return left

    def _walk(self, folder: str) -> Iterator[tuple[os.DirEntry[str], int, int]]:
        """Entries, with their last use and their blocks. A folder comes after what is in it."""
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    if stat.S_ISDIR(status.st_mode):
                        yield from self._walk(entry.path)
                        yield entry, 2**62, 1
                    elif entry.path != self._ledger and entry.name != MARK:
                        yield entry, status.st_mtime_ns, status.st_size // BLOCK + 1


def _remove_if_empty(folder: str) -> None:
    with os.scandir(folder) as entries:
        if all(entry.name == MARK for entry in entries):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{folder}/{MARK}")
    os.rmdir(folder)


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _checksum(name: str, data: Buffer) -> bytes:
    """It covers the name, so a file in the wrong place is damaged too."""
    return crc32(data, crc32(name.encode())).to_bytes(4)
