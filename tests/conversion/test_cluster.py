import os
import signal
import socket

import distributed
import pytest

import shardwise
from tests.conversion.helpers import assert_holds, counting, v2_array


def test_a_worker_is_killed_midway(src, dst, server, monkeypatch):
    monkeypatch.setattr("shardwise.conversion.cluster.TASK_TILES", 2)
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
    monkeypatch.setattr("shardwise.conversion.cluster.CONNECT_SECONDS", 0.2)
    v2_array(src, counting((4,)), (2,))
    with socket.socket() as deaf, pytest.raises(shardwise.StoreError, match="cannot reach"):
        deaf.bind(("127.0.0.1", 0))
        shardwise.convert(src, dst, scheduler=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")
    assert not dst.exists()
