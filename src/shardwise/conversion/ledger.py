"""The file in a converted array's folder by which an update knows what it need not read.

Each digest in it covers versions on both sides: of the source's objects, and of the object that was
made from them. So one that is outdated or lost costs a comparison, and never a wrong value. For
that, a version counts only if it was listed before the object was read, or our own write made it.
"""

import asyncio
import base64
import contextlib
import hashlib
import json
import math
import operator
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwise.concurrency.tasks import gather
from shardwise.conversion import grids
from shardwise.conversion.contents import keys_of, listing_of_new
from shardwise.conversion.jobs import CopyJob
from shardwise.conversion.partition import Transfer
from shardwise.conversion.survey import LEDGER
from shardwise.engine.inventory import Inventory, Stamps, stamp
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import MetadataError, NotFoundError
from shardwise.format import documents, v2
from shardwise.format.chunk import Ints
from shardwise.format.documents import Document
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.files import read_file
from shardwise.storage.base import Storage
from shardwise.storage.folders import folder_of
from shardwise.store.contract import is_settled
from shardwise.store.local.staging import CLOCK_TICK

MOST_OBJECTS = 8_000_000  # with a digest each; their text must fit a metadata file
MOST_OVERLAPS = 4_000_000  # past it, every object counts as made from all of the source


class Ledger(NamedTuple):
    options: Document
    """The layout and the levels that were asked for."""
    array: str | None = None
    """The digest of the whole array."""
    objects: Stamps = np.zeros(0, np.uint64)
    is_level: bool = False
    """Whether shardwise made the array from the level before it."""
    source: str | None = None
    """The digest of the source's objects alone."""
    origin: str | None = None
    """The digest of the source's address."""
    members: Sequence[str] = ()
    """The files and groups without arrays that were copied near it, by paths relative to it."""
    reach: Sequence[int] = ()
    """The grid that an update has stored objects in. It outgrows the array until that ends."""

    @classmethod
    async def read(cls, store: Storage) -> "Ledger":
        """An empty one if there is none that makes sense."""
        with contextlib.suppress(MetadataError, KeyError, TypeError, ValueError):
            fields = (await read_file(store, LEDGER)).document or {}
            objects = np.frombuffer(base64.b64decode(fields["objects"]), "<u8")
            fields |= {"options": dict(fields["options"]), "objects": objects}
            fields["members"] = [*map(str, fields.get("members", ()))]
            fields["reach"] = [*map(int, fields.get("reach", ()))]
            return cls(**fields)
        return cls({})

    @classmethod
    def of(
        cls, job: CopyJob, source: Inventory, target: Inventory, options: Document, facts: object
    ) -> "Ledger":
        """Describes a target whose values have just been found or made equal to the source's."""
        if downsampling := job.transfer.downsampling:
            options = options | ({"labels": True} if downsampling.labels else {})
        origin = digest_of_address(job.transfer.source.store)
        ledger = cls(options, is_level=bool(downsampling), origin=origin)
        if not (array := digest_of_array(facts, source, target)):
            return ledger
        objects = digests_of_objects(job.transfer, source, target, job.objects[:MOST_OBJECTS])
        return ledger._replace(array=array, objects=objects, source=digest_of_listing(source))

    def is_from(self, source: Storage) -> bool:
        """Whether the array was last made or updated from the one at this address."""
        return self.origin == digest_of_address(source)

    def grid_with(self, array: ArrayMetadata) -> Shape:
        """How many objects along each axis are the array's, or may have been left by an update."""
        counts = array.object_counts
        return tuple(map(max, counts, self.reach)) if len(self.reach) == len(counts) else counts

    def reaches(self, array: ArrayMetadata, key: str) -> bool:
        """Whether a key names an object in that grid. Any other file may be the user's."""
        position = array.position(key)
        return position is not None and all(map(operator.lt, position, self.grid_with(array)))

    def without_digests(self) -> "Ledger":
        """The same for an array whose values must all be compared."""
        return self._replace(array=None, objects=self.objects[:0])

    async def write(self, store: Storage) -> None:
        text = base64.b64encode(self.objects.astype("<u8").tobytes()).decode()
        await store.write(LEDGER, documents.serialize(self._asdict() | {"objects": text}))


async def with_stamps(array: StoredArray, found: Inventory) -> Inventory:
    """Asks for the versions that a listing does not give, unless the store has none."""

    async def ask(key: str) -> int | None:
        try:
            version = (await array.store.head(key)).version
        except NotFoundError:
            version = "absent"
        return stamp(key, str(version)) if is_settled(version) else None

    if found.stamps is not None or array.store.features.adapted:
        return found
    keys = keys_of(array, found.positions)
    if keys and await ask(keys[0]) is None:
        return found
    stamps = [secrets.randbits(64) if it is None else it for it in await gather(ask, keys)]
    return found._replace(stamps=np.array(stamps, np.uint64))


async def stamped_listing(array: StoredArray) -> Inventory:
    return await with_stamps(array, await listing_of_new(array))


async def outlast_listing(store: Storage) -> None:
    """Waits until any change to a file that was just listed gives it a new version."""
    if store.features.disk:
        await asyncio.sleep(CLOCK_TICK)


def as_text(value: object) -> str:
    """Equal for equal documents, in whatever order their fields stand."""
    return json.dumps(value, sort_keys=True, default=repr)


def address_of(store: Storage) -> str:
    return str(folder_of(store).real_path() or store.url)


def digest_of_address(store: Storage) -> str:
    return hashlib.sha256(address_of(store).encode(errors="replace")).hexdigest()[:16]


def digest_of_listing(found: Inventory) -> str | None:
    return None if found.stamps is None else str(found.stamps.sum())


def digest_of_array(facts: object, source: Inventory, target: Inventory) -> str | None:
    """`facts` is all else that the target follows from. None if a version is not known."""
    if None in (sides := [digest_of_listing(source), digest_of_listing(target)]):
        return None
    return hashlib.sha256(as_text([facts, *sides]).encode()).hexdigest()[:32]


def digests_of_objects(
    transfer: Transfer, source: Inventory, target: Inventory, positions: Ints
) -> Stamps:
    """For the target's objects at these positions, stored or not. All versions must be known."""
    old, new = transfer.source.metadata, transfer.target.metadata
    assert source.stamps is not None
    assert target.stamps is not None
    factors = transfer.downsampling.factors if transfer.downsampling else (1,) * len(new.shape)
    # What an object at the edge holds also depends on where the source ends.
    is_cut = (positions + 1) * np.array(new.object_shape, float) * [
        *map(float, factors)
    ] > old.shape
    meaning = as_text(
        [_encoding(old), _encoding(new), transfer.downsampling and repr(transfer.downsampling)]
    )
    columns = [
        _sums(positions, *_sources_by_object(transfer, source.positions, source.stamps)),
        _sums(positions, target.positions, target.stamps),
        *positions.T,
        *(is_cut * np.array(old.shape, np.int64)).T,
    ]
    return _mixed(np.full(len(positions), stamp("", meaning), np.uint64), columns)


def _encoding(array: ArrayMetadata) -> Document:
    """What decides the values in an object. A rectilinear grid grows with its array."""
    apart = "attributes", "dimension_names", "shape", *["chunk_grid"] * bool(array.edges)
    return {
        name: value for name, value in v2.as_stored(array.document).items() if name not in apart
    }


def _sources_by_object(
    transfer: Transfer, sources: Ints, stamps: Stamps
) -> tuple[Ints | None, Stamps]:
    """For each overlap with a source's object: the target's position, and the source's stamp."""
    old, new = transfer.source.metadata, transfer.target.metadata
    if old.edges:
        spans = [side for edges, at in zip(old.edges, sources.T) for side in edges.span(at)]
        stamps = _mixed(stamps, spans)
    sides = zip(old.object_shape, new.object_shape, new.object_counts)
    if len(sources) * math.prod(min(-(-a // b), count) for a, b, count in sides) > MOST_OVERLAPS:
        return None, stamps
    if not (downsampling := transfer.downsampling):
        piece = old.edges or old.object_shape
        rows, places = grids.overlapping(sources, piece, grids.whole(old.shape), new.object_shape)
    elif old.edges:
        return None, stamps
    else:
        rows, places = downsampling.overlapping(sources, old.object_shape, old, new.object_shape)
    return places, stamps[rows]


def _sums(positions: Ints, places: Ints | None, stamps: Stamps) -> Stamps:
    """For each position, the sum of the stamps at that place. Without `places`, of all."""
    if places is None:
        return np.full(len(positions), stamps.sum(), np.uint64)
    numbers = grids.numbered(np.concatenate([positions, places]))
    sums = np.zeros(len(numbers), np.uint64)
    np.add.at(sums, numbers[len(positions) :], stamps)
    return sums[numbers[: len(positions)]]


def _mixed(state: Stamps, columns: list[Any]) -> Stamps:
    """Hashes each row, with the finalizer of SplitMix64."""
    for column in columns:
        state = state + column.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> 27) * np.uint64(0x94D049BB133111EB)
        state ^= state >> 31
    return state
