"""When a lean connection is used again, and what a cancelled read leaves behind."""

import asyncio
import itertools
import multiprocessing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardwise import aio
from shardwise.concurrency import runtime
from shardwise.concurrency.tuning import Rule
from shardwise.traffic.lean import pool
from tests.store.helpers import until
from tests.support.tuning import tune
from tests.traffic.helpers import DATA, fetch, on_the_loop, opened, paths, raw
from tests.writing.helpers import counting, create

WRONG = raw(200, b"wrong", Content_Length=5, ETag='"wrong"')
RIGHT = raw(200, DATA, Content_Length=len(DATA), ETag='"right"')


@pytest.fixture
def store(server, steady):
    server.put("data/k", DATA)
    server.put("data/other", b"wrong")
    return opened(server.s3())


def connections(server):
    return [request.connection for request in server.log]


async def test_one_connection_serves_every_kind_of_plain_answer(server, store):
    version = (await store.head("k")).version
    for read in fetch(store, "absent"), store.head("absent"), fetch(store, version='"old"'):
        with pytest.raises(OSError):
            await read
    server.inject(503)
    assert await fetch(store, version=version) == DATA
    assert connections(server) == [0] * 6


@pytest.mark.parametrize("sent", [0, 20, -2], ids=["no reply", "in the head", "in the body"])
async def test_a_cancelled_request_takes_its_connection_with_it(server, store, sent):
    server.inject(WRONG[:sent] or 600.0)
    reading = asyncio.create_task(fetch(store, "other"))
    await until(lambda: server.log)
    await asyncio.sleep(0.02)
    reading.cancel()
    await asyncio.wait([reading])
    await until(lambda: not server.open_connections)
    assert await fetch(store) == DATA
    assert (connections(server), store.stats.retries) == ([0, 1], 0)


async def test_a_connection_that_the_server_closed_costs_no_retry(server, store):
    await fetch(store)
    server.hang_up()
    await until(lambda: not lean_connections(store))
    assert await fetch(store) == DATA
    assert (connections(server), store.stats.retries) == ([0, 1], 0)


async def test_a_connection_that_the_server_will_close_is_left(server, store):
    server.inject(RIGHT.replace(b"HTTP/1.1", b"HTTP/1.0"))  # and yet it keeps it open
    assert [await fetch(store), await fetch(store)] == [DATA] * 2
    assert connections(server) == [0, 1]


@pytest.mark.parametrize("stray", [WRONG, WRONG[:9], b"\0"], ids=["a reply", "a part", "a byte"])
@pytest.mark.parametrize("when", ["with the reply", "later"])
async def test_stray_bytes_end_a_connection(server, store, stray, when):
    server.inject(RIGHT + stray * (when == "with the reply"))
    assert await fetch(store) == DATA
    if when == "later":
        server.send_unasked(stray)
    await until(lambda: 0 not in server.open_connections)
    assert await fetch(store) == DATA
    assert connections(server).count(0) == 1


async def test_a_body_after_the_answer_to_a_head_ends_a_connection(server, store):
    server.inject(raw(200, WRONG, Content_Length=len(WRONG), ETag='"a"'))
    assert (await store.head("k")).size == len(DATA)
    assert await fetch(store) == DATA and connections(server).count(0) == 1


async def test_silent_and_idle_connections_are_closed(server, store, monkeypatch):
    for name in "TICK", "SILENCE_TIMEOUT", "KEEP_ALIVE":
        monkeypatch.setattr(pool, name, getattr(pool, name) / 200)
    server.inject(RIGHT[:-1])
    async with asyncio.timeout(10):
        assert await fetch(store) == DATA and store.stats.retries
    await until(lambda: not server.open_connections)


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_a_forked_child_leaves_the_parents_connection_alone(server, store):
    def read():
        assert asyncio.run(fetch(store)) == DATA and paths(store) == {"lean"}

    read()
    (child := multiprocessing.get_context("fork").Process(target=read, daemon=True)).start()
    child.join(20)
    read()
    assert (child.exitcode, connections(server), store.stats.retries) == (0, [0, 1, 0], 0)


def lean_connections(store):
    origin = store.features.direct.target("GET", "k").origin
    return [*runtime.current().shared(pool.Pools, pool.Pools)._pools[origin]._open]


@pytest.mark.parametrize("without", [(), {Rule.LEAN}], ids=["lean", "general"])
@pytest.mark.parametrize("shards", [(4, 8), None])
def test_nothing_is_leaked_wherever_a_read_is_cancelled(server, shards, without):
    values, (url, options) = counting((8, 8)), server.s3()
    create((url, options), data=values, shards=shards)
    tune(without={Rule.WHOLE_SHARD, *without}, gap=0, most_requests=3, inline_work=0)
    server.take_log()

    @on_the_loop
    async def sweep():
        store, current = opened(server.gcs()), runtime.current()
        array = await aio.open_array(store, cache_bytes=0)
        endpoint, tasks, memory = store.route().endpoint, asyncio.all_tasks(), current.budget.used
        for turns in itertools.count():
            reading = asyncio.create_task(array.read(np.s_[::4, ::4]))
            for _ in range(turns):
                await asyncio.sleep(0.001 * (turns % 2))
                if reading.done():
                    break
            if not reading.cancel() and turns > 40:
                break
            await asyncio.wait([reading])
            assert reading.cancelled() or (reading.result() == values[::4, ::4]).all()
            assert (endpoint.limiter.used, endpoint._watched) == (0, {})
            assert current.budget.used <= memory
            assert without or not [it for it in lean_connections(store) if it.exchange]
            await until(lambda: asyncio.all_tasks() <= tasks)
        assert_array_equal(await array.read(), values)
        if not without:
            await until(
                lambda: len(server.open_connections - writers) == len(lean_connections(store))
            )

    writers = server.open_connections
    sweep()
