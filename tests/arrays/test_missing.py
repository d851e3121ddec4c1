import json
import math
import pickle

import numpy as np
import pytest
import xarray
import zarr

import shardwise
from tests.writing.helpers import counting, create, reopen

VALUES = counting((8, 8)) + 1


@pytest.fixture(params=["disk", "bucket"])
def place(request, tmp_path):
    return (
        (str(tmp_path), None) if request.param == "disk" else request.getfixturevalue("server").s3()
    )


@pytest.mark.parametrize("options", [{}, {"max_age": math.inf}, {"cache_bytes": "1MiB"}])
@pytest.mark.parametrize("shards", [None, (4, 4)])
def test_only_a_read_that_needs_an_absent_chunk_raises(place, shards, options):
    values = VALUES.copy()
    values[2:4, 0:2] = values[4:, 4:] = 0
    create(place, shape=(8, 8), chunks=(2, 2), shards=shards, data=values, single_writer=True)
    array = reopen(place, "r", missing="raise", **options)
    for handle in array, array, pickle.loads(pickle.dumps(array)):
        np.testing.assert_array_equal(handle[:2], values[:2])
        np.testing.assert_array_equal(handle[:, 2:4], values[:, 2:4])
        for index, chunk in (np.s_[:4], "1, 0"), (np.s_[7, [1, 5]], "3, 2"):
            with pytest.raises(shardwise.NotFoundError, match=rf"chunk \({chunk}\) is not stored"):
                handle[index]
    np.testing.assert_array_equal(reopen(place, "r", **options)[...], values)


@pytest.mark.parametrize("shards", [None, (4, 4), (8, 8)])
def test_a_chunk_that_came_since_the_last_read_is_found(server, shards):
    create(server.s3(), shape=(8, 8), chunks=(2, 2), shards=shards)[:2] = VALUES[:2]
    array = reopen(server.s3(), "r", missing="raise")
    with pytest.raises(shardwise.NotFoundError):
        array[5, 5]
    reopen(server.gcs())[...] = VALUES  # by another way, as from another process
    assert array[5, 5] == VALUES[5, 5]


def test_xarray_takes_it_too(tmp_path):
    xarray.Dataset({"v": (("y", "x"), VALUES)}).to_zarr(tmp_path, consolidated=False)
    (tmp_path / "v/c/0/0").unlink()
    with pytest.raises(shardwise.NotFoundError, match="is not stored"):
        xarray.open_dataset(tmp_path, engine="shardwise", missing="raise").load()


def test_a_loop_raises_at_the_step_that_lacks_its_chunk_and_not_before(server):
    values = counting((64, 4)) + 1
    values[40:44] = 0
    create(server.s3(), shape=values.shape, chunks=(4, 4), shards=(16, 4), data=values)
    array, rows = reopen(server.s3(), "r", missing="raise", max_age=math.inf), []
    with pytest.raises(shardwise.NotFoundError, match=r"chunk \(10, 0\)"):
        for row in range(64):
            rows.append(array[row])
    np.testing.assert_array_equal(rows, values[:40])


def test_it_can_read_the_zeros_that_it_wrote(place):
    array = create(place, shape=(8, 8), chunks=(2, 2), missing="raise")
    array[0, 0] = array[4:] = 0
    assert not array[:2, :2].any() and not array[4:].any()


def test_chunks_in_folders_that_the_metadata_does_not_name_are_found(tmp_path):
    keys = {"name": "v2", "separator": "/"}
    zarr.create_array(tmp_path, data=VALUES, chunks=(4, 4), zarr_format=2, chunk_key_encoding=keys)
    document = json.loads((file := tmp_path / ".zarray").read_text())
    file.write_text(json.dumps(document | {"dimension_separator": None}))
    (tmp_path / "1/1").unlink()
    np.testing.assert_array_equal(shardwise.open(tmp_path, missing="raise")[:4], VALUES[:4])
    for index in np.s_[4:], np.s_[4:, 4:]:
        with pytest.raises(shardwise.NotFoundError, match=r"chunk \(1, 1\)"):
            shardwise.open(tmp_path, missing="raise")[index]


def test_another_word_is_refused(tmp_path):
    with pytest.raises(ValueError, match='"fill" or "raise", not \'error\''):
        shardwise.open_array(tmp_path, missing="error")


def test_undoing_a_failed_append_keeps_the_zeros_that_were_stored(server):
    array = create(server.s3(), shape=(3, 4), data=0, missing="raise")
    server.inject(403, method="PUT", key="data/zarr.json")
    with pytest.raises(PermissionError):
        array.append(np.ones((1, 4)))
    np.testing.assert_array_equal(array[...], np.zeros((3, 4)))
