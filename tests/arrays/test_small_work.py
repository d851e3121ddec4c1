"""Many tiny files, and reads of a few chunks: what is done together must act as if one by one."""

import numpy as np
import pytest
import zarr

import shardwise
from shardwise.errors import CorruptDataError
from tests.support.tuning import tune

VALUES = np.random.default_rng(0).integers(1, 255, (12, 10, 40), "u1")
TINY_SHARDS = {"chunks": (1, 1, 5), "shards": (1, 2, 10), "compressors": "crc32c"}


def test_tiny_shards_in_many_folders_are_made_and_replaced(tmp_path):
    array = shardwise.create_array(tmp_path, shape=VALUES.shape, dtype="u1", **TINY_SHARDS)
    array[5:7] = 9  # so that the next write meets files that exist, among new ones
    array[...] = VALUES
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], VALUES)
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == 1 + 12 * 5 * 4


@pytest.mark.parametrize(
    ("at", "words"), [(11, r"chunk \(7, 5, 2\)"), (-9, "index"), (-1, "index")]
)
def test_a_flipped_bit_among_tiny_shards_is_found_and_named(tmp_path, at, words):
    layout = TINY_SHARDS | {"compressors": zarr.codecs.Crc32cCodec()}
    zarr.create_array(tmp_path, data=VALUES, **layout)
    np.testing.assert_array_equal(shardwise.open_array(tmp_path)[...], VALUES)
    data = bytearray((file := tmp_path / "c/7/2/1").read_bytes())
    data[at] ^= 4
    file.write_bytes(data)
    with pytest.raises(CorruptDataError, match=f"c/7/2/1: damaged shard: .*{words}"):
        shardwise.open_array(tmp_path)[...]


def test_threads_share_the_chunks_of_a_crop(tmp_path):
    tune(cores=4)
    values = np.random.default_rng(0).integers(0, 99, (64, 64, 64), "u2")
    array = shardwise.create_array(tmp_path, data=values, chunks=32, shards=64)
    crop, shares = np.s_[9:50, 3:40, 20:60], []
    for got in array.read_many([crop, crop], progress=shares.append):
        np.testing.assert_array_equal(got, values[crop])
    data = bytearray((file := tmp_path / "c/0/0/0").read_bytes())
    data[0] ^= 1
    file.write_bytes(data)
    with pytest.raises(CorruptDataError, match=r"chunk \(0, 0, 0\)"):
        shardwise.open_array(tmp_path)[crop]
    assert shares[-2:] == [1, 1]
