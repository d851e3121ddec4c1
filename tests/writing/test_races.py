"""Calls on one open array that overlap, in an order that the store enforces."""

import asyncio
import threading

import numpy as np
import pytest

from shardwise import aio
from shardwise.concurrency.tuning import Rule
from shardwise.handles import array as array_handle
from tests.service.running import until
from tests.support.tuning import tune
from tests.writing.helpers import counting, create, reopen
from tests.writing.stores import Wrapped

FRAMES = counting((40, 4))


class Pausing(Wrapped):
    """Can hold back one write before it is made, or one read before it is answered."""

    _next = None

    def pause_next(self, *request):
        self._next, self.reached, self.go_on = request, threading.Event(), threading.Event()

    async def _pause(self, *request):
        if request == self._next:
            self._next = None
            self.reached.set()
            await asyncio.to_thread(self.go_on.wait, 30)

    async def read(self, key, *arguments, **named):
        reply = await super().read(key, *arguments, **named)
        await self._pause("read", key)
        return reply

    async def write(self, key, body, **conditions):
        await self._pause("write", key)
        return await super().write(key, body, **conditions)


@pytest.fixture
def store(tmp_path):
    create(tmp_path / "a", shape=(0, 4))
    tune(without={Rule.HEDGE})  # or a second request would pass the one that is paused
    return Pausing(str(tmp_path / "a"))


async def start(call, store, *request):
    """A task that has got as far as that request."""
    store.pause_next(*request)
    task = asyncio.create_task(call)
    assert await asyncio.to_thread(store.reached.wait, 30)
    return task


async def test_frames_appended_after_a_cancelled_flush_are_kept(store):
    array = await aio.open_array(store, "r+")
    async with array.appender() as frames:
        await frames.append(FRAMES[:2])
        (await start(frames.flush(), store, "write", "c/0/0")).cancel()
        await frames.append(FRAMES[2:4])
        await asyncio.sleep(0.2)  # time for the shard's second half to overtake its first
        store.go_on.set()
    np.testing.assert_array_equal(await array.read(), FRAMES[:4])


async def test_a_slow_refresh_does_not_hide_what_an_appender_has_flushed(store):
    array = await aio.open_array(store, "r+")
    async with array.appender() as frames:
        await frames.flush()  # so that the appender reads nothing more by itself
        refreshing = await start(array.refresh(), store, "read", "zarr.json")
        await frames.append(FRAMES[:4])
        await asyncio.wait([flushing := asyncio.create_task(frames.flush())], timeout=0.2)
        store.go_on.set()
        await asyncio.gather(refreshing, flushing)
        assert array.shape == (4, 4)


async def test_a_slow_appender_does_not_hide_an_append_as_it_begins(store):
    array = await aio.open_array(store, "r+")
    beginning = await start(array.appender().__aenter__(), store, "read", "zarr.json")
    await asyncio.wait([appending := asyncio.create_task(array.append(FRAMES[:4]))], timeout=0.2)
    store.go_on.set()
    await asyncio.gather(beginning, appending)
    assert array.shape == (4, 4)


async def test_a_partial_write_does_not_bring_back_a_shard_that_was_cleared(minio):
    """MinIO lets a write with If-Match land on a key that has been deleted."""
    rival, expected = create(minio, data=counting((8, 8))), counting((8, 8))
    array = await aio.open_array(store := Pausing(*minio), "r+")
    writing = await start(array.write((0, 0), 99), store, "write", "c/0/0")
    rival[:4, :4] = expected[:4, :4] = 0
    store.go_on.set()
    await writing
    expected[0, 0] = 99
    np.testing.assert_array_equal(reopen(minio)[...], expected)


async def test_clearing_a_shard_does_not_erase_a_write_that_saw_it_cleared(minio):
    rival = create(minio, data=counting((8, 8)))
    tune(grace=2.0)
    elsewhere = minio[1] | {"endpoint": minio[1]["endpoint"] + "/"}  # or the two would take turns
    array = await aio.open_array(minio[0], "r+", storage_options=elsewhere)
    rival[7, 7] = 1  # so that the endpoint has been checked
    clearing = asyncio.create_task(array.write(np.s_[:4, :4], 0))

    def write_after_it():
        until(lambda: not rival[:4, :4].any())
        rival[0, 0] = 5

    await asyncio.gather(clearing, asyncio.to_thread(write_after_it))
    assert rival[0, :2].tolist() == [5, 0]


def test_a_thread_that_is_late_to_notice_a_fork_spares_an_open_batch(tmp_path, monkeypatch):
    array, real = create(tmp_path), array_handle.HeldWrites
    late, go_on = threading.Event(), threading.Event()

    def slow_at_first(budget):
        if not late.is_set():
            late.set()
            assert go_on.wait(30)
        return real(budget)

    array._handle.stored.runtime = None  # another than this process's, as in a forked child
    monkeypatch.setattr(array_handle, "HeldWrites", slow_at_first)
    (reader := threading.Thread(target=array.read)).start()
    assert late.wait(30)
    with array.batch():
        array[0] = 7
        go_on.set()
        reader.join()
    assert (reopen(tmp_path)[0] == 7).all()


@pytest.mark.parametrize("cache", ["memory", "disk"])
def test_a_reader_with_max_age_follows_an_appender_by_refreshing(server, tmp_path, cache):
    array = create(server.s3(), shape=(0, 4))
    options = {"cache_dir": tmp_path} if cache == "disk" else {"cache_bytes": "1MiB"}
    reader = reopen(server.gcs(), "r", max_age=float("inf"), **options)
    with array.appender() as frames:
        for stop in range(3, 16, 3):  # so that most flushes leave a shard unfinished
            frames.append(FRAMES[stop - 3 : stop])
            frames.flush()
            np.testing.assert_array_equal(reader[...], FRAMES[: stop - 3])
            reader.refresh()
            np.testing.assert_array_equal(reader[...], FRAMES[:stop])
