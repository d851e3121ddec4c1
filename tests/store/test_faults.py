"""Each failure of a remote store becomes the right error of ours, after exactly one request."""

import asyncio

import pytest

from shardwise import errors
from shardwise.store.bucket import upload
from shardwise.store.bucket.s3 import S3Store
from shardwise.store.contract import ExplainedDenialError
from shardwise.store.registry import open_backend
from tests.store.helpers import DATA, MIB, Stream, backend, fetch, until
from tests.support.objects import Answer, error

FAULTS = [
    (503, errors.ThrottledError),
    (429, errors.ThrottledError),
    (500, errors.TransientError),
    (502, errors.TransientError),
    (408, errors.TransientError),
    ("reset", errors.TransientError),
    ("lost", errors.TransientError),
    (412, errors.ConflictError),
    (401, errors.AccessDeniedError),
    (403, errors.AccessDeniedError),
    (400, errors.StoreError),
    (501, errors.StoreError),
]
remotes = pytest.mark.parametrize("kind", ["s3", "gcs", "http"])
buckets = pytest.mark.parametrize("kind", ["s3", "gcs"])


async def expect(server, fault, expected, call):
    server.take_log()
    server.inject(fault)
    with pytest.raises(errors.StoreError, match="data/k") as caught:
        await call
    assert (fault, type(caught.value), len(server.log)) == (fault, expected, 1)


@remotes
async def test_failed_reads(server, kind):
    store, key = backend(getattr(server, kind)())
    server.put("data/k", DATA)

    async def streamed():
        return [piece async for piece in (await store.read(key)).stream()]

    for fault, expected in [*FAULTS, ("short", errors.TransientError)]:
        assert await fetch(store, key) == DATA  # so the fault meets a reused connection
        await expect(server, fault, expected, fetch(store, key, 0, 100))
        await expect(server, fault, expected, streamed())


@buckets
async def test_failed_writes_and_deletes(server, kind):
    store, key = backend(getattr(server, kind)())
    for fault, expected in FAULTS:
        await expect(server, fault, expected, store.write(key, DATA))
        if fault != 501:  # see test_conditions.py
            await expect(server, fault, expected, store.write(key, DATA, if_absent=True))
        await expect(server, fault, expected, store.delete(key))
    # A 409 says that another write was under way. That one may have failed, too.
    await expect(server, 409, errors.TransientError, store.write(key, DATA))
    await expect(server, 409, errors.TransientError, store.write(key, DATA, if_absent=True))
    await expect(server, 409, errors.ConflictError, store.write(key, DATA, version="1"))
    await expect(server, error(400, "RequestTimeout"), errors.TransientError, store.write(key, b""))


@remotes
async def test_a_host_that_is_down_may_come_back(server, kind):
    store, key = backend(getattr(server, kind)())
    server.close()
    with pytest.raises(errors.TransientError, match=r"(?i)connect"):
        await store.read(key)


async def test_silence_times_out(server):
    store, key = backend(server.s3(), client_options={"read_timeout": "50ms"})
    await expect(server, 30.0, errors.TransientError, store.read(key))


@remotes
async def test_403_explains_itself_and_may_read_as_absent(server, kind):
    place = getattr(server, kind)()
    server.inject(error(403, "AccessDenied"), times=None)
    store, key = backend(place)
    with pytest.raises(errors.AccessDeniedError, match="forbidden_as_missing"):
        await store.read(key)
    store, key = backend(place, forbidden_as_missing=True)
    with pytest.raises(errors.NotFoundError):
        await store.read(key)
    with pytest.raises(errors.AccessDeniedError):
        await store.write(key, b"")


async def test_a_wrong_secret_or_bucket_is_never_an_absent_key(minio):
    store, key = backend(minio, secret_access_key="wrong", forbidden_as_missing=True)
    with pytest.raises(errors.AccessDeniedError, match="SignatureDoesNotMatch"):
        await store.read(key)
    store, _ = open_backend("s3://no-such-bucket", minio[1])
    for call in (store.read(key), store.write(key, b""), store.delete(key), anext(store.list())):
        with pytest.raises(errors.StoreError, match="bucket does not exist") as caught:
            await call
        assert not isinstance(caught.value, FileNotFoundError)


async def test_gcs_never_asks_for_an_old_generation(server):
    store, key = backend(server.gcs())
    version = await store.write(key, DATA)
    assert version == server.objects["data/k"].generation
    await fetch(store, key, version=version)
    assert server.log[-1].query == {}
    server.write_interval = 60
    with pytest.raises(errors.ThrottledError):
        await store.write(key, DATA)


@remotes
async def test_the_version_is_compared_though_the_host_ignores_the_condition(server, kind):
    store, key = backend(getattr(server, kind)())
    server.put("data/k", DATA)
    version = (await store.head(key)).version
    server.put("data/k", b"new")
    server.inject(lambda request: request.headers.pop("if-match", None) and None)
    with pytest.raises(errors.ConflictError):
        await store.read(key, version=version)
    assert server.log[-1].status == 200


@buckets
async def test_which_bodies_are_one_put(server, kind):
    store, key = backend(getattr(server, kind)())
    large = bytes(12 * MIB)
    await store.write(key, Stream(large), if_absent=True)
    for body in (large, [large, b"index"], Stream(large[: 2 * MIB])):
        await store.write(key, body)
    assert [(r.method, r.query) for r in server.take_log()] == [("PUT", {})] * 4
    await store.write(key, Stream(large, size_hint=len(large)))
    assert sorted(r.received for r in server.log if r.method == "PUT") == [
        2 * MIB,
        5 * MIB,
        5 * MIB,
    ]


async def test_limits_of_an_upload(server, monkeypatch):
    monkeypatch.setattr(S3Store, "_largest_put", MIB)
    monkeypatch.setattr(upload, "MAX_PARTS", 2)
    store, key = backend(server.s3())
    large = bytes(12 * MIB)
    with pytest.raises(errors.InvalidArgumentError, match="conditional write is one PUT"):
        await store.write(key, large, if_absent=True)
    assert server.log == []
    await store.write(key, large)
    assert [r.received for r in server.log if r.method == "PUT"] == [6 * MIB] * 2
    with pytest.raises(errors.InvalidArgumentError, match="size_hint"):
        await store.write(key, Stream(large, size_hint=1))
    assert server.uploads == {}


async def test_an_upload_keeps_within_its_memory_and_is_aborted_on_cancellation(server):
    store, key = backend(server.s3())
    server.inject(0.5, method="PUT", times=None)
    body = Stream(bytes(100 * MIB), size_hint=100 * MIB, memory=20 * MIB)
    task = asyncio.create_task(store.write(key, body))
    await until(lambda: server.in_flight == 3)
    await asyncio.sleep(0.05)
    assert body.taken <= body.memory
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (server.uploads, server.objects) == ({}, {})


@buckets
async def test_parts_are_retried_and_a_failed_upload_is_aborted(server, kind):
    store, key = backend(getattr(server, kind)())
    data = bytes(22 * MIB)
    server.inject(503, method="PUT")
    await store.write(key, Stream(data))
    assert server.get("data/k") == data
    # Each case has its own key, since the parts of an aborted upload may still be arriving.
    with pytest.raises(ZeroDivisionError):
        await store.write("a", Stream(data, then=ZeroDivisionError()))
    server.inject(403, method="PUT", key="b")
    with pytest.raises(errors.AccessDeniedError):
        await store.write("b", Stream(data, memory=1))
    server.latency = 0.05  # so the last part fails after the stream has ended
    server.inject(403, method="PUT", key="c", after=2)
    with pytest.raises(errors.AccessDeniedError):
        await store.write("c", Stream(data[: 12 * MIB], size_hint=12 * MIB))
    server.inject("lost", method="POST", key="d", after=1)
    with pytest.raises(errors.TransientError):
        await store.write("d", Stream(data))
    assert server.objects.keys() == {key, "d"}
    assert server.uploads == {}


@remotes
async def test_random_faults_never_give_wrong_bytes(server, kind):
    store, key = backend(getattr(server, kind)())
    server.put("data/k", DATA)
    server.inject_randomly(seed=1, rate=0.5)
    reads = [fetch(store, key, n, n + 100) for n in range(60)]
    outcomes = await asyncio.gather(*reads, return_exceptions=True)
    failed = [isinstance(outcome, errors.TransientError) for outcome in outcomes]
    assert 10 < sum(failed) < 50
    assert all(failed[n] or outcomes[n] == DATA[n : n + 100] for n in range(60))


NOT_ALLOWED = "User: arn:aws:iam::1:role/kms-expired is not authorized to perform: "
BARE = [
    Answer(403, {}),
    Answer(403, {}, b"<html><title>403 Forbidden</title></html>"),
    error(403, message="Access denied."),
    error(403, message=NOT_ALLOWED + "s3:ListBucket on resource"),
    error(403, extra="<Details>Permission denied on resource (or it may not exist).</Details>"),
]
EXPLAINED = [
    error(403, "InvalidObjectState"),
    error(403, "AllAccessDisabled"),
    error(401, "AuthenticationRequired"),
    error(403, "UserProjectAccountProblem"),
    error(403, "AuthenticationFailed"),
    error(403, message="Request has expired"),
    error(403, message=NOT_ALLOWED + "kms:Decrypt"),
    error(403, message=NOT_ALLOWED + "s3:GetObject"),
    error(403, message="Cannot download file, download cap exceeded"),
    Answer(403, {}, b'{"error": {"code": 403, "message": "The billing account is closed"}}'),
    Answer(403, {}, b"This link has expired"),
]


@remotes
async def test_only_a_bare_403_may_stand_for_an_absent_key(server, kind):
    store, key = backend(getattr(server, kind)(), forbidden_as_missing=True)
    for answer in BARE + EXPLAINED:
        server.clear_faults()
        server.inject(answer, times=None)
        for call in (store.read(key), store.read(key, -68), store.head(key), store.read(key, 1, 1)):
            with pytest.raises(errors.StoreError) as caught:
                await call
            expected = errors.NotFoundError if answer in BARE else ExplainedDenialError
            assert (answer, type(caught.value)) == (answer, expected)


@buckets
async def test_a_throttle_is_known_by_its_code(server, kind):
    store, key = backend(getattr(server, kind)())
    for fault in (error(400, "ThrottlingException"), error(403, "RequestLimitExceeded")):
        await expect(server, fault, errors.ThrottledError, store.write(key, DATA))


@pytest.mark.parametrize("recursive", [True, False])
async def test_a_listing_repeats_only_the_page_that_failed(server, recursive):
    for n in range(2100):
        server.put(f"data/{n}", b"1")
    server.inject(503, after=2, times=2)
    store, _ = backend(server.s3())
    assert len([entry async for entry in store.list("data", recursive=recursive)]) == 2100
    assert [r.status for r in server.log] == [200, 200, 503, 503, 200]


async def test_a_refused_abort_does_not_make_a_failed_part_final(server):
    store, key = backend(server.s3())
    server.inject(400, method="PUT")
    server.inject(403, method="DELETE")
    with pytest.raises(errors.TransientError, match="a part of the upload failed"):
        await store.write(key, Stream(bytes(22 * MIB), memory=1))


async def test_gcs_is_told_not_to_cache_what_is_written(server):
    store, key = backend(server.gcs())
    await store.write(key, DATA)
    await store.write(key, Stream(bytes(11 * MIB)))
    assert [r.headers["cache-control"] for r in server.log[:2]] == ["no-cache"] * 2


async def test_an_object_that_gcs_unpacks_is_named_as_the_cause(server):
    store, key = backend(server.gcs())
    headers = server._describe("gcs-bucket", server.put("data/k", DATA))
    unpacked = Answer(200, headers | {"Transfer-Encoding": "chunked"}, b"1\r\nx\r\n0\r\n\r\n")
    server.inject(unpacked, method="GET", times=None)
    for span in [(), (0, 10), (-68,)]:
        with pytest.raises(errors.StoreError, match="Content-Encoding: gzip"):
            await store.read(key, *span)


async def test_a_tenants_bucket_is_escaped_as_its_signature_needs(server):
    with pytest.raises(errors.StoreError, match="bucket does not exist"):
        await fetch(*backend(("s3://tenant:My_Bucket/a", server.s3()[1])))
    assert server.log[0].target == "/tenant%3AMy_Bucket/a/k"


async def test_all_parts_but_the_last_are_of_one_size_as_r2_demands(server):
    store, key = backend(server.s3())
    await store.write(key, Stream(bytes(23 * MIB), 7 * MIB + 1, size_hint=23 * MIB))
    parts = sorted(
        (int(r.query["partNumber"]), r.received) for r in server.log if r.method == "PUT"
    )
    assert [size for _, size in parts] == [5 * MIB] * 4 + [3 * MIB]
