"""Keeping a request that the store has held up off the array that replaces its own.

A request cannot be recalled. So a writer that learns of a replacement while one is unanswered
leaves a *notice* in the array's folder, and the replacer then waits much longer than its grace.
"""

import asyncio
import contextlib
import posixpath
from collections.abc import Iterable

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import each
from shardwise.errors import AccessDeniedError, NotFoundError, StoreError
from shardwise.storage.base import Storage
from shardwise.store.contract import SCRATCH_SUFFIX

NOTICE = f".late-write{SCRATCH_SUFFIX}"
GRACES = 10  # for which a notice stays, and is waited out


def _seconds() -> float:
    return GRACES * runtime.current().tuning.grace


async def give_notice(store: Storage) -> None:
    """Stores the notice, and deletes it when its time is over."""
    if not store.features.takes_markers:
        return
    backend, key = store.backend, store.folder + NOTICE
    with contextlib.suppress(Exception):  # the write raises a more telling error
        async with asyncio.timeout(_seconds()):
            await store.urgently(lambda: backend.write(key, b""))
            await asyncio.sleep(_seconds())
    with contextlib.suppress(Exception):
        async with asyncio.timeout(_seconds() / 5):
            await store.urgently(lambda: backend.delete(key))


async def own_notice(store: Storage) -> list[str]:
    """The key of the notice in this very folder, if it is there."""
    with contextlib.suppress(NotFoundError, AccessDeniedError):  # some say 403 for absence
        if store.features.takes_markers:
            await store.stat(NOTICE)
            return [NOTICE]
    return []


async def heed_notices(store: Storage, keys: Iterable[str]) -> bool:
    """Waits out the notices among these keys. False if there is none."""
    if notices := [key for key in keys if posixpath.basename(key) == NOTICE]:
        await asyncio.sleep(_seconds())
        with contextlib.suppress(StoreError):
            await each(store.remove, notices)  # a killed writer would not
    return bool(notices)
