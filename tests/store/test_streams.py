"""Streamed writes through `open_store`: their hints, and what a cancellation leaves."""

import asyncio

import pytest

import shardwise
from shardwise.concurrency import waiting
from tests.store.helpers import MIB, Stream, until


def opened(server):
    url, options = server.s3()
    return shardwise.open_store(url, storage_options=options)


async def cancel(write, once):
    task = asyncio.create_task(write)
    await until(once)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_the_hints_of_a_body_reach_the_upload(server):
    server.latency = 0.02
    body = Stream(bytes(18 * MIB), size_hint=10_000 * 6 * MIB, memory=1)
    await opened(server).write("k", body)
    assert [r.received for r in server.log if r.method == "PUT"] == [6 * MIB] * 3
    assert server.most_in_flight == 1


@pytest.mark.parametrize("conditional", [False, True])
async def test_a_write_that_the_server_has_ends_before_its_cancelled_call(server, conditional):
    if conditional:
        server.inject(0.3, method="PUT")
    else:
        server.inject(0.3, method="POST", after=1)
    write = opened(server).write("k", Stream(bytes(11 * MIB)), if_absent=conditional)
    await cancel(write, lambda: server.in_flight and len(server.log) == (1 if conditional else 4))
    assert server.in_flight == 0
    assert server.objects.keys() == {"data/k"}


async def test_an_upload_whose_last_part_stalls_is_never_completed(server, monkeypatch):
    monkeypatch.setattr(waiting, "GRACE", 0.01)
    server.inject(lambda request: request.received == MIB and 1.0, times=None)
    body = Stream(bytes(11 * MIB), size_hint=11 * MIB)
    await cancel(opened(server).write("k", body), lambda: MIB in [r.received for r in server.log])
    await until(lambda: not server.in_flight)
    await asyncio.sleep(0.1)
    assert server.objects == {}
