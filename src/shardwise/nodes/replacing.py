"""The steps that take a node away, and put a staged one in its place. Runs on the runtime's loop.

Each can be made again after a kill. The order is: withdraw the old metadata, clear the old objects,
move the new ones up, and publish the new metadata.
"""

import asyncio
import contextlib
import errno
import itertools
import os
import posixpath
import re
from collections.abc import Collection, Iterable

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import each
from shardwise.engine.inventory import is_scratch
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import MetadataError, StoreError, TransientError
from shardwise.format.documents import METADATA_NAMES, NODE_NAMES
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.claim import MARKER, Claim, ClaimLostError
from shardwise.nodes.consolidation import tell_ancestors, withdraw_from_ancestors
from shardwise.nodes.files import read_bytes
from shardwise.nodes.finding import find
from shardwise.storage.base import Storage
from shardwise.storage.streams import ObjectBody
from shardwise.store.contract import Entry, folders_above

CHUNK_KEYS = {3: re.compile(r"c(/[0-9]+)*"), 2: re.compile(r"[0-9]+([./][0-9]+)*")}
# Of a folder: on overlayfs and FUSE, or because a late write has made one in its place.
_NO_RENAMING = (errno.EXDEV, errno.ENOTSUP, errno.ENOSYS, errno.ENOTEMPTY)
STREAMED_AT_ONCE = 8  # objects, where the store cannot copy them itself


async def is_published(store: Storage) -> bool:
    """Whether a folder has the file that makes it a node, sound or not."""
    files = await store.together(lambda name: read_bytes(store, name), NODE_NAMES)
    return any(file.data is not None for file in files)


async def tell_of_replacement(store: Storage) -> None:
    store.note_change()
    for zarr_format in 3, 2:
        await tell_ancestors(store, zarr_format, replaced=True)


async def withdraw(claim: Claim) -> None:
    """Makes a node cease to be one. Up to the last delete, it is still whole."""
    store = claim.guarded
    own = ".zmetadata", ".zarray", ".zgroup", "zarr.json"  # zarr.json hides the others
    if store.features.disk:
        names = [name for name in own if os.path.lexists(store.locate(name))]
    else:  # all is listed, as a listing that fails must do so while there is still an array
        names = [key async for key, _ in store.list() if key in own]
    if ".zmetadata" in names:
        await claim.go_on_to(claim.task | {"was_consolidated": True})
    await withdraw_from_ancestors(claim.store)
    await claim.check.afresh()
    for name in sorted(names, key=own.index):
        await store.delete(name)


async def clear(claim: Claim, staged: str | None = None) -> None:
    """Removes what a withdrawn node has left. In a bucket, what will be written over stays."""
    store = claim.guarded
    await claim.check.afresh()
    if disk := store.features.disk:
        await withdraw_from_ancestors(claim.store)  # another writer may have listed it again
        store.note_change()
        keep = MARKER, staged or MARKER
        return await runtime.current().work(disk.clear, store.prefix, keep, METADATA_NAMES)

    async def delete(key: str) -> None:
        try:
            await store.delete(key)
        except (ClaimLostError, TransientError):
            raise
        except StoreError:
            if not (staged and await _hide(store.child(staged), key)):
                raise

    def is_old(key: str) -> bool:
        return key.partition("/")[0] not in (MARKER, staged)

    metadata = [key async for key, _ in store.list() if is_old(key) and _rank(key)]
    for _, of_one_rank in itertools.groupby(sorted(metadata, key=_rank, reverse=True), _rank):
        await each(delete, [*of_one_rank])
    await store.let_readers_notice()
    await withdraw_from_ancestors(claim.store)
    keys = [key async for key, _ in store.list()]  # anew, as writes may have landed meanwhile
    # On some stores, a swap that was under way brings a deleted file back.
    await each(
        delete, [key for key in keys if is_old(key) and posixpath.basename(key) in NODE_NAMES]
    )
    new = {key.partition("/")[2] for key in keys if not is_old(key)}
    await each(delete, [key for key in keys if is_old(key) and not _rank(key) and key not in new])
    await _remove_folders(store, [*metadata, *filter(is_old, keys)], new)


async def _remove_folders(store: Storage, gone: Iterable[str], kept: Iterable[str] = ()) -> None:
    """A folder may outlive its files, or be marked by an object. Either can be in a chunk's way."""

    async def remove(folder: str) -> None:
        with contextlib.suppress(StoreError):
            await store.delete(folder)

    folders = {it for key in gone for it in folders_above(key)}
    folders -= {it for key in kept for it in folders_above(key)}
    for depth in sorted({folder.count("/") for folder in folders}, reverse=True):
        await each(remove, sorted(it for it in folders if it.count("/") == depth))


def _rank(key: str) -> tuple[int, ...]:
    """The order of publishing: objects, then metadata from the deepest up, own files last."""
    name = posixpath.basename(key)
    return (-key.count("/"), name in NODE_NAMES) if name in METADATA_NAMES else ()


async def _hide(staged: Storage, key: str) -> bool:
    """For an old key that cannot be deleted: whether the new node can do without that.

    If it would be one of the new chunks, an empty one is staged to take its place.
    """
    if (name := posixpath.basename(key)) in METADATA_NAMES:
        if name == ".zattrs" and (await read_bytes(staged, key)).data is None:
            await staged.write(key, b"{}")
        return name == ".zattrs"
    parts = key.split("/")
    for depth in range(len(parts)):
        folder, found = staged.below("/".join(parts[:depth])), None
        with contextlib.suppress(MetadataError):
            found = await find(folder, consolidated_too=False)
        if found and found.document["node_type"] == "array":
            metadata = ArrayMetadata(found.document)
            if (position := metadata.position("/".join(parts[depth:]))) is not None:
                await StoredArray(folder, metadata).store_empty(position)
            break
    return True


async def _move_up(claim: Claim, staged: str, roots: bool) -> None:
    """Moves what is still staged: the file that makes the node if `roots`, or else all others."""
    store, source = claim.guarded, claim.guarded.child(staged)
    disk, streaming = store.features.disk, asyncio.Semaphore(STREAMED_AT_ONCE)

    async def move(entry: Entry) -> None:
        old, new = (it.folder + entry.key.removesuffix("/") for it in (source, store))
        if disk:
            os.makedirs(os.path.dirname(store.backend.locate(new)), exist_ok=True)
            return await runtime.current().work(disk.move, old, new)
        if not await store.copy_within(source, entry.key, entry.size):
            async with streaming:
                await store.put_stream(entry.key, ObjectBody(source, entry.key))
        if not roots:  # so that the bucket never holds all of it twice
            with contextlib.suppress(StoreError):
                await source.delete(entry.key)

    async def move_all(recursive: bool) -> None:
        listed = [it async for it in source.list(recursive=recursive) if not is_scratch(it.key)]
        entries = [it for it in listed if (it.key in NODE_NAMES) == roots]
        entries.sort(key=lambda entry: _rank(entry.key))
        for _, of_one_rank in itertools.groupby(entries, lambda entry: _rank(entry.key)):
            await each(move, [*of_one_rank])

    try:
        await move_all(recursive=not (disk or roots))
    except StoreError as error:
        if not disk or error.errno not in _NO_RENAMING:
            raise
        await move_all(recursive=True)


async def replace(claim: Claim, staged: str) -> None:
    """From a withdrawn node, and a complete one that is staged, to the new one in its place."""

    async def go_on_to(step: str) -> None:
        await claim.go_on_to(claim.task | {"step": step})

    await go_on_to(step := claim.task.get("step", "clearing"))
    if step == "clearing":
        await clear(claim, staged)
        await go_on_to(step := "moving")
    if step == "moving":
        await _move_up(claim, staged, roots=False)
        await go_on_to("publishing")
    await _move_up(claim, staged, roots=True)


async def erase_chunks(claim: Claim, zarr_format: int | None) -> None:
    """Removes what a creation stores first, from a folder that may hold other files too."""
    store, pattern = claim.guarded, CHUNK_KEYS.get(zarr_format or 0)
    await claim.check.afresh()
    names = [key async for key, _ in store.list(recursive=False)]
    ours = [
        it for it in names if it == ".zattrs" or (pattern and pattern.fullmatch(it.rstrip("/")))
    ]
    await each(store.delete, [name for name in ours if not name.endswith("/")])
    for name in (name for name in ours if name.endswith("/")):
        if store.features.disk:
            await erase_scratch(store.child(name[:-1]))
        else:
            await each(store.delete, keys := [key async for key, _ in store.list(name)])
            await _remove_folders(store, keys)
    store.note_change()


async def erase(store: Storage, keep: Collection[str] = ()) -> None:
    """Removes what is in a folder that nobody reads, but for the entries named in `keep`."""
    if disk := store.features.disk:
        await runtime.current().work(disk.clear, store.prefix, keep, METADATA_NAMES)
    else:
        keys = [key async for key, _ in store.list() if key.partition("/")[0] not in keep]
        # A staged node counts as complete for as long as it has its metadata.
        await each(store.delete, [key for key in keys if _rank(key)])
        await each(store.delete, [key for key in keys if not _rank(key)])


async def erase_scratch(store: Storage) -> None:
    if store.features.disk:  # which `clear` would leave until last
        await each(store.delete, NODE_NAMES)
    await erase(store)
    remove_if_empty(store)


def remove_if_empty(store: Storage) -> None:
    if store.features.disk:
        with contextlib.suppress(OSError):
            os.rmdir(store.url)
