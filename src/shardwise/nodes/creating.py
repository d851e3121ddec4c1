"""Making a node, in place of what is there if need be, and removing one. Runs on the loop."""

import asyncio
import contextlib
import errno
import itertools
import os
import re

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import each
from shardwise.concurrency.waiting import outlast, wait_out
from shardwise.errors import (
    AccessDeniedError,
    AlreadyExistsError,
    MetadataError,
    StoreError,
    TransientError,
)
from shardwise.format import documents
from shardwise.format.documents import Document
from shardwise.nodes.consolidation import check_ancestors, tell_ancestors
from shardwise.nodes.files import naming, read_file
from shardwise.nodes.finding import find
from shardwise.source.changes import note_change
from shardwise.store.contract import NoConditionsError, ResentConflictError, scratch_name
from shardwise.traffic.copying import copy_object
from shardwise.traffic.folder import StoreFolder

_CHUNK_KEY = re.compile(r"[0-9]+(/[0-9]+)*")
_CHUNKS = {"c", "c/"}
_NO_RENAMING = (errno.EXDEV, errno.ENOTSUP, errno.ENOSYS)  # of folders, on overlayfs and FUSE
MOST_REFUSALS = 4  # of a key that stays free; by then, a rival's write would have landed


async def create(
    store: StoreFolder, document: Document, overwrite: bool, staged: str | None = None
) -> None:
    """`staged` names a scratch folder in the store, which holds the new array's objects."""
    store.check_writable()
    with naming(store.url):
        data = documents.serialize(document)
    found = await what_is_in_the_way(store, document["node_type"], overwrite)
    zarr_formats = (3, 2) if found - _CHUNKS - {"zarr.json"} else (3,)
    await check_ancestors(store, *zarr_formats)

    async def tell() -> None:
        for zarr_format in zarr_formats:
            await tell_ancestors(store, zarr_format, replaced=True)

    async def put_in_place() -> None:
        try:
            if found - _CHUNKS:
                await _clear(store, staged)
            elif found:
                await erase(store.child("c"))
                await store.delete("c")
            if staged:
                await _move_up(store, staged)
            await _write_if_absent(store, data)
        except BaseException as error:
            if found:  # the copies must not list what has gone
                with contextlib.suppress(OSError):
                    await outlast(tell())
            if staged:
                error.add_note(f"What was computed is in {store.locate(staged)}, unless moved up")
            raise
        finally:
            note_change(store)
        await tell()
        if staged:
            await erase_scratch(store.child(staged))

    if found:
        await _check_can_write(store, "zarr.json" in found)
    if staged:  # to stop halfway would leave no array, and the old one cannot be had again
        await wait_out(placing := asyncio.ensure_future(put_in_place()))
        placing.result()
    else:
        await outlast(put_in_place())


async def remove(store: StoreFolder) -> None:
    """Delete a node and all below it, never leaving an array that opens with chunks missing."""
    await check_ancestors(store)

    async def take_away() -> None:
        try:
            if not (disk := store.features.disk):
                await erase(store)
            elif os.path.islink(store.url):  # what it points to is not ours to remove
                await store.channel.delete(store.prefix)
            else:
                aside = (store.parent() or store).child(scratch_name())
                try:
                    await runtime.current().work(disk.move, store.prefix, aside.prefix)
                except StoreError as error:
                    if error.errno not in _NO_RENAMING:
                        raise
                    aside = store
                    await _clear(store, keep=None)
                await erase_scratch(aside)
        finally:
            note_change(store)
            for zarr_format in 3, 2:
                await tell_ancestors(store, zarr_format, replaced=True)

    await outlast(take_away())


async def what_is_in_the_way(store: StoreFolder, node_type: str, overwrite: bool) -> set[str]:
    """The names of the Zarr metadata and chunks in a folder. Raises unless they may be erased."""
    # Chunks without metadata count too: they would show through as the new array's values.
    signs = {*documents.METADATA_NAMES, *(_CHUNKS if node_type == "array" else ())}
    async with contextlib.aclosing(store.list(recursive=False)) as entries:  # type: ignore[type-var]
        found = {entry.key async for entry in entries if entry.key in signs}
    if found and not overwrite:
        raise _taken(store)
    erased = store if found - _CHUNKS else store.child("c")
    if found and store.features.disk and os.path.islink(erased.url):
        raise AlreadyExistsError(
            f"{erased.url}: is a symbolic link, and nothing is deleted through one; "
            "remove the link, or name the folder that it points to"
        )
    if found and erased is not store:  # no node, so only what is named like a chunk is ours
        for key in [entry.key async for entry in erased.list()]:
            if not _CHUNK_KEY.fullmatch(key):
                raise AlreadyExistsError(
                    f"{erased.locate(key)}: is no Zarr data, so overwrite=True will not delete it"
                )
    return found


def _taken(store: StoreFolder) -> AlreadyExistsError:
    return AlreadyExistsError(f"{store.url}: there is data already; overwrite=True replaces it")


async def _check_can_write(store: StoreFolder, has_zarr_json: bool) -> None:
    """Nothing is erased until its replacement can be written."""
    if has_zarr_json:
        await store.write("zarr.json", await (await store.read("zarr.json")).read())
    else:
        await store.write(name := scratch_name(), b"")
        await store.delete(name)


async def _write_if_absent(store: StoreFolder, data: bytes) -> None:
    for refusals in itertools.count(1):
        try:
            await store.channel.write(store.folder + "zarr.json", [data], if_absent=True)
            return
        except (AccessDeniedError, TransientError):
            raise
        except StoreError as error:
            if (stored := (await read_file(store, "zarr.json")).document) is not None:
                if isinstance(error, ResentConflictError) and stored == documents.parse(data):
                    return
                raise _taken(store) from None
            # A server without conditions may answer with any error, but it does so every time.
            # Dropping the condition after one failure, or on a full disk, could replace a rival.
            if isinstance(error, NoConditionsError) or refusals > MOST_REFUSALS:
                await store.write("zarr.json", data)
                return
            if error.errno is not None:
                raise
        await asyncio.sleep(0.05 * refusals)


async def _clear(store: StoreFolder, keep: str | None) -> None:
    """An array's metadata goes first, and a group's copy of it, so that none opens half gone."""
    with contextlib.suppress(MetadataError):
        if (found := await find(store)) and found.document["node_type"] == "array":
            await each(store.delete, ["zarr.json", ".zarray"])
        elif found and found.nodes and store.features.disk:  # where `erase` takes these last
            await store.delete(".zmetadata")
            if found.document.pop("consolidated_metadata", None):
                await store.write("zarr.json", documents.serialize(found.document))
    await erase(store, keep)


async def erase(store: StoreFolder, keep: str | None = None) -> None:
    """Remove what is in a folder, but for the subfolder `keep`."""
    if disk := store.features.disk:
        await runtime.current().work(disk.clear, store.prefix, keep, documents.METADATA_NAMES)
    else:
        keys = [entry.key async for entry in store.list()]
        keys = [key for key in keys if key.partition("/")[0] != keep]
        # First, so that no array opens half gone.
        metadata = {key for key in keys if key.rpartition("/")[2] in documents.METADATA_NAMES}
        await each(store.delete, sorted(metadata))
        await each(store.delete, [key for key in keys if key not in metadata])


async def erase_scratch(store: StoreFolder) -> None:
    await erase(store)
    if store.features.disk:
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(store.url)


async def _move_up(store: StoreFolder, staged: str) -> None:
    source = store.child(staged)
    if disk := store.features.disk:
        if os.path.lexists(source.locate("c")):
            await runtime.current().work(disk.move, f"{source.folder}c", f"{store.folder}c")
    else:
        keys = [entry.key async for entry in source.list() if entry.key != "zarr.json"]
        await each(lambda key: copy_object(source, store, key), keys, lambda: 8)
