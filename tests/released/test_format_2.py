"""Format 2, which the released commit dc10fb6 stored, always opens, grows and resumes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import shardwise
from tests.released.contents import GROWN, IMAGE, INTERRUPTED, NUMBERS

MARKER = ".shardwise-unfinished.json"


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format-2"), tmp_path / "data").resolve()


def assert_is_the_pyramid(url):
    group = shardwise.open_group(url)
    assert [level["path"] for level in group.attrs["ome"]["multiscales"][0]["datasets"]] == [*"012"]
    expected = IMAGE
    for level in "012":
        assert_array_equal(group[level][...], expected, strict=True)
        blocks = expected.reshape(len(expected) // 2, 2, -1, 2)
        expected = blocks.mean((1, 3)).round().astype(IMAGE.dtype)


@pytest.mark.parametrize("in_bucket", [False, True])
@pytest.mark.parametrize("name", [*GROWN, "killed-appender"])
def test_arrays_with_white_space_in_their_metadata_open_and_grow(data, server, name, in_bucket):
    server.load(data / name, "data")
    url, options = server.s3() if in_bucket else (data / name, None)
    array = shardwise.open_array(url, "r+", storage_options=options)
    assert_array_equal(array[...], NUMBERS, strict=True)
    array.append(NUMBERS[:1])
    with array.appender() as frames:
        frames.append(NUMBERS[1:])
    array.attrs["units"] = "m"
    expected = np.concatenate([NUMBERS, NUMBERS])
    assert_array_equal(shardwise.open_array(url, storage_options=options)[...], expected)
    if not in_bucket:
        assert_array_equal(zarr.open_array(url, mode="r")[...], expected)


def test_the_frames_of_a_killed_appender_do_not_show(data):
    (array := shardwise.open_array(data / "killed-appender", "r+")).resize(
        (4 * len(NUMBERS), *NUMBERS.shape[1:])
    )
    assert not (array[len(NUMBERS) :] != array.fill_value).any()


def test_the_zip_opens_and_verifies(data):
    assert_array_equal(shardwise.open_array(data / "image.zip")[...], IMAGE, strict=True)
    shardwise.convert(data / "source", data / "image.zip", shard="4,4", resume=True)


def test_the_pyramid_opens_and_verifies(data):
    assert_is_the_pyramid(data / "pyramid")
    shardwise.convert(data / "source", data / "pyramid", shard="4,4", levels=3, resume=True)


@pytest.mark.parametrize("name", INTERRUPTED)
def test_interrupted_conversions_resume(data, name):
    (marker,) = data.glob(
        f"{name}.shardwise-unfinished/{MARKER}" if "zip" in name else f"{name}/.s*"
    )
    # The marker names the source by the absolute path that it had then.
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"source": f"{data}/source"}))
    finished = {path: path.stat().st_mtime_ns for path in marker.parent.glob("**/c/*/*")}
    assert len(finished) >= 2

    shardwise.convert(data / "source", data / name, resume=True, **INTERRUPTED[name][1])
    assert not marker.exists()
    if "zip" not in name:
        assert {path: path.stat().st_mtime_ns for path in finished} == finished
    if "pyramid" in name:
        assert_is_the_pyramid(data / name)
    else:
        assert_array_equal(shardwise.open_array(data / name)[...], IMAGE, strict=True)


@pytest.mark.parametrize("flag", ["resume", "overwrite"])
def test_an_overwrite_that_was_killed_as_it_erased_goes_on(data, flag):
    shardwise.convert(data / "source", copy := data / "half-erased", shard="4,4", **{flag: True})
    assert_array_equal(zarr.open_array(copy, mode="r")[...], IMAGE, strict=True)
    assert sum(path.is_file() for path in copy.rglob("*")) == 6  # four shards, two about them
