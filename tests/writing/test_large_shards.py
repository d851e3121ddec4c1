"""Shards that are streamed out: multipart uploads, bounded memory, and syncing to disk."""

import asyncio
import os
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwise
from shardwise.format.chunk import ChunkCodec
from shardwise.storage.spool import Spool
from shardwise.store.bucket.s3 import S3Store
from tests.support.faces import as_aio
from tests.support.memory import peak_so_far, traced
from tests.writing.helpers import counting, create, files, reopen, traffic, with_tensorstore

MIB = 1 << 20
VALUES = counting((24, MIB // 4))


def large(place, rows=24, **more):
    shape = (rows, MIB // 4)
    return create(place, shape=shape, chunks=(1, MIB // 4), shards=shape, compressors=None, **more)


def parts(server):
    return [request for request in server.log if "partNumber" in request.query]


@pytest.mark.parametrize("index_location", ["end", "start"])
def test_a_large_shard_goes_up_in_parts(server, bucket, tmp_path, index_location):
    array = large(bucket, index_location=index_location)
    server.take_log()
    server.inject(503, method="PUT", after=1)
    array[...] = VALUES
    assert sorted(request.status for request in parts(server)) == [200] * 5 + [503]
    assert {it.method for it in server.log if it.is_for_chunks} == {"POST", "PUT"}
    assert not server.uploads
    (tmp_path / "c/0").mkdir(parents=True)
    for key in "zarr.json", "c/0/0":
        (tmp_path / key).write_bytes(server.get(f"data/{key}"))
    assert_array_equal(with_tensorstore(tmp_path), VALUES)


def test_a_large_shard_on_a_real_server(s3):
    array = large(s3, data=VALUES)
    array[3, 3] = -1
    assert np.argwhere(array[...] != VALUES).tolist() == [[3, 3]]


def test_parts_grow_so_that_a_huge_shard_needs_under_ten_thousand(server):
    layout = {"chunks": (1, MIB // 4), "shards": (100_000, MIB // 4), "compressors": None}
    create(server.s3(), shape=VALUES.shape, data=VALUES, **layout)
    assert max(request.received for request in parts(server)) * 10_000 > 100_000 * MIB


@pytest.mark.parametrize("index_location", ["end", "start"])
def test_a_large_edge_shard_is_one_conditional_put_from_a_file(server, bucket, index_location):
    layout = {"chunks": (1, MIB // 4), "shards": (100, MIB // 4), "compressors": None}
    layout |= {"index_location": index_location, "max_memory": "16MiB"}
    array = create(bucket, shape=(96, MIB // 4), **layout)
    with mock.patch.object(Spool, "whole", autospec=True, side_effect=Spool.whole) as whole:
        array[...] = np.arange(1, 97)[:, None]
    assert whole.call_count == 1
    assert [it.if_absent for it in server.log if it.received > MIB] == [True]
    assert array[:, 7].tolist() == [*range(1, 97)]


def test_an_edge_shard_past_the_largest_put_needs_a_single_writer(server, monkeypatch):
    monkeypatch.setattr(S3Store, "_largest_put", 20 * MIB)
    layout = {"chunks": (1, MIB // 4), "shards": (100, MIB // 4), "compressors": None}
    array = create(server.s3(), shape=VALUES.shape, **layout)
    with pytest.raises(ValueError, match="single_writer=True"):
        array[...] = VALUES
    assert not array[...].any()
    reopen(server.s3(), single_writer=True)[...] = VALUES
    assert_array_equal(array[...], VALUES)


def test_a_refused_part_aborts_the_upload(server, bucket):
    array = large(bucket)
    server.inject(403, method="PUT", after=1)
    with pytest.raises(PermissionError, match="c/0/0"):
        array[...] = VALUES
    assert parts(server)
    assert not server.uploads
    assert "data/c/0/0" not in server.objects


def fail_from_row(monkeypatch, row):
    def encode(codec, stack):
        if stack[0, 0, 0] >= VALUES[row, 0]:
            raise MemoryError
        return real(codec, stack)

    real = ChunkCodec.encode
    monkeypatch.setattr(ChunkCodec, "encode", encode)


def test_a_failure_to_encode_aborts_the_upload(server, bucket, monkeypatch):
    array = large(bucket)
    array[0, 0] = -1
    fail_from_row(monkeypatch, 22)
    with pytest.raises(MemoryError):
        array[...] = VALUES
    assert "DELETE" in {request.method for request in server.log}
    assert not server.uploads
    assert array[0, :2].tolist() == [-1, 0]


def test_a_failure_to_encode_leaves_no_file(tmp_path, monkeypatch):
    array = large(tmp_path)
    array[0, 0] = -1
    before = files(tmp_path)
    fail_from_row(monkeypatch, 22)
    with pytest.raises(MemoryError):
        array[...] = VALUES
    assert files(tmp_path) == before


async def test_cancelling_aborts_the_upload(server, bucket):
    array = as_aio(large(bucket, rows=48, max_memory="16MiB"))
    loop = asyncio.get_running_loop()
    writing = asyncio.create_task(array.write(..., 1))
    server.inject(lambda _: loop.call_soon_threadsafe(writing.cancel) and 0.3, method="PUT")
    with pytest.raises(asyncio.CancelledError):
        await writing
    assert parts(server)
    assert not server.uploads
    assert "data/c/0/0" not in server.objects
    assert array._handle.stored.budget.used == 0


@pytest.mark.usefixtures("steady")
def test_a_partial_write_past_the_largest_put_is_refused_without_a_download(server, monkeypatch):
    monkeypatch.setattr(S3Store, "_largest_put", 20 * MIB)
    array = large(server.s3(), data=VALUES, max_memory="64MiB")
    server.take_log()
    with pytest.raises(ValueError, match="write whole shards"):
        array[0, 0] = -1
    assert traffic(server) == ["HEAD c/0/0"]


def test_a_large_shard_of_fill_is_deleted_without_an_upload(server, bucket):
    array = large(bucket)
    server.take_log()
    array[...] = 0
    assert traffic(server) == ["DELETE c/0/0"]


@pytest.mark.parametrize("index_location", ["end", "start"])
def test_memory_does_not_follow_the_size_of_a_local_shard(tmp_path, index_location):
    array = large(tmp_path, rows=128, index_location=index_location, max_memory="16MiB")
    values = np.arange(1, 129, dtype="uint8")[:, None]  # each chunk must be made and converted
    with traced():
        array[...] = values
        array[[0, 64, 127], [0, 1, 2]] = -1
        peak = peak_so_far()
    assert peak < 32 * MIB
    assert array[[0, 1, 64, 127], :3].tolist() == [
        [-1, 1, 1],
        [2] * 3,
        [65, -1, 65],
        [128, 128, -1],
    ]


@pytest.fixture
def synced(monkeypatch, tmp_path):
    """The inode of everything synced, each with whether it had its final name by then."""
    log, real = [], os.fsync

    def fsync(descriptor):
        named = {path.stat().st_ino for path in tmp_path.rglob("[!.]*")}
        log.append((inode := os.fstat(descriptor).st_ino, inode in named))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    return log


@pytest.mark.parametrize("mode", ["at once", "streamed"])
def test_fsync_syncs_the_file_before_it_is_named_and_the_folder_after(
    request, tmp_path, synced, mode
):
    if mode == "streamed":
        request.getfixturevalue("streamed")

    def check(name, *new_folders):
        path = tmp_path / name
        assert synced[-2:] == [(path.stat().st_ino, False), (path.parent.stat().st_ino, True)]
        for folder in new_folders:
            assert (tmp_path / folder).parent.stat().st_ino in dict(synced[:-2])
        synced.clear()

    array = create(tmp_path / "a", shards=(8, 8), fsync=True)
    assert synced.pop() == ((tmp_path / "a").stat().st_ino, True)  # the marker has gone
    check("a/zarr.json", "a")
    array[...] = 1
    check("a/c/0/0", "a/c", "a/c/0")
    for index in ..., (0, 0):
        array[index] = 2
        check("a/c/0/0")
    array.attrs["a"] = 1
    check("a/zarr.json")
    array[...] = 0
    assert synced == [((tmp_path / "a/c/0").stat().st_ino, True)]


def test_fsync_is_off_by_default_and_passes_to_a_groups_members(tmp_path, synced):
    shardwise.create_group(tmp_path).create_array("a", data=[1, 2])
    reopen(tmp_path / "a")[0] = 3
    assert synced == []
    shardwise.open_group(tmp_path, "r+", fsync=True)["a"][0] = 4
    assert len(synced) == 2
