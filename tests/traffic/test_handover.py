"""What the lean transport leaves to the general one, and whom it trusts."""

import asyncio
import gzip
import os
import ssl
import subprocess
import sys

import pytest
import trustme

from shardwise import errors
from shardwise.traffic.lean import tls
from tests.support.objects import Answer, error
from tests.support.server import Server
from tests.traffic.helpers import DATA, fetch, opened, paths, raw

pytestmark = pytest.mark.usefixtures("cheap_handshakes")
kinds = pytest.mark.parametrize("kind", ["s3", "gcs", "http"])
HANDSHAKE = "the TLS handshake failed"


@pytest.fixture(autouse=True)
def no_authorities(monkeypatch):
    for name in "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def roots(tls_server, tmp_path):
    tls_server.put("data/k", DATA)
    (file := tmp_path / "roots.pem").write_text(tls_server.certificate)
    return str(file)


@kinds
async def test_an_unknown_authority_gets_no_request(tls_server, kind):
    store = opened(getattr(tls_server, kind)())
    with pytest.raises(errors.StoreError, match="certificate"):
        await fetch(store)
    assert (tls_server.log, paths(store)) == ([], {HANDSHAKE})


@pytest.mark.parametrize(
    ("kind", "source"),
    [(kind, source) for kind in ("s3", "gcs") for source in ("SSL_CERT_FILE", "root_certificate")]
    + [("s3", "AWS_CA_BUNDLE")],
)
async def test_both_paths_trust_the_same_roots(tls_server, roots, monkeypatch, kind, source):
    place, options = getattr(tls_server, kind)(), {}
    with monkeypatch.context() as patch:
        if source.isupper():
            patch.setenv(source, roots)
        else:
            options["client_options"] = {source: tls_server.certificate}
        store = opened(place, **options)
        assert await fetch(store) == await fetch(store, stop=None) == DATA
        assert paths(store) == {"lean", "the body is streamed"}
    with pytest.raises(errors.StoreError, match="certificate"):
        await fetch(opened(place))  # although a connection to that host is open


def test_both_paths_trust_the_same_roots_for_a_web_host(tls_server, roots):
    """In a process of its own, since aiohttp reads the variable as it is imported."""
    script = """if True:
        import asyncio, sys
        from shardwise.traffic.lean import tls
        from tests.traffic.helpers import DATA, fetch, opened, paths
        tls._IS_SLOW, store = False, opened((sys.argv[1], None))
        assert asyncio.run(fetch(store)) == asyncio.run(fetch(store, stop=None)) == DATA
        assert paths(store) == {"lean", "the body is streamed"}
    """
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    command = [sys.executable, "-c", script, tls_server.http()[0]]
    subprocess.run(command, env=os.environ | {"SSL_CERT_FILE": roots}, cwd=root, check=True)


@pytest.mark.parametrize("name", ["127.0.0.1", "other.invalid"])
async def test_a_trusted_certificate_must_name_the_host(name):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name, common_name="127.0.0.1").configure_cert(context)
    server = Server(context)
    try:
        server.put("data/k", DATA)
        store = opened(server.s3(), client_options={"root_certificate": authority.cert_pem.bytes()})
        if name == "127.0.0.1":
            assert (await fetch(store), paths(store)) == (DATA, {"lean"})
        else:
            with pytest.raises(errors.StoreError, match="certificate"):
                await fetch(store)
            assert (server.log, paths(store)) == ([], {HANDSHAKE})
    finally:
        server.close()


@kinds
@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
async def test_a_proxy_is_used_unless_the_host_is_exempt(
    server, other, monkeypatch, kind, variable
):
    server.put("data/k", b"direct")
    other.put("data/k", b"by proxy")
    monkeypatch.setenv(variable, other.address)
    store = opened(place := getattr(server, kind)())
    assert (await fetch(store), paths(store), server.log) == (b"by proxy", {"a proxy is set"}, [])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert (await fetch(store := opened(place)), paths(store)) == (b"direct", {"lean"})


async def test_a_proxy_that_refuses_a_tunnel_is_not_bypassed(tls_server, roots, other, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", roots)
    monkeypatch.setenv("HTTPS_PROXY", other.address)
    with pytest.raises(errors.StoreError):
        await fetch(opened(tls_server.s3()))
    assert {request.method for request in other.log} == {"CONNECT"} and not tls_server.log


async def test_a_proxy_in_the_options_is_used(server, other):
    other.put("data/k", b"by proxy")
    store = opened(server.s3(), client_options={"proxy_url": other.address})
    assert (await fetch(store), paths(store)) == (b"by proxy", {"the option proxy_url is set"})


@kinds
@pytest.mark.usefixtures("steady")
async def test_a_redirect_is_followed_by_the_general_path_from_then_on(server, other, kind):
    other.put("data/k", DATA)
    moved = f"{other.address}/gcs-bucket/data/k"
    server.inject(Answer(307, {"Location": moved}), times=None)
    store = opened(getattr(server, kind)())
    assert [await fetch(store) for _ in range(3)] == [DATA] * 3
    assert store.stats.lean_requests == 1
    assert store.stats.general_requests == {"the reply is a redirect": 3}


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (Answer(200, {"Content-Encoding": "gzip"}, gzip.compress(DATA)), "is encoded"),
        (raw(200, DATA, Connection="close"), "has no length"),
        (raw(200, b"3e8\r\n%b\r\n0\r\n\r\n" % DATA, Transfer_Encoding="chunked"), "has no length"),
        (Answer(200, {}, DATA), "is for another range"),
        (Answer(206, {"Content-Range": "bytes 0-99/1000"}, DATA[:100]), "is for another range"),
    ],
    ids=["gzip", "until closed", "chunked", "whole", "wider"],
)
async def test_a_reply_that_is_not_plain(server, answer, reason):
    server.inject(answer, times=None)
    assert await fetch(store := opened(server.http()), "k", 10, 20) == DATA[10:20]
    assert paths(store) == {"lean", f"the reply {reason}"}


async def test_a_part_with_status_200_is_not_taken_for_the_whole(server):
    server.inject(Answer(200, {"Content-Range": "bytes 932-999/1000"}, DATA[-68:]), times=None)
    reply = await opened(server.http()).read("k", -68)
    assert (reply.info.size, reply.start, bytes(await reply.read())) == (1000, 932, DATA[-68:])


async def test_an_absence_whose_page_ends_with_the_connection(server):
    server.inject(raw(404, b"<h1>Not here</h1>", Connection="close"), times=None)
    with pytest.raises(errors.NotFoundError):
        await fetch(store := opened(server.http()))
    assert store.stats.retries == 0


async def test_an_encoded_error_is_not_taken_for_a_missing_key(server):
    page = gzip.compress(error(404, "NoSuchBucket").body)
    server.inject(Answer(404, {"Content-Encoding": "gzip"}, page), times=None)
    with pytest.raises(errors.StoreError, match="the bucket does not exist"):
        await fetch(opened(server.http()))


@kinds
async def test_a_denial_is_explained_by_the_general_path_and_changes_no_habit(server, kind):
    server.put("data/k", DATA)
    server.inject(403, key="data/secret", times=None)
    store = opened(place := getattr(server, kind)())
    with pytest.raises(errors.AccessDeniedError, match="forbidden_as_missing"):
        await fetch(store, "secret")
    assert paths(store) == {"lean", "access was denied"}
    store = opened(place)
    assert (await fetch(store), paths(store)) == (DATA, {"lean"})


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        ("s3", {"request_payer": True}, "request_payer"),
        ("s3", {"client_options": {"default_headers": {"x-mine": "1"}}}, "default_headers"),
        ("gcs", {"client_options": {"user_agent": "mine"}}, "user_agent"),
        ("gcs", {"forbidden_as_missing": True}, "forbidden_as_missing"),
        ("http", {"forbidden_as_missing": True}, "forbidden_as_missing"),
    ],
)
async def test_an_option_that_only_the_general_path_knows(server, kind, options, name):
    server.put("data/k", DATA)
    store = opened(getattr(server, kind)(), **options)
    assert (await fetch(store), paths(store)) == (DATA, {f"the option {name} is set"})


@pytest.mark.usefixtures("steady")
@pytest.mark.parametrize(
    "fault",
    [500, 503, "reset", "short", raw(429, Content_Length=0, Retry_After="\xff")],
    ids=["500", "503", "reset", "short", "odd Retry-After"],
)
@pytest.mark.timeout(20)
async def test_a_passing_fault_is_retried_on_the_lean_path(server, fault):
    server.put("data/k", DATA)
    server.inject(fault)
    assert await fetch(store := opened(server.s3())) == DATA
    assert (store.stats.retries, paths(store)) == (1, {"lean"})


@pytest.mark.parametrize("exempt", [{"no_proxy": "*"}, {"no_proxy": "127.0.0.1", "NO_PROXY": "a"}])
async def test_both_paths_agree_on_which_hosts_are_exempt(server, other, monkeypatch, exempt):
    for name, value in ({"http_proxy": other.address, "NO_PROXY": "*"} | exempt).items():
        monkeypatch.setenv(name, value)
    server.put("data/k", b"direct")
    other.put("data/k", b"by proxy")
    store = opened(server.s3())
    assert await fetch(store) == await fetch(store, stop=None)


@pytest.mark.parametrize("kind", ["gcs", "http"])
async def test_a_key_that_cannot_be_sent_is_refused(server, kind):
    with pytest.raises((errors.ShardwiseError, UnicodeError)):
        await asyncio.wait_for(opened(getattr(server, kind)()).child("caf\udce9").stat("k"), 5)


async def test_forbidden_as_missing_leaves_other_stores_on_the_lean_path(server):
    server.put("data/k", DATA)
    stores = opened(server.s3(), forbidden_as_missing=True), opened(server.s3())
    assert [(await fetch(store), "lean" in paths(store)) for store in stores] == [
        (DATA, False),
        (DATA, True),
    ]


async def test_a_signature_is_guarded_where_handshakes_are_slow(tls_server, other, monkeypatch):
    monkeypatch.setattr(tls, "_IS_SLOW", True)
    tls_server.inject(Answer(307, {"Location": f"{other.address}/gcs-bucket/k"}), times=None)
    options = {"endpoint": tls_server.address, "account_name": "dummy", "sas_key": "sig=hush"}
    options["client_options"] = {"root_certificate": tls_server.certificate, "allow_http": True}
    with pytest.raises(errors.StoreError, match="redirects"):
        await fetch(opened(("az://s3-bucket/data", options)))
    assert not other.log


async def test_where_handshakes_are_slow_only_a_long_job_turns_lean(tls_server, monkeypatch):
    monkeypatch.setattr(tls, "_IS_SLOW", True)
    monkeypatch.setattr(tls, "_LOADING_IN_REQUESTS", 20)
    tls_server.put("data/k", DATA)
    trust = {"root_certificate": tls_server.certificate}
    store = opened(tls_server.s3(), client_options=trust)
    for count in 20, 40:
        assert [await fetch(store) for _ in range(count)] == [DATA] * count
        is_lean = ["X-Amz-Signature" in request.query for request in tls_server.take_log()]
        assert is_lean[-1] == any(is_lean) == (count == 40)
