"""Whether an update changes only what came from its source. The rest may be the only original.

An array is *known* if its ledger names the source. Any other may only grow. A file, or a group
without arrays, is known if any ledger names it.
"""

import contextlib
import itertools
import math

import numpy as np

from shardwise.concurrency.tasks import each, gather
from shardwise.conversion import grids
from shardwise.conversion.comparing import (
    ARRAYS_AT_ONCE,
    BadCopyError,
    DifferenceError,
    blaming_the_copy,
    compare_arrays,
    differing_files,
)
from shardwise.conversion.contents import ArrayView, array_at, item_size, on_regular_grid
from shardwise.conversion.existing import ExistingCopy, packing_of
from shardwise.conversion.jobs import CopyJob
from shardwise.conversion.ledger import Ledger, as_text
from shardwise.conversion.members import Members
from shardwise.conversion.partition import Transfer
from shardwise.conversion.paths import ancestors
from shardwise.conversion.safeguards import shape_of, shrinking
from shardwise.conversion.survey import exists
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import AccessDeniedError, InvalidArgumentError
from shardwise.format.consolidated import Nodes
from shardwise.storage.base import Storage


class Provenance:
    """`nodes` are the planned documents, and `bases` says what each new level is made from."""

    def __init__(
        self, copy: ExistingCopy, source: Storage, nodes: Nodes, bases: dict[str, str]
    ) -> None:
        self._copy, self._source, self._nodes, self._bases = copy, source, nodes, bases
        self._members = Members({} if source.features.adapted else copy.ledgers, source).paths

    async def check(self, jobs: list[CopyJob], files: list[str]) -> None:
        """Raises if these jobs and files, or the groups' attributes, would replace other data."""
        known, unknown = set[str](), list[Transfer]()
        for job in sorted(jobs, key=lambda it: it.path in self._bases):  # bases come first
            ledger = self._copy.ledgers.get(job.path, Ledger({}))
            if self._is_made_from(job.path, known) or _names(ledger, self._origin_of(job.transfer)):
                known.add(job.path)
            elif not ledger.is_level:
                unknown.append(job.transfer)
        await each(self._check_order, [it for it in unknown if not it.downsampling])
        self._check_groups(known)
        await self._check_files(files)
        await each(self._check_array, unknown, lambda: ARRAYS_AT_ONCE)

    def _origin_of(self, transfer: Transfer) -> Storage:
        """What a ledger would name. A level may once have been copied from the source."""
        return self._source.below(transfer.path) if transfer.downsampling else transfer.source.store

    def _is_made_from(self, path: str, known: set[str]) -> bool:
        while path in self._bases:
            if (path := self._bases[path]) in known:
                return True
        return False

    def _refusal(self, cause: object) -> InvalidArgumentError:
        has_arrays = any(node["node_type"] == "array" for node in self._nodes.values())
        how_often = " this once" if has_arrays and not self._source.features.adapted else ""
        return InvalidArgumentError(
            f"{cause}, and is not known to be a copy of {self._source.url}; if it is one, add "
            f"--overwrite{how_often}"
        )

    async def _check_order(self, transfer: Transfer) -> None:
        store, source = self._copy.store.below(transfer.path), transfer.source.store
        with contextlib.suppress(AccessDeniedError):  # some hosts hide dot files
            if _names(await Ledger.read(source), store):
                raise InvalidArgumentError(
                    f"{source.url}: is itself a copy of {store.url}; put the source first, or add "
                    "--overwrite"
                )

    # Groups and files

    def _check_groups(self, updated: set[str]) -> None:
        """A group is also known by an array that is, whether it is among the `updated` or not."""
        copy, known = self._copy, {*self._members}
        for path, ledger in copy.ledgers.items():
            if path in updated or _names(ledger, self._source.below(path)):
                known.update(ancestors(path))
        for path in sorted((self._nodes.keys() & copy.nodes) - {*copy.ledgers} - known):
            self._check_attributes(path)

    def _check_attributes(self, path: str) -> None:
        """An unknown node may only gain attributes."""
        old, new = (it[path].get("attributes") or {} for it in (self._copy.nodes, self._nodes))
        if as_text(new | old) != as_text(new):
            raise self._refusal(f"{self._copy.store.below(path).url}: has attributes of its own")

    async def _check_files(self, files: list[str]) -> None:
        store, unknown = self._copy.store, sorted({*files} - self._members)
        are_there = await gather(lambda key: exists(store, key), unknown)
        at_risk = dict.fromkeys(itertools.compress(unknown, are_there), store)
        for found in await differing_files(self._source, at_risk):
            raise self._refusal(found.problem)

    # Arrays

    async def _check_array(self, transfer: Transfer) -> None:
        store = self._copy.store.below(transfer.path)
        try:
            if transfer.path in self._copy.ledgers:
                await self._compare(transfer)
                self._check_attributes(transfer.path)
            elif await self._holds_others(store, transfer.source.store):
                raise BadCopyError(f"{store.url}: holds files but no array that can be read")
        except DifferenceError as error:
            raise self._refusal(f"{store.url}: has another value at {[*error.at]}") from None
        except BadCopyError as error:
            raise self._refusal(error) from None

    async def _holds_others(self, store: Storage, source: Storage) -> bool:
        """For a folder without metadata, as a killed update leaves one with a ledger."""
        return await store.holds_objects() and not (await Ledger.read(store)).is_from(source)

    async def _compare(self, transfer: Transfer) -> None:
        """Raises unless the array that is there would only grow."""
        path, source, method = transfer.path, transfer.source, transfer.downsampling
        old, url = self._copy.nodes[path], self._copy.store.below(path).url
        if sides := shrinking(old, transfer.target):
            raise BadCopyError(f"{url}: would shrink from {sides}, as an update does not append")
        if not method and packing_of(old) != packing_of(self._nodes[path]):
            raise BadCopyError(f"{url}: has another scale, epoch or mark for gaps")
        ours = await self._view_of_copy(path, source)
        if ours.metadata.dtype != source.metadata.dtype:
            raise BadCopyError(f"{url}: has the type {ours.metadata.dtype}")
        if not method:
            return await compare_arrays(ours, await _view_of(source))
        before = shape_of(self._copy.nodes.get(self._bases[path], {}))
        most = tuple(math.ceil(n / factor) for n, factor in zip(before, method.factors))
        if len(most) != len(ours.metadata.shape) or any(map(int.__lt__, most, ours.metadata.shape)):
            raise BadCopyError(f"{url}: does not follow from the level before")
        base = await self._view_of_copy(self._bases[path], source)
        reached = method.reached(base.chunks, base.metadata, ours.metadata)
        chunks = grids.distinct(np.concatenate([reached, ours.chunks.astype(np.int64)]))
        await compare_arrays(ours, ArrayView(base.array, chunks, level=(ours.metadata, method)))

    async def _view_of_copy(self, path: str, source: StoredArray) -> ArrayView:
        array = array_at(self._copy.store.below(path), self._copy.nodes[path], source.budget)
        with blaming_the_copy():
            return await _view_of(array)


def _names(ledger: Ledger, source: Storage) -> bool:
    # Adapted stores of one kind all have the same address.
    return ledger.is_from(source) and not source.features.adapted


async def _view_of(array: StoredArray) -> ArrayView:
    found = await array.inventory()
    chunks = await array.stored_chunks(found.positions, found.certain)
    return ArrayView(array, on_regular_grid(array.metadata, chunks), await item_size(array, found))
