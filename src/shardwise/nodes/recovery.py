"""Finishing or clearing what a writer has left under way. Runs on the runtime's loop.

A marker's task is one of these:

- `appending`: values are being stored beyond the shape, along this axis, for so many cells.
- `resizing`: objects may hold values beyond the shape, up to this one if it is not null.
- `creating`: chunks of this Zarr format are being stored where there is no node yet; for a
  group it is null.
- `staged`: a new node is being made in this scratch folder; its `step` tells how far it has
  been put in place.
- `erasing`: the node is being deleted.
- `updating`: a copy is being updated, or gets levels. It is whole at every moment. A member
  that grows has this marker too, without a holder.
- `source`, with or without `staged`: a conversion, which only the converter can finish.

A task also says if the v2 group that it withdraws `was_consolidated`, in case that group stays.
"""

import contextlib
import re

import numpy as np

from shardwise.concurrency.waiting import shield_steps
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import (
    AccessDeniedError,
    AlreadyExistsError,
    CorruptDataError,
    MetadataError,
    ShardwiseError,
    StoreError,
    TransientError,
)
from shardwise.format import documents
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes import replacing
from shardwise.nodes.beyond import erase_beyond
from shardwise.nodes.claim import MARKER, TURNS, Claim, ClaimLostError, read_task
from shardwise.nodes.consolidation import consolidate, tell_ancestors
from shardwise.nodes.files import naming, rewrite_unchanged
from shardwise.nodes.finding import Found, find
from shardwise.plan.selection import select
from shardwise.storage.base import Storage
from shardwise.storage.folders import folder_of
from shardwise.store.contract import SCRATCH_SUFFIX

HOW_TO_FINISH = "to finish it, open it with mode='r+', or repeat the call"
MOST_ABOVE = 6  # folders; a plate's labels lie five deep
_SCRATCH_NAME = re.compile(rf"\.[0-9a-f]+{re.escape(SCRATCH_SUFFIX)}")


async def take(claim: Claim, task: Document, read_first: bool, overwrite: bool = False) -> None:
    """Takes a claim for a task, once what was left under it is dealt with.

    To `overwrite`, it clears an unfinished conversion too, and needs no sound array.
    """
    if not await claim.take(task, read_first):
        return
    try:
        await recover(claim, overwrite)
    except (ClaimLostError, TransientError):
        raise
    except StoreError:
        if not (overwrite and claim.task.keys() & TURNS):
            raise
    claim.has_inherited = False
    await claim.go_on_to(task)


async def give_up(claim: Claim, may_have_committed: bool = True) -> None:
    """Ends a claim after a failure, and raises nothing. What it cannot clear, it leaves."""
    is_clear = not (claim.is_held or claim.has_inherited)

    async def clear() -> None:
        nonlocal is_clear
        with contextlib.suppress(ShardwiseError):
            await recover(claim, fence=may_have_committed)
            is_clear = True

    try:
        if claim.is_held:
            await shield_steps(clear())
    finally:
        await shield_steps(claim.release(finished=is_clear))


async def recover(claim: Claim, overwrite: bool = False, fence: bool = True) -> None:
    """Leaves the folder with a whole node, or with none."""
    store, task = claim.store, claim.task
    if task.keys() & TURNS:
        with contextlib.suppress(MetadataError, CorruptDataError):  # what is damaged shows nothing
            await _undo_growth(claim, fence)
        return
    if not task:
        return
    staged, step = staged_in(store, task), task.get("step")
    if staged and step in ("clearing", "moving"):  # any node there now came by another program
        await replacing.replace(claim, staged)
    elif await replacing.is_published(store):
        if task.get("was_consolidated") and (found := await find(store)) and not found.nodes:
            await consolidate(store, found.document)
    elif staged:
        if await replacing.is_published(store.child(staged)):
            await replacing.replace(claim, staged)
    elif "creating" in task:
        await replacing.erase_chunks(
            claim, task["creating"] if task["creating"] in (2, 3) else None
        )
    elif task.get("erasing") or overwrite:
        await claim.go_on_to({"erasing": True})
        await replacing.clear(claim)
    else:
        raise AlreadyExistsError(f"{store.url}: {describe(task)}")
    await claim.check.afresh()
    await replacing.tell_of_replacement(store)
    if staged:
        await discard(claim.guarded.child(staged))


async def discard(staged: Storage) -> None:
    """Removes a staged folder. If the store refuses, it stays: nobody reads it."""
    try:
        await folder_of(staged).remove()
    except TransientError:
        raise
    except StoreError:
        pass


def staged_in(store: Storage, task: Document) -> str | None:
    if (name := task.get("staged")) is not None and not _SCRATCH_NAME.fullmatch(str(name)):
        raise MetadataError(f"{store.locate(MARKER)}: {name!r:.80} is no scratch folder of ours")
    return name


async def _undo_growth(claim: Claim, fence: bool) -> None:
    store, task = claim.store, claim.task
    if not (found := await find(store, consolidated_too=False)):
        return
    document = found.document
    if document["node_type"] != "array":
        return
    if fence:  # the holder's change of the shape may still be on its way, and must now fail
        file = await rewrite_unchanged(store, documents.own_file(document), new_version=True)
        document |= file.document or {}
    array = StoredArray(store, metadata := ArrayMetadata(document), claim.options)
    shape, is_append = metadata.shape, "appending" in task
    with naming(store.locate(MARKER)):
        if is_append:
            axis, count = documents.lengths(task["appending"], "the axis and the count", 0, 2)
            reach = [length + count * (at == axis) for at, length in enumerate(shape)]
        else:
            reach = [*documents.lengths(task["resizing"] or [*shape], "the shape", 0, len(shape))]
    array = await array.with_shape(tuple(map(max, shape, reach)), claim.check)
    await tell_ancestors(store, metadata.zarr_format)
    if is_append and task.get("may_wake") and array.metadata.shape != shape:
        # Its writes are conditional, so they fail once each object has been stored anew.
        place = select((*[slice(None)] * axis, slice(shape[axis], None)), array.metadata.shape)
        with contextlib.closing(array.shard_row(axis, shape[axis])) as row:
            row.add_unencoded(place, np.broadcast_to(metadata.fill, place.shape))
            await row.store(claim.check, claim.check.afresh)
        return
    if not is_append:
        await store.let_readers_notice()
    await erase_beyond(array, shape, is_likely_empty=is_append)


def describe(task: Document) -> str | None:
    """Why a folder with this task in its marker holds no node, and what to do about it."""
    if "staged" in task:
        return f"is being replaced, or its replacement was interrupted; {HOW_TO_FINISH}"
    if "source" in task:
        return "holds an unfinished conversion; --resume finishes it, --overwrite starts again"
    if "creating" in task:
        return "is being created, or its creation was interrupted; repeat the call that makes it"
    if "erasing" in task:
        return "is being deleted, or its deletion was interrupted; delete it again, or create it"
    return None if not task or task.keys() & TURNS else f"holds unfinished work; see {MARKER}"


async def task_left(store: Storage) -> Document:
    """As `read_task`, for a reader."""
    with contextlib.suppress(AccessDeniedError, MetadataError):  # some hosts hide dot files
        return await read_task(store)
    return {}


async def finish_what_was_left(store: Storage) -> None:
    claim = Claim(store)
    try:
        await take(claim, {}, read_first=True)
    finally:
        await shield_steps(claim.release(finished=not claim.has_inherited))


async def tasks_above(store: Storage, top: str, most: int) -> list[tuple[Storage, Document]]:
    """Reads what is unfinished in a folder, and in those above it up to `top`, nearest first."""
    folders = [store]
    while len(folders) < most and folders[-1].prefix != top:
        folders.append(folders[-1].parent() or store)
    tasks = await store.together(task_left, folders)
    return [(folder, task) for folder, task in zip(folders, tasks) if task.keys() - TURNS]


async def find_or_explain(
    store: Storage, may_write: bool, expect_group: bool = False, search_above: bool = False
) -> Found | str | None:
    """As `find`; but where a node is unfinished, says why. One who `may_write` finishes it."""
    if found := await find(store, expect_group):
        return found
    unfinished = await tasks_above(store, "" if search_above else store.prefix, MOST_ABOVE)
    if not unfinished:
        return None
    folder, task = unfinished[0]
    if may_write and "staged" in task and (folder is store or "step" in task):
        await finish_what_was_left(folder)
        task = await task_left(folder)
    elif folder is not store and await replacing.is_published(folder):
        task = {}
    why = describe(task)
    if why and folder is not store:
        why = f"lies in {folder.url}, which {why}"
    return await find(store, expect_group) or why
