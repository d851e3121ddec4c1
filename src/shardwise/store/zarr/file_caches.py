"""fsspec's `simplecache` and `filecache`.

They take a half-downloaded file for a whole one, and keep their copy of a file that is written.
"""

import asyncio
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from zarr.abc.store import Store

from shardwise.concurrency import runtime
from shardwise.concurrency.semaphore import Lease, Semaphore
from shardwise.store.zarr.references import file_systems

T = TypeVar("T")


def _copy_of(store: Store, key: str) -> Path | None:
    """Where such a cache keeps a key. None if the store has no such cache."""
    for fs, path in file_systems(store, key):
        if fs.protocol in ("filecache", "simplecache") and not hasattr(fs, "sync_fs"):
            return Path(fs.storage[-1], fs.hash_name(fs._strip_protocol(path)))  # noqa: SLF001
    return None


def _turn(copy: Path) -> Lease:
    turns = runtime.current().shared(_turn, WeakValueDictionary[Path, Semaphore])
    return Lease(turns.setdefault(copy, Semaphore(1)), 1)


async def in_turn(store: Store, key: str, read: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Runs a read. Behind a cache, those of one key take turns, and none is broken off."""
    if not (copy := _copy_of(store, key)):
        return await read()
    turn = await _turn(copy).__aenter__()
    (task := asyncio.create_task(read())).add_done_callback(turn.release)
    return await asyncio.shield(task)


async def forget(store: Store, key: str) -> bool:
    """Drops the copy of a key that may have been written. False if there can be none."""
    if store.read_only or not (copy := _copy_of(store, key)):
        return False
    async with _turn(copy):
        copy.unlink(missing_ok=True)
    return True
