"""Comparing a copy with its source, bit for bit, as any reader would decode the two.

`compare_boxes` compares values. The copier gives it the boxes that it has just written, and
`compare_arrays` those in which two whole arrays are cheapest to read, whatever their layouts.
"""

import collections
import contextlib
import hashlib
import itertools
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Use
from shardwise.concurrency.tasks import ahead, each
from shardwise.conversion import blocks, grids
from shardwise.conversion.contents import ArrayView, Damage
from shardwise.conversion.survey import exists
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import CorruptDataError
from shardwise.format.chunk import Ints
from shardwise.format.dtypes import Array
from shardwise.format.empty import all_fill
from shardwise.format.filters import flat_bytes
from shardwise.format.layout import Shape
from shardwise.storage.base import Storage

ARRAYS_AT_ONCE = 8
MOST_PASSES = 3  # if comparing block by block would read an array more often, digests are used
BLOCKS_AT_ONCE = 4


class BadCopyError(CorruptDataError):
    """The fault is in the copy and not in its source, so writing it again mends it."""


class DifferenceError(BadCopyError):
    """The copy has another value `at` a place. `values` are its own and the source's."""

    def __init__(self, copy: StoredArray, at: Shape, values: tuple[object, object]) -> None:
        metadata = copy.metadata
        chunk = tuple(map(int.__floordiv__, at, metadata.chunks))
        name = copy.store.locate(metadata.key(metadata.find_chunk(chunk)[0]))
        super().__init__(f"{name}: chunk {chunk} differs from the source")
        self.at = at
        self.values = values


@contextlib.contextmanager
def blaming_the_copy() -> Iterator[None]:
    """Raises damage as a `BadCopyError`."""
    try:
        yield
    except CorruptDataError as error:
        raise BadCopyError(str(error)) from error


async def compare_boxes(
    copy: ArrayView, source: ArrayView, boxes: list[grids.Box], at_once: int
) -> None:
    """Raises unless the two have the same values in these boxes. It reads 1 or 2 `at_once`."""

    async def read(view: ArrayView) -> list[Array]:
        with blaming_the_copy() if view is copy else contextlib.nullcontext():
            return await view.read(boxes)

    # Errors come in order, so a damaged copy is named even if its source is damaged too.
    new, old = [values async for values in ahead(read, [copy, source], lambda: at_once)]
    places = await runtime.current().work(lambda: [*map(_first_unequal, new, old)])
    for box, ours, theirs, at in zip(boxes, new, old, places):
        if at is not None:
            place = tuple(map(int.__add__, box.start, at))
            raise DifferenceError(copy.array, place, (ours.item(*at), theirs.item(*at)))


def _first_unequal(one: Array, other: Array) -> list[int] | None:
    """Finds the first place where they differ. Bit for bit, so that a NaN equals itself."""
    differs = _unequal(one, other)
    return [*map(int, np.unravel_index(differs.argmax(), one.shape))] if differs.any() else None


def _unequal(one: Array, other: Array) -> Array:
    if one.dtype.hasobject:
        return np.asarray(one != other)
    differs = np.asarray(flat_bytes(one)) != np.asarray(flat_bytes(other))
    return differs.reshape(*one.shape, -1).any(-1) if differs.any() else np.zeros(one.shape, bool)


async def differing_objects(copy: ArrayView, source: ArrayView) -> Ints:
    """Finds the copy's objects that are damaged, or hold other values than the source."""
    found, piece = [np.zeros((0, len(copy.metadata.shape)), np.int64)], copy.metadata.object_shape

    async def note(box: grids.Box, views: list[ArrayView]) -> None:
        (old,) = await views[1].read([box])
        try:
            (new,) = await views[0].read([box])
        except CorruptDataError:  # which is in one of its objects; each is then read alone
            places = grids.with_any(box, np.ones(box.shape, bool), piece)
            for place in places if len(places) > 1 else ():
                part = box.around(place[None], piece)
                await note(part, [view.within(part) for view in views])
            return found.append(places[: len(places) == 1])
        work = runtime.current().work
        found.append(await work(lambda: grids.with_any(box, _unequal(new, old), piece)))
        return None

    await compare_arrays(copy, source, compare=note)
    return np.concatenate(found)


async def _raise_if_unequal(box: grids.Box, views: list[ArrayView]) -> None:
    await compare_boxes(views[0], views[1], [box], at_once=2)


async def compare_arrays(
    copy: ArrayView,
    source: ArrayView,
    advance: Callable[[float], object] = lambda _: None,
    compare: Callable[[grids.Box, list[ArrayView]], Awaitable[None]] = _raise_if_unequal,
) -> None:
    """Raises unless a copy has the values of a source, which may be larger, of its type and budget.

    `advance` is told the share that was just done. `compare` gets each box that may differ.
    """
    whole = grids.whole(copy.metadata.shape)
    if not whole.size:
        return
    if source.metadata.shape != whole.shape:
        source = source.within(whole)
    budget = copy.array.budget
    fill = copy.array.metadata.fill
    same_fill = _first_unequal(fill, source.array.metadata.fill) is None
    itemsize = max(copy.layout.itemsize, source.layout.itemsize)
    one_value = (1,) * len(whole.shape)

    async def walk(
        visit: Callable[[grids.Box, list[ArrayView]], Awaitable[None]],
        views: list[ArrayView],
        block: Shape,
        share: float,
        grid: Shape = one_value,
        places: Iterable[Shape] | None = None,
    ) -> None:
        """Visits each block, or those at `places`, with the views cut down to their chunks in it.

        If the fill values are equal, a block shrinks to the cells of `grid` with stored chunks.
        """
        rows = [_rows_by_block(view, whole, block) for view in views]
        counts = grids.counts(whole.shape, block)
        count = math.prod(counts)
        if places is None and same_fill:
            places = sorted({place for found in rows for place in found})
            count = len(places)

        async def visit_block(place: Shape) -> None:
            box = whole.part(np.array(place, np.int64), block)
            parts = [
                view._replace(chunks=view.chunks[found.get(place, [])].astype(np.int64))
                for view, found in zip(views, rows)
            ]
            if same_fill:
                stored = [box.around(p.chunks, p.metadata.chunks) for p in parts if len(p.chunks)]
                start, stop = np.array(grids.bounding(stored), np.int64)
                box = box.around(np.stack([start, stop - 1]) // np.array(grid, np.int64), grid)
            async with budget.lease(Use.KEEP, 3 * box.size * itemsize):
                await visit(box, parts)
            advance(share / count)

        places = np.ndindex(counts) if places is None else places
        await each(visit_block, places, lambda: BLOCKS_AT_ONCE)

    # Blocks of one array's whole chunks, in the shape in which the other is cheapest to read.
    ours = blocks.cheapest(source.layout, copy.metadata.chunks, budget.limits.compared_block)
    theirs = blocks.cheapest(copy.layout, source.metadata.chunks, budget.limits.compared_block)
    best = min(ours, theirs)
    if best.passes <= MOST_PASSES:
        return await walk(compare, [copy, source], best.shape, share=1)

    async def digests(view: ArrayView, own: Shape, other: Shape) -> dict[Shape, int]:
        """Sums the digests of a view's pieces, for each of the copy's blocks.

        A piece is where a block of shape `own` overlaps one of shape `other`. Both views get the
        same pieces, although each is read only once, in the blocks that suit it.
        """
        sums = collections.defaultdict[Shape, int](int)

        async def add(box: grids.Box, views: list[ArrayView]) -> None:
            (values,) = await views[0].read([box])
            for start, digest in await runtime.current().work(_pieces, box, values, other, fill):
                sums[tuple(map(int.__floordiv__, start, ours.shape))] += digest

        await walk(add, [view], own, share=1 / 2, grid=other)
        return sums

    with blaming_the_copy():
        new = await digests(copy, ours.shape, theirs.shape)
    old = await digests(source, theirs.shape, ours.shape)
    if differing := sorted(at for at in new.keys() | old.keys() if new.get(at) != old.get(at)):
        await walk(compare, [copy, source], ours.shape, share=0, places=differing)


def _rows_by_block(view: ArrayView, whole: grids.Box, block: Shape) -> dict[Shape, Ints]:
    """Maps the place of each block to the rows of the view's chunks that reach into it."""
    rows, places = grids.overlapping(view.chunks, view.metadata.chunks, whole, block)
    return {tuple(place.tolist()): rows[members] for place, members in grids.grouped(places)}


def _pieces(box: grids.Box, values: Array, grid: Shape, fill: Array) -> list[tuple[Shape, int]]:
    """Returns the start and the digest of each piece of the box that is not all fill value."""
    edges = [
        itertools.pairwise([start, *range(start // side * side + side, stop, side), stop])
        for start, stop, side in zip(box.start, box.stop, grid)
    ]
    found = []
    for sides in itertools.product(*edges):
        piece = grids.Box(*zip(*sides))
        some = values[piece.slices_in(box)]
        if not all_fill(some[None], fill)[0]:
            digest = hashlib.sha256(repr(piece.start).encode())
            digest.update(
                repr(some.tolist()).encode() if some.dtype.hasobject else flat_bytes(some)
            )
            found.append((piece.start, int.from_bytes(digest.digest())))
    return found


async def differing_files(source: Storage, copies: Mapping[str, Storage]) -> list[Damage]:
    """Names each file that its folder in `copies` lacks, or holds other bytes for."""
    found = []

    async def digest(store: Storage, key: str) -> bytes:
        total = hashlib.sha256()
        async for piece in (await store.read(key)).stream():
            total.update(piece)
        return total.digest()

    async def compare(key: str) -> None:
        copy = copies[key]
        if not await exists(copy, key) or await digest(source, key) != await digest(copy, key):
            found.append(Damage(key, f"{copy.locate(key)}: differs from the source"))

    await each(compare, copies, lambda: 16)
    return found
