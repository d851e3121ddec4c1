"""The options `timeout` and `max_requests`."""

import asyncio
import datetime
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray
import zarr

import shardwise
from shardwise import aio
from shardwise.errors import InvalidArgumentError, TimedOutError
from tests.support.tuning import tune

VALUES = np.arange(64 * 64, dtype="u2").reshape(64, 64)
STALL = 600.0  # seconds, past the tests' own timeout


def stored(server, **layout):
    url, options = server.s3()
    layout = {"chunks": (8, 8), "shards": (16, 16)} | layout
    shardwise.create_array(url, data=VALUES, storage_options=options, **layout)
    server.most_in_flight = 0
    return url, options


CALLS = {
    "read": lambda a: a[...],
    "read_many": lambda a: a.read_many([0, 40]),
    "iter_many": lambda a: [*a.iter_many([0, 40])],
    "explain": lambda a: a.explain(),
    "stored_chunks": lambda a: a.stored_chunks(),
    "write": lambda a: a.write(np.s_[:3], 1),
    "append": lambda a: a.append(VALUES[:1]),
    "resize": lambda a: a.resize((8, 8)),
    "refresh": lambda a: a.refresh(),
    "attributes": lambda a: a.attrs.update(k=1),
    "appender": lambda a: a.appender().append(VALUES[:1]),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_to_a_silent_store_ends_and_the_array_works_on(server, call):
    url, options = stored(server)
    array = shardwise.open_array(url, "r+", storage_options=options, timeout=1.0)
    server.inject(STALL, times=None)
    with pytest.raises(TimedOutError, match="timeout=1 s") as caught:
        CALLS[call](array)
    assert isinstance(caught.value, TimeoutError)
    server.clear_faults()
    np.testing.assert_array_equal(shardwise.open_array(url, storage_options=options)[...], VALUES)
    np.testing.assert_array_equal(array[0], VALUES[0])


def test_a_write_that_was_sent_is_not_waited_for_much_longer(server):
    url, options = stored(server)
    array = shardwise.open_array(url, "r+", storage_options=options, timeout=0.5)
    server.inject(STALL, method="PUT", key="*/c/*", times=None)
    with pytest.raises(TimedOutError):
        array[:16, :16] = 1


def test_opening_creating_and_members_are_timed_too(server):
    url, options = server.s3()
    shardwise.create_group(url, storage_options=options).create_array("a", data=VALUES)
    given = {"storage_options": options, "timeout": datetime.timedelta(seconds=0.5)}
    group = shardwise.open_group(url, **given)
    server.inject(STALL, times=None)
    for call in (
        lambda: shardwise.open(url, **given),
        lambda: shardwise.create_array(f"{url}/b", data=VALUES, **given),
        lambda: shardwise.create_group(f"{url}/g", **given),
        lambda: group["a"],
        group.keys,
        lambda: xarray.open_dataset(url, engine="shardwise", **given),
    ):
        with pytest.raises(TimedOutError):
            call()


async def test_a_callers_own_cancellation_stays_one(server):
    url, options = await asyncio.to_thread(stored, server)
    array = await aio.open_array(url, storage_options=options, timeout=0.5)
    server.inject(STALL, times=None)
    with pytest.raises(TimedOutError):
        await array.read()
    assert not asyncio.current_task().cancelling()
    reading = asyncio.ensure_future(array.read())
    await asyncio.sleep(0.05)
    reading.cancel()
    with pytest.raises(asyncio.CancelledError):
        await reading


def test_on_disk_they_change_no_result(tmp_path):
    array = shardwise.create_array(tmp_path / "a", data=VALUES, timeout=60, max_requests=1)
    array[0, 0] = 9
    again = shardwise.open_array(tmp_path / "a", timeout=float("inf"), max_requests=np.int8(2))
    assert array[0, 0] == again[0, 0] == zarr.open_array(tmp_path / "a")[0, 0] == 9


@pytest.mark.parametrize(
    "wrong",
    [{"timeout": it} for it in (0, -1, "5", True, float("nan"))]
    + [{"max_requests": it} for it in (0, -1, 1.5, "4", True)],
    ids=str,
)
def test_a_wrong_limit_is_refused(tmp_path, wrong):
    with pytest.raises(InvalidArgumentError, match=next(iter(wrong))):
        shardwise.create_array(tmp_path / "a", data=VALUES, **wrong)
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("most", [1, 2, 5])
@pytest.mark.parametrize("shards", [None, (16, 16)])
def test_reads_of_all_threads_and_copies_share_the_cap(server, most, shards):
    url, options = stored(server, shards=shards)
    server.latency = 0.004
    array = shardwise.open_array(url, storage_options=options, max_requests=most, cache_bytes=0)
    with ThreadPoolExecutor(3) as pool:
        copies = [array, pickle.loads(pickle.dumps(array)), array]
        for values in pool.map(lambda it: it[::3], copies):
            np.testing.assert_array_equal(values, VALUES[::3])
    assert len(array.stored_chunks()) == 64
    assert server.most_in_flight == most == array.stats.limit
    assert not array.stats.hedges


@pytest.mark.parametrize("most", [1, 2, 4])
def test_writes_and_members_keep_to_the_cap(server, most):
    url, options = server.s3()
    server.latency = 0.004
    group = shardwise.create_group(url, storage_options=options, max_requests=most)
    array = group.create_array("a", data=VALUES, chunks=(8, 8), shards=(16, 16))
    array[5:50, 5:50] = 1
    array.append(VALUES[:20])
    group.create_array("a", data=array[...], chunks=(8, 8), shards=(16, 16), overwrite=True)
    expected = np.concatenate([VALUES, VALUES[:20]])
    expected[5:50, 5:50] = 1
    np.testing.assert_array_equal(group["a"][...], expected)
    assert server.most_in_flight <= max(most, 2)  # a check goes beside a lone upload


def test_an_upload_in_parts_keeps_to_the_cap(server):
    tune(buffered_shard=1 << 20)
    url, options = server.s3()
    server.latency, values = 0.05, np.random.default_rng(0).bytes(40 << 20)
    values = np.frombuffer(values, "u1")
    layout = {"chunks": 1 << 20, "shards": -1, "compressors": None}
    array = shardwise.create_array(
        url, data=values, storage_options=options, max_requests=3, **layout
    )
    assert sum("partNumber" in request.query for request in server.take_log()) >= 8
    assert server.most_in_flight <= 3
    np.testing.assert_array_equal(array[...], values)
