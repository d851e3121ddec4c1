"""What concurrent reads and writes may give, judged from the bytes that the bucket held.

Time is a counter. A call has the ticks at which it began and ended.
"""

import itertools
import math
import struct
import zlib
from typing import NamedTuple

import numpy as np
import zstandard

NEVER = 2**62
DECOMPRESS = {
    None: bytes,
    "gzip": lambda data: zlib.decompress(data, 31),
    "zstd": zstandard.ZstdDecompressor().decompress,
}


class LostWriteError(AssertionError):
    pass


class WrongReadError(AssertionError):
    pass


class Layout(NamedTuple):
    """Of a two-dimensional int32 array whose fill value is 0."""

    shape: tuple
    chunks: tuple
    objects: tuple
    index_location: str | None
    compressor: str | None
    wrapper: str | None

    def document(self):
        plain = {"name": "bytes", "configuration": {"endian": "little"}}
        codecs = [plain] + [{"name": self.compressor}] * bool(self.compressor)
        if self.index_location:
            sharding = {"chunk_shape": self.chunks, "codecs": codecs}
            sharding |= {"index_codecs": [plain, "crc32c"], "index_location": self.index_location}
            codecs = [{"name": "sharding_indexed", "configuration": sharding}]
            codecs += [{"name": self.wrapper}] * bool(self.wrapper)
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": "int32",
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.objects}},
            "chunk_key_encoding": {"name": "default"},
            "fill_value": 0,
            "codecs": codecs,
        }

    def boxes(self):
        """Each object's key, and its part of the array."""
        starts = [range(0, length, side) for length, side in zip(self.shape, self.objects)]
        (height, width), boxes = self.objects, {}
        for y, x in itertools.product(*starts):
            boxes[f"c/{y // height}/{x // width}"] = np.s_[y : y + height, x : x + width]
        return boxes

    def decode(self, data):
        """An object's values, worked out without shardwise."""
        grid = [side // chunk for side, chunk in zip(self.objects, self.chunks)]
        count, empty = math.prod(grid), bytes(4 * math.prod(self.chunks))
        if data is None:
            return np.zeros(self.objects, np.int32)
        index = 0, len(data)
        if self.index_location:
            data = DECOMPRESS[self.wrapper](data)
            at = 0 if self.index_location == "start" else len(data) - 16 * count - 4
            index = struct.unpack_from(f"<{2 * count}q", data, at)
        chunks = [
            empty if offset < 0 else DECOMPRESS[self.compressor](data[offset : offset + length])
            for offset, length in zip(index[::2], index[1::2])
        ]
        values = np.frombuffer(b"".join(chunks), "<i4").reshape(*grid, *self.chunks)
        return values.transpose(0, 2, 1, 3).reshape(self.objects)


class Call(NamedTuple):
    began: int
    ended: int
    """NEVER for a write that was not acknowledged: it may land or not."""
    values: np.ndarray
    """Shaped like the array, with -1 in the cells that the call did not touch."""


def judge(layout, history, writes, reads):
    writes = [Call(-1, 0, np.zeros(layout.shape, np.int32)), *writes]
    began, ended, written = map(np.array, zip(*writes))
    began, ended = began[:, None, None], ended[:, None, None]
    for key, box in layout.boxes().items():
        states, mine = [(0, None), *history[key]], written[(slice(None), *box)]
        since = np.array([tick for tick, _ in states])
        until = np.array([*since[1:], NEVER])
        stored = np.array([layout.decode(data) for _, data in states])
        stored = stored[:, : mine.shape[1], : mine.shape[2]]
        # At each change and each acknowledgement, a cell holds the value of a write that has
        # begun, and that no acknowledged write came wholly after.
        ticks = np.union1d(since, ended[ended < NEVER])
        held, now = stored[since.searchsorted(ticks, "right") - 1], ticks[:, None, None, None]
        newest = np.where((mine >= 0) & (ended <= now), began, -1).max(1, keepdims=True)
        right = ((mine == held[:, None]) & (began < now) & (ended > newest)).any(1).all((1, 2))
        if not right.all():
            raise LostWriteError(f"{key} held\n{held[~right][0]}\nat tick {ticks[~right][0]}")
        for read in reads:
            # All that a read gives of an object is from one state that it had during the read.
            got, during = read.values[box], stored[(since < read.ended) & (until > read.began)]
            if not ((during == got) | (got == -1)).all((1, 2)).any():
                raise WrongReadError(f"{key} was read as\n{got}\nbut held\n{during}")
