"""The marker: a file that is in a destination for as long as a conversion is unfinished.

It says what is being made, or that the old contents are still being erased, and which run holds it.
"""

import contextlib
import fcntl
import secrets

from shardwise.errors import ConflictError, MetadataError
from shardwise.format import documents
from shardwise.format.documents import Document
from shardwise.nodes.files import read_file
from shardwise.store.contract import NoConditionsError
from shardwise.traffic.folder import StoreFolder

MARKER = ".shardwise-unfinished.json"
ERASING = {"erasing": True}


class MarkerClaim:
    """One run's hold on a destination. On a disk it also locks the marker, until `close`."""

    def __init__(self, store: StoreFolder) -> None:
        self._store, self._run = store, secrets.token_hex(8)
        self._locks = contextlib.ExitStack()
        self._version: str | None = None
        self.seen: Document | None = None
        """The marker as it was last read."""

    async def look(self) -> Document | None:
        try:
            self.seen, self._version, *_ = await read_file(self._store, MARKER)
        except MetadataError:  # torn by a power cut, so nothing is known of what is there
            self.seen, self._version = ERASING, None
        return self.seen

    async def take(self, content: Document) -> None:
        """Replace the marker that was seen. Of several runs that saw the same one, one wins."""
        before = self.seen
        if await self.look() != before:  # for stores without conditions
            raise self.lost()
        if self.seen is not None and not self.is_ours:
            self._lock()
        data = documents.serialize(content | {"run": self._run})
        # Reading back tells who won, also if a reply was lost or the condition ignored.
        with contextlib.suppress(ConflictError):
            try:
                absent = self.seen is None
                await self._store.write(MARKER, data, if_absent=absent, version=self._version)
            except NoConditionsError:
                await self._store.write(MARKER, data)
        await self.look()
        if not self.is_ours:
            raise self.lost()
        self.close()
        self._lock()

    @property
    def is_ours(self) -> bool:
        return self.seen is not None and self.seen.get("run") == self._run

    def lost(self) -> ConflictError:
        return ConflictError(f"{self._store.url}: another conversion is writing there, or just did")

    def _lock(self) -> None:
        """A lock ends with its process, so it tells a running conversion from a killed one."""
        if self._store.features.disk:
            try:
                file = self._locks.enter_context(open(self._store.locate(MARKER), "r+b"))  # noqa: SIM115
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self.lost() from None
            except OSError:
                return  # a disk without locks is guarded as a bucket is
            # Closing is not enough while a forked child has the file open.
            self._locks.callback(fcntl.flock, file, fcntl.LOCK_UN)

    def close(self) -> None:
        self._locks.close()
