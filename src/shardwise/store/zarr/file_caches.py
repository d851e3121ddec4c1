"""fsspec's `simplecache` and `filecache`.

They take a half-downloaded file for a whole one, and keep their copy of a file that is written.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from zarr.abc.store import Store

from shardwise.concurrency import runtime
from shardwise.concurrency.semaphore import Lease, Semaphore
from shardwise.errors import StoreError
from shardwise.store.zarr.references import file_systems

T = TypeVar("T")


def _copies_of(store: Store, key: str) -> list[Path]:
    """Where such a cache looks for a key. It writes only the last. Empty without such a cache."""
    for fs, path in file_systems(store, key):
        if fs.protocol in ("filecache", "simplecache") and not hasattr(fs, "sync_fs"):
            name = fs.hash_name(fs._strip_protocol(path))  # noqa: SLF001
            return [Path(folder, name) for folder in fs.storage]
    return []


def is_cached(store: Store) -> bool:
    return bool(_copies_of(store, ""))


def _turn(copy: Path) -> Lease:
    turns = runtime.current().shared(_turn, WeakValueDictionary[Path, Semaphore])
    return Lease(turns.setdefault(copy, Semaphore(1)), 1)


async def in_turn(store: Store, key: str, read: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Runs a read. Behind a cache, those of one key take turns, and none is broken off."""
    if not (copies := _copies_of(store, key)):
        return await read()
    turn = await _turn(copies[-1]).__aenter__()
    (task := asyncio.create_task(read())).add_done_callback(turn.release)
    return await asyncio.shield(task)


async def forget(store: Store, key: str) -> bool:
    """Drops the copy of a key that changes. False unless a writable store has a cache."""
    if store.read_only or not (copies := _copies_of(store, key)):
        return False
    if fixed := next(filter(Path.exists, copies[:-1]), None):
        raise StoreError(
            f"{key}: its copy in the read-only cache {fixed.parent} would hide a change; "
            "open the store without that cache"
        )
    async with _turn(copies[-1]):
        copies[-1].unlink(missing_ok=True)
    return True


@contextlib.asynccontextmanager
async def changing(store: Store, key: str) -> AsyncIterator[None]:
    """Around a change, which must neither start from a cached copy nor leave one."""
    await forget(store, key)
    try:
        yield
    finally:
        await forget(store, key)
