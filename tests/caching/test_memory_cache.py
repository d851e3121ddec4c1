"""The cache that is on by default."""

import gc
import os
import pickle
import shutil
import time
import types

import numpy as np
import pytest
import xarray
import zarr

import shardwise
from shardwise.concurrency import runtime
from shardwise.engine import arena
from shardwise.store.local import store as local_store
from shardwise.store.memory import MemoryStore
from tests.caching.conftest import CHUNK, VALUES, Bucket, same
from tests.service.running import until
from tests.support.faces import as_aio


@pytest.mark.parametrize("compressors", ["zstd", "gzip", "blosc"])
@pytest.mark.parametrize("shards", [(16, 32, 32), None])
@pytest.mark.usefixtures("steady")
def test_the_next_plane_costs_only_a_look_at_each_version(server, shards, compressors):
    array = (bucket := Bucket(server, shards=shards, compressors=compressors)).open()
    same(array[3], VALUES[3])
    server.take_log()
    same(array[5, ::-3, 2:], VALUES[5, ::-3, 2:])
    assert bucket.methods() == ["HEAD"] * (1 if shards else 4)
    assert 0 < array.stats.bytes_from_memory <= array.stats.bytes


@pytest.mark.usefixtures("steady")
def test_handles_and_copies_share_it_but_other_credentials_do_not(bucket):
    bucket.open()[0]
    for other in bucket.open(), pickle.loads(pickle.dumps(bucket.open())):
        same(other[1], VALUES[1])
        assert bucket.methods() == ["HEAD"]
    url, options = bucket.place
    shardwise.open_array(url, storage_options=options | {"access_key_id": "other"})[1]
    assert bucket.chunks_sent() == 4


def test_it_is_never_stale(bucket):
    array = bucket.open()
    array[0]
    bucket.stranger()[1, 0, 0] = -1
    assert array[1, 0, 0] == -1
    del bucket.server.objects["data/c/0/0/0"]
    assert not array[1].any()


@pytest.mark.usefixtures("steady")
def test_whole_chunks_are_not_kept_and_zero_keeps_none(bucket):
    array, without = bucket.open(), bucket.open(cache_bytes=0)
    for _ in range(2):
        array[:8], without[40]
        assert bucket.chunks_sent() == 8


@pytest.mark.parametrize("scan", [np.s_[8:], np.s_[8:, ::2], np.s_[9::8]])
@pytest.mark.usefixtures("steady")
def test_a_scan_does_not_flush_it(bucket, scan):
    array = bucket.open(max_memory=20 * CHUNK)
    array[0]
    same(array[scan], VALUES[scan])
    bucket.chunks_sent()
    array[1]
    assert bucket.methods() == ["HEAD"]


@pytest.mark.usefixtures("steady")
def test_it_stays_within_the_budget_and_drops_the_oldest(bucket):
    array = bucket.open(max_memory=16 * CHUNK)
    for plane in 0, 24, 8, 56, 16:
        array[plane]
    budget = array._handle.stored.budget
    assert 8 * CHUNK < budget.chunks.used <= 12 * CHUNK
    bucket.chunks_sent()
    array[17]
    assert bucket.chunks_sent() == 0
    array[1]
    assert bucket.chunks_sent() == 4


@pytest.mark.usefixtures("steady")
def test_a_size_gives_a_handle_a_cache_of_its_own_for_all_chunks(bucket):
    array = bucket.open(cache_bytes="1MiB")
    array[:8]
    bucket.chunks_sent()
    same(array[:8], VALUES[:8])
    assert bucket.chunks_sent() == 0
    bucket.open(cache_bytes="1MiB")[:8]
    assert bucket.chunks_sent() == 4


def test_a_result_is_the_callers_own(bucket):
    array = bucket.open()
    array[0, :16, :16][...] = 0
    array[:7, :16, :16][...] = 0
    same(array[:7], VALUES[:7])


def test_a_store_that_takes_the_place_of_another_gets_none_of_its_chunks(tmp_path):
    class Mine(shardwise.Store):
        def __init__(self, inner):
            self.inner = inner

        async def read(self, key, start=0, stop=None, *, version=None):
            reply = await self.inner.read(key, start, stop)
            reply.info = reply.info._replace(version="1")
            return reply

        async def head(self, key):
            return (await self.inner.head(key))._replace(version="1")

        write = delete = list = None

    inner = MemoryStore(str(id(tmp_path)))
    for value in range(1, 6):
        shardwise.create_array(inner.url, data=np.full(8, value), overwrite=True)
        assert shardwise.open_array(Mine(inner))[0] == value
        gc.collect()


def test_on_disk_it_keeps_chunks_once_a_read_comes_back(tmp_path, monkeypatch):
    zarr.create_array(tmp_path, data=VALUES, chunks=(32, 32, 32))
    array = shardwise.open_array(tmp_path)
    for age, kept in (-60, False), (60, True):  # a file that is just being written may change yet
        clock = types.SimpleNamespace(time=lambda age=age: time.time() + age)
        monkeypatch.setattr(local_store, "time", clock)
        for plane in range(4):
            same(array[plane], VALUES[plane])
        assert bool(array.stats.bytes_from_memory) == kept
    zarr.open_array(tmp_path)[4] = 7
    assert (array[4] == 7).all()


def test_a_file_that_is_copied_over_with_its_size_and_time_is_read_again(tmp_path):
    for value in 1, 2:
        layout = {"chunks": VALUES.shape, "shards": None, "compressors": "crc32c"}
        shardwise.create_array(tmp_path / str(value), data=VALUES * value, **layout)
        os.utime(tmp_path / f"{value}/c/0/0/0", (1, 1))
    array = shardwise.open_array(tmp_path / "1")
    until(lambda: array[0].any() and array.stats.bytes_from_memory)
    shutil.copy2(tmp_path / "2/c/0/0/0", tmp_path / "1/c/0/0/0")
    same(array[0], 2 * VALUES[0])


def test_arrays_with_budgets_of_their_own_keep_one_allowance_between_them(bucket):
    arrays = [bucket.open(max_memory=16 * CHUNK) for _ in range(10)]
    for array in arrays:
        array[0]
    kept = [array._handle.stored.budget.chunks.used for array in arrays]
    assert kept[-1] >= 4 * CHUNK and sum(kept) <= 12 * CHUNK


@pytest.mark.usefixtures("steady")
def test_a_refresh_that_finds_no_change_keeps_a_cache_of_its_own(bucket):
    array = bucket.open(cache_bytes="1MiB")
    array[...]
    array.refresh()
    bucket.methods()
    array[...]
    assert bucket.chunks_sent() == 0


@pytest.mark.usefixtures("steady")
def test_the_options_pass_through_groups_xarray_and_dask(server, tmp_path):
    url, account = server.s3()
    root = shardwise.create_group(url, storage_options=account)
    root.create_array("v", data=VALUES, chunks=(8, 16, 16), dimension_names=[*"zyx"])
    options = {"max_age": 600, "cache_dir": tmp_path, "cache_dir_bytes": "1GB"}
    options |= {"storage_options": account}
    member = shardwise.open_group(url, **options)["v"]
    dataset = xarray.open_dataset(url, engine="shardwise", **options)
    lazy = pickle.loads(pickle.dumps(member.to_dask()))
    member[...]
    runtime.current().budget.indexes.shrink_to(0)
    server.take_log()
    same(dataset.v.values, VALUES)
    same(lazy.compute(), VALUES)
    assert server.take_log() == []


async def test_read_many_fills_one_array(bucket):
    array, boxes = bucket.open(), [np.s_[z, :4, 3:9] for z in (9, 2, 9)]
    out = np.zeros((3, 4, 6), "i8")
    assert array.read_many(iter(boxes), out=out) is out
    np.testing.assert_array_equal(out, [VALUES[box] for box in boxes])
    assert await as_aio(array).read_many([(0, 0, 0), (1, 1, 1)], out=out[:2, 0, 0]) is not None
    assert out[:2, 0, 0].tolist() == [VALUES[0, 0, 0], VALUES[1, 1, 1]]
    assert array.read_many([], out=out[:0]).shape == (0, 4, 6)
    with pytest.raises(ValueError, match="one shape"):
        array.read_many([0, np.s_[:2]], out=out)
    for wrong in out[:2], out.astype("i1"), out.tolist():
        with pytest.raises(ValueError, match=r"out must be .* \(3, 4, 6\)"):
            array.read_many(boxes, out=wrong)


@pytest.mark.parametrize(
    "options",
    [
        *({"max_age": age} for age in (-1, float("nan"), "1h", True)),
        *({"cache_dir": path} for path in ("", "s3://bucket/cache", 5, __file__)),
        *({"cache_dir_bytes": size} for size in (10, "much")),
        {"cache_bytes": "all"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        shardwise.open_array(tmp_path, **options)


@pytest.fixture
def small_stacks(monkeypatch):
    monkeypatch.setattr(arena, "STACK_BYTES", 3 * CHUNK)
    monkeypatch.setattr(arena, "FEWEST_STACKS", 2)


@pytest.mark.usefixtures("steady")
def test_chunks_that_lie_side_by_side_are_found_again(bucket, small_stacks):
    array, kept = bucket.open(), runtime.current().budget.chunks
    kept.shrink_to(0)
    same(array[0], VALUES[0])
    assert kept.used // CHUNK == 6  # two stacks, of which the next read fills the second
    same(array[40, :, :16], VALUES[40, :, :16])
    same(array[20], VALUES[20])
    bucket.chunks_sent()
    for plane in 23, 7, 17:
        same(array[plane], VALUES[plane])
    assert bucket.methods() == ["HEAD"] * 3


@pytest.mark.usefixtures("steady")
def test_the_chunks_of_a_dropped_stack_are_fetched_again(bucket, small_stacks):
    array = bucket.open(max_memory=14 * CHUNK)
    for plane in np.random.default_rng(0).integers(0, 64, 60):
        same(array[plane], VALUES[plane])
    assert array.stats.bytes_from_memory and bucket.chunks_sent() > 2 * VALUES.nbytes // CHUNK
