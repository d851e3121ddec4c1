"""What an update refuses before it writes, since the destination may hold the only original."""

import contextlib
import operator
import posixpath

from shardwise.concurrency.tasks import each
from shardwise.conversion.arrays import names_of
from shardwise.conversion.comparing import (
    BadCopyError,
    DifferenceError,
    blaming_the_copy,
    compare_arrays,
)
from shardwise.conversion.contents import ArrayView, array_at, item_size
from shardwise.conversion.existing import ExistingCopy
from shardwise.conversion.ledger import Ledger
from shardwise.conversion.paths import ancestors
from shardwise.conversion.survey import Survey, log
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import AccessDeniedError, InvalidArgumentError, MetadataError
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document, lengths
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.summary import shape_text
from shardwise.storage.base import Storage

AT_ONCE = 8  # arrays


def check_members(copy: ExistingCopy, source: Survey, nodes: Nodes) -> None:
    """Refuses to turn a group into an array or back, or to describe other data anew."""
    for path in nodes.keys() & copy.nodes.keys():
        if (kind := copy.nodes[path]["node_type"]) != nodes[path]["node_type"]:
            raise InvalidArgumentError(
                f"{copy.store.below(path).url}: is {'an' if kind == 'array' else 'a'} {kind}, "
                "and not so in the source; delete it, or use --overwrite without --update"
            )
    if copy.may_overwrite:
        return
    variables = [path for path in copy.ledgers if not _is_list(copy.nodes[path])] or copy.ledgers
    is_related = not nodes.keys().isdisjoint(variables) or any(
        ledger.is_from(source.store.below(path)) for path, ledger in copy.ledgers.items()
    )
    attributes = copy.nodes[""].get("attributes")
    if copy.ledgers and not is_related and attributes and attributes != nodes[""].get("attributes"):
        raise InvalidArgumentError(
            f"{copy.store.url}: has attributes of its own, and no variable in common with "
            f"{source.store.url}; choose another destination, or use --overwrite"
        )


async def check_arrays(copy: ExistingCopy, sources: dict[str, StoredArray]) -> None:
    """Refuses to change an array unless its ledger names the source, or it would only grow."""
    paths = [path for path, it in copy.ledgers.items() if path in sources and not it.is_level]
    if not copy.may_overwrite:
        unknown = [it for it in paths if not _is_known(copy.ledgers[it], sources[it].store)]
        await each(lambda it: _check_order(copy.store.below(it), sources[it].store), unknown)
        await each(lambda it: _check_values(copy, it, sources[it]), unknown, lambda: AT_ONCE)
    for path in paths:
        if sides := _shrinking(copy.nodes[path], sources[path]):
            log.warning("%s: shrinks from %s, as its source has", copy.store.below(path).url, sides)


def _shape(array: Document) -> Shape:
    """Empty if it is damaged."""
    with contextlib.suppress(MetadataError):
        return lengths(array.get("shape"), "shape", 0)
    return ()


def _is_list(array: Document) -> bool:
    """Whether it has at most one long axis, as scalars, coordinates and their bounds have."""
    return sum(length > 2 for length in _shape(array)) <= 1


def _shrinking(array: Document, source: StoredArray) -> str | None:
    """Names both shapes, if the array would lose cells."""
    old, new = _shape(array), source.metadata.shape
    shrinks = len(new) != len(old) or any(map(operator.lt, new, old))
    return f"{shape_text(old)} to {shape_text(new)}" if shrinks else None


def _is_known(ledger: Ledger, source: Storage) -> bool:
    # Adapted stores of one kind all have the same address.
    return ledger.is_from(source) and not source.features.adapted


async def _check_order(store: Storage, source: Storage) -> None:
    with contextlib.suppress(AccessDeniedError):  # some hosts hide dot files
        if _is_known(await Ledger.read(source), store):
            raise InvalidArgumentError(
                f"{source.url}: is itself a copy of {store.url}; put the source first, or use "
                "--overwrite"
            )


async def _check_values(copy: ExistingCopy, path: str, source: StoredArray) -> None:
    """Raises if an array has any value that the source lacks."""
    store = copy.store.below(path)
    if sides := _shrinking(copy.nodes[path], source):
        raise InvalidArgumentError(
            f"{store.url}: would shrink from {sides}, but is not known to be a copy of "
            f"{source.store.url}; an update does not append, and --overwrite replaces it"
        )
    try:
        await _compare(array_at(store, copy.nodes[path], source.budget), source)
    except BadCopyError as error:
        cause = str(error)
        if isinstance(error, DifferenceError):
            cause = f"{store.url}: has another value at {[*error.at]}"
        raise InvalidArgumentError(
            f"{cause}, and is not known to be a copy of {source.store.url}; if it is one, add "
            "--overwrite this once"
        ) from None


async def _compare(array: StoredArray, source: StoredArray) -> None:
    with blaming_the_copy():
        ours = await _view_of(array)
    if not len(ours.chunks):
        return
    if array.metadata.dtype != source.metadata.dtype:
        raise BadCopyError(f"{array.store.url}: has the type {array.metadata.dtype}")
    await compare_arrays(ours, await _view_of(source))


async def _view_of(array: StoredArray) -> ArrayView:
    found = await array.inventory()
    chunks = await array.stored_chunks(found.positions, found.certain)
    return ArrayView(array, chunks, await item_size(array, found))


def check_dimensions(copy: ExistingCopy, nodes: Nodes, kept: set[str]) -> None:
    """Refuses to let an array outgrow one that is `kept` as it is: xarray would open neither."""
    resized = {
        (posixpath.dirname(path), name, before): (path, length)
        for path in (nodes.keys() & copy.ledgers.keys()) - kept
        if _shape(nodes[path]) != _shape(copy.nodes[path])
        for name, before in _dimensions(copy.nodes[path]).items()
        if (length := _dimensions(nodes[path]).get(name, before)) != before
    }
    for path in sorted(kept & copy.ledgers.keys()) if resized else ():
        for name, length in _dimensions(nodes[path]).items():
            for group in ancestors(path):
                other, new = resized.get((group, name, length), ("", length))
                is_coordinate = other == posixpath.join(group, name)
                if other and (is_coordinate or group == posixpath.dirname(path)):
                    raise InvalidArgumentError(
                        f"{copy.store.below(path).url}: would keep {length} steps along {name}, "
                        f"while {other} gets {new}, so that xarray could open neither; update it "
                        "too, or delete it from the copy"
                    )


def _dimensions(array: Document) -> dict[str, int]:
    """The lengths of the dimensions that have names."""
    with contextlib.suppress(MetadataError):
        names = names_of(ArrayMetadata(array)) or ()
        return {name: length for name, length in zip(names, array["shape"]) if name}
    return {}
