import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwise
from shardwise.concurrency.tuning import Rule
from shardwise.engine.read_ahead import ReadAhead
from tests.caching.conftest import CHUNK, VALUES, Bucket, same, settle
from tests.service.running import until
from tests.support.faces import as_aio
from tests.support.tuning import set_wall_clock, tune


@pytest.fixture
def bucket(server):
    return Bucket(server, chunks=(8, 16, 16), shards=(64, 32, 32))


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(("stride", "width"), [(1, 1), (-1, 1), (3, 5), (-2, 9), (4, 4)])
@pytest.mark.usefixtures("steady")
def test_a_loop_finds_its_chunks_fetched_and_fetches_none_twice(bucket, axis, stride, width):
    array = bucket.open(max_age=math.inf)
    for start in range(VALUES.shape[axis] - width + 1)[::stride]:
        index = (*[slice(None)] * axis, slice(start, start + width))
        same(array[index], VALUES[index])
    # The first read is in no loop yet, and so does not keep the chunks that it covers.
    assert bucket.chunks_sent() == 32 + 4 * (width > array.chunks[axis])
    assert array.stats.bytes_ahead >= (16 if axis == 0 else 0) * CHUNK


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.usefixtures("steady")
def test_the_next_chunks_come_before_they_are_asked_for(bucket, axis, direction):
    array = bucket.open(max_age=math.inf)
    *steps, beyond = range(array.shape[axis])[::direction][: array.chunks[axis] + 1]
    for step in steps:
        array[(*[slice(None)] * axis, step)]
    bucket.methods()
    bucket.open(max_age=math.inf)[(*[slice(None)] * axis, beyond)]  # the loop would fetch on
    assert bucket.methods() == []


@pytest.mark.usefixtures("steady")
def test_chunks_that_a_stride_skips_are_not_fetched(server):
    array = (bucket := Bucket(server, chunks=(2, 32, 32))).open()
    for plane in range(0, 64, 6):
        same(array[plane], VALUES[plane])
    assert bucket.chunks_sent() == 11 and array.stats.bytes_ahead > 6 * CHUNK


@pytest.mark.parametrize("steps", [3, 8, 20])
@pytest.mark.usefixtures("steady")
def test_a_loop_that_ends_has_wasted_at_most_half_as_much_again(server, steps):
    array = (bucket := Bucket(server, chunks=(2, 32, 32))).open(max_age=math.inf)
    for step in range(steps):
        array[2 * step : 2 * step + 2]
    assert steps < bucket.chunks_sent() <= 1.5 * steps
    assert array._handle.stored.budget.chunks.used  # what was ahead
    before = array.stats.bytes_from_memory
    array[2 * steps - 2]
    assert array.stats.bytes_from_memory == before  # whole chunks are let go once they are read


@pytest.mark.usefixtures("steady")
def test_it_goes_further_on_a_slower_link(server):
    bucket, ahead = Bucket(server, chunks=(2, 32, 32)), []
    tune(without={Rule.WHOLE_SHARD, Rule.WARM}, rate=1e12, stream_rate=1e9, gap=0)
    for latency in 1e-9, 10:
        tune(latency=latency)
        array = bucket.open(cache_bytes="1MiB")
        for step in range(16):
            array[2 * step]
        ahead.append(bucket.chunks_sent() - 16)
    assert ahead == [1, 8]


@pytest.mark.parametrize(
    "options", [{"cache_bytes": 0}, {"max_overfetch": 1}, {"max_memory": 12 * CHUNK}], ids=str
)
def test_nothing_is_fetched_ahead_where_that_is_ruled_out(bucket, options):
    array = bucket.open(**options)
    for plane in range(16):
        array[plane]
    settle()
    assert array.stats.bytes_ahead == 0


def test_nor_on_a_host_without_versions(bucket, server):
    server.etags = None
    array = shardwise.open_array(server.http()[0])
    for plane in range(16):
        array[plane]
    settle()
    assert array.stats.bytes_ahead == 0


async def test_nor_for_reads_that_are_no_loop(bucket):
    array = bucket.open()
    for plane in 0, 1, 3, 4, 6, 7, 7, 7, 7:
        array[plane]
    await asyncio.gather(*map(as_aio(array).read, range(8, 16)))
    [*array.iter_many(range(16, 24))]
    settle()
    assert array.stats.bytes_ahead == 0


def test_nor_for_a_few_rows_of_uncompressed_chunks(server):
    array = Bucket(server, chunks=(32, 32, 16), shards=(64, 32, 32), compressors=None).open()
    for column in range(16):
        array[0, :, column]
    settle()
    assert array.stats.bytes_ahead == 0


@pytest.mark.usefixtures("steady")
def test_it_stops_when_the_loop_does(server):
    array = Bucket(server, shards=(8, 32, 32)).open()
    server.inject(600.0, key="*/c/1/0/0")
    for plane in range(8):
        array[plane]
    until(lambda: any(request.key.endswith("c/1/0/0") for request in server.log))
    same(array[40], VALUES[40])
    settle()  # which would take ten minutes
    assert array._handle.stored.budget.used == 0


def test_a_failure_ahead_is_raised_by_the_read_that_needs_it(server):
    array = Bucket(server, shards=(8, 32, 32)).open()
    server.inject(403, key="*/c/1/0/0", times=None)
    for plane in range(8):
        same(array[plane], VALUES[plane])
    with pytest.raises(PermissionError):
        array[8]


def test_what_was_fetched_ahead_is_never_stale(bucket):
    array = bucket.open()
    for plane in range(8):
        array[plane]
    settle()
    assert array.stats.bytes_ahead
    bucket.stranger()[8] = -1
    same(array[8], np.full_like(VALUES[8], -1))


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.usefixtures("steady")
def test_where_gaps_would_be_fetched_it_takes_the_layer_that_lies_in_them(bucket, direction):
    tune(gap=2 * CHUNK)
    array = bucket.open(max_age=math.inf)
    for plane in range(64)[::direction]:
        same(array[plane], VALUES[plane])
    assert bucket.chunks_sent() <= 32 + 6  # the gaps of the first two layers


@pytest.mark.parametrize("seed", range(20))
def test_the_steps_of_a_loop_are_right_whatever_reads_come_between(bucket, seed):
    dice, array = np.random.default_rng(seed), bucket.open(max_age=math.inf)
    axis, width = dice.integers(3), dice.integers(1, 4)
    index = [slice(dice.integers(8), None, dice.choice([1, 2, -1])) for _ in range(3)]
    for start in range(32 - width)[:: dice.choice([1, 2, -1])]:
        odd = start, slice(start, start + 4, 2), slice(start + 2, start, -1)
        for index[axis] in slice(start, start + width), *odd * (dice.random() < 0.1):
            same(got := array[tuple(index)], VALUES[tuple(index)])
            got[...] = -1


@pytest.mark.usefixtures("steady")
def test_steps_ask_nothing_until_they_are_too_old_or_written_to(bucket):
    array, began = bucket.open("r+", max_age=100), time.time()

    def loop_at(seconds, planes):
        set_wall_clock(lambda: began + seconds)
        return [array[plane, 0, 0] for plane in planes][-1]

    loop_at(0, [0])
    loop_at(90, [1, 2])
    bucket.stranger()[:8] = -1
    before = array.stats
    assert (
        loop_at(95, [3]) == VALUES[3, 0, 0] and array.stats.checks_saved == before.checks_saved + 1
    )
    assert loop_at(105, [4]) == -1
    array[5] = -2
    assert loop_at(105, [5]) == -2


def test_steps_that_were_read_as_one_serve_a_loop_along_another_axis(bucket):
    array = bucket.open(max_age=60)
    for z in range(3):
        array[z, ::2]
    for y in range(0, 10, 2):
        same(array[2:8, y], VALUES[2:8, y])


def test_a_read_of_another_thread_within_a_step_does_not_move_it(bucket, monkeypatch):
    def begin_and_be_overtaken(ahead, selection):
        monkeypatch.undo()
        began = ahead._begin(selection)
        with ThreadPoolExecutor(1) as pool:
            same(pool.submit(array.__getitem__, 19).result(), VALUES[19])
        return began

    array = bucket.open(max_age=60)
    for z in 17, 18, 19, 16, 17:
        array[z]
    monkeypatch.setattr(ReadAhead, "_begin", begin_and_be_overtaken)
    same(array[18], VALUES[18])
