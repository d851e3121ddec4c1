"""Writers in several processes: beside each other, beside a reader, and killed."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.writing import workers
from tests.writing.helpers import counting, create, files, reopen

pytestmark = pytest.mark.slow

EIGHT = range(8)


@pytest.fixture(scope="module")
def pool():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(8, context, workers.join, (context.Barrier(8),)) as pool:
        yield pool


@pytest.fixture(params=["disk", "minio", "azure", "gcs"])
def place(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path), None
    if request.param in ("minio", "azure"):
        return request.getfixturevalue(request.param)
    return request.getfixturevalue("server").gcs()


def race(pool, place, columns, shards, faults=0.0):
    shape = (8, columns)
    chunks = (4, 1) if shards else shape
    array = create(place, shape=shape, chunks=chunks, shards=shape if shards else None)
    retries = sum(pool.map(workers.write_row, [place] * 8, EIGHT, [faults] * 8))
    assert_array_equal(array[...], counting(shape))
    return retries


@pytest.mark.parametrize("shards", [True, False])
def test_eight_processes_lose_nothing(pool, place, shards):
    assert race(pool, place, 40 if place[1] is None else 5, shards) > 0, "they never raced"


def test_eight_processes_lose_nothing_to_throttling_and_lost_replies(pool, place):
    assert race(pool, place, 4, True, faults=0.2) > 0


def test_eight_processes_lose_nothing_to_faults_on_the_wire(pool, server, bucket):
    server.inject_randomly(1, 0.2, (503, "lost", "lost", "reset", "short"), key="data/c/*")
    race(pool, bucket, 4, True)
    assert {503, 412, None} <= {request.status for request in server.log}


def test_eight_processes_lose_nothing_at_one_write_a_second(pool, server):
    server.write_interval = 1
    race(pool, server.gcs(), 1, True)
    assert 429 in {request.status for request in server.log}


def test_eight_processes_lose_no_attribute(pool, place):
    create(place)
    [*pool.map(workers.set_attribute, [place] * 8, EIGHT)]
    assert reopen(place).attrs == {f"by {n}": n for n in EIGHT}


def test_of_eight_processes_one_creates_the_array(pool, place):
    won = [*pool.map(workers.try_to_create, [place] * 8, EIGHT)]
    assert won.count(True) == 1
    assert reopen(place)[0] == won.index(True) + 1


def test_64_tasks_each_write_a_chunk(pool, tmp_path):
    values = counting((20, 20, 20), "float64")
    array = create(tmp_path, shape=values.shape, dtype="float64", chunks=5, shards=10)
    boxes = [tuple(slice(5 * n, 5 * n + 5) for n in at) for at in np.ndindex(4, 4, 4)]
    [*pool.map(workers.write_chunk, [tmp_path] * 64, boxes, [values[box] for box in boxes])]
    assert_array_equal(array[...], values)


def generation_of(shard, rows, shape):
    """Fails unless the shard is exactly as some write left it."""
    number = int(shard[0, 0]) >> 8
    expected = workers.generation(number, shape)
    expected[:, -1] = workers.generation(number - number % 2, shape)[:, -1]
    assert_array_equal(shard, expected[rows])
    return number


def test_a_reader_sees_whole_shards_and_never_goes_back(pool, place):
    shape, last = (64, 64), 300 if place[1] is None else 40
    array = create(place, data=workers.generation(0, shape), shape=shape, chunks=8, shards=shape)
    writing, seen = pool.submit(workers.write_generations, place, range(1, last + 1)), []
    while not writing.done():
        rows = [slice(None), slice(0, 64, 56)][len(seen) % 2]
        seen.append(generation_of(array[rows], rows, shape))
    writing.result()
    assert seen == sorted(seen)
    assert len(set(seen)) > 2, "they never overlapped"
    assert generation_of(array[...], ..., shape) == last


def test_an_array_opened_earlier_sees_later_writes(writable):
    writer, reader = create(writable), reopen(writable, "r")
    for index, value in [((0, 0), 1), ((3, 3), 2), ((0, 0), 3), (..., 0), ((3, 3), 4)]:
        reader[...], reader[3, 3]
        writer[index] = value
        assert np.all(reader[index] == value)


@pytest.mark.parametrize(("side", "kills"), [(64, 12), (1536, 3)], ids=["small", "streamed"])
def test_a_killed_writer_leaves_each_shard_old_or_new(pool, tmp_path, side, kills):
    shape, shards = (2 * side, side), (side, side)
    array = create(tmp_path, shape=shape, chunks=side // 8, shards=shards, compressors=None)
    for seed in range(kills):
        array[...] = workers.generation(0, shape)
        done = pool.submit(workers.kill_a_writer, tmp_path, seed).result()
        for rows in slice(side), slice(side, None):
            assert generation_of(array[rows], rows, shape) in (done, done + 1)
    left = files(tmp_path).keys() - {"zarr.json", "c/0/0", "c/1/0"}
    assert all(name.endswith(".shardwise-partial") for name in left)


def test_what_a_killed_writer_leaves_behind_is_not_in_the_way(tmp_path):
    array = create(tmp_path, data=counting((8, 8)))
    (tmp_path / "c/0/.0123456789abcdef.shardwise-partial").write_bytes(b"half a shard")
    array[0, 0] = 1
    assert len(array.stored_chunks()) == 16
    create(tmp_path, overwrite=True)
    assert [*files(tmp_path)] == ["zarr.json"]


def test_a_forked_child_does_not_write_into_its_parents_batch(pool, tmp_path):
    array = create(tmp_path)
    seen = pool.submit(workers.write_in_a_forked_child_during_a_batch, tmp_path).result()
    assert seen == [0, 2, 3]
    assert array[0, :3].tolist() == [1, 2, 3]
