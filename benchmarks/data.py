"""Data sets. Each is written once, by a peer, and kept for later runs."""

import hashlib
import math
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

HOME = Path(
    os.environ.get("BENCHMARKS_HOME") or Path(tempfile.gettempdir(), "shardwise-benchmarks")
)

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
BLOSC = {"cname": "lz4", "clevel": 5, "shuffle": "shuffle"}
COMPRESSORS = {
    "none": [],
    "gzip": [{"name": "gzip", "configuration": {"level": 1}}],
    "zstd": [{"name": "zstd", "configuration": {"level": 0, "checksum": False}}],
    "blosc": [{"name": "blosc", "configuration": BLOSC}],
}


@dataclass(frozen=True)
class Data:
    shape: tuple[int, ...]
    dtype: str
    chunks: tuple[int, ...]
    shards: tuple[int, ...] | None
    compressor: str
    sparse: bool = False
    """Whether only a tenth of the chunks is stored."""
    index_location: str = "end"
    writer: str = "tensorstore"
    """Or "zarr". They order a shard's chunks differently, which decides what ranges can merge."""

    def __str__(self) -> str:
        shape, chunks, shards = (
            "x".join(map(str, sides or ())) for sides in (self.shape, self.chunks, self.shards)
        )
        layout = f"shards {shards}" if shards else "unsharded"
        layout += ", index first" * (self.index_location == "start")
        layout += ", sparse" * self.sparse
        return f"{shape} {self.dtype}, chunks {chunks}, {layout}, {self.compressor}"

    @property
    def folder(self) -> Path:
        """Holds the array as `array/`."""
        return HOME / "data" / hashlib.sha1(repr(self).encode()).hexdigest()[:12]

    @property
    def grid(self) -> list[int]:
        return [-(-side // chunk) for side, chunk in zip(self.shape, self.chunks)]

    def values(self) -> np.ndarray:
        """A slow wave plus noise. Constant or repeating values would flatter the codecs."""
        if (saved := self.folder.with_suffix(".npy")).exists():
            return np.load(saved)
        size, random = math.prod(self.shape), np.random.default_rng(0)
        wave = (np.sin(np.arange(4099) / 40) * 50 + 128).astype("uint8")
        noise = random.integers(0, 4 if self.dtype == "uint8" else 16, size, "uint8")
        values = (np.resize(wave, size) + noise).astype(self.dtype, copy=False).reshape(self.shape)
        if self.sparse:
            for index in np.argwhere(random.random(self.grid) > 0.1):
                values[self.chunk(index)] = 0
        return values

    def chunk(self, index) -> tuple[slice, ...]:
        return tuple(slice(int(i) * c, (int(i) + 1) * c) for i, c in zip(index, self.chunks))

    def truth(self) -> np.ndarray:
        return np.load(self.folder.with_suffix(".npy"), mmap_mode="r")

    def prepare(self, filled: bool = True) -> None:
        """Store the metadata and, if `filled`, the values. The .npy file marks the end."""
        if self.folder.with_suffix(".npy").exists():
            return
        shutil.rmtree(self.folder, ignore_errors=True)
        array = self._create()
        if not filled:
            return
        if self.writer == "zarr":
            import zarr

            array = zarr.open_array(self.folder / "array", mode="r+")
        array[...] = values = self.values()
        np.save(partial := self.folder.with_suffix(".part.npy"), values)
        partial.rename(self.folder.with_suffix(".npy"))

    def _create(self):
        import tensorstore

        codecs = [BYTES, *COMPRESSORS[self.compressor]]
        if self.shards:
            sharding = {
                "chunk_shape": self.chunks,
                "codecs": codecs,
                "index_codecs": [BYTES, {"name": "crc32c"}],
                "index_location": self.index_location,
            }
            codecs = [{"name": "sharding_indexed", "configuration": sharding}]
        grid = {"name": "regular", "configuration": {"chunk_shape": self.shards or self.chunks}}
        metadata = {"shape": self.shape, "data_type": self.dtype, "fill_value": 0}
        spec = {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": str(self.folder / "array")},
            "metadata": metadata | {"chunk_grid": grid, "codecs": codecs},
            "context": {"file_io_sync": False},
        }
        return tensorstore.open(spec, create=True).result()

    def needed_bytes(self, selections) -> int:
        """The stored size of the chunks that slices touch, by the index of each shard."""
        touched = np.zeros(self.grid, bool)
        for selection in selections:
            sides = zip(selection, self.shape, self.chunks)
            touched[np.ix_(*(np.unique(np.arange(n)[s] // c) for s, n, c in sides))] = True
        cells = [shard // chunk for shard, chunk in zip(self.shards, self.chunks)]
        total, root, length = 0, self.folder / "array" / "c", 16 * math.prod(cells)
        for file in filter(Path.is_file, root.rglob("*")):
            offset = 0 if self.index_location == "start" else file.stat().st_size - length - 4
            sizes = np.fromfile(file, "<i8", length // 8, offset=offset)[1::2].reshape(cells)
            corner = zip(map(int, file.relative_to(root).parts), cells)
            here = touched[tuple(slice(at * n, (at + 1) * n) for at, n in corner)]
            total += int(sizes[here.nonzero()].clip(0).sum())
        return total


def whole_chunks(data: Data, count: int, within=None, seed: int = 1) -> tuple:
    """`count` distinct inner chunks, drawn from the region [0, within)."""
    grid = [extent // chunk for extent, chunk in zip(within or data.shape, data.chunks)]
    picks = np.random.default_rng(seed).choice(np.prod(grid), count, replace=False)
    return tuple(map(data.chunk, zip(*np.unravel_index(picks, grid))))


def boxes(data: Data, count: int, size: tuple[int, ...], seed: int = 1) -> tuple:
    """`count` boxes placed with no regard to the chunks."""
    room = np.subtract(data.shape, size).clip(1)
    corners = np.random.default_rng(seed).integers(0, room, (count, len(size))).tolist()
    return tuple(tuple(slice(at, at + n) for at, n in zip(corner, size)) for corner in corners)


def points(data: Data, count: int, seed: int = 1) -> tuple:
    """One selection of `count` scattered cells."""
    random = np.random.default_rng(seed)
    return (tuple(random.integers(0, side, count) for side in data.shape),)
