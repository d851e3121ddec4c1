"""Changing one field of a stored node. Runs on the runtime's loop."""

from collections.abc import Callable
from typing import Any

from shardwise.concurrency.waiting import outlast
from shardwise.engine.writing.edges import StoredShape
from shardwise.errors import MetadataError, NotFoundError
from shardwise.format import documents
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.consolidation import check_ancestors, tell_ancestors
from shardwise.nodes.files import File, change_file, naming, new_signature, read_file
from shardwise.traffic.folder import StoreFolder


def check_same_node(store: StoreFolder, known: Document, stored: Document | None) -> Document:
    """`stored` is the node's own file, just read. Raises if the `known` node has been replaced."""
    name = store.locate(documents.own_file(known))
    if stored is None:
        raise NotFoundError(f"{name}: no longer exists")
    with naming(name):
        same = stored.get("node_type", known["node_type"]) == known["node_type"]
        now = {"node_type": known["node_type"]} | stored
        if same and known["node_type"] == "array" and _fixed_part(now) != _fixed_part(known):
            documents.check_node(now)
            same = ArrayMetadata(now).layout == ArrayMetadata(known).layout
        if not same:
            raise MetadataError("was replaced after it was opened; refresh() it, or open it again")
    return stored


async def stored_shape(store: StoreFolder, known: Document) -> StoredShape:
    """Raises if the array has gone, or another is in its place."""
    file = await read_file(store, documents.own_file(known))
    return StoredShape(shape_in(store, known, file), bool(file.signatures), file.is_reserved)


def shape_in(store: StoreFolder, known: Document, file: File) -> tuple[int, ...]:
    stored = check_same_node(store, known, file.document)
    with naming(store.locate(documents.own_file(known))):
        return documents.lengths(stored.get("shape"), "shape", 0, len(known["shape"]))


def _fixed_part(document: Document) -> str:
    return repr({k: v for k, v in sorted(document.items()) if k not in ("shape", "attributes")})


async def change_field(
    store: StoreFolder, document: Document, field: str, change: Callable[[Any], object]
) -> Any:
    """Change a field and its consolidated copies, and return it. All other fields stay."""

    async def make() -> Any:
        signature = new_signature() if field == "shape" else None
        value = await _swap_field(store, document, field, change, signature)
        await tell_ancestors(store, document["zarr_format"])
        return value

    # Check first: the change cannot be undone, as others may build on it at once.
    await check_ancestors(store, document["zarr_format"])
    return await outlast(make())


class AppendClaim:
    """The growth of an array for one append, which may have to be given back."""

    def __init__(self, store: StoreFolder, document: Document) -> None:
        self._store, self._document, self._signature = store, document, new_signature()
        self._before: list[int] = []
        self.shape: tuple[int, ...] | None = None
        """The grown shape, or None until the claim has been made."""
        self.may_meet_appender = False

    async def make(self, grow: Callable[[tuple[int, ...]], tuple[int, ...]]) -> tuple[int, ...]:
        def change(stored: list[int]) -> list[int]:
            self._before = stored
            return [*grow(tuple(map(int, stored)))]

        def note(file: File) -> None:
            self.may_meet_appender = file.has_had_appender

        async def swap() -> tuple[int, ...]:
            store, document = self._store, self._document
            new = await _swap_field(store, document, "shape", change, self._signature, note)
            self.shape = tuple(new)
            return self.shape

        shape = await outlast(swap())  # or after Ctrl-C we could not know whether it was made
        await tell_ancestors(self._store, self._document["zarr_format"])
        return shape

    async def give_back(self) -> None:
        """Restore the earlier shape, unless anyone has set the shape since."""
        is_last_change = False

        def note_last(file: File) -> None:
            nonlocal is_last_change
            is_last_change = file.signatures[-1:] == (self._signature,)

        async def shrink(file: Document | None) -> Document | None:
            return file | {"shape": self._before} if file and is_last_change else None

        name = documents.own_file(self._document)
        await change_file(self._store, name, shrink, sign=new_signature(), check=note_last)
        await tell_ancestors(self._store, self._document["zarr_format"])


async def _swap_field(
    store: StoreFolder,
    document: Document,
    field: str,
    change: Callable[[Any], object],
    signature: bytes | None,
    check: Callable[[File], object] | None = None,
) -> Any:
    name = documents.own_file(document)

    async def change_zattrs(old: Document | None) -> Document:
        check_same_node(store, document, (await read_file(store, name)).document)
        return documents.expect(change(old), dict, "attributes")

    async def change_own(old: Document | None) -> Document:
        old = check_same_node(store, document, old)
        return old | {field: change(old.get(field))}

    if document["zarr_format"] == 2 and field == "attributes":
        return await change_file(store, ".zattrs", change_zattrs) or {}
    return (await change_file(store, name, change_own, sign=signature, check=check) or {})[field]
