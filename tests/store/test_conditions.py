"""Look-alikes of S3 that refuse, ignore or misread the conditions of a write."""

import asyncio

import pytest

from shardwise import errors
from shardwise.storage.opening import resolve
from shardwise.store.bucket import store as bucket
from shardwise.store.contract import NoConditionsError
from tests.store.helpers import DATA, Stream, backend
from tests.support.objects import Answer


def storage(server, single_writer=False):
    return resolve(*server.s3(), single_writer=single_writer).parent()


@pytest.mark.parametrize("condition", [{"if_absent": True}, {"version": '"1"'}], ids=str)
async def test_a_501_is_remembered_and_a_single_writer_goes_without(server, condition):
    server.conditions = "unimplemented"
    store, key = backend(server.s3())
    for body in (DATA, stream := Stream(DATA)):
        with pytest.raises(NoConditionsError, match=r"does not implement.*single_writer=True"):
            await store.write(key, body, **condition)
    assert (len(server.log), stream.taken, server.objects) == (1, 0, {})
    await storage(server, single_writer=True).put(key, [DATA], **condition)
    assert (len(server.log), server.get(key)) == (2, DATA)


@pytest.mark.parametrize("probe_fault", [None, 403])
async def test_an_etag_is_sent_without_quotes_once_that_has_worked(server, probe_fault):
    server.conditions, server.probe_fault = "unquoted", lambda _: probe_fault
    store, key = backend(server.s3())
    first = await store.write(key, b"1")
    second = await store.write(key, b"2", version=first)
    server.take_log()
    await store.write(key, b"3", version=second)
    assert [r.status for r in server.log] == [200]
    with pytest.raises(errors.ConflictError):
        await store.write(key, b"4", version=second)
    assert (server.objects.keys(), server.get(key)) == ({key}, b"3")


async def test_a_store_that_refuses_every_version_is_found_out_at_once(server):
    server.probe_fault = refuse = lambda request: request.if_version and 412
    server.inject(refuse, times=None)
    store, key = backend(server.s3())
    version = await store.write(key, b"1")
    for _ in range(2):
        with pytest.raises(NoConditionsError, match="412 although the version has not changed"):
            await store.write(key, b"2", version=version)
    assert [r.method for r in server.log] == ["PUT", "PUT", "HEAD"]


async def test_an_etag_that_changed_and_came_back_is_an_ordinary_conflict(server):
    store, key = backend(server.s3())
    version = await store.write(key, b"1")
    server.inject(412, method="PUT", times=3)
    for _ in range(3):
        with pytest.raises(errors.ConflictError):
            await store.write(key, b"2", version=version)
    await store.write(key, b"2", version=version)
    assert {r.if_version for r in server.log} == {None, version}


@pytest.mark.parametrize("kind", ["s3", "gcs"])
async def test_a_cache_that_shows_an_old_version_is_named(server, kind, monkeypatch):
    monkeypatch.setattr(bucket, "_STUCK_AFTER", 0)
    store, key = backend(getattr(server, kind)())
    version = await store.write(key, b"old")
    cached = server._describe(store.url.partition("//")[2], server.objects[key])
    server.inject(Answer(200, cached, b"old"), method="HEAD", times=None)
    server.put(key, b"new")
    with pytest.raises(errors.StoreError, match="A cache may be serving an old copy"):
        await storage(server).until_no_conflict(lambda: store.write(key, b"", version=version))
    assert server.get(key) == b"new"


@pytest.mark.parametrize("habit", ["honoured", "unquoted", "ignored", "unimplemented"])
async def test_one_probe_serves_all_callers_and_leaves_nothing(server, habit, either_obstore):
    server.conditions = habit
    await storage(server, single_writer=True).require_swap("data/c/0")
    assert server.probes == []
    checks = [storage(server).require_swap(f"data/c/{n}") for n in range(5)]
    outcomes = await asyncio.gather(*checks, return_exceptions=True)
    expected = type(None) if habit in ("honoured", "unquoted") else NoConditionsError
    assert {type(outcome) for outcome in outcomes} == {expected}
    [scratch] = {request.key for request in server.probes}
    assert scratch.rpartition("/")[0] == "data/c"
    assert len(server.probes) <= 9
    assert (server.objects, server.log) == ({}, [])


@pytest.mark.parametrize("header", ["if-match", "if-none-match"])
async def test_ignoring_either_condition_is_noticed(server, header):
    server.probe_fault = lambda request: request.headers.pop(header, None) and None
    with pytest.raises(NoConditionsError, match=rf"(?i)ignores the condition \({header}\)"):
        await storage(server).require_swap("data/k")


@pytest.mark.parametrize("step", range(6))
async def test_a_probe_outlives_a_lost_reply(server, step):
    server.probe_fault = lambda _: "lost" if len(server.probes) == step + 1 else None
    server.conditions = "ignored"
    with pytest.raises(NoConditionsError):
        await storage(server).require_swap("data/k")
    assert server.objects == {}


@pytest.mark.parametrize(("method", "status"), [("PUT", 403), ("DELETE", 403), ("PUT", 500)])
async def test_a_probe_that_proves_nothing_refuses_nothing(server, method, status):
    server.probe_fault = lambda request: status if request.method == method else None
    await storage(server).require_swap("data/k")
    assert server.probes and server.objects == {}


async def test_only_look_alikes_of_s3_are_probed(server):
    await backend(server.gcs())[0].check_conditions("data/k")
    assert server.probes == []
