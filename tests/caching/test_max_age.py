import datetime
import json
import math
import time

import numpy as np
import pytest
import zarr

import shardwise
from tests.caching.conftest import VALUES, Bucket, same
from tests.support.tuning import set_wall_clock
from tests.writing.helpers import create, reopen


@pytest.fixture
def later():
    def move(seconds):
        set_wall_clock(lambda: time.time() + seconds)

    return move


@pytest.mark.parametrize("max_age", [100, datetime.timedelta(seconds=100)])
@pytest.mark.parametrize("shards", [(16, 32, 32), None])
@pytest.mark.usefixtures("steady")
def test_chunks_and_absences_are_trusted_for_that_long(server, later, shards, max_age):
    values = VALUES.copy()
    values[8:] = 0  # an absent chunk, and absent shards
    array = (bucket := Bucket(server, data=values, shards=shards)).open(max_age=max_age)
    point = np.s_[0:24:8, 0, 0]
    array[point]
    bucket.stranger()[point] = -1
    server.take_log()
    later(90)
    same(array[point], values[point])
    assert bucket.methods() == [] and array.stats.checks_saved == (2 if shards else 3)
    later(110)
    assert array[point].tolist() == [-1] * 3


@pytest.mark.usefixtures("steady")
def test_a_check_renews_the_trust_and_a_clock_that_is_set_back_ends_it(bucket, later):
    array = bucket.open(max_age=100)
    array[0]
    bucket.methods()
    for seconds, expected in (110, ["HEAD"]), (200, []), (50, ["HEAD"]):
        later(seconds)
        array[0]
        assert bucket.methods() == expected


def test_a_read_that_needs_more_than_is_cached_takes_all_from_the_new_version(bucket):
    array = bucket.open(max_age=math.inf)
    array[0]
    bucket.stranger()[:16] = -1
    assert (array[7:9] == -1).all()


def test_a_handle_without_max_age_is_not_served_what_another_trusts(bucket):
    bucket.open(max_age=math.inf)[0]
    bucket.stranger()[0] = -1
    assert (bucket.open()[0] == -1).all()


@pytest.mark.parametrize("options", [{}, {"cache_bytes": "1MiB"}, {"cache_dir": "cache"}], ids=str)
def test_a_process_sees_its_own_changes(bucket, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    array, other = (bucket.open("r+", max_age=math.inf, **options) for _ in range(2))
    for writer, value in (array, -1), (other, -2):
        array[63]
        writer[63] = value
        assert (array[63] == value).all()
    array.resize((48, 32, 32))
    array.resize((64, 32, 32))
    assert not array[63].any()
    array[0]
    layout = {"chunks": array.chunks, "shards": array.shards, "compressors": "crc32c"}
    layout |= {"shape": array.shape, "overwrite": True, "max_age": math.inf}
    assert not create(bucket.place, **layout, **options)[0].any()


def test_refresh_ends_the_trust(bucket):
    array = bucket.open(max_age=math.inf)
    array[0]
    bucket.stranger()[0] = -1
    array.refresh()
    assert (array[0] == -1).all()


def test_a_longer_shape_never_shows_an_old_absence(server):
    bucket = Bucket(server, shards=(128, 32, 32))
    bucket.open(max_age=math.inf)[63]
    bucket.stranger().append(VALUES[:1])
    same(bucket.open(max_age=math.inf)[64], VALUES[0])


@pytest.mark.parametrize(
    ("shards", "max_age", "cached"),
    [
        ((16, 32, 32), math.inf, True),
        ((16, 32, 32), 100, False),
        (None, 100, True),
        (None, 0, False),
    ],
)
@pytest.mark.usefixtures("steady")
def test_a_host_without_versions(server, shards, max_age, cached):
    """An old index with new bytes would give wrong values, unless the data never changes."""
    Bucket(server, shards=shards)
    server.etags = None
    array = shardwise.open_array(server.http()[0], max_age=max_age)
    array[0]
    server.take_log()
    same(array[1], VALUES[1])
    assert bool(server.take_log()) != cached


def test_an_index_without_a_version_is_not_passed_to_a_reader_that_expects_change(server, tmp_path):
    shape, key = (64, 256, 256), "data/c/0/0/0"
    layout = {"chunks": (1, 256, 256), "shards": shape, "compressors": None}
    create(server.s3(), data=np.ones(shape, "u1"), shape=shape, dtype="u1", **layout)
    server.etags, url = None, server.http()[0]
    shardwise.open_array(url, max_age=math.inf, cache_dir=tmp_path, cache_bytes=0)[0]
    server.put(key, b"\2" * math.prod(shape) + server.get(key)[math.prod(shape) :])
    array = shardwise.open_array(url, max_age=60, cache_dir=tmp_path, cache_bytes=0)
    assert array[[0, 40], 0, 0].tolist() == [2, 2]


def test_a_cache_on_the_way_to_a_web_host_is_told_to_check(server):
    Bucket(server)
    server.take_log()
    shardwise.open_array(server.http()[0])[0]
    assert {request.headers.get("cache-control") for request in server.log} == {"max-age=0"}


def test_overwriting_a_group_ends_the_trust_in_its_members(server):
    url, account = server.s3()
    root = shardwise.create_group(url, storage_options=account, max_age=np.timedelta64(5, "m"))
    member = root.create_array("a/b", data=VALUES)
    assert member[0].any() and member[0].any() and member.stats.checks_saved
    shardwise.create_group(url, storage_options=account, overwrite=True)
    with pytest.raises(shardwise.NotFoundError, match="no longer exists"):
        member[0]


def test_a_new_packing_never_meets_old_values(server, tmp_path):
    url, options = server.s3()
    for scale in 2, 4:
        values, attributes = np.full(4, 8 // scale), {"scale_factor": scale}
        zarr.create_array(tmp_path / "a", data=values, attributes=attributes, overwrite=True)
        server.load(tmp_path / "a", "data")
        array = shardwise.open_array(url, storage_options=options, max_age=600, cache_dir=tmp_path)
        assert (array[:] * array.attrs["scale_factor"]).tolist() == [8] * 4


def test_growing_erases_what_the_cache_takes_for_absent(server, tmp_path):
    url, options = server.s3()
    trusting = {"storage_options": options, "max_age": math.inf, "cache_dir": tmp_path}
    create(server.s3(), shape=(4, 2), shards=None)
    assert not shardwise.open_array(url, **trusting)[...].any()
    reopen(server.gcs())[...] = 1  # by another way, as from another process
    shrunk = json.loads(server.get("data/zarr.json")) | {"shape": [2, 2]}
    server.put("data/zarr.json", json.dumps(shrunk).encode())  # as by a tool that erases nothing
    shardwise.open_array(url, "r+", **trusting).resize((4, 2))
    assert reopen(server.gcs())[...].tolist() == [[1, 1], [1, 1], [0, 0], [0, 0]]
