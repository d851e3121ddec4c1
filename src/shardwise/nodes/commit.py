"""Creating, replacing and deleting a node: values first, metadata last. Runs on the loop."""

import asyncio
import contextlib

from shardwise.concurrency.tasks import each
from shardwise.concurrency.waiting import shield_steps, wait_out
from shardwise.errors import (
    AccessDeniedError,
    AlreadyExistsError,
    ConflictError,
    StoreError,
    TransientError,
)
from shardwise.format import documents
from shardwise.format.documents import METADATA_NAMES, Document
from shardwise.nodes import recovery, replacing
from shardwise.nodes.claim import MARKER, TURNS, BusyError, Claim, ClaimLostError
from shardwise.nodes.consolidation import check_ancestors, tell_ancestors
from shardwise.nodes.files import File, naming, swap_if_possible
from shardwise.nodes.parents import Parents, parents_of
from shardwise.storage.base import Storage
from shardwise.storage.folders import folder_of
from shardwise.store.contract import scratch_name

Files = dict[str, Document]
"""A node's metadata files by name, in the order of writing."""


class Commit:
    """One new node's way into its place.

    Its values go into `target`: the place itself or, to replace what is there, a scratch folder in
    it. Whoever calls `begin` also calls `abandon` if that or a later step fails.
    """

    def __init__(self, store: Storage, parents: Parents, staged: str | None = None) -> None:
        self.store, self._parents, self.staged = store, parents, staged
        self.claim = Claim(store)
        self._is_written = False
        self._had_folder = folder_of(store).is_made()

    @property
    def target(self) -> Storage:
        return self.store.child(self.staged) if self.staged else self.store

    @property
    def guarded_target(self) -> Storage:
        return self.claim.guarded.below(self.staged or "")

    async def make_parents(self) -> None:
        """Makes the groups above. Call it first: finishing their work may change what is here."""
        await make_groups(self._parents)

    async def begin(self, document: Document, overwrite: bool) -> None:
        """Takes the claim for a new node, and decides on the `target`."""
        store, claim = self.store, self.claim
        await self.make_parents()
        names = await _names(store)
        if MARKER not in names or await replacing.is_published(store):
            await _refuse_unless_free(store, names, document, overwrite)
        await check_ancestors(store)
        try:
            # With no task yet, a kill cannot make the next writer clear chunks that were there.
            task = {} if names else _task_for(document)
            await recovery.take(claim, task, MARKER in names, overwrite)
        except BusyError as error:
            raise error if overwrite else AlreadyExistsError(str(error)) from None
        try:
            names = await _names(store)  # another writer may have finished since
            has_chunks = await _refuse_unless_free(store, names, document, overwrite)
        except BaseException:
            claim.task = {}
            raise
        replaces = not names.isdisjoint(METADATA_NAMES)
        if store.features.transactional:
            return await self._begin_transaction(document, replaces)
        if replaces:
            self.staged = scratch_name()
        if (wanted := {"staged": self.staged} if replaces else _task_for(document)) != task:
            await claim.go_on_to(wanted)
        if has_chunks and not replaces:
            await replacing.erase_chunks(claim, document["zarr_format"])
        folder_of(self.target).make()

    async def _begin_transaction(self, document: Document, replaces: bool) -> None:
        """Writes the metadata first, for a store whose own commit makes the change whole."""
        if replaces:
            await replacing.withdraw(self.claim)
            await replacing.clear(self.claim)
        await _write_new(self.store, files_of(self.store, document))
        self._is_written = True

    async def write_nodes(self, nodes: dict[str, Files]) -> None:
        """The metadata of nodes by path. The deepest go first, so one that opens is whole."""

        async def write(path: str) -> None:
            for name, content in nodes[path].items():
                await self.guarded_target.below(path).write(name, documents.serialize(content))

        for depth in sorted({path.count("/") for path in nodes}, reverse=True):
            await each(write, [path for path in nodes if path.count("/") == depth])

    async def publish(self, files: Files) -> None:
        """Writes the root's metadata, puts the node in its place, and releases the claim."""
        if not self.staged:
            return await shield_steps(self._put_in_place(files))
        await wait_out(placing := asyncio.ensure_future(self._put_in_place(files)))
        placing.result()

    async def _put_in_place(self, files: Files) -> None:
        store, claim = self.store, self.claim
        await claim.check.afresh()
        if not (staged := self.staged):
            if not self._is_written:
                await _write_new(claim.guarded, files)
            await replacing.tell_of_replacement(store)
        else:
            for name, content in files.items():
                await self.guarded_target.write(name, documents.serialize(content))
            await replacing.withdraw(claim)
            await replacing.replace(claim, staged)
            await claim.check.afresh()  # after a rival's deletion, there was nothing to move
            await replacing.tell_of_replacement(store)
            await recovery.discard(self.target)
        await claim.release(finished=True)

    async def abandon(self, error: BaseException) -> None:
        """Clears what was written or, once the old node has been withdrawn, finishes the job."""
        try:
            if self._is_written:
                with contextlib.suppress(StoreError):
                    await shield_steps(replacing.withdraw(self.claim))
            await recovery.give_up(self.claim)
        finally:
            if not self._had_folder:
                folder_of(self.store).remove_if_empty()
            if self.staged and "step" in self.claim.task:
                error.add_note(
                    f"If {self.store.url} does not open now, the new values are safe in it; "
                    f"{recovery.HOW_TO_FINISH}"
                )


def _task_for(document: Document) -> Document:
    return {"creating": document["zarr_format"] if document["node_type"] == "array" else None}


async def _names(store: Storage) -> set[str]:
    """What is directly in a folder, as far as it can be in a new node's way."""

    def matters(key: str) -> bool:
        is_chunk = any(keys.fullmatch(key.rstrip("/")) for keys in replacing.CHUNK_KEYS.values())
        return is_chunk or key in (MARKER, *METADATA_NAMES)

    names = {key async for key, _ in store.list(recursive=False) if matters(key)}
    if not names.isdisjoint(METADATA_NAMES):
        return names
    return {name for name in names if not name.endswith("/") or await _is_in_the_way(store, name)}


async def _is_in_the_way(store: Storage, folder: str) -> bool:
    return folder_of(store).is_link(folder) or await store.holds_objects(folder)


async def _refuse_unless_free(
    store: Storage, names: set[str], document: Document, overwrite: bool
) -> bool:
    """Raises unless what is there may be replaced. True if that is chunks without metadata."""
    is_node, is_chunk = not names.isdisjoint(METADATA_NAMES), None
    if document["node_type"] == "array":  # they would show through as the new array's values
        is_chunk = replacing.CHUNK_KEYS[document["zarr_format"]].fullmatch
    chunks = sorted(name for name in names if is_chunk and is_chunk(name.rstrip("/")))
    if (is_node or chunks) and not overwrite:
        raise _taken(store)
    for erased in [store] if is_node else (store.child(name.rstrip("/")) for name in chunks):
        if folder_of(erased).is_link():
            raise AlreadyExistsError(
                f"{erased.url}: is a symbolic link, and nothing is deleted through one; "
                "remove the link, or name the folder that it points to"
            )
    for folder in () if is_node else (name for name in chunks if name.endswith("/")):
        for key in [key async for key, _ in store.list(folder)]:
            if is_chunk and not is_chunk(key):
                raise AlreadyExistsError(
                    f"{store.locate(key)}: is no Zarr data, so overwrite=True will not delete it"
                )
    return bool(chunks)


def _taken(store: Storage) -> AlreadyExistsError:
    return AlreadyExistsError(f"{store.url}: there is data already; overwrite=True replaces it")


async def _write_new(store: Storage, files: Files) -> None:
    """Raises if another writer has made a node there first."""
    *others, own = files
    for name in others:
        await store.write(name, documents.serialize(files[name]))
    try:
        await swap_if_possible(store, own, File(), documents.serialize(files[own]))
    except ConflictError:
        if await replacing.is_published(store):
            raise _taken(store) from None
        raise
    finally:
        store.note_change()


def files_of(store: Storage, document: Document) -> Files:
    """Raises for a document that cannot be stored."""
    with naming(store.url):
        documents.serialize(document)
    return {name: content for name, content in documents.stored_files(document).items() if content}


def group_document(zarr_format: int, attributes: Document) -> Document:
    return {"zarr_format": zarr_format, "node_type": "group", "attributes": attributes}


async def make_groups(parents: Parents) -> None:
    """Makes the missing parents. Above `top`, one that the user may not make stays missing."""
    for folder in parents.missing:
        try:
            await create_group(folder, {}, overwrite=False, parents=parents._replace(missing=()))
        except AlreadyExistsError:
            if not await replacing.is_published(folder):  # else another writer came first
                raise
        except AccessDeniedError:
            if not folder.is_above_top:
                raise


async def create_group(
    store: Storage, attributes: Document, overwrite: bool, parents: Parents | None = None
) -> Document:
    store.check_writable()
    parents = parents or await parents_of(store)
    files = files_of(store, document := group_document(parents.zarr_format, attributes))
    # With no values to store and none to replace, one conditional write does it.
    if len(files) == 1 and (await _names(store)).isdisjoint((MARKER, *METADATA_NAMES)):
        await check_ancestors(store, parents.zarr_format)
        await make_groups(parents)

        async def write() -> None:
            await _write_new(store, files)
            await tell_ancestors(store, parents.zarr_format, replaced=True)

        await shield_steps(write())
        return document
    commit = Commit(store, parents)
    try:
        await commit.begin(document, overwrite)
        await commit.publish(files)
    except BaseException as error:
        await commit.abandon(error)
        raise
    return document


async def remove(store: Storage) -> None:
    """Deletes a node and all below it, never leaving one that opens with chunks missing."""
    await check_ancestors(store)
    if folder_of(store).is_link():  # its target is not ours to remove
        folder, name = store.as_object()
        await folder.remove(name)
        return await shield_steps(replacing.tell_of_replacement(store))
    claim = Claim(store)

    async def take_away() -> None:
        await replacing.withdraw(claim)
        await replacing.clear(claim)
        await replacing.tell_of_replacement(store)
        await claim.release(finished=True)

    try:
        try:
            if await claim.take(erasing := {"erasing": True}, read_first=True):
                if claim.task.keys() & TURNS:
                    await recovery.recover(claim)
                await claim.go_on_to(erasing)
        except (ConflictError, ClaimLostError, TransientError):
            raise
        except StoreError:  # a full disk takes no marker, and deleting is what makes room
            if not await claim.go_without():
                raise
        await shield_steps(take_away())
    except BaseException:
        await recovery.give_up(claim)
        raise
    folder_of(store).remove_if_empty()
