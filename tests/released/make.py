"""How data/ was made. Never make it anew: a later release adds a folder of its own.

PYTHONPATH=CHECKOUT_OF_6ddee3f/src python -m tests.released.make FOLDER
"""

import itertools
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numcodecs
import numpy as np
import zarr

import shardwise
from tests.released.contents import ARRAYS, CONVERSIONS, GROUP_ATTRIBUTES, IMAGE, LAYOUT, MEMBERS


def make_nodes(folder):
    for name, (values, arguments) in ARRAYS.items():
        shardwise.create_array(folder / "arrays" / name, data=values, **LAYOUT | arguments)
    group = shardwise.create_group(folder / "group-v3", attributes=GROUP_ATTRIBUTES)
    for path, values in MEMBERS.items():
        fill = np.nan if values.dtype.kind == "f" else 0
        names = {"dimension_names": ["y", "x"], "attributes": {"units": "m"}}
        group.create_array(path, data=values, chunks=(3, 6), shards=6, fill_value=fill, **names)
    shardwise.consolidate_metadata(folder / "group-v3")
    shardwise.convert(folder / "group-v3", folder / "group-v2", write_v2=True)


def make_sources(folder):
    """As xarray writes a masked variable, and an OME-Zarr 0.4 image."""
    layout = {"data": IMAGE, "chunks": (4, 4), "compressors": numcodecs.GZip()}
    group = zarr.create_group(folder / "repack" / "source", zarr_format=2)
    group.create_array(
        "height", fill_value=9999, attributes={"_ARRAY_DIMENSIONS": ["y", "x"]}, **layout
    )
    zarr.consolidate_metadata(group.store)
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1.0, 1.0]}]}
    axes = [{"name": name, "type": "space"} for name in "yx"]
    image = {"multiscales": [{"version": "0.4", "axes": axes, "datasets": [level]}]}
    group = zarr.create_group(folder / "recompress" / "source", zarr_format=2, attributes=image)
    group.create_array("0", **layout)


def convert_until_killed(folder, arguments):
    """The process dies as its fourth file is about to appear: the marker and two shards have."""
    links = itertools.count(1)
    sys.addaudithook(lambda event, _: event == "os.link" and next(links) > 3 and os._exit(1))
    shardwise.convert(folder / "source", folder / "copy", **arguments)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make_nodes(Path(scratch))
        make_sources(Path(scratch))
        for name, (_, arguments) in CONVERSIONS.items():
            child = multiprocessing.get_context("spawn").Process(
                target=convert_until_killed, args=(Path(scratch, name), arguments)
            )
            child.start()
            child.join()
        shutil.copytree(scratch, sys.argv[1])
