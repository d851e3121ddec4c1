"""Disks that fill up, refuse or go away, and servers that fail in the middle of a job."""

import concurrent.futures
import errno
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import shardwise
from shardwise.errors import StoreError
from tests.support.s3_servers import BUCKET, S3Server, minio_binary
from tests.trust.samples import VALUES, files_of, sharded, v3

pytestmark = pytest.mark.slow


def noise(*shape):
    return np.random.default_rng(0).integers(1, 256, shape, "u1")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("side", [64, 4096])  # the larger shard is streamed
@pytest.mark.parametrize("location", ["end", "start"])
def test_a_full_disk_leaves_the_old_shard(tmp_path, monkeypatch, side, location):
    layout = {"chunks": (side // 4, side), "shards": (side, side), "index_location": location}
    array = shardwise.create_array(tmp_path, data=(old := noise(side, side)), **layout)
    before, descriptors, writev = contents(tmp_path), len(os.listdir("/proc/self/fd")), os.writev

    def fill_up(descriptor, buffers):
        writev(descriptor, [buffers[0][:10]])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def refused(write):
        with pytest.raises(StoreError, match="No space left") as caught:
            write()
        assert caught.value.errno == errno.ENOSPC

    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", fill_up)
        refused(lambda: array.write(..., ~old))
        refused(lambda: array.write((0, 0), 0))
        refused(lambda: array.attrs.update(a=1))
    if location == "start" and side == 4096:
        with monkeypatch.context() as patch:
            patch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
            refused(lambda: array.write(..., ~old))
    assert contents(tmp_path) == before
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    array[...] = ~old
    assert (array[...] == ~old).all()


WITHOUT_RIGHTS = """
import os, sys, pytest, shardwise
from shardwise.errors import AccessDeniedError

array = shardwise.open_array(sys.argv[1], "r+")
array[0, 0] = array[0, 0]  # loads what is imported late, while we still may
os.chmod(sys.argv[1] + "/c/1/1", 0)
for folder, _, _ in os.walk(sys.argv[1]):
    os.chmod(folder, 0o555)
if os.getuid() == 0:
    os.setuid(65534)
for attempt in (
    lambda: array.write((0, 0), 5),
    lambda: array.write((slice(4), slice(4)), 5),
    lambda: array.write((slice(4), slice(4)), 0),
    lambda: array.attrs.update(a=1),
    lambda: shardwise.create_array(sys.argv[1] + "/new", shape=1, dtype="u1"),
    lambda: array[...],
    lambda: array[7, 7],
):
    with pytest.raises(AccessDeniedError, match=sys.argv[1]):
        attempt()
assert array[0, :4].tolist() == [1, 2, 3, 4]
"""


def test_a_read_only_folder_and_an_unreadable_shard():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is closed to other users
        shardwise.create_array(folder, data=VALUES, chunks=(2, 2), shards=(4, 4))
        before = contents(folder)
        subprocess.run([sys.executable, "-c", WITHOUT_RIGHTS, folder], check=True)
        os.chmod(f"{folder}/c/1/1", 0o644)
        assert contents(folder) == before


def link_to_nothing(path):
    path.symlink_to(path.with_name("elsewhere"))


@pytest.mark.parametrize(
    ("name", "in_its_place", "cause"),
    [
        ("c/1/1", link_to_nothing, "c/1/1: is a link to something that is not there"),
        ("c", link_to_nothing, "c: is a link to something that is not there"),
        ("c/1/1", Path.mkdir, "c/1/1: should be a file"),
        ("c/1", Path.touch, "c/1: should be a folder"),
        ("", lambda path: None, "data.*(gone|No such|no longer exists)"),
    ],
)
def test_only_what_was_never_written_reads_as_fill(disk, name, in_its_place, cause):
    disk.put(files_of(v3([sharded()])))
    array, path = disk.open("r+"), disk.url / name
    path.rename(disk.url.with_name("away"))
    in_its_place(path)
    for selection in (..., (7, 7), np.s_[5:, 5:]):
        with pytest.raises(StoreError, match=cause):
            array[selection]
    with pytest.raises(StoreError, match=cause):
        array[7, 7] = 1


def test_links_are_followed_but_not_round_and_round(tmp_path):
    group = shardwise.create_group(tmp_path / "root")
    array = group.create_array("g/a", data=VALUES, chunks=(4, 8), shards=None)
    shutil.move(tmp_path / "root/g/a/c/1", tmp_path / "far")
    links = {
        "g/a/c/1": "far",
        "g/up": "root",
        "g/a/c/up": "root/g/a",
        "g/a/c/top": "",
        "o": "root/o",
    }
    for name, target in links.items():
        (tmp_path / "root" / name).symlink_to(tmp_path / target)
    assert array.stored_chunks() == [(0, 0), (1, 0)]
    assert (array[...] == VALUES).all()
    (tmp_path / "root/o").unlink()
    shardwise.consolidate_metadata(tmp_path / "root")
    assert [*shardwise.open_group(tmp_path / "root/g").keys()] == ["a"]


def test_streamed_writes_and_reads_through_real_sockets_under_faults(server):
    url, options = server.s3()
    values = noise(2, 12, 1 << 20)
    layout = {"chunks": (1, 1, 1 << 18), "shards": (1, 12, 1 << 20), "compressors": None}
    server.inject_randomly(seed=1, rate=0.15)
    array = shardwise.create_array(url, data=values, storage_options=options, **layout)
    array[:, 3, :9] = values[:, 3, :9] = 0
    assert (array[...] == values).all()
    assert array.stats.retries and any("uploadId" in request.query for request in server.log)
    # An upload whose first reply was lost has an id that nobody knows, and no parts.
    assert not any(server.uploads.values())


@pytest.mark.skipif(not minio_binary(), reason="needs MinIO")
def test_minio_restarted_in_the_middle_of_a_job(tmp_path):
    server = S3Server(tmp_path)
    server.start()
    try:
        url, values = f"s3://{BUCKET}/a", noise(64, 4096)
        layout = {"shape": values.shape, "dtype": "u1", "chunks": (2, 512), "shards": (8, 2048)}
        array = shardwise.create_array(url, storage_options=server.options, **layout)

        def write_and_read(row):
            array[row] = values[row]
            assert (array[row] == values[row]).all()

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            jobs = [pool.submit(write_and_read, row) for row in range(64)]
            jobs[8].result()
            server.stop()
            time.sleep(0.2)
            assert not all(job.done() for job in jobs)
            server.start()
            for job in jobs:
                job.result()
        assert (shardwise.open_array(url, storage_options=server.options)[...] == values).all()
    finally:
        server.stop()
