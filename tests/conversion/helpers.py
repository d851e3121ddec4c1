"""Sources that zarr-python writes, and two other readers for the results."""

import json
import subprocess
import sys
import warnings

import numcodecs
import numpy as np
import tensorstore
import zarr
from click.testing import CliRunner

from shardwise.cli import commands
from shardwise.conversion.survey import LEDGER


def counting(shape, dtype="uint16"):
    return (np.arange(np.prod(shape, dtype=int)) % 251 + 1).astype(dtype).reshape(shape)


def v2_array(path, values, chunks, **options):
    options = {"compressors": numcodecs.Blosc("lz4"), "fill_value": 0} | options
    array = zarr.create_array(
        path, shape=values.shape, dtype=values.dtype, chunks=chunks, zarr_format=2, **options
    )
    array[...] = values
    return values


def v2_group(path, attributes=None):
    zarr.create_group(path, zarr_format=2, attributes=attributes)


def multiscales(axes, levels):
    kinds = {"t": "time", "c": "channel"}
    datasets = [
        {
            "path": str(level),
            "coordinateTransformations": [{"type": "scale", "scale": [2.0**level] * len(axes)}],
        }
        for level in range(levels)
    ]
    axes = [{"name": name, "type": kinds.get(name, "space")} for name in axes]
    return {"multiscales": [{"version": "0.4", "axes": axes, "datasets": datasets}]}


def image(path, axes, shapes, chunks, **attributes):
    v2_group(path, multiscales(axes, len(shapes)) | attributes)
    return [v2_array(path / str(n), counting(shape), chunks) for n, shape in enumerate(shapes)]


def document(path, name="zarr.json"):
    return json.loads((path / name).read_text())


def inner_codecs(path):
    return document(path)["codecs"][0]["configuration"]["codecs"]


def files(folder):
    """But for ledgers, which hold the versions of the others."""
    found = (file for file in folder.rglob("*") if file.is_file() and file.name != LEDGER)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def by_zarr(path):
    with warnings.catch_warnings(action="ignore"):
        return np.asarray(zarr.open_array(path, mode="r")[...])


def by_tensorstore(path):
    driver = "zarr3" if (path / "zarr.json").exists() else "zarr"
    return (
        tensorstore.open({"driver": driver, "kvstore": f"file://{path}"}).result().read().result()
    )


def assert_holds(path, values):
    np.testing.assert_array_equal(by_zarr(path), values)
    np.testing.assert_array_equal(by_tensorstore(path), values)


def command(*words):
    return [sys.executable, "-m", "shardwise", *map(str, words)]


def run(*words):
    return subprocess.run(command(*words), capture_output=True, text=True)


def against(copy, source):
    result = CliRunner().invoke(commands, ["verify", str(copy), "--against", str(source)])
    assert result.exit_code == (0 if result.stdout.startswith("Equal") else 1), result.output
    assert isinstance(result.exception, SystemExit | None), result.exception
    return result.stdout.replace(str(copy), "COPY").splitlines()


def is_equal(copy, source):
    return against(copy, source)[0].startswith("Equal")
