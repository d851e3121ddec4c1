"""Format 1, which the released commit 6ddee3f stored, always opens, takes writes and resumes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import shardwise
from tests.released.contents import ARRAYS, CONVERSIONS, GROUP_ATTRIBUTES, LAYOUT, MEMBERS

DATA = Path(__file__).with_name("data")
MARKER = ".shardwise-unfinished.json"
VALUES = {f"arrays/{name}": values for name, (values, _) in ARRAYS.items()} | {
    f"group-v{version}/{path}": values for version in (2, 3) for path, values in MEMBERS.items()
}


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(DATA, tmp_path / "data").resolve()


def files(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}


@pytest.mark.parametrize("path", VALUES)
def test_arrays_open_whole_on_disk_and_in_a_bucket(data, server, path):
    server.load(data / path, "data")
    for url, options in (data / path, None), server.s3():
        array = shardwise.open_array(url, storage_options=options)
        assert_array_equal(array[...], VALUES[path], strict=True)


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_keep_their_layout(data, name):
    array, layout = shardwise.open_array(data / "arrays" / name), LAYOUT | ARRAYS[name][1]
    assert (array.chunks, array.shards) == (layout["chunks"], layout["shards"])


@pytest.mark.parametrize("path", VALUES)
def test_arrays_take_writes_and_appends(data, path):
    array, values = shardwise.open_array(data / path, "r+"), VALUES[path]
    expected = np.concatenate([values, values[:4]])
    array[2:5, 2:4] = expected[2:5, 2:4] = values[:3, :2]
    assert array.append(values[:4]) == expected.shape
    assert_array_equal(shardwise.open_array(data / path)[...], expected, strict=True)
    assert_array_equal(zarr.open_array(data / path, mode="r")[...], expected)


@pytest.mark.parametrize("version", [2, 3])
def test_groups_open_from_their_consolidated_metadata(data, server, version):
    server.load(data / f"group-v{version}", "data")
    group = shardwise.open_group(server.http()[0])  # a web host cannot be listed
    assert (group.zarr_format, group.keys()) == (version, ["below", "counts"])
    assert group.attrs == GROUP_ATTRIBUTES
    for path, values in MEMBERS.items():
        assert group[path].attrs["units"] == "m"
        assert_array_equal(group[path][...], values, strict=True)


@pytest.mark.parametrize("version", [2, 3])
def test_changes_reach_the_consolidated_metadata(data, version):
    folder, values = data / f"group-v{version}", MEMBERS["below/sparse"]
    array = shardwise.open_group(folder, "r+")["below/sparse"]
    array.append(values)
    array.attrs["units"] = "km"
    seen = zarr.open_group(folder, mode="r", use_consolidated=True)["below/sparse"]
    assert seen.attrs["units"] == "km"
    assert_array_equal(seen[...], np.concatenate([values, values]))


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_interrupted_conversions_resume(data, name, verify):
    source, copy = data / name / "source", data / name / "copy"
    arrays, arguments = CONVERSIONS[name]
    # The marker names the source by the absolute path that it had then.
    marker = json.loads((copy / MARKER).read_text()) | {"source": str(source)}
    (copy / MARKER).write_text(json.dumps(marker))
    finished = {path: file for path, file in files(copy).items() if path.name != MARKER}
    assert len(finished) == 2  # of four shards

    (made,) = shardwise.convert(source, copy, resume=True, verify=verify, **arguments)
    assert made.repacked == (name == "repack")
    assert not (copy / MARKER).exists()
    assert finished.items() <= files(copy).items()
    for path, values in arrays.items():
        for reader in shardwise, zarr:
            array = reader.open_group(copy, mode="r")[path]
            assert array.shards == (4, 4)
            assert_array_equal(array[...], values, strict=True)
