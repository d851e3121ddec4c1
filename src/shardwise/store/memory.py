"""Objects in this process's memory, shared by name."""

import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence

from shardwise.errors import ConflictError
from shardwise.store.blocking import BufferReader, Draft, ObjectReader
from shardwise.store.contract import Buffer, Entry, Versioned, as_folder
from shardwise.store.features import Features
from shardwise.store.threaded import ThreadedStore

# Not in the runtime, because a forked child keeps its copy of the objects.
_STORES: dict[str, dict[str, tuple[bytes, str]]] = {}
_VERSIONS = itertools.count(1)
_LOCK = threading.Lock()
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


class MemoryStore(ThreadedStore):
    def __init__(self, name: str) -> None:
        self.name, self.url = name, f"memory://{name}"

    def features(self) -> Features:
        return Features(self.url, blocking=self, process_local=True)

    @property
    def objects(self) -> dict[str, tuple[bytes, str]]:
        return _STORES.setdefault(self.name, {})

    def open(self, key: str) -> ObjectReader | None:
        found = self.objects.get(key)
        return BufferReader(*found) if found else None

    def get_many(self, folder: str, keys: Iterable[str], most: int) -> list[bytes | None]:
        found = map(self.objects.get, map(folder.__add__, keys))
        return [None if stored is None else stored[0][:most] for stored in found]

    def put_many(self, folder: str, bodies: Iterable[tuple[str, Sequence[Buffer]]]) -> None:
        new = {folder + key: (b"".join(body), str(next(_VERSIONS))) for key, body in bodies}
        with _LOCK:
            self._ask_guard()
            self.objects.update(new)

    def draft(self, key: str) -> Draft:
        return _MemoryDraft(self, key)

    def version(self, key: str) -> str | None:
        return self.objects.get(key, (None, None))[1]

    def remove(self, key: str, version: str | None = None, at_once: bool = False) -> None:
        with _LOCK:
            self.check_version(key, False, version)
            self.objects.pop(key, None)

    def _ask_guard(self) -> None:
        if self.guard:
            self.guard.at_once()

    def check_version(self, key: str, if_absent: bool, version: str | None) -> None:
        self._ask_guard()
        _, present = self.objects.get(key, (None, None))
        if (if_absent and present) or version not in (None, present):
            raise ConflictError(f"{self.locate(key)}: changed by another writer")

    def scan(self, prefix: str, recursive: bool) -> Iterator[Entry]:
        folder, seen = as_folder(prefix), set()
        for key, (data, version) in self.objects.copy().items():
            if not key.startswith(folder):
                continue
            name, slash, _ = key[len(folder) :].partition("/")
            if recursive or not slash:
                yield Versioned(key, len(data), version)
            elif name not in seen:
                seen.add(name)
                yield Entry(f"{folder}{name}/", 0)


class _MemoryDraft(Draft):
    def __init__(self, store: MemoryStore, key: str) -> None:
        self._store, self._key = store, key
        self._pieces: list[bytes] = []

    def append(self, buffers: Sequence[Buffer]) -> None:
        self._pieces.append(b"".join(buffers))

    def commit(self, if_absent: bool = False, version: str | None = None) -> str:
        data, objects = b"".join(self._pieces), self._store.objects
        with _LOCK:
            self._store.check_version(self._key, if_absent, version)
            objects[self._key] = data, str(next(_VERSIONS))
            return objects[self._key][1]

    def close(self) -> None:
        self._pieces.clear()
