"""A folder on disk that no symbolic link leads out of."""

import functools
import os
from collections.abc import Iterable, Iterator
from typing import cast

from shardwise.errors import StoreError
from shardwise.service.protocol.exchange import HTTPError
from shardwise.store.blocking import ObjectReader
from shardwise.store.contract import Entry
from shardwise.store.local import LocalStore, OpenFile

_HAS_PROC_FD = os.path.isdir("/proc/self/fd")


@functools.cache
def _own_descriptors() -> int:
    """The folder that lists them. Finding it takes longer than reading a link in it."""
    return os.open("/proc/self/fd", os.O_RDONLY)


os.register_at_fork(after_in_child=_own_descriptors.cache_clear)


class ConfinedStore(LocalStore):
    writable = False

    def __init__(self, root: str) -> None:
        super().__init__(os.path.realpath(root))

    def open(self, key: str) -> ObjectReader | None:
        try:
            reader = super().open(key)
        except StoreError:  # what is outside must not show whether it exists
            if not self._holds(os.path.realpath(self._root + key)):
                raise _leads_outside() from None
            raise
        if reader is None:
            self.check_folder("")  # or a lost disk would read as an empty array
            if not self._holds(os.path.realpath(self._root + key)):
                raise _leads_outside()
            return None
        # Asking where the open file is leaves no moment in which a link could be swapped.
        if _HAS_PROC_FD:
            place = os.readlink(str(cast(OpenFile, reader).descriptor), dir_fd=_own_descriptors())
        else:
            place = os.path.realpath(self._root + key)
        if not place.startswith(self._root):
            reader.close()
            raise _leads_outside()
        return reader

    def get_many(self, folder: str, keys: Iterable[str], most: int) -> list[bytes | None]:
        return [self._get(folder + key, most) for key in keys]

    def _get(self, key: str, most: int) -> bytes | None:
        if (reader := self.open(key)) is None:
            return None
        with reader:
            return bytes(reader.read(0, min(most, reader.size)))

    def scan(self, prefix: str, recursive: bool) -> Iterator[Entry]:
        for entry in super().scan(prefix, recursive):
            if self._holds(os.path.realpath(self._root + entry.key)):
                yield entry

    def _holds(self, path: str) -> bool:
        return f"{path}/".startswith(self._root)


def _leads_outside() -> HTTPError:
    return HTTPError(403, "a symbolic link leads outside the data set")
