import contextlib
import os
import signal
import socket

import distributed
import pytest

import shardwise
from shardwise.conversion import cluster as on_cluster
from tests.conversion.helpers import assert_holds, counting, files, v2_array


def test_a_worker_is_killed_midway(src, dst, server, monkeypatch):
    monkeypatch.setattr(on_cluster, "TASK_REGIONS", 2)
    values = v2_array(src, counting((64, 64)), (4, 4))
    server.load(src, "data")
    server.latency = 0.01
    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    loopback["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        living, tasks = [*client.run(os.getpid).values()], []

        def progress(share):
            tasks.append(len(cluster.scheduler.tasks))
            if share > 0.3 and len(living) == 2:
                os.kill(living.pop(), signal.SIGKILL)

        shardwise.convert(
            server.http()[0],
            dst,
            shard="8,8",
            compression="zstd",
            verify=True,
            scheduler=cluster.scheduler_address,
            progress=progress,
        )
    assert len(living) == 1
    assert 0 < max(tasks) <= 12  # of 32
    assert_holds(dst, values)


def test_no_scheduler_there(src, dst, monkeypatch):
    monkeypatch.setattr(on_cluster, "CONNECT_SECONDS", 0.2)
    v2_array(src, counting((4,)), (2,))
    with socket.socket() as deaf, pytest.raises(shardwise.StoreError, match="cannot reach"):
        deaf.bind(("127.0.0.1", 0))
        shardwise.convert(src, dst, scheduler=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")
    assert not dst.exists()


def test_a_folder_that_the_workers_do_not_share(src, dst, tmp_path):
    """Each process has a folder of its own at /proc/self/cwd."""
    if not os.path.isdir("/proc/self/cwd"):
        pytest.skip("needs /proc")
    v2_array(src, counting((4,)), (2,))
    shardwise.convert(src, dst)
    before = files(dst)
    (tmp_path / "other").mkdir()
    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    loopback["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **loopback) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        contextlib.chdir(tmp_path),
    ):
        options = {"overwrite": True, "scheduler": cluster.scheduler_address}
        client.run(os.chdir, tmp_path / "other")
        with pytest.raises(ValueError, match="does not see this destination"):
            shardwise.convert(src, f"/proc/self/cwd/{dst.name}", **options)
        assert files(dst) == before
        shardwise.convert(src, dst, shard="none", **options)
    assert_holds(dst, counting((4,)))


def test_what_workers_write_in_an_update_is_not_read_back(src, server):
    url, options = server.s3()
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    loopback["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, processes=False, **loopback) as cluster:
        how = {"scheduler": cluster.scheduler_address, "storage_options": options}
        for rows in 4, 8:
            v2_array(src, counting((rows, 4)), (2, 2), overwrite=True)
            shardwise.convert(src, url, shard="4,4", update=True, **how)
    assert {it.method for it in server.take_log() if it.key == "data/c/1/0"} == {"PUT", "HEAD"}
