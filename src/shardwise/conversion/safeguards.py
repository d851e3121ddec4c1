"""What an update refuses before it writes, since the destination may hold the only original."""

import contextlib
import math
import operator
import posixpath

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Use
from shardwise.concurrency.tasks import each, gather
from shardwise.conversion import grids
from shardwise.conversion.arrays import names_of
from shardwise.conversion.contents import array_at
from shardwise.conversion.existing import ExistingCopy
from shardwise.conversion.ledger import Ledger
from shardwise.conversion.paths import ancestors
from shardwise.conversion.survey import Survey, log
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import (
    AccessDeniedError,
    CorruptDataError,
    InvalidArgumentError,
    MetadataError,
)
from shardwise.format.chunk import Ints
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document, lengths
from shardwise.format.dtypes import Array
from shardwise.format.empty import all_fill
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.summary import shape_text
from shardwise.plan.selection import select

SAMPLED_CHUNKS = 16
FAR = 10  # times as many values


def check_members(copy: ExistingCopy, source: Survey, nodes: Nodes) -> None:
    """Refuses to turn a group into an array or back, or to describe other data anew."""
    for path in nodes.keys() & copy.nodes.keys():
        if (kind := copy.nodes[path]["node_type"]) != nodes[path]["node_type"]:
            raise InvalidArgumentError(
                f"{copy.store.below(path).url}: is {'an' if kind == 'array' else 'a'} {kind}, "
                "and not so in the source; delete it, or use --overwrite"
            )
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
    """Refuses to change arrays unless their ledgers or their values show them to be copies.

    Only a ledger lets one shrink. Coordinates and the like may follow a far larger array.
    """
    paths = [path for path, it in copy.ledgers.items() if path in sources and not it.is_level]
    sizes = {path: math.prod(_shape(copy.nodes[path])) for path in paths}
    found = dict(zip(paths, await gather(lambda it: _evidence(copy, it, sources[it]), paths)))
    shown = max((sizes[path] for path, margin in found.items() if margin > 0), default=0)
    for path in sorted(paths, key=sizes.__getitem__, reverse=True):
        if found[path] < 0 and not (_is_list(copy.nodes[path]) and FAR * sizes[path] <= shown):
            url, source = copy.store.below(path).url, sources[path]
            if sides := _shrinking(copy.nodes[path], source):
                raise InvalidArgumentError(
                    f"{url}: would shrink from {sides}, but is not known to be a copy of "
                    f"{source.store.url}; an update does not append, and --overwrite replaces it"
                )
            raise InvalidArgumentError(
                f"{url}: holds mostly other values than {source.store.url}, and is not known to "
                "be a copy of it; delete it, or use --overwrite"
            )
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


async def _evidence(copy: ExistingCopy, path: str, source: StoredArray) -> int:
    """Positive if an array seems to be the source's copy, and negative if it does not.

    Raises if it is the other way round, as when the two URLs are swapped.
    """
    store = copy.store.below(path)
    # Adapted stores of one kind all have the same address.
    if copy.ledgers[path].is_from(source.store) and not source.store.features.adapted:
        return 1
    with contextlib.suppress(AccessDeniedError):  # some hosts hide dot files
        if (await Ledger.read(source.store)).is_from(store):
            raise InvalidArgumentError(
                f"{source.store.url}: is itself a copy of {store.url}; put the source first, or "
                "use --overwrite"
            )
    if _shrinking(copy.nodes[path], source):
        return -1
    return await _sampled_margin(array_at(store, copy.nodes[path], source.budget), source)


async def _sampled_margin(array: StoredArray, source: StoredArray) -> int:
    """The `_margin` of some of the array's chunks."""
    found, metadata, margins = await array.inventory(), array.metadata, list[int]()

    async def chunks_in(position: Ints) -> Ints:
        with contextlib.suppress(CorruptDataError):  # damage says nothing, and the update mends it
            return await array.stored_chunks(position[None])
        return position[None][:0]

    async def compare(chunk: Ints) -> None:
        box = grids.whole(metadata.shape).part(chunk.astype(np.int64), metadata.chunks)
        ours, theirs = (np.empty(box.shape, it.metadata.dtype) for it in (array, source))
        async with array.budget.lease(Use.KEEP, 2 * (ours.nbytes + theirs.nbytes)):
            with contextlib.suppress(CorruptDataError):
                for side, values in (array, ours), (source, theirs):
                    await side.read([(select(box.slices, side.metadata.shape), values)])
                margins.append(await runtime.current().work(_margin, ours, theirs, metadata.fill))

    chunks = [found.positions[:0], *await gather(chunks_in, [*_sample(found.positions)])]
    await each(compare, _sample(np.concatenate(chunks)), lambda: 4)
    return sum(margins)


def _sample(positions: Ints) -> Ints:
    """Spread evenly over the array."""
    return grids.distinct(positions)[:: max(1, -(-len(positions) // SAMPLED_CHUNKS))]


def _margin(ours: Array, theirs: Array, fill: Array) -> int:
    """How many more of our values, other than fill, are theirs too than are not."""
    has_value = ~all_fill(ours.ravel(), fill)
    ours, theirs = ours.ravel()[has_value], theirs.ravel()[has_value]
    with contextlib.suppress(TypeError):  # types that cannot be compared
        equal = (ours == theirs) | ((ours != ours) & (theirs != theirs))
        return 2 * int(np.count_nonzero(equal)) - len(ours)
    return -len(ours)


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
