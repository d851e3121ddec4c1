"""Memory stays within `max_memory`. Each case is also run with a budget that admits everything,
and must then go far beyond it, so none can pass by chance.
"""

import asyncio
import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwise
from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.errors import ShardwiseError
from shardwise.plan.blocks import Part
from tests.service.running import until
from tests.support.faces import as_aio
from tests.support.memory import peak_so_far, traced
from tests.support.tuning import tune

MIB = 1 << 20
BUDGET = 8 * MIB


def noise(*shape):
    return np.random.default_rng(0).integers(1, 256, shape, "u1")


@pytest.fixture(params=["bounded", "admits everything"])
def check(request, monkeypatch):
    """Call it with what is to be measured, and with its own way to tell the peak if it has one."""
    if request.param != "bounded":
        monkeypatch.setattr(runtime.current(), "new_budget", lambda _: Budget(1 << 40))

    def measure(call, get_peak=peak_so_far):
        with traced():
            call()
            peak = get_peak()
        assert peak < 1.5 * BUDGET if request.param == "bounded" else peak > 2 * BUDGET

    return measure


def test_many_threads_that_read_from_disk(tmp_path, check, monkeypatch):
    layout = {"chunks": (1, 2 * MIB), "shards": None}
    shardwise.create_array(tmp_path, data=noise(16, 2 * MIB), **layout)
    array = shardwise.open_array(tmp_path, max_memory=BUDGET)
    together, copy_out = threading.Barrier(16), Part.store_one

    def wait_for_the_others(*arguments):  # as on a machine with a core for each
        with contextlib.suppress(threading.BrokenBarrierError):
            together.wait(0.5)
        copy_out(*arguments)

    monkeypatch.setattr(Part, "store_one", wait_for_the_others)
    with ThreadPoolExecutor(16) as pool:
        check(lambda: [*pool.map(lambda row: array[row, 0], range(16))])


def test_the_indexes_of_many_shards(tmp_path, check):
    layout = {"shape": (32, 1 << 16), "dtype": "u1", "chunks": 1, "shards": (1, 1 << 16)}
    shardwise.create_array(tmp_path, **layout)[:, 0] = 1
    array = shardwise.open_array(tmp_path, max_memory=BUDGET)
    check(lambda: array[:, 0])


def test_iterators_that_are_left_waiting(tmp_path, check):
    shardwise.create_array(tmp_path, data=noise(64, MIB // 4), chunks=(1, MIB // 4))
    array = shardwise.open_array(tmp_path, max_memory=BUDGET)

    def begin():
        iterators = [iter(array) for _ in range(12)]
        for iterator in iterators:
            for _ in range(3):
                next(iterator)

    check(begin)


def test_an_iterator_over_selections_that_outweigh_their_results(tmp_path, check):
    array = shardwise.create_array(tmp_path, data=noise(256, 256), max_memory=BUDGET)
    dice = np.random.default_rng(0)
    points = (tuple(dice.integers(0, 256, (2, 40_000))) for _ in range(200))
    check(lambda: sum(map(len, array.iter_many(points))))


def test_an_iterator_over_long_strings(tmp_path, check):
    layout = {"shape": 200, "dtype": str, "chunks": 1, "shards": None}
    array = shardwise.create_array(tmp_path, **layout, max_memory=BUDGET)
    array[...] = "x" * (MIB // 4)
    check(lambda: [time.sleep(0.002) for _ in array])


def test_a_few_cells_of_many_chunks_of_long_strings(tmp_path):
    array = shardwise.create_array(tmp_path, shape=256, dtype=str, chunks=4, max_memory=BUDGET)
    array[...] = "x" * (MIB // 8)
    with traced():
        array[::4] = "y"
        assert (array[::4] == "y").all()
        assert peak_so_far() < BUDGET


@pytest.mark.parametrize("work", ["write", "read beside a writer"])
def test_a_large_shard_in_a_bucket_passes_through_a_file(s3, work):
    values, (url, options) = noise(96, MIB // 4), s3
    layout = {"chunks": (1, MIB // 4), "shards": values.shape, "compressors": None}
    shardwise.create_array(url, data=values, **layout, storage_options=options)
    array = shardwise.open_array(url, "r+", storage_options=options, max_memory=BUDGET)
    if work != "write":
        tune(pinned_attempts=0)
    with traced():
        if work == "write":
            array[50, 0] = values[50, 0] = 0
        assert (array[50] == values[50]).all()
        assert peak_so_far() < 1.5 * BUDGET
    tune(pinned_attempts=3)
    assert (array[...] == values).all() and array.stats.bytes >= 2 * values.size


def test_a_small_chunk_of_strings_is_decoded_in_little_memory(tmp_path):
    """What decoding needs comes once for each thread, beside the budget."""
    array = shardwise.create_array(tmp_path, shape=2, dtype=str, chunks=1, shards=None)
    array[...] = ["first", "second"]
    assert array[0] == "first"
    with traced():
        assert array[1] == "second"
        assert peak_so_far() < MIB // 2


def test_batches_of_one_array_in_many_threads(tmp_path, check):
    layout = {"shape": (24, MIB), "dtype": "u1", "chunks": (1, MIB), "shards": None}
    array, row = shardwise.create_array(tmp_path, **layout, max_memory=BUDGET), noise(MIB)

    def fill():
        with array.batch():
            for number in range(24):
                array[number] = row

    check(fill)


@pytest.mark.parametrize("depth", [1, 32])
def test_an_appender_whose_shards_or_chunks_are_too_deep(tmp_path, check, depth):
    layout = {"shape": (0, MIB), "chunks": (depth, MIB // 64), "shards": (64, MIB)}
    array = shardwise.create_array(tmp_path, dtype="u1", **layout, max_memory=BUDGET)
    frame = noise(1, MIB)

    def stream():
        with array.appender() as frames:
            for _ in range(64):
                frames.append(frame)

    check(stream)
    assert (array[::21] == frame).all()


def test_an_epoch_of_shuffled_rows(tmp_path, check):
    shardwise.create_array(tmp_path, data=noise(4096, 8192), chunks=(16, 8192))
    array = shardwise.open_array(tmp_path, max_memory=BUDGET)
    check(lambda: sum(map(len, shardwise.batches(array, 32))))


def test_long_strings_through_an_appender_and_back_in_batches(tmp_path):
    layout = {"shape": 0, "dtype": str, "chunks": 4, "shards": 1024, "max_memory": BUDGET}
    array = shardwise.create_array(tmp_path, **layout)
    with traced():
        with array.appender() as frames:
            for number in range(1000):
                frames.append([f"{number:40000}"])
        assert sum(map(len, shardwise.batches(array, 8))) == 1000
        assert peak_so_far() < 1.5 * BUDGET


def test_the_chunks_that_a_loop_cuts(server, check):
    url, account = server.s3()
    layout = {"chunks": (2, MIB // 8), "shards": None, "storage_options": account}
    shardwise.create_array(url, data=noise(2, 32 * MIB) // 255 + 1, **layout)
    array = shardwise.open_array(url, storage_options=account, max_memory=BUDGET)
    check(lambda: [array[0, at] for at in range(0, 32 * MIB, MIB // 8)])


@pytest.mark.slow
def test_chunks_that_are_far_larger_than_the_first(server, check, monkeypatch):
    """A guess at their size would let too many in."""
    url, options = server.s3()
    values = noise(41, MIB)
    values[0, 1:] = 1
    shardwise.create_array(url, data=values, chunks=(1, MIB), shards=None, storage_options=options)
    array = shardwise.open_array(server.http()[0], max_memory=BUDGET)
    for _ in range(20):
        array[0, 0]
    waiting, work = [0], runtime.Runtime.work

    async def slow_to_decode(runtime, *arguments):
        waiting.append(waiting[-1] + MIB)
        await asyncio.sleep(0.3)
        waiting.append(waiting[-1] - MIB)
        return await work(runtime, *arguments)

    monkeypatch.setattr(runtime.Runtime, "work", slow_to_decode)
    check(lambda: array[1:, 0], lambda: max(waiting))


def test_shards_of_one_write_go_up_together_and_leave_room_for_a_read(server):
    url, options = server.s3()
    layout = {"shape": (4, 64, MIB), "chunks": (1, 1, MIB), "shards": (1, 64, MIB), "dtype": "u1"}
    array = shardwise.create_array(url, **layout, storage_options=options, max_memory="256MiB")
    array[0, 0, 0] = 1
    server.take_log()
    server.inject(2.0, method="PUT", times=None)
    (writer := threading.Thread(target=array.write, args=(slice(1, None), 1))).start()
    until(lambda: server.in_flight == 3)
    assert array[0, 0, 0] == 1
    assert [request.status for request in server.log if request.method == "PUT"] == [None] * 3
    writer.join()


@pytest.mark.usefixtures("steady")
async def test_readers_of_an_absent_shard_share_its_requests(server):
    url, options = server.s3()
    layout = {"shape": 64, "dtype": "u1", "chunks": 2, "shards": 64}
    shardwise.create_array(url, **layout, storage_options=options)
    array = as_aio(shardwise.open_array(url, storage_options=options))
    server.take_log()
    server.latency = 0.2
    assert not any(await asyncio.gather(*map(array.read, range(32))))
    # Those who came during the first cannot trust its answer. The checks are shared too.
    assert sum(request.is_for_chunks for request in server.log) == 2 and len(server.log) <= 6


def test_the_first_result_comes_before_many_selections_are_drawn(tmp_path):
    array, drawn = shardwise.create_array(tmp_path, data=np.arange(1000)), []
    results = array.iter_many(drawn.append(n) or n for n in range(1000))
    assert next(results) == 0 and len(drawn) <= 10
    assert [*results] == [*range(1, 1000)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_iterator_that_crosses_a_fork_raises_there_and_goes_on_here(tmp_path):
    results = iter(shardwise.create_array(tmp_path, data=np.arange(100)))
    next(results)
    if not (child := os.fork()):
        try:
            list(results)
        except ShardwiseError as error:
            os._exit(7 if "fork" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert [*results] == [*range(1, 100)]
