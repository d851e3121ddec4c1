"""How a whole read adapts to a modelled link."""

import asyncio
import threading

import numpy as np
import pytest

import shardwise
from shardwise import aio
from shardwise.engine.decoding import Decode
from shardwise.errors import ThrottledError, TransientError
from shardwise.store.contract import ObjectInfo, Reply, Store
from shardwise.traffic.warming import warming_pays
from tests.support.tuning import tune
from tests.traffic.virtual import simulate

VALUES = np.random.default_rng(0).integers(1, 255, (200, 16, 4096), "uint8")


class Distant(Store):
    """Files of a folder, behind a latency and a throttle."""

    url = "distant://"
    head = write = delete = list = None

    def __init__(self, folder, latency, capacity=10**6):
        self.latency, self.capacity, self.in_flight, self.log = latency, capacity, 0, []
        self.files = {
            path.relative_to(folder).as_posix(): path.read_bytes()
            for path in folder.rglob("*")
            if path.is_file()
        }

    async def read(self, key, start=0, stop=None, *, version=None):
        refused = self.in_flight >= self.capacity
        self.in_flight += not refused
        await asyncio.sleep(self.latency)
        if refused:
            raise ThrottledError("slow down")
        self.in_flight -= 1
        self.log.append((start, stop))
        return Slice(self.files[key], start, stop)


class Slice(Reply):
    def __init__(self, data, start, stop):
        self.info, self._body = ObjectInfo(len(data), "1"), data[start:stop]
        self.start = slice(start, stop).indices(len(data))[0]

    async def stream(self):
        yield self._body


def read(store, selection, **options):
    """The traffic and the seconds of one read, which must give the right values."""
    seen = []

    async def scenario(client, loop):
        array = await aio.open_array(store, **options)
        np.testing.assert_array_equal(await array.read(selection), VALUES[selection])
        seen.append(array.stats)

    seconds = simulate(store, scenario)[1]
    return seen[0], seconds


@pytest.fixture
def shards(tmp_path):
    shardwise.create_array(
        tmp_path, data=VALUES, chunks=(1, 1, 4096), shards=(1, 16, 4096), compressors=None
    )
    return tmp_path


def test_the_last_indexes_do_not_wait_for_the_first_shards(shards):
    stats, seconds = read(Distant(shards, 0.025), np.s_[:, 0], max_overfetch=1)
    assert stats.limit > 140 and 0 < stats.requests - 400 <= 4  # opening, and the checks
    assert seconds < 4.1 * 0.025


@pytest.mark.parametrize(
    ("capacity", "requests"), [(10**6, range(380, 402)), (20, range(200, 280))]
)
def test_shards_go_whole_under_a_throttle_and_only_there(shards, capacity, requests):
    read(store := Distant(shards, 0.05, capacity), np.s_[:, 0])
    assert len(store.log) - 2 in requests


def test_max_overfetch_holds_under_a_throttle(shards):
    stats, _ = read(Distant(shards, 0.05, 20), np.s_[:, 0], max_overfetch=1)
    metadata = stats.bytes - 200 * (4096 + 16 * 16 + 4)  # opening, and one check or two
    assert metadata / (shards / "zarr.json").stat().st_size in (2, 3)


@pytest.mark.parametrize(
    ("latency", "selection", "warms"),
    [(0.2, np.s_[::2], True), (0.03, np.s_[::2], False), (0.2, np.s_[:100], False)],
)
def test_connections_open_early_for_a_scattered_read_on_a_distant_link(
    tmp_path, latency, selection, warms
):
    shardwise.create_array(
        tmp_path, data=VALUES, chunks=(1, 16, 4096), shards=VALUES.shape, compressors=None
    )
    read(store := Distant(tmp_path, latency), selection)
    touches = [bounds == (0, 1) for bounds in store.log if bounds[1]]
    assert any(touches) == warms
    assert touches == sorted(touches, reverse=True)


def test_no_more_connections_are_opened_early_once_that_has_failed(tmp_path):
    class Crowded(Distant):
        async def read(self, key, start=0, stop=None, *, version=None):
            if (start, stop) == (0, 1):
                raise TransientError("too many connections")
            return await super().read(key, start, stop)

    async def scenario(client, loop):
        array = await aio.open_array(store)
        assert warming_pays(client.endpoint)
        np.testing.assert_array_equal(await array.read(np.s_[::2]), VALUES[::2])
        assert not warming_pays(client.endpoint) and not array.stats.retries

    layout = {"chunks": (1, 16, 4096), "shards": VALUES.shape, "compressors": None}
    shardwise.create_array(tmp_path, data=VALUES, **layout)
    simulate(store := Crowded(tmp_path, 0.2), scenario)


@pytest.mark.parametrize(("selection", "off_the_loop"), [(np.s_[:], True), (np.s_[0], False)])
def test_with_cores_to_spare_a_busy_loop_does_not_decode(
    server, monkeypatch, selection, off_the_loop
):
    def decode(demand, *arguments):
        if threading.current_thread().name == "shardwise-worker":
            is_helped.set()
        is_helped.wait(0.1)  # keeps the loop busy, so that replies pile up on any machine
        real(demand, *arguments)

    url, options = server.s3()
    array = shardwise.create_array(
        url, data=VALUES[:64], chunks=(1, 16, 4096), shards=None, storage_options=options
    )
    real, is_helped = Decode._decode, threading.Event()
    monkeypatch.setattr(Decode, "_decode", decode)
    tune(cores=16)
    np.testing.assert_array_equal(array[selection], VALUES[:64][selection])
    assert is_helped.is_set() == off_the_loop
