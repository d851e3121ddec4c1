"""Arrays to write to, and witnesses that share no code with the product."""

import math
import struct
from pathlib import Path

import numpy as np

import shardwise

ORDERS = ["morton", "lexicographic", "colexicographic", "unordered"]
ABSENT = 2**64 - 1


def create(place, **arguments):
    """By default 8x8 int32, in four shards of four chunks."""
    url, options = place if isinstance(place, tuple) else (place, None)
    defaults = {"shape": (8, 8), "dtype": "int32", "chunks": (2, 2), "shards": (4, 4)}
    return shardwise.create_array(url, storage_options=options, **defaults | arguments)


def reopen(place, mode="r+", **arguments):
    url, options = place if isinstance(place, tuple) else (place, None)
    return shardwise.open_array(url, mode, storage_options=options, **arguments)


def counting(shape, dtype="int32"):
    return np.arange(1, math.prod(shape) + 1).astype(dtype).reshape(shape)


def traffic(server, metadata=False):
    """The requests for chunks since the last call, sorted, as in "PUT c/0/0 if absent"."""
    return sorted(
        f"{r.method} {r.key.removeprefix('data/')}".strip()
        + " if absent" * r.if_absent
        + " if unchanged" * bool(r.if_version)
        for r in server.take_log()
        if metadata or r.is_for_chunks
    )


def files(folder):
    """The bytes of every file below a folder."""
    found = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def index_of(shard, cells, at_start=False):
    """Offset and length by cell, for the stored chunks."""
    size = 16 * cells + 4
    index = shard[:size] if at_start else shard[-size:]
    rows = struct.iter_unpack("<QQ", index[:-4])
    return {cell: row for cell, row in enumerate(rows) if row[0] != ABSENT}


def chunks_of(shard, cells):
    return {cell: shard[at : at + size] for cell, (at, size) in index_of(shard, cells).items()}


def with_tensorstore(folder):
    import tensorstore

    spec = {"driver": "zarr3", "kvstore": f"file://{folder}"}
    return tensorstore.open(spec).result().read().result()
