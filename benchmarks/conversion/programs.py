"""The peers, the data and the check, each a process of its own: `programs.py NAME ARGUMENTS`."""

import itertools
import json
import os
import sys
from pathlib import Path

SIDE, PLANES, SHARD = 4096, 32, [1, 1, 4, 4096, 4096]
MAP = 720, 1440  # a quarter of a degree
LEVELS, HALVED = 3, [1, 1, 2, 2, 2]


def make(folder, times, tile):
    """An OME-Zarr 0.4 image as bioformats2raw stores it. Later planes link to the first 32."""
    import numcodecs
    import numpy as np

    root, planes, tile = Path(folder), PLANES * int(times), int(tile)
    blosc, dice = numcodecs.Blosc("lz4", 5, 1), np.random.default_rng(0)
    wave = np.sin(np.arange(tile) / 40)
    for z, y, x in itertools.product(range(planes), range(SIDE // tile), range(SIDE // tile)):
        chunk = root / f"0/0/0/{z}/{y}/{x}"
        chunk.parent.mkdir(parents=True, exist_ok=True)
        if z >= PLANES:
            os.link(root / f"0/0/0/{z % PLANES}/{y}/{x}", chunk)
            continue
        light = 1000 + 700 * np.outer(np.roll(wave, z + y), np.roll(wave, x))
        chunk.write_bytes(blosc.encode((light + dice.normal(0, 25, light.shape)).astype("<u2")))
    kinds = ["time", "channel", "space", "space", "space"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1.0] * 5}]}
    axes = [{"name": name, "type": kind} for name, kind in zip("tczyx", kinds)]
    for name, content in {
        ".zgroup": {"zarr_format": 2},
        ".zattrs": {"multiscales": [{"version": "0.4", "axes": axes, "datasets": [level]}]},
        "0/.zarray": {
            "zarr_format": 2,
            "shape": [1, 1, planes, SIDE, SIDE],
            "chunks": [1, 1, 1, tile, tile],
            "dtype": "<u2",
            "compressor": blosc.get_config(),
            "filters": None,
            "fill_value": 0,
            "order": "C",
            "dimension_separator": "/",
        },
    }.items():
        (root / name).write_text(json.dumps(content))


def make_days(folder, start, stop):
    """Adds daily maps to a Zarr v2 array, a chunk for each. Later ones link to the first 32."""
    import numcodecs
    import numpy as np

    root, blosc = Path(folder), numcodecs.Blosc("lz4", 5, 1)
    root.mkdir(exist_ok=True)
    for day in range(int(start), int(stop)):
        if day >= PLANES and start == "0":  # a new link would change an old day's version
            os.link(root / f"{day % PLANES}.0.0", root / f"{day}.0.0")
            continue
        noise = np.random.default_rng(day).normal(0, 1, MAP).round(1)
        heat = 290 - 40 * np.linspace(-1, 1, MAP[0])[:, None] ** 2 + noise
        (root / f"{day}.0.0").write_bytes(blosc.encode(heat.astype("<f4")))
    layout = {"shape": [int(stop), *MAP], "chunks": [1, *MAP], "dtype": "<f4", "order": "C"}
    codecs = {"compressor": blosc.get_config(), "filters": None, "fill_value": "NaN"}
    (root / ".zarray").write_text(json.dumps({"zarr_format": 2} | layout | codecs))
    (root / ".zattrs").write_text(json.dumps({"_ARRAY_DIMENSIONS": ["time", "lat", "lon"]}))


def _open(driver, folder, **spec):
    import tensorstore

    spec |= {"driver": driver, "kvstore": f"file://{folder}/", "context": {"file_io_sync": False}}
    return tensorstore.open(spec).result()


def tensorstore(source, target, like, how):
    """Into the very layout of `like`: in one call, or a few shards at a time."""
    old = _open("zarr", f"{source}/0")
    new = _open("zarr3", f"{target}/0", create=True, metadata=json.loads(Path(like).read_text()))
    _copy(old, new, how)


def pyramid(source, target, like, how):
    """Each level from the stored one before it, as shardwise does."""
    import tensorstore

    old, metadata = _open("zarr", f"{source}/0"), json.loads(Path(like).read_text())
    for level in range(LEVELS):
        metadata["shape"] = old.shape
        metadata["chunk_grid"]["configuration"]["chunk_shape"] = [*map(min, SHARD, old.shape)]
        _copy(old, new := _open("zarr3", f"{target}/{level}", create=True, metadata=metadata), how)
        old = tensorstore.downsample(new, HALVED, "mean")


def _copy(old, new, how):
    if how == "whole":
        new.write(old).result()
        return
    writes = []
    for z in range(0, old.shape[2], SHARD[2]):
        planes = (0, 0, slice(z, z + SHARD[2]))
        writes.append(new[planes].write(old[planes]))
        if len(writes) > 2:
            writes.pop(0).result()
    for write in writes:
        write.result()


def ngff_zarr(source, target):
    import ngff_zarr

    image = ngff_zarr.from_ngff_zarr(source)
    per_shard = tuple(n // c for n, c in zip(SHARD, image.images[0].data.chunksize))
    ngff_zarr.to_ngff_zarr(target, image, version="0.5", chunks_per_shard=per_shard)


def ngff_levels(source, target):
    """With the quicker of its two ways to take the mean."""
    import ngff_zarr

    (image,) = ngff_zarr.from_ngff_zarr(source).images
    factors, chunks = [dict.fromkeys("zyx", 2**n) for n in range(1, LEVELS)], image.data.chunksize
    levels = ngff_zarr.to_multiscales(
        image, factors, ngff_zarr.Methods.DASK_BIN_SHRINK, chunks, cache=False
    )
    settings = {"cname": "lz4", "clevel": 5, "shuffle": "shuffle", "typesize": 2, "blocksize": 0}
    ngff_zarr.to_ngff_zarr(
        target,
        levels,
        version="0.5",
        chunks_per_shard=tuple(n // c for n, c in zip(SHARD, chunks)),
        compressors=[{"name": "blosc", "configuration": settings}],
    )


def check(source, target):
    """A corner of the first, a middle and the last plane, as tensorstore reads them."""
    ome = Path(target, "zarr.json")
    image = json.loads(ome.read_text())["attributes"]["ome"] if ome.exists() else None
    path = image["multiscales"][0]["datasets"][0]["path"] if image else "0"
    old, new = _open("zarr", f"{source}/0"), _open("zarr3", f"{target}/{path}")
    for z in (0, old.shape[2] // 2 + 1, old.shape[2] - 1):
        corner = 0, 0, z, slice(SIDE - 1100, SIDE), slice(SIDE - 1100, SIDE)
        assert (old[corner].read().result() == new[corner].read().result()).all()


def check_days(source, target):
    old, new = _open("zarr", source), _open("zarr3", target)
    assert old.shape == new.shape
    for day in (0, old.shape[0] - 2, old.shape[0] - 1):
        assert (old[day].read().result() == new[day].read().result()).all()


def check_levels(image):
    """The last plane of each added level, against tensorstore's mean of the level before."""
    import tensorstore

    for level in range(1, LEVELS):
        new = _open("zarr", f"{image}/{level}")
        old = tensorstore.downsample(_open("zarr", f"{image}/{level - 1}"), HALVED, "mean")
        plane = 0, 0, new.shape[2] - 1
        assert (old[plane].read().result() == new[plane].read().result()).all()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
