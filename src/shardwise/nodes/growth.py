"""Changing an array's shape. To grow, the values come first; to shrink, the shape does.

One writer at a time has the turn. Runs on the runtime's loop.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.waiting import shield_steps
from shardwise.engine.options import Options
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.writing.edges import StoredShape
from shardwise.engine.writing.shard_row import ShardRow
from shardwise.errors import ConflictError, InvalidArgumentError, MetadataError, TransientError
from shardwise.format import documents
from shardwise.format.creation import as_shape
from shardwise.format.documents import Document
from shardwise.format.dtypes import Array
from shardwise.format.layout import Shape
from shardwise.nodes import recovery
from shardwise.nodes.beyond import erase_beyond
from shardwise.nodes.checks import OutdatedError, shape_in
from shardwise.nodes.claim import Claim, ClaimLostError, read_task
from shardwise.nodes.consolidation import check_ancestors, tell_ancestors
from shardwise.nodes.files import File, read_file, swap_file
from shardwise.plan.selection import select
from shardwise.plan.tiling import Position
from shardwise.storage.base import Storage
from shardwise.store.contract import ResentConflictError

T = TypeVar("T")

MOST_TURNS = 8
SLOWEST_APPEND = 4 << 20  # bytes a second; a slower writer counts as stuck, if a rival is waiting


def appending(axis: int, count: int) -> Document:
    """The task of a turn that stores up to `count` cells beyond the shape."""
    return {"appending": [axis, count]}


def resized(shape: Shape, wish: Any) -> Shape:
    """Checks the shape that a resize asks for."""
    try:  # here a lone number must not stand for every axis
        return as_shape(wish if np.iterable(wish) else [wish], "the new shape", 0, len(shape))
    except MetadataError as error:
        raise InvalidArgumentError(str(error)) from error


def extended(shape: Shape, extra: Shape, axis: int) -> Shape:
    """Works out the shape after an append."""
    before, after = shape[:axis], shape[axis + 1 :]
    if len(extra) != len(shape) or extra != (*before, extra[axis], *after):
        raise InvalidArgumentError(f"cannot append {extra} to {shape} along axis {axis}")
    return resized(shape, (*before, shape[axis] + extra[axis], *after))


async def stored_shape(store: Storage, known: Document) -> StoredShape:
    """Raises if the array has gone, or another is in its place."""
    # In this order, an append or update that has stored anything shows in one of the two.
    is_growing = bool((await read_task(store)).keys() & {"appending", "updating"})
    file = await read_file(store, documents.own_file(known))
    return StoredShape(shape_in(store, known, file.document), is_growing)


async def check_can_grow(store: Storage, known: Document) -> None:
    """Raises if the shape could not be changed, in the array's file or in a copy above."""
    if not store.latency:  # it costs nothing, and the marker would make a folder that has gone
        shape_in(store, known, (await read_file(store, documents.own_file(known))).document)
    await store.require_swap(documents.own_file(known))
    await check_ancestors(store, known["zarr_format"])


class Turn:
    """The right to store beyond an array's shape, and to change that. Get one with `take_turn`."""

    def __init__(self, claim: Claim, known: Document, lease_factor: float) -> None:
        self.claim, self._store = claim, claim.store
        self._known, self._lease_factor = known, lease_factor
        self._name, self._file = documents.own_file(known), File()
        self.shape: Shape = ()
        self.has_written = self.has_swapped = self._is_checked = False

    async def read_shape(self) -> None:
        self._file, self._is_checked = await read_file(self._store, self._name), False
        self.shape = shape_in(self._store, self._known, self._file.document)

    async def _check(self) -> None:
        """Checks the claim. Whoever takes over later makes our swap of the file as read fail."""
        file = self._file
        await self.claim.check.afresh()
        self._is_checked |= file is self._file

    async def store(self, row: ShardRow, axis: int, stop: int) -> list[Position]:
        """Stores values that lie beyond the shape, up to `stop` along an axis."""
        claim, now = self.claim, asyncio.get_running_loop().time()
        usual = 2 * runtime.current().tuning.lease + row.size / SLOWEST_APPEND
        seconds = usual * self._lease_factor
        claim.renews_until = max(now, claim.renews_until if self.has_written else now) + seconds
        self.has_written = True
        await claim.go_on_to(
            appending(axis, max(stop - self.shape[axis], claim.task["appending"][1]))
        )
        return await row.store(claim.check, self._check)

    async def append(
        self, array: StoredArray, values: Array, axis: int, shape: Shape
    ) -> list[Position]:
        """Stores one block, which takes the array to `shape`. Returns the objects that it read."""
        if not values.size:
            return []
        before, grown = self.shape, await array.with_shape(shape)
        with contextlib.closing(grown.shard_row(axis, before[axis])) as row:
            place = *[slice(None)] * axis, slice(before[axis], None)
            row.add_unencoded(select(place, shape), values)
            return await self._store_block(row, axis, shape)

    async def _store_block(self, row: ShardRow, axis: int, shape: Shape) -> list[Position]:
        return await self.store(row, axis, shape[axis])

    async def set_shape(self, shape: Shape, then: Callable[[Shape], object]) -> None:
        """Sets it in the array's own file, calls `then`, and sets it in the consolidated copies."""
        before, is_in_doubt = self.shape, False

        async def attempt() -> None:
            nonlocal is_in_doubt
            try:
                if self._file.document is None:
                    await self.read_shape()
                if not self._is_checked:
                    await self._check()
            except ClaimLostError:
                if is_in_doubt:
                    raise TransientError(
                        f"{self._store.url}: a reply was lost, and another writer has taken over "
                        "since, so the shape may or may not have been changed"
                    ) from None
                raise
            if is_in_doubt and self.shape == shape:  # nobody else has had the turn
                return
            if self.shape != before:
                raise OutdatedError(
                    f"{self._store.url}: another program changed its shape to {self.shape} "
                    "meanwhile; refresh() it, and try again"
                )
            old, self._file, self.has_swapped = self._file, File(), True
            data = documents.serialize((old.document or {}) | {"shape": [*shape]})
            try:
                self._file = await swap_file(self._store, self._name, old, data)
            except ResentConflictError:
                is_in_doubt = True
                raise
            self.shape = shape

        async def swap_and_tell() -> None:
            if shape != before:
                await self._store.until_no_conflict(attempt)
            then(shape)
            await tell_ancestors(self._store, self._known["zarr_format"])

        await shield_steps(swap_and_tell())

    async def resize(
        self, array: StoredArray, shape: Shape, then: Callable[[Shape], object]
    ) -> None:
        """Erases what a larger shape would show, sets it, and erases what it no longer shows."""
        before, claim = self.shape, self.claim
        kept = tuple(map(min, before, shape))
        if kept != shape:  # a killed writer or another tool may have left values there
            await erase_beyond(await array.with_shape(shape, claim.check), kept, True)
        if kept == before:
            return await self.set_shape(shape, then)
        await claim.go_on_to({"resizing": [*before]})
        await self._shrink(await array.with_shape(before, claim.check), kept, shape, then)

    async def _shrink(
        self, old: StoredArray, kept: Shape, shape: Shape, then: Callable[[Shape], object]
    ) -> None:
        await self.set_shape(shape, then)
        await self._store.let_readers_notice()
        with contextlib.suppress(ClaimLostError):  # whoever took over erases the rest
            await erase_beyond(old, kept, False)


class _TransactionalTurn(Turn):
    """A turn in the reverse order, for a store that takes and shows only what a shape covers."""

    async def _store_block(self, row: ShardRow, axis: int, shape: Shape) -> list[Position]:
        before = self.shape
        await self.set_shape(shape, bool)
        try:
            return await super()._store_block(row, axis, shape)
        except BaseException:
            await self.set_shape(before, bool)
            raise

    async def _shrink(
        self, old: StoredArray, kept: Shape, shape: Shape, then: Callable[[Shape], object]
    ) -> None:
        await erase_beyond(old, kept, False)
        await self.set_shape(shape, then)


@contextlib.asynccontextmanager
async def take_turn(
    store: Storage, known: Document, options: Options, task: Document, lease_factor: float = 1
) -> AsyncIterator[Turn]:
    """Waits for the turn, and holds it.

    Call `check_can_grow` first. After an error, what was stored beyond the shape is erased.

    `lease_factor` multiplies the time after which a rival may take this writer to be stuck.
    """
    kind = _TransactionalTurn if store.features.transactional else Turn
    turn = kind(Claim(store, options), known, lease_factor)
    try:
        await recovery.take(turn.claim, task, read_first=store.single_writer)
        await turn.read_shape()
        yield turn
    except BaseException:
        if turn.has_written or turn.has_swapped:
            await recovery.give_up(turn.claim, turn.has_swapped)
        else:
            await shield_steps(turn.claim.release(finished=not turn.claim.has_inherited))
        raise
    await shield_steps(turn.claim.release(finished=True))


async def in_a_turn(
    store: Storage,
    known: Document,
    options: Options,
    task: Document,
    attempt: Callable[[Turn], Awaitable[T]],
) -> T:
    """Makes an attempt in a turn. If a rival takes that, it tries again, with twice the time."""
    await check_can_grow(store, known)
    for losses in range(MOST_TURNS):
        with contextlib.suppress(ClaimLostError):
            async with take_turn(store, known, options, task, 2**losses) as turn:
                return await attempt(turn)
    raise ConflictError(f"{store.url}: other writers took this one's turn {MOST_TURNS} times")
