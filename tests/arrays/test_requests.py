"""The exact requests of typical reads, on a link whose estimate is held still."""

import asyncio
import contextlib

import numpy as np
import pytest

import shardwise
from tests.service.running import until
from tests.support.faces import as_aio
from tests.support.tuning import tune

VALUES = np.arange(1, 1 + 512 * 512, dtype="uint32").reshape(512, 512)
CHUNK, INDEX = 64 * 64 * 4, 16 * 16 + 4
SHARD = 16 * CHUNK + INDEX


@pytest.fixture
def link(server, steady):
    """Near and thin unless a test says otherwise: no needless byte pays."""

    def hold(latency=0.0001, rate=1e6, stream_rate=1e6):
        tune(latency=latency, rate=rate, stream_rate=stream_rate)

    hold()
    return hold


@pytest.fixture
def make(server, link):
    def make(values=VALUES, opening=None, **layout):
        url, options = server.s3()
        layout = {"chunks": 64, "shards": 256, "compressors": None} | layout
        made = shardwise.create_array(
            url,
            data=values,
            subchunk_write_order="lexicographic",
            storage_options=options,
            **layout,
        )
        server.take_log()
        array = shardwise.open_array(url, storage_options=options, **opening or {})
        assert [(r.method, r.key) for r in server.take_log()] == [("GET", "data/zarr.json")]
        return array, made

    return make


def asked(server):
    log = [request for request in server.take_log() if request.is_for_chunks]
    return [(r.method, r.key.removeprefix("data/"), r.range) for r in log]


def chunks(first, last):
    return first * CHUNK, (last + 1) * CHUNK


def test_one_chunk_costs_its_index_once_and_then_one_pinned_request(make, server):
    array, _ = make()
    assert array[70, 70] == VALUES[70, 70]
    assert [bool(r.if_version) for r in server.log if r.is_for_chunks] == [False, True]
    checks = len(server.log) - 2
    assert asked(server) == [("GET", "c/0/0", (-INDEX, None)), ("GET", "c/0/0", chunks(5, 5))]
    assert array[0, 0] == VALUES[0, 0]
    assert asked(server) == [("GET", "c/0/0", chunks(0, 0))]
    assert (array.stats.requests, array.stats.cache_hits) == (5 + checks, 1)


def test_an_index_at_the_start_is_a_prefix(make, server):
    array, _ = make(index_location="start")
    array[0, 0]
    assert asked(server) == [("GET", "c/0/0", (0, INDEX)), ("GET", "c/0/0", (INDEX, INDEX + CHUNK))]


def test_neighbours_merge_always_and_gaps_only_on_a_fat_link(make, server, link):
    array, _ = make(opening={"cache_bytes": 0})
    array[0, :192]
    assert asked(server)[1:] == [("GET", "c/0/0", chunks(0, 2))]
    array[:128, 0]
    assert sorted(asked(server)) == [("GET", "c/0/0", chunks(n, n)) for n in (0, 4)]
    link(0.03, 2e9, 1e8)
    assert (array[:128, 0] == VALUES[:128, 0]).all()
    assert asked(server) == [("GET", "c/0/0", chunks(0, 4))]


def test_a_small_shard_far_away_comes_whole(make, server, link):
    array, _ = make()
    link(0.1, 1e8, 1e7)
    assert (array[0, ::256] == VALUES[0, ::256]).all()
    assert sorted(asked(server)) == [("GET", f"c/0/{n}", (-SHARD, None)) for n in (0, 1)]


@pytest.mark.parametrize(
    ("cap", "expected"),
    [
        (1, [(0, 0), (2, 2), (5, 5), (15, 15)]),
        (1.25, [(0, 2), (5, 5), (15, 15)]),
        (2, [(0, 5), (15, 15)]),
        (np.uint8(3), [(0, 5), (15, 15)]),
        (4, [(0, 15)]),
    ],
)
def test_max_overfetch_spends_its_bytes_on_the_smallest_gaps(make, server, link, cap, expected):
    array, _ = make(opening={"max_overfetch": cap})
    link(0.1, 1e10, 1e8)
    points = np.array([0, 0, 64, 192]), np.array([0, 128, 64, 192])
    assert array.explain(points).bytes <= float(cap) * 4 * CHUNK
    server.take_log()
    assert (array[points] == VALUES[points]).all()
    assert sorted(r for _, _, r in asked(server)) == [chunks(*run) for run in expected]


def test_under_max_overfetch_a_shard_comes_whole_only_if_all_is_needed(make, server, link):
    array, _ = make(opening={"max_overfetch": 1})
    link(0.1, 1e8, 1e7)
    array.read_many([np.s_[0, 0]] * 16)
    assert asked(server) == [("GET", "c/0/0", (-INDEX, None)), ("GET", "c/0/0", chunks(0, 0))]
    assert (array[256:, 256:] == VALUES[256:, 256:]).all()
    assert asked(server) == [("GET", "c/1/1", (-SHARD, None))]


@pytest.mark.parametrize("cap", [0, 0.5, -1, float("nan"), "2x"])
def test_a_max_overfetch_below_one_is_refused(tmp_path, cap):
    with pytest.raises(ValueError, match=r"max_overfetch .* from 1 up"):
        shardwise.open_array(tmp_path, max_overfetch=cap)


@pytest.mark.parametrize("shards", [None, 1 << 23])
def test_a_long_range_is_split_over_streams(make, server, shards):
    values = np.arange(1 << 23).astype("uint8")
    array, _ = make(values, chunks=1 << 16 if shards else 1 << 23, shards=shards)
    assert (array[: 6 << 20] == values[: 6 << 20]).all()
    ranges = sorted(r for _, _, r in asked(server) if r[0] >= 0)
    assert len(ranges) >= 8
    assert [stop for _, stop in ranges] == [a for a, _ in ranges[1:]] + [(6 if shards else 8) << 20]


def test_rows_of_an_uncompressed_chunk_are_fetched_alone(make, server):
    array, _ = make(chunks=(128, 512), shards=(512, 512))
    rows = [np.s_[130:135:2, 7], np.s_[200, :], np.s_[255:257, ::-1]]
    assert array.explain(rows[0]).bytes == 5 * 2048
    server.take_log()
    for got, index in zip(array.read_many(rows), rows):
        assert (got == VALUES[index]).all()
    wanted = [(130, 135), (200, 201), (255, 257)]
    assert sorted(r for _, _, r in asked(server)) == [(a * 2048, b * 2048) for a, b in wanted]


def test_a_batch_fetches_each_index_and_chunk_once(make, server):
    array, _ = make()
    array.read_many([np.s_[0, 0], np.s_[1:9, 3], np.s_[0, 64], np.s_[0, 0]])
    assert asked(server) == [("GET", "c/0/0", (-INDEX, None)), ("GET", "c/0/0", chunks(0, 1))]


async def test_callers_share_an_index_fetch_even_when_the_first_is_cancelled(make, server):
    array = as_aio(make()[0])
    server.latency = 0.1
    for shard, cancel in (0, False), (256, True):
        reads = [asyncio.create_task(array.read((shard + 64 * n, 0))) for n in range(4)]
        while not any(request.is_for_chunks for request in server.log):
            await asyncio.sleep(0.001)
        if cancel:
            reads.pop(0).cancel()
        assert await asyncio.gather(*reads) == [*VALUES[shard : shard + 256 : 64, 0]][cancel:]
        assert sum(r == (-INDEX, None) for _, _, r in asked(server)) == 1 + cancel


async def test_what_goes_wrong_for_one_caller_spares_those_who_share_its_index(make, server, link):
    array = as_aio(make()[0])
    link(0.1, 1e8, 1e7)  # so that the first caller's chunks come with the index
    server.latency = 0.1

    def give_up(_):
        raise RuntimeError("enough")

    first = asyncio.create_task(array.read((0, 0), progress=give_up))
    while not server.log:
        await asyncio.sleep(0.001)
    assert await array.read((64, 0)) == VALUES[64, 0]
    with pytest.raises(RuntimeError, match="enough"):
        await first


def test_a_remembered_absence_is_checked(make, server):
    array, writer = make(np.where(np.arange(512) < 64, VALUES, 0))
    assert array[0, 100] == 0
    assert asked(server) == [("GET", "c/0/0", (-INDEX, None))]
    assert array[0, 100] == 0
    assert asked(server) == [("HEAD", "c/0/0", None)]
    writer[0, 100] = writer[0, 300] = 7
    assert array[0, 100] == array[0, 300] == 7


def test_a_replaced_shard_is_read_again(make, server):
    array, writer = make()
    array[0, 0]
    writer[:64, :64] = 0  # so that every other chunk moves
    server.take_log()
    assert array[0, 64] == VALUES[0, 64]
    assert [r.status for r in server.take_log() if r.is_for_chunks] == [412, 206, 206]


def test_a_shard_that_keeps_changing_is_taken_in_one_request(make, server):
    array, _ = make()
    server.inject(lambda request: request.if_version and 412, times=None)
    assert array[0, 64] == VALUES[0, 64]
    assert asked(server)[6:] == [("GET", "c/0/0", None)]


@pytest.mark.parametrize("shards", [None, 256])
def test_cached_chunks_cost_one_head(make, server, shards):
    array, _ = make(opening={"cache_bytes": "1MiB"}, shards=shards)
    array[0, 0]
    server.take_log()
    assert array[1, 1] == VALUES[1, 1]
    assert asked(server) == [("HEAD", "c/0/0", None)]


def test_explain_foretells_the_read_and_fetches_no_chunk(make, server):
    array, _ = make()
    told = array.explain(np.s_[:128, 192:320])
    assert {r for _, _, r in asked(server)} == {(-INDEX, None)}
    array[:128, 192:320]
    log = [request for request in server.take_log() if request.is_for_chunks]
    assert (told.shards, told.chunks, told.index_requests) == (2, 4, 2)
    assert (told.requests, told.bytes) == (len(log), sum(r.sent for r in log)) == (4, 4 * CHUNK)


async def test_the_memory_budget_bounds_what_is_in_flight(make, server):
    """One read paces itself. It is only the budget that holds back many at once."""
    array = as_aio(make(opening={"max_memory": 3 * CHUNK}, shards=None)[0])
    server.latency, server.most_in_flight = 0.02, 0
    bands = await asyncio.gather(*(array.read(np.s_[y : y + 64]) for y in range(0, 512, 64)))
    assert (np.vstack(bands) == VALUES).all()
    assert server.most_in_flight <= 3


@pytest.fixture(params=["blocking", "aio"])
def iter_many(request):
    def through_aio(array, selections):
        results = as_aio(array).iter_many(selections)
        with asyncio.Runner() as runner:

            async def take():
                return await anext(results)

            while True:
                yield runner.run(take())

    return through_aio if request.param == "aio" else shardwise.Array.iter_many


def test_iter_many_reads_ahead_of_its_consumer_but_only_within_the_budget(make, server, iter_many):
    array, _ = make(opening={"max_memory": 16 * CHUNK}, shards=None)
    taken = []

    def selections():
        for y, x in np.ndindex(8, 8):
            taken.append(f"c/{y}/{x}")
            yield np.s_[64 * y : 64 * y + 64, 64 * x : 64 * x + 64]

    with contextlib.closing(iter_many(array, selections())) as results:
        assert not taken and not server.log
        for used, (y, x) in enumerate(np.ndindex(3, 8), 1):
            assert (next(results) == VALUES[64 * y : 64 * y + 64, 64 * x : 64 * x + 64]).all()
            assert used + 4 <= len(taken) <= used + 16
            # With nobody asking for them, the next four arrive.
            ahead = {f"data/{key}" for key in taken[used : used + 4]}
            until(lambda ahead=ahead: ahead <= {request.key for request in server.log})
    keys = [key for _, key, _ in asked(server)]
    assert len(keys) == len({*keys}) and {*keys} <= {*taken}


@pytest.mark.usefixtures("steady")
async def test_read_ranges_merges_and_keeps_to_one_version(server, link):
    url, options = server.s3()
    store = shardwise.open_store(url, storage_options=options)
    old, new = bytes(range(256)) * 400, bytes(range(255, -1, -1)) * 400
    await store.write("k", old)
    server.take_log()
    ranges = [(90_000, 90_010), (0, 10), (5, 20), (30, 30), (102_390, 200_000)]
    assert await store.read_ranges("k", ranges) == [old[a:b] for a, b in ranges]
    assert sorted(r for _, _, r in asked(server)) == [(0, 30), ranges[0], ranges[4]]
    server.inject(lambda _: server.put("data/k", new) and None, after=1)
    assert await store.read_ranges("k", ranges) == [new[a:b] for a, b in ranges]
