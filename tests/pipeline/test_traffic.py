"""The requests of calls through the pipeline, its options, and what is left to zarr."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import zarr
from numpy.testing import assert_array_equal

import shardwise.zarr
from tests.pipeline.helpers import Mine, create, lenient, read_by_stock, through_obstore
from tests.writing.helpers import counting, traffic

VALUES = counting((8, 8))


@pytest.fixture
def store(server):
    create(store := through_obstore(server.s3()))[...] = VALUES
    return store


def test_whole_shards_are_written_once_and_never_read(server, store):
    chunks = [request for request in traffic(server) if " c/" in request]
    assert chunks == [f"PUT c/{y}/{x}" for y in (0, 1) for x in (0, 1)]


@pytest.mark.usefixtures("steady")
def test_reads_that_arrive_together_share_their_requests(server, store):
    async def program():
        array = await zarr.api.asynchronous.open_array(store=store, mode="r")
        server.take_log()
        cells = [(y, x) for y in range(4) for x in range(4)]
        return await asyncio.gather(*map(array.getitem, cells))

    assert asyncio.run(program()) == VALUES[:4, :4].ravel().tolist()
    assert traffic(server) == ["GET c/0/0"]


def test_one_of_them_that_fails_or_is_cancelled_does_so_alone(server, store):
    async def program():
        array = await zarr.api.asynchronous.open_array(store=store, mode="r")
        reads = [asyncio.create_task(array.getitem(cell)) for cell in [(0, 0), (7, 7), (0, 7)]]
        await asyncio.sleep(0.02)
        reads[2].cancel()
        return await asyncio.gather(*reads, return_exceptions=True)

    server.put("data/c/1/1", b"damaged")
    server.latency = 0.05
    good, bad, cancelled = asyncio.run(program())
    assert (good, type(bad)) == (1, shardwise.CorruptDataError)
    assert isinstance(cancelled, asyncio.CancelledError)


@pytest.mark.usefixtures("steady")
def test_max_age_and_cache_dir_from_zarrs_config(server, store, tmp_path):
    with lenient(max_age="inf", cache_dir=tmp_path):
        array = zarr.open_array(store)
    assert array[0, 0] == 1
    server.take_log()
    assert array[0, 1] == 2
    assert not server.log and [*tmp_path.iterdir()]
    array[0, 1] = -1
    assert array[0, 1] == -1


def test_cache_dir_is_ignored_for_a_store_that_goes_through_the_adapter(tmp_path):
    with lenient(strict=True, cache_dir=tmp_path):
        array = create({})
    array[...] = VALUES
    assert_array_equal(array[1:], VALUES[1:])
    assert not [*tmp_path.iterdir()]


def test_a_bad_option_is_named(store):
    with lenient(max_age="soon"), pytest.raises(ValueError, match=r"codec_pipeline.*max_age"):
        zarr.open_array(store)


def test_strict_raises_where_it_would_fall_back(tmp_path):
    array = create(tmp_path, serializer=Mine())
    for attempt in lambda: array[0], lambda: array.__setitem__(0, 1):
        with pytest.raises(shardwise.ShardwiseError, match=r"strict.*Mine"):
            attempt()


@pytest.mark.parametrize("value", [-1, 0])
def test_a_partial_write_that_is_left_to_zarr_loses_no_rivals_write(server, value):
    with lenient():
        array = create(through_obstore(server.s3()), serializer=Mine())
        array[0, 0] = 5
        rival = shardwise.open_array(server.gcs()[0], "r+", storage_options=server.gcs()[1])
        rival[0, 1] = 9
        with_the_rivals_write = server.get("data/c/0/0")
        rival[0, 1] = 0
        server.inject(lambda it: server.put(it.key, with_the_rivals_write) and None, method="PUT")
        array[0, 0] = value
        assert array[0, :2].tolist() == [value, 9]


def test_falling_back_is_counted(tmp_path):
    with lenient():
        array, before = create(tmp_path, serializer=Mine()), shardwise.zarr.stats()
        array[...] = 0
        assert not array[...].any()
        with ThreadPoolExecutor(8) as pool:
            [*pool.map(array.__setitem__, range(8), VALUES)]
    after = shardwise.zarr.stats()
    assert (after.native - before.native, after.fallback - before.fallback) == (0, 10)
    assert_array_equal(read_by_stock(tmp_path), VALUES)


def test_a_bucket_without_conditions_takes_partial_writes_from_a_single_writer_only(server):
    server.conditions = "ignored"
    array = create(through_obstore(server.s3()))
    array[...] = VALUES
    with pytest.raises(shardwise.ShardwiseError, match=r"ignores the condition.*single_writer"):
        array[0, 0] = -1
    with zarr.config.set({"codec_pipeline.single_writer": True}):
        zarr.open_array(array.store)[0, 0] = -1
    assert array[0, :2].tolist() == [-1, 2]


@pytest.mark.parametrize("shape", [(8, 8), (7, 7)])
def test_threads_lose_nothing_in_a_store_without_compare_and_swap(shape):
    store, values = {}, counting(shape)  # around which each opening makes a new store
    create(store, shape=shape)

    def write(y):
        for x in range(shape[1]):
            zarr.open_array(store)[y, x] = values[y, x]

    with ThreadPoolExecutor(8) as pool:
        [*pool.map(write, range(shape[0]))]
    assert_array_equal(read_by_stock(store), values)
