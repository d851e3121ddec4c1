"""What an update refuses before it writes, since the destination may hold the only original."""

import contextlib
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
from shardwise.conversion.ledger import Ledger, digest_of_address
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
from shardwise.format.documents import Document
from shardwise.format.dtypes import Array
from shardwise.format.empty import all_fill
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.summary import shape_text
from shardwise.plan.selection import select

SAMPLED_CHUNKS = 16


async def check_direction(copy: ExistingCopy, source: Survey) -> None:
    """Refuses to set an original back to its own copy, as when the two URLs are swapped."""
    paths = [path for path in copy.ledgers if path in source.nodes]
    if paths and not any(ledger.origin for ledger in copy.ledgers.values()):
        with contextlib.suppress(AccessDeniedError):  # some hosts hide dot files
            theirs = await Ledger.read(source.store.below(paths[0]))
            if theirs.origin and not theirs.is_level:
                raise InvalidArgumentError(
                    f"{source.store.url}: is itself a copy, and {copy.store.url} is not known "
                    "to be one; put the source first, or use --overwrite"
                )


def check_members(copy: ExistingCopy, source: Survey, nodes: Nodes) -> None:
    """Refuses to turn a group into an array or back, or to describe other data anew."""
    for path in nodes.keys() & copy.nodes.keys():
        if (kind := copy.nodes[path]["node_type"]) != nodes[path]["node_type"]:
            raise InvalidArgumentError(
                f"{copy.store.below(path).url}: is {'an' if kind == 'array' else 'a'} {kind}, "
                "and not so in the source; delete it, or use --overwrite"
            )
    is_related = any(
        path in nodes or ledger.origin == digest_of_address(source.store.below(path))
        for path, ledger in copy.ledgers.items()
    )
    attributes = copy.nodes[""].get("attributes")
    if copy.ledgers and not is_related and attributes and attributes != nodes[""].get("attributes"):
        raise InvalidArgumentError(
            f"{copy.store.url}: has attributes of its own, and no array in common with "
            f"{source.store.url}; choose another destination, or use --overwrite"
        )


async def check_array(copy: ExistingCopy, path: str, source: StoredArray) -> None:
    """Refuses to change an array unless its ledger or its values show it to be this one's copy.

    Only the ledger lets it shrink.
    """
    if (ledger := copy.ledgers.get(path)) is None:
        return
    store, old, new = (
        copy.store.below(path),
        tuple(copy.nodes[path].get("shape", ())),
        source.metadata.shape,
    )
    shrinks = len(new) != len(old) or any(map(operator.lt, new, old))
    sides = f"{shape_text(old)} to {shape_text(new)}"
    # Adapted stores of one kind all have the same address.
    if ledger.origin == digest_of_address(source.store) and not source.store.features.adapted:
        if shrinks:
            log.warning("%s: shrinks from %s, as its source has", store.url, sides)
    elif shrinks:
        raise InvalidArgumentError(
            f"{store.url}: would shrink from {sides}, but is not known to be a copy of "
            f"{source.store.url}; an update does not append, and --overwrite replaces it"
        )
    elif not ledger.is_level and not await _is_mostly_in(
        array_at(store, copy.nodes[path], source.budget), source
    ):
        raise InvalidArgumentError(
            f"{store.url}: holds mostly other values than {source.store.url}, and is not known to "
            "be a copy of it; delete it, or use --overwrite"
        )


async def _is_mostly_in(array: StoredArray, source: StoredArray) -> bool:
    """Whether the source has at least half of the values of some chunks, other than fill."""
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
    return sum(margins) >= 0


def _sample(positions: Ints) -> Ints:
    """Spread evenly over the array."""
    return grids.distinct(positions)[:: max(1, -(-len(positions) // SAMPLED_CHUNKS))]


def _margin(ours: Array, theirs: Array, fill: Array) -> int:
    """How many more of our values are theirs too than are not."""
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
        if nodes[path]["shape"] != copy.nodes[path]["shape"]
        for name, before in _lengths(copy.nodes[path]).items()
        if (length := _lengths(nodes[path]).get(name, before)) != before
    }
    for path in sorted(kept & copy.ledgers.keys()) if resized else ():
        for name, length in _lengths(nodes[path]).items():
            for group in ancestors(path):
                other, new = resized.get((group, name, length), ("", length))
                is_coordinate = other == posixpath.join(group, name)
                if other and (is_coordinate or group == posixpath.dirname(path)):
                    raise InvalidArgumentError(
                        f"{copy.store.below(path).url}: would keep {length} steps along {name}, "
                        f"while {other} gets {new}, so that xarray could open neither; update it "
                        "too, or delete it from the copy"
                    )


def _lengths(array: Document) -> dict[str, int]:
    """The lengths of the dimensions that have names."""
    with contextlib.suppress(MetadataError):
        names = names_of(ArrayMetadata(array)) or ()
        return {name: length for name, length in zip(names, array["shape"]) if name}
    return {}
