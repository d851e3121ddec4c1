"""The options `timeout` and `max_requests`."""

import asyncio
import contextlib
import dataclasses
import datetime
import json
import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor

import dask.array
import numpy as np
import pytest
import xarray
import zarr

import shardwise
from shardwise import aio
from shardwise.api.node import block
from shardwise.concurrency import waiting
from shardwise.errors import InvalidArgumentError, TimedOutError
from shardwise.handles.opening import new_array
from shardwise.handles.properties import handle_of
from shardwise.nodes.claim import MARKER
from tests.support.tuning import tune

VALUES = np.arange(64 * 64, dtype="u2").reshape(64, 64)
STALL = 600.0  # seconds, past the tests' own timeout


def stored(server, **layout):
    url, options = server.s3()
    layout = {"chunks": (8, 8), "shards": (16, 16)} | layout
    shardwise.create_array(url, data=VALUES, storage_options=options, **layout)
    server.most_in_flight = 0
    return url, options


def with_timeout(node, seconds):
    """Given after opening, which a busy machine may not manage in that time."""
    handle = handle_of(node)
    handle.options = dataclasses.replace(handle.options, timeout=seconds)
    return node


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
def test_a_call_to_a_silent_store_ends_and_the_array_works_on(server, call, monkeypatch):
    url, options = stored(server)
    array = with_timeout(shardwise.open_array(url, "r+", storage_options=options), 0.1)
    monkeypatch.setattr(waiting, "GRACE", 0.05)
    server.inject(STALL, times=None)
    with pytest.raises(TimedOutError, match=r"timeout=0\.1 s") as caught:
        CALLS[call](array)
    assert isinstance(caught.value, TimeoutError)
    server.clear_faults()
    np.testing.assert_array_equal(shardwise.open_array(url, storage_options=options)[...], VALUES)
    np.testing.assert_array_equal(with_timeout(array, 60)[0], VALUES[0])


def test_a_write_that_was_sent_cannot_land_after_its_call_has_timed_out(server):
    url, options = stored(server)
    array = with_timeout(shardwise.open_array(url, "r+", storage_options=options), 0.1)
    server.inject(0.6, method="PUT", key="*/c/*")
    with pytest.raises(TimedOutError):
        array[:16, :16] = 1
    assert all(request.status for request in server.take_log() if request.method == "PUT")


def through_an_appender(array):
    with array.appender() as frames:
        frames.append(VALUES[:1])


def from_dask(array):
    place = handle_of(array).store.with_suffix("-copy")
    shardwise.from_dask(dask.array.from_array(VALUES), place, timeout=0.1)


def assign_itself(array):
    array[...] = array.to_dask() + 1


@pytest.mark.filterwarnings("ignore:.*is left over")
@pytest.mark.parametrize(
    "call",
    [CALLS["write"], CALLS["append"], through_an_appender, from_dask, assign_itself],
    ids=["write", "append", "appender", "from_dask", "assigning dask"],
)
def test_a_store_that_falls_silent_halfway_does_not_hold_up_the_cleaning(server, call, monkeypatch):
    url, options = stored(server)
    array = shardwise.open_array(url, "r+", storage_options=options, max_memory="32KiB")
    monkeypatch.setattr(waiting, "GRACE", 0.05)
    server.inject(lambda _: server.inject(STALL, times=None), method="PUT", key="*/c/*")
    with pytest.raises(TimedOutError):
        call(with_timeout(array, 0.1))


def test_cleaning_that_times_out_does_not_hide_the_error_before_it(server, monkeypatch):
    url, options = server.s3()
    monkeypatch.setattr(waiting, "GRACE", 0.05)
    new = new_array(url, {"shape": 1, "dtype": "u1", "storage_options": options})
    block(new.begin())
    new.options = dataclasses.replace(new.options, timeout=0.1)
    server.inject(STALL, times=None)
    with pytest.raises(ZeroDivisionError):
        try:
            raise ZeroDivisionError
        except ZeroDivisionError as error:  # as in `from_dask`
            block(new.abandon(error))
            raise


def test_a_batch_that_times_out_shows_the_error_that_ended_its_block(server):
    url, options = stored(server)
    array = with_timeout(shardwise.open_array(url, "r+", storage_options=options), 0.1)
    server.inject(STALL, times=None)
    with pytest.raises(TimedOutError) as caught, array.batch():
        array[0] = 1
        raise ZeroDivisionError("in the block")
    assert "ZeroDivisionError: in the block" in "".join(traceback.format_exception(caught.value))


def test_calls_that_each_time_out_within_a_lease_still_take_over_from_a_dead_writer(server):
    url, options = stored(server)
    tune(lease=0.5)
    left = {"appending": [0, 1], "run": "dead", "renewal": 1, "process": None}
    server.put(key := f"data/{MARKER}", json.dumps(left).encode())
    marker = server.objects[key]
    array = with_timeout(shardwise.open_array(url, "r+", storage_options=options), 0.1)
    while server.objects.get(key) is marker:  # or until the tests' own timeout
        with contextlib.suppress(TimedOutError):
            array.append(VALUES[:1])
    with_timeout(array, None).append(VALUES[1:2])
    np.testing.assert_array_equal(array[[0, -1]], VALUES[:2])


def test_opening_creating_and_members_are_timed_too(server):
    url, options = server.s3()
    shardwise.create_group(url, storage_options=options).create_array("a", data=VALUES)
    given = {"storage_options": options, "timeout": datetime.timedelta(seconds=0.1)}
    group = with_timeout(shardwise.open_group(url, storage_options=options), 0.1)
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
    array = with_timeout(await aio.open_array(url, storage_options=options), 0.1)
    server.inject(STALL, times=None)
    with pytest.raises(TimedOutError):
        await array.read()
    assert not asyncio.current_task().cancelling()
    reading = asyncio.ensure_future(with_timeout(array, 60).read())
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
