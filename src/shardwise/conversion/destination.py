"""The states of a destination. A marker file is there from the first write to the last.

It says what is being made, or that the old contents are still being erased. Objects appear whole
or not at all, so those that are there are the record of progress.
"""

import contextlib
import os
import shutil
from typing import Literal

from shardwise import runtime
from shardwise.aio.documents import find, read_file
from shardwise.conversion import overlap
from shardwise.conversion.survey import below
from shardwise.errors import AlreadyExistsError, InvalidArgumentError, MetadataError
from shardwise.format import documents
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import METADATA_NAMES, Document
from shardwise.traffic.opened import OpenedStore
from shardwise.traffic.tasks import each, gather

MARKER = ".shardwise-unfinished.json"
_ERASING = {"erasing": True}

State = Literal["empty", "to erase", "begun", "complete"]


async def inspect(
    store: OpenedStore, marker: Document, nodes: Nodes, resume: bool, overwrite: bool
) -> State:
    """Changes nothing. `marker` and `nodes` are what this conversion would write."""
    if (folder := overlap.folder_of(store)) and folder.exists() and not folder.is_dir():
        raise AlreadyExistsError(f"{store.url}: is a file, and a Zarr needs a folder")
    names = {entry.key async for entry in store.list(recursive=False)} - {""}
    if not names:
        return "empty"
    if names.isdisjoint((MARKER, *METADATA_NAMES)):
        raise AlreadyExistsError(
            f"{store.url}: holds files such as {min(names)!r} but is no Zarr, so it is left alone "
            "even with --overwrite; choose a new or empty folder"
        )
    if overwrite:
        return "to erase"
    if not resume:
        raise AlreadyExistsError(
            f"{store.url}: holds an unfinished conversion; --resume finishes it, --overwrite "
            "starts again"
            if MARKER in names
            else f"{store.url}: there is data already; --overwrite replaces it"
        )
    if (old := (await read_file(store, MARKER))[0]) == _ERASING:
        return "to erase"
    if old is not None:
        _check_same(store, old, documents.parse(documents.serialize(marker)))
        return "begun"
    if not all(await gather(lambda path: _holds(below(store, path), nodes[path]), nodes)):
        raise AlreadyExistsError(
            f"{store.url}: is not what this source and these options give, so there is nothing "
            "to resume; --overwrite replaces it"
        )
    return "complete"


def _check_same(store: OpenedStore, old: Document, new: Document) -> None:
    changes = [
        f"{name} was {old.get(name)}, not {value}"
        for name, value in new.items()
        if name not in ("metadata", "chunks") and old.get(name) != value
    ]
    # Fewer chunks are no harm: taking out a damaged one is a way to get on.
    before = documents.expect(old.get("chunks"), dict, "chunks")
    grown = any(count > before.get(path, count) for path, count in new["chunks"].items())
    if not changes and (grown or old.get("metadata") != new["metadata"]):
        changes.append("the source has changed since")
    if changes:
        raise InvalidArgumentError(
            f"{store.url}: cannot resume, as {' and '.join(changes)}; --overwrite starts again"
        )


async def _holds(store: OpenedStore, document: Document) -> bool:
    with contextlib.suppress(MetadataError):
        if found := await find(store):
            texts = [
                documents.serialize(dict(sorted(d.items()))) for d in (found.document, document)
            ]
            return texts[0] == texts[1]
    return False


async def begin(store: OpenedStore, source: OpenedStore, state: State, marker: Document) -> None:
    if state == "to erase":
        await overlap.check_before_erasing(source, store)
        await store.write(MARKER, documents.serialize(_ERASING))
        await each(store.delete, METADATA_NAMES)  # first, so that it never opens half gone
        if folder := overlap.folder_of(store):
            await runtime.current().work(_erase, folder)
        else:
            await each(store.delete, [e.key async for e in store.list() if e.key != MARKER])
    if state in ("empty", "to erase"):
        await store.write(MARKER, documents.serialize(marker))


def _erase(folder: os.PathLike[str]) -> None:
    for entry in [*os.scandir(folder)]:
        if entry.name != MARKER:  # what a link points to is not ours to remove
            (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)


async def write_nodes(store: OpenedStore, files: dict[str, dict[str, Document]]) -> None:
    """The deepest first, so that a node that opens is complete."""

    async def write(path: str) -> None:
        for name, content in files[path].items():
            await below(store, path).write(name, documents.serialize(content))

    depths = {path: path.count("/") + bool(path) for path in files}
    for depth in sorted({*depths.values()}, reverse=True):
        await each(write, [path for path in files if depths[path] == depth])
