"""One suite for every backend."""

import asyncio
import pickle
import random

import pytest

from shardwise.errors import (
    ConflictError,
    NotFoundError,
    NotListableError,
    ReadOnlyError,
    TransientError,
)
from shardwise.storage.opening import storage_for
from shardwise.store.bucket import extension
from tests.store.helpers import DATA, MIB, Stream, backend, fetch

WRITABLE = ["memory", "local", "s3", "seaweedfs", "s3-double", "gcs", "azure", "copy"]
LARGE = random.Random(1).randbytes(11 * MIB)


@pytest.fixture(params=[*WRITABLE, "http"])
def subject(request, tmp_path, monkeypatch):
    """A store, a key, and a way to put an object there."""
    kind = request.param
    if kind == "copy":  # of obstore, as in a forked child
        monkeypatch.setattr(extension, "obstore", request.getfixturevalue("copy_of_obstore"))
    if kind in ("memory", "local"):
        place = (f"memory://{tmp_path.name}/data" if kind == "memory" else tmp_path, None)
    elif kind in ("s3", "seaweedfs", "azure"):
        url, options = request.getfixturevalue(kind)
        # MinIO may reset a connection after a 412, and a bare backend does not retry.
        fresh = {**options.get("client_options", {}), "pool_max_idle_per_host": "0"}
        place = url, {**options, "client_options": fresh}
    else:
        server = request.getfixturevalue("server")
        place = {"gcs": server.gcs, "http": server.http}.get(kind, server.s3)()
    store, key = backend(place)
    if kind == "azure":  # which declares that it takes no suffix, so the traffic layer steps in
        return storage_for(store, ""), key, store.write
    if kind == "http":
        writer = backend(server.s3())[0]
        return store, key, lambda key, data: writer.write(key.removeprefix("web/"), data)
    return store, key, store.write


writers = pytest.mark.parametrize("subject", WRITABLE, indirect=True)


@pytest.mark.parametrize("data", [DATA, b"x", b""], ids=len)
async def test_a_range_is_a_slice(subject, data):
    store, key, put = subject
    version = await put(key, data)
    assert version is not None
    assert await store.head(key) == (len(data), version)
    spans = [(0, None), (0, 1), (10, 20), (990, 2000), (999, None), (1000, 1001), (5000, None)]
    for start, stop in [*spans, (7, 7), (0, 0), (-1, None), (-68, None), (-5000, None)]:
        for pin in (None, version):
            reply = await store.read(key, start, stop, version=pin)
            assert reply.info == (len(data), version)
            assert reply.start == slice(start, stop).indices(len(data))[0]
            assert bytes(await reply.read()) == data[start:stop]


async def test_a_body_streams_or_is_given_up(subject):
    store, key, put = subject
    await put(key, LARGE[: 6 * MIB])
    (await store.read(key)).close()
    reply = await store.read(key, 3)
    pieces = [bytes(piece) async for piece in reply.stream()]
    reply.close()
    assert len(pieces) > 1
    assert b"".join(pieces) == LARGE[3 : 6 * MIB]


async def test_an_absent_key_is_not_found(subject):
    store, key, _ = subject
    for span in [(), (0, 10), (-10,), (5, 5)]:
        with pytest.raises(NotFoundError, match=key):
            await store.read(key, *span)
    with pytest.raises(NotFoundError):
        await store.head(key)


async def test_a_pinned_read_of_a_replaced_object_conflicts(subject):
    store, key, put = subject
    old = await put(key, DATA)
    await put(key, b"new")
    for span in [(), (0, 2), (-2,), (500, 600), (1, 1)]:
        with pytest.raises(ConflictError):
            await store.read(key, *span, version=old)
        with pytest.raises(ConflictError):
            await store.read(f"{key}-gone", *span, version=old)


async def test_keys_are_literal(subject):
    store, key, put = subject
    names = ["a b", "é/日本", "100%", "%41", "a#b?c", "a+b&c=d", "[0]*~", "0.0"]
    for name in names:
        await put(f"{key}/{name}", name.encode())
    assert [(await fetch(store, f"{key}/{name}")).decode() for name in names] == names
    if store.writable:
        assert {entry.key async for entry in store.list(key)} == {f"{key}/{n}" for n in names}


async def test_read_ranges_and_pickling(subject):
    store, key, put = subject
    await put(key, DATA)
    copy = pickle.loads(pickle.dumps(store))
    assert await copy.read_ranges(key, [(5, 9), (0, 0), (998, 1200)]) == [
        DATA[5:9],
        b"",
        DATA[998:],
    ]


@writers
async def test_every_kind_of_body(subject):
    store, key, _ = subject
    for body, expected in [
        (bytearray(DATA), DATA),
        ([b"a", b"", memoryview(b"bc"), bytearray(b"d")], b"abcd"),
        ([], b""),
        (Stream(b""), b""),
        (Stream(DATA, 7), DATA),
        (Stream(LARGE, 100_000), LARGE),
        (Stream(LARGE, 7 * MIB), LARGE),
    ]:
        version = await store.write(key, body)
        assert await fetch(store, key, version=version) == expected


@writers
@pytest.mark.parametrize("wrap", [bytes, Stream])
async def test_conditional_writes(subject, wrap):
    store, key, _ = subject
    first = await store.write(key, wrap(b"1"), if_absent=True)
    second = await store.write(key, wrap(b"2"), version=first)
    assert second != first
    for condition in ({"if_absent": True}, {"version": first}):
        with pytest.raises(ConflictError):
            await store.write(key, wrap(b"3"), **condition)
    assert await fetch(store, key) == b"2"


@pytest.mark.parametrize("subject", ["s3", "seaweedfs", "gcs", "copy"], indirect=True)
async def test_a_store_with_conditions_passes_the_check_and_keeps_nothing_of_it(subject):
    store, key, _ = subject
    await store.check_conditions(f"{key}/c")
    assert [entry async for entry in store.list(key)] == []


# MinIO lets such a write through, and moto has been seen to let two racers win.
@pytest.mark.parametrize("subject", [kind for kind in WRITABLE if kind != "s3"], indirect=True)
async def test_one_racer_wins_and_none_after_a_delete(subject, request):
    store, key, _ = subject
    count = 2 if "seaweedfs" in request.node.name else 8  # there, each waits seconds for a lock
    for _ in range(4):  # a contested lock makes SeaweedFS answer 500 at times
        version = await store.write(key, b"old")
        racers = [store.write(key, b"%d" % n, version=version) for n in range(count)]
        outcomes = await asyncio.gather(*racers, return_exceptions=True)
        assert sum(isinstance(outcome, str) for outcome in outcomes) <= 1
        if not any(isinstance(outcome, TransientError) for outcome in outcomes):
            break
    [winner] = [n for n, outcome in enumerate(outcomes) if not isinstance(outcome, ConflictError)]
    assert await fetch(store, key) == b"%d" % winner
    await store.delete(key)
    with pytest.raises(ConflictError):
        await store.write(key, b"late", version=outcomes[winner])


@writers
@pytest.mark.parametrize("data", [DATA, LARGE], ids=len)
async def test_a_failed_or_cancelled_stream_changes_nothing(subject, data):
    store, key, _ = subject
    await store.write(key, b"old")
    with pytest.raises(ZeroDivisionError):
        await store.write(key, Stream(data, then=ZeroDivisionError()))
    body = Stream(data, then="stall")
    task = asyncio.create_task(store.write(key, body))
    await body.exhausted.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await fetch(store, key) == b"old"


@writers
async def test_delete_and_list(subject):
    store, key, _ = subject

    async def listed(prefix, **options):
        entries = [entry async for entry in store.list(prefix, **options)]
        return {entry.key.removeprefix(key): entry.size for entry in entries}

    for name in ("/a", "/b/c", "/b/d/e", "-sibling/a"):
        await store.write(key + name, name.encode())
    assert await listed(key) == {"/a": 2, "/b/c": 4, "/b/d/e": 6}
    assert await listed(key, recursive=False) == {"/a": 2, "/b/": 0}
    assert await listed(f"{key}/nothing") == {}
    await store.delete(f"{key}/a")
    await store.delete(f"{key}/a")
    assert await listed(f"{key}/") == {"/b/c": 4, "/b/d/e": 6}


@pytest.mark.parametrize("kind", ["s3", "gcs"])
async def test_a_listing_of_many_pages_leaves_out_folder_markers(server, kind, either_obstore):
    store, _ = backend(getattr(server, kind)())
    keys = {f"data/{n}" for n in range(2100)}
    for key in [*keys, "data/"]:
        server.put(key, b"")
    for recursive in (True, False):
        assert {entry.key async for entry in store.list("data", recursive=recursive)} == keys


async def test_a_web_host_is_only_read(server):
    store, key = backend(server.http())
    assert not store.writable
    with pytest.raises(ReadOnlyError):
        await store.write(key, b"")
    with pytest.raises(ReadOnlyError):
        await store.delete(key)
    with pytest.raises(NotListableError):
        store.list()
    assert server.log == []
