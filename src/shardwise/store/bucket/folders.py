"""Keeping the objects that stand for folders out of a bucket's listings.

Consoles mark a folder with an empty object whose key ends in a slash, which obstore drops. Hadoop
and older tools for Azure use the folder's bare name, or add a suffix to it.
"""

from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from shardwise.concurrency.tasks import gather
from shardwise.store.contract import Entry, folders_above


async def without_markers(
    entries: AsyncIterator[Entry], exists: Callable[[str], Coroutine[Any, Any, bool]]
) -> AsyncIterator[Entry]:
    """An empty object is a marker if there is anything below its name, or it cannot be read."""
    folders, empty, last = set[str](), list[str](), ""
    async for entry in entries:
        if (folder := entry.key.rpartition("/")[0]) != last:
            folders.update(folders_above(entry.key))
            last = folder
        if entry.size or entry.key.endswith("/"):
            yield entry
        elif not entry.key.endswith("_$folder$"):
            empty.append(entry.key)
    empty = [key for key in empty if key not in folders]
    for key, is_object in zip(empty, await gather(exists, empty)):
        if is_object:
            yield Entry(key, 0)
