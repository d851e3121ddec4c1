"""What the caller and other writers hand us is taken as it was meant, or refused."""

import json
import warnings
import zlib

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import shardwise
from tests.support.objects import error

VALUES = [
    *(70000, -1, 2**70, 1.5, np.nan, np.inf, 1j, "x", b"x", None, np.ma.masked, [np.int64(70000)]),
    *(np.int64(70000), np.uint64(2**63), np.float64("nan"), np.float32("inf"), np.float64(1e30)),
    *(np.datetime64("2020"), np.timedelta64(3, "s"), np.array(70000), np.array(["a"])),
]


@pytest.mark.parametrize("dtype", ["u1", "i2", "i8", "f4", "c8", "?", "M8[s]", "U2", "S2"])
def test_what_numpy_refuses_is_refused_and_all_else_is_stored_alike(tmp_path, dtype):
    array, refused = shardwise.create_array(tmp_path, shape=1, dtype=dtype), 0
    for value in VALUES:
        model, index = array[...], slice(None) if np.ndim(value) else 0
        with warnings.catch_warnings(action="ignore"):
            try:
                model[index] = value
            except Exception:
                refused += 1
                with pytest.raises(ValueError, match="cannot be stored"):
                    array[index] = value
            else:
                if value is not None:
                    array[index] = value
                    assert_array_equal(array[...], model, repr(value))
    assert refused or dtype in "?U2S2"


@pytest.mark.parametrize("method", ["iter_many", "read_many"])
@pytest.mark.parametrize("rank", [1, 2])
def test_an_index_array_counts_as_it_was_when_it_was_taken(tmp_path, method, rank):
    values = np.arange(64**rank).reshape([64] * rank)
    array = shardwise.create_array(tmp_path, data=values, chunks=8)

    def sampler():
        dice, order = np.random.default_rng(0), np.arange(64)
        for _ in range(40):
            dice.shuffle(order)
            yield (order[:8], order[8:16])[:rank]

    expected = [values[index] for index in sampler()]
    assert_array_equal([*getattr(array, method)(sampler())], expected)


def test_no_flipped_bit_of_a_default_array_reads_as_another_value(tmp_path):
    values = np.random.default_rng(0).integers(0, 200, (4, 1 << 15), "u1")
    shardwise.create_array(tmp_path, data=values, chunks=(1, 1 << 15))
    sound, noticed = (file := tmp_path / "c/0/0").read_bytes(), 0
    for bit in np.random.default_rng(1).integers(0, 8 * len(sound), 50).tolist():
        damaged = bytearray(sound)
        damaged[bit // 8] ^= 1 << bit % 8
        file.write_bytes(damaged)
        try:
            assert_array_equal(shardwise.open_array(tmp_path)[...], values)
        except shardwise.CorruptDataError:
            noticed += 1
    assert noticed >= 49


def write_v2(folder, **fields):
    folder.mkdir(exist_ok=True)
    plain = {"zarr_format": 2, "shape": [4, 4], "chunks": [4, 4], "dtype": "<f4", "order": "C"}
    plain |= {"filters": None, "compressor": None, "fill_value": 0}
    (folder / ".zarray").write_text(json.dumps(plain | fields))


@pytest.mark.parametrize(("size", "level"), [(0, 4), ("0", "4"), ("4", "-1")])
def test_settings_as_netcdf_writes_them(tmp_path, size, level):
    values = np.arange(16, dtype="<f4").reshape(4, 4)
    shuffle, compressor = {"id": "shuffle", "elementsize": size}, {"id": "zlib", "level": level}
    write_v2(tmp_path, filters=[shuffle], compressor=compressor)
    (tmp_path / "0.0").write_bytes(zlib.compress(values.view("u1").reshape(-1, 4).T.tobytes()))
    assert_array_equal(shardwise.open_array(tmp_path)[...], values)


@pytest.mark.parametrize("dtype", ["<M8[s]", "<m8[s]"])
def test_times_without_a_fill_value_are_not_invented(tmp_path, dtype):
    write_v2(tmp_path, dtype=dtype, fill_value=None)
    assert_array_equal(shardwise.open_array(tmp_path)[...], zarr.open_array(tmp_path)[...])


@pytest.mark.parametrize("kind", ["disk", "s3", "http"])
@pytest.mark.parametrize("separator", "/.")
def test_chunks_are_found_under_a_separator_that_is_not_declared(tmp_path, server, kind, separator):
    keys = {"name": "v2", "separator": separator}
    layout = {"chunks": (2, 2), "chunk_key_encoding": keys, "compressors": None, "zarr_format": 2}
    theirs = zarr.create_array(tmp_path, shape=(4, 4), dtype="f4", **layout)
    theirs[2:] = 1
    write_v2(tmp_path, chunks=[2, 2])
    server.load(tmp_path, "data")
    url, options = (tmp_path, None) if kind == "disk" else getattr(server, kind)()

    def opened(mode="r"):
        return shardwise.open_array(url, mode, storage_options=options)

    array = opened()
    assert (array[0, 0], array[3, 3], opened()[...].sum()) == (0, 1, 8)
    if kind != "http":
        assert opened().stored_chunks() == [(1, 0), (1, 1)]
        opened("r+")[1:3, 0] = 2
        assert opened()[:, :2].tolist() == [[0, 0], [2, 0], [2, 1], [1, 1]]
    if kind == "disk":
        assert theirs[:, 0].tolist() == [0, 2, 2, 1]


def test_walking_the_groups_does_not_open_an_array_that_we_cannot_read(tmp_path):
    zarr.open_group(tmp_path, mode="w", zarr_format=2).create_group("g")
    write_v2(tmp_path / "objects", dtype="|O", filters=[{"id": "json2"}])
    assert [name for name, _ in shardwise.open_group(tmp_path).groups()] == ["g"]


def test_a_bucket_that_has_gone_from_behind_a_web_host_is_not_fill(server):
    url, options = server.s3()
    shardwise.create_array(url, data=[1], storage_options=options)
    server.inject(error(404, "NoSuchBucket"), key="data/c/*")
    with pytest.raises(shardwise.StoreError, match="does not exist"):
        shardwise.open_array(server.http()[0])[0]
