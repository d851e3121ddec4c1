"""Telling whether a stored node is still the one that was opened."""

import contextlib
from typing import Any

from shardwise.errors import AccessDeniedError, MetadataError, NotFoundError, NotListableError
from shardwise.format import consolidated, documents
from shardwise.format.documents import Document
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.rectilinear import edges_of
from shardwise.nodes.files import naming
from shardwise.storage.base import SmallFile, Storage
from shardwise.storage.check import Check

_WAY_OUT = "refresh() it, or open it again"


class OutdatedError(MetadataError):
    """A node was replaced or shrunk after it was opened."""


class GoneError(NotFoundError):
    """An open node is no longer there."""


def check_same_node(store: Storage, known: Document, stored: Document | None) -> Document:
    """Raises if the `known` node has been replaced. `stored` is its own file, just read."""
    name = store.locate(documents.own_file(known))
    if stored is None:
        raise GoneError(f"{name}: no longer exists, or is being replaced; {_WAY_OUT}")
    with naming(name):
        same = stored.get("node_type", known["node_type"]) == known["node_type"]
        now = {"node_type": known["node_type"]} | stored
        if same and known["node_type"] == "array" and _fixed_part(now) != _fixed_part(known):
            documents.check_node(now)
            same = _has_same_layout(now, known)
        if not same:
            raise OutdatedError(f"was replaced after it was opened; {_WAY_OUT}")
    return stored


def _has_same_layout(now: Document, known: Document) -> bool:
    shape = documents.lengths(now.get("shape"), "shape", 0)
    if len(shape) == len(known["shape"]):
        shared = tuple(map(min, shape, known["shape"]))
        new, old = ([axis.identity for axis in edges_of(it, shared)] for it in (now, known))
        if old and new == old:  # a rectilinear grid grows with its array
            now = now | {name: known[name] for name in ("shape", "chunk_grid")}
        elif old:
            return False
    is_alike = _fixed_part(now) == _fixed_part(known)
    return is_alike or ArrayMetadata(now).layout == ArrayMetadata(known).layout


def _fixed_part(document: Document) -> str:
    return repr({k: v for k, v in sorted(document.items()) if k not in ("shape", "attributes")})


def shape_in(store: Storage, known: Document, stored: Document | None) -> Shape:
    """The stored shape. Raises if the array has gone, or another is in its place."""
    stored = check_same_node(store, known, stored)
    with naming(store.locate(documents.own_file(known))):
        return documents.lengths(stored.get("shape"), "shape", 0, len(known["shape"]))


class ArrayCheck(Check):
    """Passes while the array has only grown, or changed its attributes.

    `listed_in` is the group from whose consolidated metadata it was opened. Some data sets are
    published with that file alone, which is then checked in place of the array's own.
    """

    def __init__(
        self, store: Storage, document: Document, listed_in: Storage | None = None
    ) -> None:
        super().__init__(store, documents.own_file(document))
        self._document, self._listed_in, self._checks_the_copy = document, listed_in, False

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayCheck, (self.store, self._document, self._listed_in)

    def judge(self, data: bytes | None) -> None:
        with naming(self._holder.locate(self._name)):
            stored = None if data is None else documents.parse(data)
            if stored and self._listed_in and self._checks_the_copy:
                nodes = consolidated.nodes_in(stored, self._document["zarr_format"])
                stored = nodes.get(self.store.prefix.removeprefix(self._listed_in.folder))
        try:
            shape = shape_in(self.store, self._document, stored)
            if any(now < known for now, known in zip(shape, self._document["shape"])):
                raise OutdatedError(
                    f"{self.store.url}: has shrunk to {shape} after it was opened; {_WAY_OUT}"
                )
        except (GoneError, OutdatedError) as error:
            if not self._listed_in:
                raise
            raise type(error)(
                f"{error}. If that does not help, the consolidated metadata of "
                f"{self._listed_in.url} is out of date: call consolidate_metadata, or open the "
                "group with use_consolidated=False"
            ) from None

    async def _fetch(self) -> SmallFile | None:
        if not (group := self._listed_in) or self._file or self._checks_the_copy:
            return await super()._fetch()
        with contextlib.suppress(AccessDeniedError):  # some hosts say 403 for what is absent
            if found := await super()._fetch():
                return found
        if not await may_hold_objects(self.store):  # another tool deleted it, and left the copy
            return None
        self._holder, self._name = group, consolidated.FILES[self._document["zarr_format"]]
        self._checks_the_copy = True
        return await super()._fetch()


async def may_hold_objects(store: Storage) -> bool:
    with contextlib.suppress(NotListableError, AccessDeniedError):
        return await store.holds_objects()
    return True
