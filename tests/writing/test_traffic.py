"""The exact requests of a write."""

import asyncio
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwise
from shardwise.concurrency import runtime
from shardwise.errors import StoreError
from shardwise.format.chunk import ChunkCodec
from tests.support.faces import as_aio
from tests.support.server import Server
from tests.writing.helpers import chunks_of, counting, create, reopen, traffic
from tests.writing.stores import Wrapped

ALL_FOUR = ["PUT c/0/0", "PUT c/0/1", "PUT c/1/0", "PUT c/1/1"]
SWAP = ["GET c/0/0", "PUT c/0/0 if unchanged"]


@pytest.fixture
def full(server, bucket):
    array = create(bucket, data=counting((8, 8)))
    server.take_log()
    return array


@pytest.mark.usefixtures("steady")
def test_creating_writes_each_shard_once_and_the_metadata_last(server, bucket):
    create(bucket, data=counting((8, 8)))
    written = [request.key for request in server.log if request.method == "PUT"]
    assert written[0].endswith("unfinished.json") and written[-1] == "data/zarr.json"
    listings = ["GET", "GET"]  # for data in the way, before and after taking the claim
    puts = [line for line in traffic(server) if ".zgroup" not in line]
    assert puts == [*listings, *(f"{line} if absent" for line in ALL_FOUR)]


@pytest.mark.parametrize(
    "index",
    [..., np.s_[::-1, ::-1], np.s_[[7, 0, 3, 1, 2, 6, 5, 4]], np.ones((8, 8), bool)],
    ids=["all", "reversed", "list", "mask"],
)
def test_covered_shards_are_not_read_however_they_are_selected(server, full, index):
    full[index] = 7
    assert traffic(server) == ALL_FOUR


def test_shards_are_in_flight_together(server, bucket):
    array = create(bucket, shape=(16, 16))
    server.latency = 0.2
    array[...] = 1
    assert server.most_in_flight >= 4


@pytest.mark.parametrize("index", [np.s_[0, 0], np.s_[:2, :2], np.s_[:4, :4:2], np.s_[:3, :4]])
@pytest.mark.usefixtures("steady")
def test_part_of_a_shard_is_read_and_swapped(server, full, index):
    full[index] = 7
    assert traffic(server) == SWAP


@pytest.mark.usefixtures("steady")
def test_one_write_replaces_some_shards_and_swaps_others(server, full):
    full[1:, :4] = 7
    assert traffic(server) == [*SWAP, "PUT c/1/0"]


@pytest.mark.parametrize("shards", [(4, 4), None])
@pytest.mark.usefixtures("steady")
def test_part_of_an_absent_object_is_written_only_if_it_is_still_absent(server, bucket, shards):
    array = create(bucket, shards=shards)
    server.take_log()
    array[0, 0] = 1
    assert traffic(server) == ["GET c/0/0", "PUT c/0/0 if absent"]
    array[1, 1] = 1
    assert traffic(server) == SWAP


def test_an_empty_selection_sends_nothing(server, full):
    full[2:2] = 1
    full[[]] = 1
    full[np.zeros((8, 8), bool)] = 1
    assert traffic(server) == []


@pytest.mark.usefixtures("steady")
def test_overhanging_shards_are_written_on_condition(server, bucket):
    array = create(bucket, shape=(7, 7))
    server.take_log()
    array[...] = 1
    edges = [f"{line} if absent" for line in ALL_FOUR[1:]]
    assert traffic(server) == ["PUT c/0/0", *edges]
    array[4:, 4:] = 2
    assert [line for line in traffic(server) if "c/" in line] == [
        *("HEAD c/1/1", "PUT c/1/1 if absent", "PUT c/1/1 if unchanged")
    ]
    array[:4, :4] = 2
    assert traffic(server) == ["PUT c/0/0"]
    array[-1, -1] = 3
    assert traffic(server) == ["GET c/1/1", "PUT c/1/1 if unchanged"]


@pytest.mark.parametrize("shards", [(4, 4), None])
@pytest.mark.parametrize("value", [5, 0])
def test_an_outdated_shape_does_not_wipe_what_was_appended(writable, shards, value):
    stale = create(writable, shape=(5, 8), shards=shards)
    reopen(writable).append(np.full((3, 8), 9))
    stale[...] = value
    assert_array_equal(reopen(writable)[:, 0], [value] * 5 + [9] * 3)


@pytest.mark.usefixtures("steady")
def test_only_a_write_that_covers_a_shard_deletes_it(server, full):
    full[:4, :2] = 0
    full[:4, 2:4] = 0
    assert traffic(server) == sorted(SWAP * 2)
    assert server.get("data/c/0/0")[:-4] == b"\xff" * 64
    full[:4, :4] = 0
    assert traffic(server) == ["DELETE c/0/0"]
    full[0, 0] = 0
    assert traffic(server) == ["GET c/0/0"]


def test_an_emptied_chunk_without_a_shard_is_stored_as_fill(server, bucket):
    array = create(bucket, shards=None, compressors=None)
    array[0, 0] = 1
    array[0, 0] = 0
    assert server.get("data/c/0/0") == bytes(16)


@pytest.mark.usefixtures("steady")
def test_a_batch_writes_each_shard_once(server, full):
    with full.batch():
        for column in range(8):
            full[0, column] = -1
        for row in (4, 6):
            for column in (0, 2):
                full[row : row + 2, column : column + 2] = -2
        assert traffic(server) == []
    assert traffic(server) == sorted([*SWAP, "GET c/0/1", "PUT c/0/1 if unchanged", "PUT c/1/0"])


def test_only_the_chunks_that_a_write_cuts_are_decoded(writable, monkeypatch):
    array = create(writable, data=counting((8, 8)), shards=(8, 8))
    calls = {"decode": 0, "encode": 0}

    def counted(name, size):
        def method(codec, chunks, *rest):
            calls[name] += size(chunks) * (codec.shape == (2, 2))
            return real(codec, chunks, *rest)

        real = getattr(ChunkCodec, name)
        monkeypatch.setattr(ChunkCodec, name, method)

    counted("decode", lambda packed: len(packed.starts))
    counted("encode", len)
    array[:2, :5] = -counting((2, 5))
    assert calls == {"decode": 1, "encode": 3}


def test_untouched_chunks_keep_their_very_bytes(tmp_path):
    import zarr

    level = zarr.codecs.GzipCodec(level=9)  # its header holds a time, which ours does not
    zarr.create_array(
        tmp_path, data=counting((4, 4)), chunks=(2, 2), shards=(4, 4), compressors=level
    )
    before = chunks_of((tmp_path / "c/0/0").read_bytes(), 4)
    reopen(tmp_path)[0, 0] = -1
    after = chunks_of((tmp_path / "c/0/0").read_bytes(), 4)
    assert [before[cell] == after[cell] for cell in range(4)] == [False, True, True, True]


@pytest.mark.usefixtures("steady")
def test_a_write_that_came_between_is_kept(server, bucket, full):
    full[0, 1] = -1
    theirs = server.get("data/c/0/0")
    full[0, 1] = 2
    server.take_log()
    server.inject(lambda _: server.put("data/c/0/0", theirs) and None, method="PUT")
    full[0, 0] = -2
    assert traffic(server) == sorted(SWAP * 2)
    assert full[0, :3].tolist() == [-2, -1, 3]


def test_a_shard_deleted_in_between_stays_empty_but_for_the_write(server, full):
    server.inject(lambda _: server.objects.pop("data/c/0/0") and None, method="PUT")
    full[0, 0] = -2
    assert full[0, :4].tolist() == [-2, 0, 0, 0]


@pytest.mark.parametrize("fault", ["lost", "reset", 503, 500])
@pytest.mark.usefixtures("steady")
def test_every_kind_of_write_survives_a_fault(server, bucket, fault):
    def once(method="PUT"):
        server.inject(fault, method=method)

    once()
    array = create(bucket)
    for index, value in [((0, 0), 1), ((0, 1), 2), (np.s_[4:, :4], 3), (np.s_[4:, 4:], 4)]:
        once()
        array[index] = value
    once("DELETE")
    array[4:, 4:] = 0
    once()
    array.attrs["a"] = 1
    once()
    array.append(np.full((1, 8), 5))
    expected = np.zeros((9, 8))
    expected[0, :2], expected[4:8, :4], expected[8] = (1, 2), 3, 5
    assert_array_equal(reopen(bucket)[...], expected)
    assert reopen(bucket).attrs == {"a": 1}


@pytest.mark.usefixtures("steady")
def test_a_shard_that_cannot_be_read_is_not_taken_for_absent(server, full):
    server.inject(403, method="GET", key="*/c/*", times=None)
    with pytest.raises(PermissionError, match="c/0/0"):
        full[0, 0] = 7
    assert traffic(server) == ["GET c/0/0"] * 2  # the general path has the last word


def test_a_damaged_shard_refuses_a_partial_write_and_takes_a_whole_one(server, full):
    server.put("data/c/0/0", server.get("data/c/0/0")[:-1])
    with pytest.raises(shardwise.CorruptDataError, match="c/0/0"):
        full[0, 0] = 7
    full[:4, :4] = 7
    assert full[0, 0] == 7


def test_a_store_without_versions_refuses_partial_writes(tmp_path):
    array = create(Wrapped(tmp_path, versions=False), data=counting((8, 8)))
    with pytest.raises(StoreError, match="no versions"):
        array[0, 0] = 7
    assert_array_equal(array[...], counting((8, 8)))


async def test_writers_in_one_process_combine(server, bucket):
    url, options = bucket
    create(bucket, shards=(8, 8))
    handles = [await shardwise.aio.open_array(url, "r+", storage_options=options) for _ in "ab"]
    # Writers that wait for the first check of the store's conditions would arrive one by one.
    await handles[0].write((0, 0), 99)
    server.take_log()

    async def all_at_once():
        await asyncio.gather(*(handles[n % 2].write(divmod(n, 8), n + 1) for n in range(64)))

    await runtime.current().call(all_at_once())
    puts = [request.status for request in server.take_log() if request.method == "PUT"]
    assert puts == [200, 200]  # for the first, then for all who came meanwhile
    assert_array_equal(await handles[0].read(), counting((8, 8)))


def test_threads_are_not_held_to_one_write_a_second(server):
    array = create(server.gcs(), shards=(8, 8))
    server.write_interval = 1
    server.take_log()
    threads = [threading.Thread(target=array.write, args=(divmod(n, 8), n + 1)) for n in range(64)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    statuses = [request.status for request in server.take_log() if request.method == "PUT"]
    assert 412 not in statuses
    assert statuses.count(200) <= 4
    assert_array_equal(array[...], counting((8, 8)))


@pytest.mark.parametrize("cancelled", [0, 1])
async def test_a_cancelled_writer_takes_no_other_with_it(server, cancelled):
    array = as_aio(create(server.s3()))
    server.latency = 0.05
    tasks = [asyncio.create_task(array.write((0, n), n + 1)) for n in range(4)]
    await asyncio.sleep(0.02)
    tasks.pop(cancelled).cancel()
    await asyncio.gather(*tasks)
    found = await array.read((0, slice(4)))
    assert [found[n] for n in range(4) if n != cancelled] == [2 - cancelled, 3, 4]


@pytest.mark.parametrize("kind", ["endpoints", "stores"])
async def test_arrays_of_one_url_in_two_places_do_not_combine(server, tmp_path, kind):
    other = Server()
    try:
        server.latency = other.latency = 0.02
        places = {
            "endpoints": [server.s3(), other.s3()],
            "stores": [Wrapped(tmp_path / "a"), Wrapped(tmp_path / "b")],
        }
        one, two = (as_aio(create(place)) for place in places[kind])
        assert one.url == two.url
        await asyncio.gather(*((one, two)[n % 2].write((0, n), 1) for n in range(4)))
        assert (await one.read((0, slice(4)))).tolist() == [1, 0, 1, 0]
        assert (await two.read((0, slice(4)))).tolist() == [0, 1, 0, 1]
    finally:
        other.close()
