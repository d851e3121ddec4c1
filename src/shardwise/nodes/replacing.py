"""The steps that take a node away, and put a staged one in its place. Runs on the runtime's loop.

Each can be made again after a kill. The order is: withdraw the old metadata, clear the old objects,
move the new ones up, and publish the new metadata.
"""

import contextlib
import posixpath
import re

from shardwise.concurrency.tasks import each
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import MetadataError, StoreError, TransientError
from shardwise.format.documents import METADATA_NAMES, NODE_NAMES
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.claim import MARKER, Claim, ClaimLostError
from shardwise.nodes.consolidation import tell_ancestors, withdraw_from_ancestors
from shardwise.nodes.files import read_bytes
from shardwise.nodes.finding import find
from shardwise.storage.base import Storage
from shardwise.storage.folders import folder_of

CHUNK_KEYS = {3: re.compile(r"c(/[0-9]+)*"), 2: re.compile(r"[0-9]+([./][0-9]+)*")}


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
    names = await folder_of(store).existing(own)
    if ".zmetadata" in names:
        await claim.go_on_to(claim.task | {"was_consolidated": True})
    await withdraw_from_ancestors(claim.store)
    await claim.check.afresh()
    for name in sorted(names, key=own.index):
        await store.delete(name)


async def clear(claim: Claim, staged: str | None = None) -> None:
    """Removes what a withdrawn node has left. In a bucket, what will be written over stays."""
    store = claim.guarded

    async def delete(key: str) -> None:
        try:
            await store.delete(key)
        except (ClaimLostError, TransientError):
            raise
        except StoreError:
            if not (staged and await _hide(store.child(staged), key)):
                raise

    async def unlist() -> None:
        await withdraw_from_ancestors(claim.store)  # another writer may have listed it again

    await claim.check.afresh()
    await folder_of(store).clear_node(MARKER, staged, delete, unlist)


async def _hide(staged: Storage, key: str) -> bool:
    """Returns whether the new node can do without deleting an old key.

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
    await folder_of(claim.guarded).move_up(staged, roots)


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
        await folder_of(store).remove_subfolder(name)
    store.note_change()
