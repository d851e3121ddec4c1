"""Arrays in other processes, and what an import costs."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import shardwise

FORKING = """
import json, multiprocessing, sys
import numpy as np
import shardwise

places = json.loads(sys.argv[1])
values = np.arange(256 * 256).astype("i2").reshape(256, 256)
for url, options in places[:-1]:
    shardwise.create_array(url, data=values, chunks=32, shards=128, storage_options=options)
arrays = [shardwise.open_array(url, storage_options=options) for url, options in places]

def check():
    for inherited, (url, options) in zip(arrays, places):
        assert (inherited[...] == values).all(), url
        assert all((a == b).all() for a, b in zip(inherited.iter_many(range(9)), values)), url
        assert (shardwise.open_array(url, storage_options=options)[99:] == values[99:]).all(), url

def child():
    check()
    for url, options in places[:-1]:
        shardwise.open_array(url, "r+", storage_options=options)[0, 0] = 7

check()
worker = multiprocessing.get_context("fork").Process(target=child, daemon=True)
worker.start()
worker.join(60)
assert worker.exitcode == 0
print([int(array[0, 0]) for array in arrays])
"""


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_an_array_that_the_parent_has_read_works_in_a_forked_child(tmp_path, s3, server):
    places = [("memory://a", None), (str(tmp_path), None), s3, server.gcs(), server.http()]
    # The child's memory is its own; its other writes reach the parent.
    assert json.loads(python("-c", FORKING, json.dumps(places))) == [0, 7, 7, 7, 7]


def test_a_pickle_holds_neither_values_nor_indexes(writable):
    url, options = writable
    values = np.random.default_rng(0).random((200, 200))
    shardwise.create_array(url, data=values, chunks=4, storage_options=options)
    array = shardwise.open_array(url, "r+", storage_options=options, cache_bytes="10MB")
    array[...]
    data = pickle.dumps(array)
    assert len(data) < 2000
    copy = pickle.loads(data)
    copy[0] = values[0] = 1
    np.testing.assert_array_equal(copy[...], values)
    np.testing.assert_array_equal(array[...], values)


def test_unpickling_asks_the_store_nothing(server):
    url, options = server.s3()
    group = shardwise.create_group(url, storage_options=options)
    array = group.create_array("a", shape=(3,), dtype="u1", attributes={"n": 1})
    server.take_log()
    group, array = pickle.loads(pickle.dumps((group, array)))
    assert (array.shape, array.attrs["n"], server.log) == ((3,), 1, [])
    assert group.keys() == ["a"]


HEAVY = {
    *("aiohttp", "boto3", "botocore", "dask", "distributed", "matplotlib"),
    *("pandas", "rich", "xarray", "zarr"),
}


@pytest.mark.parametrize(
    ("script", "allowed"),
    [
        ("import shardwise", set()),
        (
            "import shardwise.cli as c; c.commands.main(['--help'], standalone_mode=False)",
            {"click"},
        ),
    ],
)
def test_starting_loads_no_heavy_package_and_no_thread(script, allowed):
    report = "import sys, threading; print(threading.active_count(), *sys.modules)"
    threads, *modules = python("-c", f"{script}; {report}").splitlines()[-1].split()
    assert (HEAVY | {"click"}) & set(modules) == allowed
    assert threads == "1"
