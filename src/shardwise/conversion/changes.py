"""Which objects of a copy are not level with their source. Runs on the runtime's loop."""

from typing import NamedTuple

import numpy as np

from shardwise.concurrency.tasks import each, gather
from shardwise.conversion import grids
from shardwise.conversion.comparing import BadCopyError, differing_objects
from shardwise.conversion.contents import ArrayView, keys_of
from shardwise.conversion.jobs import CopyJob
from shardwise.conversion.ledger import Ledger, digests_of_objects, stamped_listing
from shardwise.engine.inventory import Inventory
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import CorruptDataError, NotFoundError
from shardwise.format.chunk import Ints
from shardwise.format.dtypes import Array
from shardwise.format.layout import Shape
from shardwise.storage.base import DELETED


class Changes(NamedTuple):
    to_write: Ints
    to_delete: list[str]
    """Keys of objects for which the source has no chunk."""
    found: Inventory
    """The copy's objects, as they were compared."""

    async def are_all(self, now: Inventory, job: CopyJob) -> bool:
        """Whether a listing from after the work shows no other change than these."""

        def others(listing: Inventory) -> int:
            is_wanted = grids.among(listing.positions, job.objects) | (listing is now)
            is_other = is_wanted & ~grids.among(listing.positions, self.to_write)
            return 0 if listing.stamps is None else int(listing.stamps[is_other].sum())

        if now.stamps is None or others(self.found) != others(now):
            return False
        in_doubt = self.to_write[~await _are_ours(job.transfer.target, self.to_write)]
        return not len(await differing_among(job, in_doubt))


async def _are_ours(array: StoredArray, objects: Ints) -> Array:
    """Whether each object is still as our own write or deletion left it."""
    store, receipts = array.store, array.store.receipts or {}

    async def is_ours(key: str) -> bool:
        if store.folder + key not in receipts:
            return False
        try:  # a listing may spell the version otherwise
            return ((await store.head(key)).version or "") == receipts[store.folder + key]
        except NotFoundError:
            return receipts[store.folder + key] == DELETED

    return np.array(await gather(is_ours, keys_of(array, objects)), bool)


async def changes_in(job: CopyJob, source: Inventory, ledger: Ledger, shape: Shape) -> Changes:
    """Values are compared only where the versions leave a doubt. `shape` is the copy's so far."""
    target, wanted = job.transfer.target, job.objects
    found = await stamped_listing(target)
    beyond = [key for key in found.other_keys if ledger.reaches(target.metadata, key)]
    obsolete = keys_of(target, found.positions[~grids.among(found.positions, wanted)])
    if source.stamps is not None and found.stamps is not None:
        digests = digests_of_objects(job.transfer, source, found, wanted)
        wanted = wanted[~np.isin(digests, ledger.objects)]
    added = job.chunks[(job.chunks * np.array(job.partition.source_chunks) >= shape).any(axis=1)]
    has_grown = grids.among(wanted, CopyJob(job.transfer, added).objects)
    is_in_doubt = grids.among(wanted, found.positions) & ~has_grown
    differing = await differing_among(job, wanted[is_in_doubt])
    return Changes(np.concatenate([wanted[~is_in_doubt], differing]), obsolete + beyond, found)


async def differing_among(job: CopyJob, objects: Ints) -> Ints:
    """Those of the target's objects that are damaged, or hold other values than the source."""
    if not len(objects):
        return objects
    transfer, chunks, damaged = job.transfer, [objects[:0]], [objects[:0]]

    async def look_into(position: Ints) -> None:
        try:
            chunks.append(await transfer.target.stored_chunks(position[None]))
        except CorruptDataError:
            damaged.append(position[None])

    await each(look_into, objects)
    copy = ArrayView(transfer.target, np.concatenate(chunks), transfer.itemsize)
    try:
        found = await differing_objects(copy, transfer.source_view(job.only(objects).chunks))
    except BadCopyError:  # met while taking digests, which do not tell where
        return objects
    return objects.compress(grids.among(objects, np.concatenate([found, *damaged])), axis=0)
