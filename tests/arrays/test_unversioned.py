"""Without versions, a shard that is rewritten with an identical index is still never mixed."""

import itertools

import numpy as np
import pytest
import zarr
from zarr.core.buffer import cpu
from zarr.storage import MemoryStore

import shardwise
from shardwise.concurrency.tuning import Rule
from tests.support.tuning import tune
from tests.writing.helpers import counting

OLD, KEY = counting((16, 64)), "c/0/0"
NEW = -OLD


def files_of(values):
    zarr.create_array(found := {}, data=values, chunks=(1, 64), shards=(16, 64), compressors=None)
    return {key: data.to_bytes() for key, data in found.items()}


OLD_FILES, NEW_SHARD = files_of(OLD), files_of(NEW)[KEY]


class Adapted(MemoryStore):
    """A store of zarr-python's that shardwise does not know."""

    before_get = staticmethod(lambda: None)

    async def get(self, key, prototype=None, byte_range=None):
        if key == KEY:
            self.before_get()
        return await super().get(key, prototype, byte_range)

    def put(self, key, data):
        self._store_dict[key] = cpu.Buffer.from_bytes(data)


@pytest.fixture(params=["web host", "adapted"])
def rewritten(request):
    """Makes a place whose shard is rewritten once so many requests for it have been answered."""
    tune(without={Rule.WHOLE_SHARD}, gap=0, least_spooled=160)

    def on_a_host(after):
        server, folder = request.getfixturevalue("server"), f"after-{after}"
        server.etags = None
        for key, data in OLD_FILES.items():
            server.put(f"{folder}/{key}", data)
        key = f"{folder}/{KEY}"
        server.inject(lambda _: server.put(key, NEW_SHARD) and None, key=key, after=after)
        return server.http(folder)[0]

    def adapted(after):
        store, requests = Adapted(), itertools.count()
        for key, data in OLD_FILES.items():
            store.put(key, data)
        store.before_get = lambda: next(requests) == after and store.put(KEY, NEW_SHARD)
        return store

    return on_a_host if request.param == "web host" else adapted


def which(got, old, new):
    assert np.array_equal(got, old) or np.array_equal(got, new), "a mixture"
    return "old" if np.array_equal(got, old) else "new"


def test_chunks(rewritten):
    arrays = (shardwise.open_array(rewritten(after)) for after in range(10))
    assert {which(array[::7], OLD[::7], NEW[::7]) for array in arrays} == {"old", "new"}


async def test_ranges(rewritten):
    ranges, seen = [(0, 10), (1000, 1010), (3000, 3010)], set()
    old, new = ([it[slice(*span)] for span in ranges] for it in (OLD_FILES[KEY], NEW_SHARD))
    for after in range(8):
        got = await shardwise.open_store(rewritten(after)).read_ranges(KEY, ranges)
        seen.add(which(got, old, new))
    assert seen == {"old", "new"}


def test_a_large_shard_that_is_read_through_a_file(rewritten):
    tune(pinned_attempts=0)
    arrays = (shardwise.open_array(rewritten(after), max_memory=4096) for after in range(4))
    assert {which(array[...], OLD, NEW) for array in arrays} == {"old", "new"}


@pytest.mark.parametrize("rewritten", ["adapted"], indirect=True)
def test_a_large_shard_that_is_changed_through_a_file(rewritten):
    seen = set()
    for after in range(4):
        store = rewritten(after)
        shardwise.open_array(store, "r+", max_memory=4096, single_writer=True)[0, 0] = 0
        store.before_get = lambda: None
        seen.add(which(zarr.open_array(store)[1:], OLD[1:], NEW[1:]))
    assert seen == {"old", "new"}
