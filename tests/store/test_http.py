"""Web hosts that keep only part of RFC 9110."""

import email.utils
import gzip
import time
import traceback

import pytest

from shardwise import errors
from shardwise.store.registry import open_backend
from tests.store.helpers import DATA, MIB, backend, fetch
from tests.support.objects import Answer

HABITS = [
    {"ignores_range": True},
    {"suffix_status": 400},
    {"suffix_status": 416, "length_on_head": False},
    {"length_on_head": False},
    {"ignores_suffixes": True},
    {"chunked": True},
    {"chunked": True, "ignores_range": True},
    {"etags": None, "suffix_status": 501},
    {"etags": "weak"},
]


@pytest.mark.parametrize("habits", HABITS, ids=str)
async def test_odd_hosts_give_the_right_bytes(server, habits):
    vars(server).update(habits)
    store, key = backend(server.http())
    for data in (b"", DATA * 300):
        etag = server.put("data/k", data).etag
        for start, stop in [(-68, None), (-(10**6), None), (0, None), (5, 200_000), (10**6, None)]:
            reply = await store.read(key, start, stop)
            assert bytes(await reply.read()) == data[start:stop]
            assert reply.info.version == (None if "etags" in habits else etag)
            if start < 0 or not server.chunked:
                assert reply.info.size == len(data)
                assert reply.start == slice(start, stop).indices(len(data))[0]
    server.inject("short")
    with pytest.raises(errors.TransientError):
        await fetch(store, key)
    with pytest.raises(errors.NotFoundError):
        await store.read(f"{key}-absent", -68)


async def test_a_refusal_of_suffixes_is_remembered_for_the_host(server):
    server.put("data/empty", b"")
    server.put("data/k", DATA)
    await fetch(backend(server.http())[0], "web/data/empty", -68)
    server.suffix_status = 416
    server.take_log()
    for _ in range(2):
        assert await fetch(*backend(server.http()), -68) == DATA[-68:]
    roundabout = [("HEAD", None), ("GET", (932, None))]
    assert [(r.method, r.range) for r in server.log] == [("GET", (-68, None)), *roundabout * 2]


async def test_a_part_other_than_the_one_asked_for(server):
    store, key = backend(server.http())
    server.put("data/k", DATA)
    head = Answer(206, {"Content-Range": "bytes 0-68/1000"}, DATA[:69])
    server.inject(head, times=1)
    assert await fetch(store, key, -68) == DATA[-68:]
    later = Answer(206, {"Content-Range": "bytes 1-99/1000"}, DATA[1:100])
    for answer in (later, Answer(206, {}, DATA[:100])):
        server.inject(answer)
        with pytest.raises(errors.StoreError, match="the host sent"):
            await fetch(store, key, 0, 100)


async def test_a_host_that_compresses_unasked(server):
    store, key = backend(server.http())
    packed, encoded = gzip.compress(DATA), {"Content-Encoding": "gzip"}
    part = Answer(206, {**encoded, "Content-Range": f"bytes 0-9/{len(packed)}"}, packed[:10])
    server.inject(lambda r: part if r.range else Answer(200, encoded, packed), times=None)
    for start, stop in [(0, None), (10, 20), (-68, None)]:
        assert await fetch(store, key, start, stop) == DATA[start:stop]


async def test_redirects_retry_after_and_a_refused_head(server):
    store, key = backend(server.http())
    server.put("elsewhere", DATA)
    server.inject(Answer(429, {"Retry-After": "7"}))
    with pytest.raises(errors.ThrottledError) as caught:
        await store.read(key)
    assert caught.value.retry_after == 7
    server.inject(Answer(302, {"Location": "/web/elsewhere"}), key="data/k", times=None)
    server.inject(405, method="HEAD")
    assert await fetch(store, key, 5, 9) == DATA[5:9]
    assert (await store.head(key)).size == 1000


async def test_a_token_and_a_password_are_sent_and_never_shown(server):
    url = server.http()[0].replace("//", "//me:hu%73h@") + "?sig=hush%2B%3D"
    store, key = open_backend(url, {"headers": {"X-Key": "hush\n"}})
    loop = Answer(302, {"Location": "/web/data?sig=hush"})
    for fault in (404, 403, 500, "reset", loop):
        server.clear_faults()
        server.inject(fault, times=None)
        with pytest.raises(errors.StoreError) as caught:
            await store.read(key)
        shown = traceback.format_exception(caught.value), store, store.url, store.endpoint
        assert "hush" not in repr(shown)
    first = server.log[0]
    assert first.query == {"sig": "hush+="}
    assert (first.headers["authorization"], first.headers["x-key"]) == (
        "Basic bWU6aHVzaA==",
        "hush",
    )


async def test_a_host_that_ignores_suffixes_and_does_not_quote_its_etags(server):
    server.ignores_suffixes, server.etags = True, "unquoted"
    server.put("data/k", data := bytes(MIB) + DATA)
    store, key = backend(server.http())
    for _ in range(2):
        assert await fetch(store, key, -68) == data[-68:]
    exact = ("GET", (len(data) - 68, len(data)))
    sent = [(r.method, r.range) for r in server.log]
    assert sent == [("GET", (-68, None)), exact, ("HEAD", None), exact]
    version = (await store.head(key)).version
    assert await fetch(store, key, -68, version=version) == data[-68:]
    server.put("data/k", data)
    with pytest.raises(errors.ConflictError):
        await store.read(key, version=version)


async def test_a_redirect_is_followed_as_written_and_takes_no_secret_elsewhere(server, other):
    other.put("there", DATA)
    target = "/web/there?name=UTF-8%27%27x&type=a%2Fb&sig=a~b%7E"
    server.inject(Answer(302, {"Location": "../moved"}), key="data/k")
    server.inject(Answer(307, {"Location": other.address + target}), key="moved")
    url = server.http()[0].replace("//", "//me:hush@") + "?sig=hush"
    store, key = backend((url, {"headers": {"X-Key": "hush", "cookie": "a=hush"}}))
    assert await fetch(store, key, 5, 9) == DATA[5:9]
    assert [r.headers["x-key"] for r in server.log] == ["hush", "hush"]
    [request] = other.log
    assert (request.target, request.range) == (target, (5, 9))
    assert not request.headers.keys() & {"x-key", "cookie", "authorization"}


@pytest.mark.parametrize(
    "location", ["file:///k", "http://[", "http://127.0.0.1:port/", "https://"]
)
async def test_a_redirect_to_nowhere_is_not_retried(server, location):
    server.inject(Answer(302, {"Location": location}), times=None)
    with pytest.raises(errors.StoreError, match="redirect") as caught:
        await fetch(*backend(server.http()))
    assert not isinstance(caught.value, errors.TransientError)


async def test_a_login_by_cookie_is_kept_for_whoever_logged_in(server):
    def gate(request):
        if request.key == "login":
            cookie = f"session={request.headers['x-user']}==; Path=/"
            return Answer(302, {"Location": "/web/data/k", "Set-Cookie": cookie})
        return None if "cookie" in request.headers else Answer(302, {"Location": "/web/login"})

    server.put("data/k", DATA)
    server.inject(gate, times=None)
    for user, requests in [("a", 3), ("a", 1), ("b", 3)]:
        assert await fetch(*backend(server.http(), headers={"X-User": user})) == DATA
        log = server.take_log()
        assert (len(log), log[-1].headers["cookie"]) == (requests, f"session={user}==")


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
async def test_the_proxy_is_the_one_that_the_environment_names_now(
    server, other, monkeypatch, variable
):
    server.put("data/k", b"direct")
    other.put("data/k", b"by proxy")
    assert await fetch(*backend(server.http())) == b"direct"
    monkeypatch.setenv(variable, other.address.removeprefix("http://"))
    assert await fetch(*backend(server.http())) == b"by proxy"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert await fetch(*backend(server.http())) == b"direct"


async def test_replicas_with_their_own_etags_are_named_once(server, caplog):
    store, key = backend(server.http())

    async def meet(replica, **pin):
        server.inject(Answer(200, {"ETag": replica}, DATA))
        await fetch(store, key, **pin)

    await meet('"a"')
    with pytest.raises(errors.ConflictError):
        await meet('"b"', version='"a"')
    await meet('"b"')
    assert not caplog.records  # so far, the object was merely replaced
    await meet('"a"')
    await meet('"a"')
    assert ["replicas" in record.message for record in caplog.records] == [True]


async def test_retry_after_may_be_a_date(server):
    server.inject(Answer(503, {"Retry-After": email.utils.formatdate(time.time() + 3600)}))
    with pytest.raises(errors.ThrottledError) as caught:
        await fetch(*backend(server.http()))
    assert 3000 < caught.value.retry_after <= 3600
