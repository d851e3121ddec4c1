"""Keeping a request that the store has held up off the array that replaces its own.

A request cannot be recalled. So a writer that learns of a replacement while one is unanswered
leaves a *notice* in the array's folder, and the replacer then waits much longer than its grace.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterable

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import gather
from shardwise.errors import AccessDeniedError, NotFoundError, StoreError
from shardwise.storage.base import Storage
from shardwise.store.contract import SCRATCH_SUFFIX, as_folder

NOTICE = f".late-write{SCRATCH_SUFFIX}"
GRACES = 10  # for which a notice stays, and is waited out


def _seconds() -> float:
    return GRACES * runtime.current().tuning.grace


def _takes_notices(store: Storage) -> bool:
    return store.features.deletes and not store.features.transactional


async def give_notice(store: Storage) -> None:
    """Stores the notice, and deletes it when its time is over. It takes no slot."""
    if not _takes_notices(store):
        return
    with contextlib.suppress(Exception):  # the write raises a more telling error
        async with asyncio.timeout(_seconds()):
            await store.backend.write(store.folder + NOTICE, b"")
            await asyncio.sleep(_seconds())
    with contextlib.suppress(Exception):
        async with asyncio.timeout(_seconds()):
            await store.backend.delete(store.folder + NOTICE)


async def heed_notices(store: Storage, nodes: Iterable[str]) -> None:
    """Waits out the notices of the nodes at these paths, if there is any."""

    async def is_there(key: str) -> bool:
        with contextlib.suppress(NotFoundError, AccessDeniedError):  # some say 403 for absence
            await store.stat(key)
            return True
        return False

    keys = [as_folder(path) + NOTICE for path in nodes if _takes_notices(store)]
    if found := [*itertools.compress(keys, await gather(is_there, keys))]:
        await asyncio.sleep(_seconds())
        with contextlib.suppress(StoreError):
            await gather(store.remove, found)  # a killed writer would not
