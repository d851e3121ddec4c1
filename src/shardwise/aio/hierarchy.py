"""Making a node, in place of what is there if need be. Runs on the runtime's loop."""

import contextlib
import os
import re
import secrets

from shardwise import runtime
from shardwise.aio.consolidation import check_ancestors, tell_ancestors
from shardwise.aio.documents import find
from shardwise.aio.files import naming, read_file
from shardwise.errors import AlreadyExistsError, ConflictError, MetadataError
from shardwise.format import documents
from shardwise.format.documents import Document
from shardwise.store.contract import NoConditionsError, ResentConflictError
from shardwise.store.local import LocalStore
from shardwise.store.staging import STAGED_SUFFIX
from shardwise.traffic.copying import copy_object
from shardwise.traffic.opened import OpenedStore
from shardwise.traffic.tasks import each, outlast

_CHUNK_KEY = re.compile(r"[0-9]+(/[0-9]+)*")
_CHUNKS = {"c", "c/"}


def scratch_name() -> str:
    return f".{secrets.token_hex(8)}{STAGED_SUFFIX}"


async def create(
    store: OpenedStore, document: Document, overwrite: bool, staged: str | None = None
) -> None:
    """`staged` names a scratch folder in the store, which holds the new array's objects."""
    store.check_writable()
    with naming(store.url):
        data = documents.serialize(document)
    found = await what_is_in_the_way(store, document["node_type"], overwrite)
    was_v2 = bool(found - _CHUNKS - {"zarr.json"})
    await check_ancestors(store, 3, *[2] * was_v2)

    async def tell() -> None:
        for zarr_format in (3, *[2] * was_v2):
            await tell_ancestors(store, zarr_format, replaced=True)

    if found:
        await _check_can_write(store, "zarr.json" in found)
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
        if not isinstance(error, AlreadyExistsError):  # the copies must not list what has gone
            with contextlib.suppress(OSError):
                await outlast(tell())
        raise
    await outlast(tell())


async def what_is_in_the_way(store: OpenedStore, node_type: str, overwrite: bool) -> set[str]:
    """The names that show data in a folder. Raises unless that data may be erased."""
    # Chunks without metadata count too: they would show through as the new array's values.
    signs = {*documents.METADATA_NAMES, *(_CHUNKS if node_type == "array" else ())}
    async with contextlib.aclosing(store.list(recursive=False)) as entries:  # type: ignore[type-var]
        found = {entry.key async for entry in entries if entry.key in signs}
    if found and not overwrite:
        raise _taken(store)
    erased = store if found - _CHUNKS else store.child("c")
    if found and isinstance(store.backend, LocalStore) and os.path.islink(erased.url):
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


def _taken(store: OpenedStore) -> AlreadyExistsError:
    return AlreadyExistsError(f"{store.url}: there is data already; overwrite=True replaces it")


async def _check_can_write(store: OpenedStore, has_zarr_json: bool) -> None:
    """Nothing is erased until its replacement can be written."""
    if has_zarr_json:
        await store.write("zarr.json", await (await store.read("zarr.json")).read())
    else:
        await store.write(name := scratch_name(), b"")
        await store.delete(name)


async def _write_if_absent(store: OpenedStore, data: bytes) -> None:
    try:
        await store.channel.write(store.folder + "zarr.json", [data], if_absent=True)
    except NoConditionsError:  # the listing has to do
        await store.write("zarr.json", data)
    except ResentConflictError:
        if (await read_file(store, "zarr.json"))[0] != documents.parse(data):
            raise _taken(store) from None
    except ConflictError:
        raise _taken(store) from None


async def _clear(store: OpenedStore, keep: str | None) -> None:
    """An array's metadata goes first, so that it never opens half gone."""
    with contextlib.suppress(MetadataError):
        if (found := await find(store)) and found.document["node_type"] == "array":
            await each(store.delete, ["zarr.json", ".zarray"])
    await erase(store, keep)


async def erase(store: OpenedStore, keep: str | None = None) -> None:
    """Remove what is in a folder, but for the subfolder `keep`."""
    if isinstance(backend := store.backend, LocalStore):
        await runtime.current().work(backend.clear, store.prefix, keep)
    else:
        keys = [entry.key async for entry in store.list()]
        await each(store.delete, [key for key in keys if key.partition("/")[0] != keep])


async def erase_scratch(store: OpenedStore) -> None:
    await erase(store)
    if isinstance(store.backend, LocalStore):
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(store.url)


async def _move_up(store: OpenedStore, staged: str) -> None:
    source = store.child(staged)
    if isinstance(backend := store.backend, LocalStore):
        if os.path.lexists(source.locate("c")):
            await runtime.current().work(backend.move, f"{source.folder}c", f"{store.folder}c")
    else:
        keys = [entry.key async for entry in source.list() if entry.key != "zarr.json"]
        await each(lambda key: copy_object(source, store, key), keys, lambda: 8)
