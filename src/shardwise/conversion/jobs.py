"""The copy jobs that make a plan's arrays, with two-pass rechunking where that is cheaper."""

import functools
import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwise.conversion import blocks, grids
from shardwise.conversion.contents import new_array_at, on_regular_grid
from shardwise.conversion.partition import Partition, Transfer
from shardwise.conversion.survey import TEMPORARY
from shardwise.errors import MetadataError
from shardwise.format import creation, documents, dtypes, layout
from shardwise.format.chunk import Ints
from shardwise.storage.base import Storage

WRITING = 1.5  # the cost of writing a temporary array, in passes over the source
_QUICK = ({"name": "blosc", "configuration": {"cname": "lz4", "clevel": 1}}, {"name": "crc32c"})


@dataclass(frozen=True, eq=False)
class CopyJob:
    transfer: Transfer
    chunks: Ints
    """The chunks to read from the source."""

    @classmethod
    def over(cls, transfer: Transfer, stored: Ints) -> "CopyJob":
        """The job for these stored chunks."""
        return cls(transfer, on_regular_grid(transfer.source.metadata, stored))

    def only(self, objects: Ints) -> "CopyJob":
        """The job for those of its chunks that reach into these new objects."""
        new, piece = self.partition.target, self.partition.source_chunks
        rows, places = grids.overlapping(
            self.chunks, piece, grids.whole(new.shape), new.object_shape
        )
        return CopyJob(self.transfer, self.chunks[np.unique(rows[grids.among(places, objects)])])

    @functools.cached_property
    def partition(self) -> Partition:
        return Partition(self.transfer)

    @property
    def path(self) -> str:
        return self.transfer.path

    @property
    def weight(self) -> int:
        """The decoded bytes of those chunks."""
        return self.partition.weight(self.chunks)

    @property
    def new_chunks(self) -> Ints:
        return self.partition.reached(self.chunks, self.partition.target.chunks)

    @property
    def objects(self) -> Ints:
        return self.partition.reached(self.chunks, self.partition.target.object_shape)


class TwoPass(NamedTuple):
    """A job, and the two that stand in for it: to a temporary array, and from that."""

    whole: CopyJob
    first: CopyJob
    second: CopyJob


class Schedule:
    """Jobs in the order of running: direct ones, then those in two passes, and last new levels."""

    def __init__(self, jobs: list[CopyJob], destination: Storage) -> None:
        self.direct: list[CopyJob] = []
        self.two_pass: list[TwoPass] = []
        self.levels: list[CopyJob] = []
        for job in jobs:
            if job.transfer.downsampling:
                self.levels.append(job)
            elif passes := _in_two_passes(job, destination):
                self.two_pass.append(passes)
            else:
                self.direct.append(job)
        self.from_source = [*self.direct, *(it.first for it in self.two_pass)]
        self.jobs = [*self.from_source, *(it.second for it in self.two_pass), *self.levels]


def _in_two_passes(job: CopyJob, destination: Storage) -> TwoPass | None:
    """Splits a job if memory would force so many passes over its source that two are cheaper.

    The temporary array's shards are blocks that are cheap to read from the source, and its chunks
    are where those meet the blocks that are cheap to write.
    """
    transfer = job.transfer
    direct = job.partition
    if direct.passes <= 2 + WRITING:
        return None
    old = transfer.source.metadata
    budget = transfer.source.budget
    written = blocks.Layout.of(old, False, transfer.itemsize)._replace(chunks=direct.block)
    read = blocks.cheapest(written, old.chunks, budget.limits.first_pass_block).shape
    # A shard that ends inside the array must end where a source chunk does.
    chunks = tuple(
        min(side, most) if side >= length else layout.nearest_divisor(side, min(side, most))
        for side, most, length in zip(read, direct.block, old.shape)
    )
    shards = grids.times(grids.counts(read, chunks), chunks)
    try:
        document = creation.array_document(
            old.shape, old.dtype, chunks=chunks, shards=shards, compressors=_QUICK
        )
        document["fill_value"] = dtypes.fill_to_json(old.fill)
        # Named by its layout, as a run that resumes with other memory must not reuse it.
        digest = hashlib.sha256(documents.serialize(document | {"path": job.path}))
        store = destination.child(f"{TEMPORARY}/{digest.hexdigest()[:16]}")
        temporary = new_array_at(store, document, budget, transfer.target.check)
    except MetadataError:  # a type that only Zarr v2 has, or a layout past the limits
        return None
    there = transfer._replace(target=temporary, repack=False, fills_gaps=False)
    back = transfer._replace(source=temporary, listed=False)
    first = CopyJob(there, job.chunks)
    if first.partition.passes + WRITING + Partition(back).passes >= direct.passes:
        return None
    return TwoPass(job, first, CopyJob(back, first.new_chunks))
