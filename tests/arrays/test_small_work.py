"""Many tiny files, and reads of a few chunks: what is done together must act as if one by one."""

import asyncio
import threading
from unittest import mock

import numpy as np
import pytest
import zarr

import shardwise
from shardwise.errors import CorruptDataError
from shardwise.format.compressors import Zstd
from tests.support.memory import peak_so_far, traced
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


def test_threads_decode_each_chunk_of_a_crop_once(tmp_path, monkeypatch):
    tune(cores=4)
    values = np.random.default_rng(0).integers(0, 99, (64, 64, 64), "u2")
    array = shardwise.create_array(tmp_path, data=values, chunks=32, shards=64)
    crop, shares = np.s_[9:50, 3:40, 20:60], []
    threads, decode, other_came = [], Zstd.decode, threading.Event()

    def slowly(*arguments):
        threads.append(threading.get_ident())
        if len(threads) == 1:  # so the other threads must take all the rest
            assert other_came.wait(20)
        elif len(threads) == 8:
            other_came.set()
        return decode(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Zstd, "decode", slowly)
        found = shardwise.open_array(array.url).read_many([crop, crop], progress=shares.append)
    np.testing.assert_array_equal(found, [values[crop]] * 2)
    assert len(threads) == 8 and threads.count(threads[0]) == 1
    data = bytearray((file := tmp_path / "c/0/0/0").read_bytes())
    data[0] ^= 1
    file.write_bytes(data)
    with pytest.raises(CorruptDataError, match=r"chunk \(0, 0, 0\)"):
        shardwise.open_array(tmp_path)[crop]
    assert shares[-2:] == [1, 1]


@pytest.mark.parametrize("compressors", ["zstd", None])
@pytest.mark.parametrize("shards", [64, 256])
def test_very_small_chunks_are_written_within_the_budget(tmp_path, compressors, shards):
    values = np.random.default_rng(0).integers(1, 255, (1024, 512), "u1")
    layout = {"chunks": 2, "shards": shards, "compressors": compressors, "max_memory": "16MiB"}
    array = shardwise.create_array(tmp_path, shape=values.shape, dtype="u1", **layout)
    with traced():
        array[...] = values
        assert peak_so_far() < 16 << 20
    np.testing.assert_array_equal(array[...], values)


def test_an_appender_sends_small_shards_within_the_budget(server):
    url, options = server.s3()
    frames = np.random.default_rng(0).integers(1, 255, (16, 2048, 1024), "u1")
    layout = {"chunks": (4, 64, 64), "shards": (16, 128, 128), "compressors": None}
    array = shardwise.create_array(
        url, shape=(0, 2048, 1024), dtype="u1", storage_options=options, max_memory="8MiB", **layout
    )
    in_flight, peaks, put = [], [], type(array._handle.store).put

    async def counted(self, key, buffers, *rest):
        in_flight.append(size := sum(map(len, buffers)))
        peaks.append(sum(in_flight))
        try:
            await asyncio.sleep(0.05)
            return await put(self, key, buffers, *rest)
        finally:
            in_flight.remove(size)

    with mock.patch.object(type(array._handle.store), "put", counted), array.appender() as stream:
        stream.append(frames)
    assert 1 << 20 < 2 * max(peaks) <= 6 << 20  # the client joins each body, so holds it twice
    np.testing.assert_array_equal(array[...], frames)
