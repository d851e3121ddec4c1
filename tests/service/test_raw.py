import random
import socket
from http.client import IncompleteRead

import pytest

from tests.service.conftest import ORIGIN
from tests.service.running import until
from tests.support.objects import Answer

DATA = random.Random(0).randbytes(700_000)


def test_ranges(place, mount):
    place.put("o", DATA)
    whole = place.get("raw", mount, "o")
    assert (whole.status, whole.body, whole.headers["Accept-Ranges"]) == (200, DATA, "bytes")
    for asked, start, stop in [
        ("0-0", 0, 1),
        ("5-262148", 5, 262149),
        ("5-600000", 5, 600001),
        ("699990-", 699990, 700000),
        ("-260", 699740, 700000),
        ("0-", 0, 700000),
        ("699999-" + "9" * 30, 699999, 700000),
        ("-" + "9" * 30, 0, 700000),
        ("800000-,3-4", 3, 5),
        ("0-9,5-20", 0, 21),
    ]:
        got = place.get("raw", mount, "o", Range=f"bytes={asked}")
        assert (got.status, got.body) == (206, DATA[start:stop]), asked
        assert got.headers["Content-Range"] == f"bytes {start}-{stop - 1}/700000"
        assert got.headers["ETag"] == whole.headers["ETag"]
    for asked in ("700000-", "700000-700001", "-0", "9-3", "9" * 30 + "-", "1-1," * 257):
        got = place.get("raw", mount, "o", Range=f"bytes={asked}")
        assert (got.status, got.headers["Content-Range"]) == (416, "bytes */700000"), asked
    assert place.get("raw", mount, "o", Range="rows=0-1").body == DATA


def test_empty_object(place, mount):
    place.put("o", b"")
    for headers in ({}, {"Range": "bytes=-5"}, {"method": "HEAD"}):
        got = place.get("raw", mount, "o", **headers)
        assert (got.status, got.headers["Content-Length"]) == (200, "0")
    assert place.get("raw", mount, "o", Range="bytes=0-").status == 416


@pytest.mark.parametrize("repeats", [1, 14])  # fetched as a batch, and too large for that
def test_several_ranges(place, mount, repeats):
    place.put("o", data := DATA * repeats)
    got, size = place.get("raw", mount, "o", Range="bytes=1000-,0-9,20-29"), len(data)
    assert (got.status, got.headers["Content-Range"]) == (206, None)
    assert got.parts() == [
        (f"bytes {start}-{stop - 1}/{size}", data[start:stop])
        for start, stop in [(1000, size), (0, 10), (20, 30)]
    ]


def test_requests_upstream(place):
    place.put("o", DATA)
    place.get("raw", "s3", "o", Range="bytes=-260")
    assert {(r.method, r.range) for r in place.requests()} == {("GET", (-260, None))}
    etag = place.get("raw", "s3", "o", Range="bytes=0-9,40-49,20-29").headers["ETag"]
    asked = {(r.method, r.range, r.if_version) for r in place.requests()}
    assert asked == {("HEAD", None, None), ("GET", (0, 50), etag)}
    assert place.get("raw", "s3", "o", If_None_Match=etag).status == 304
    assert {r.method for r in place.requests()} == {"HEAD"}


def test_conditions(place, mount):
    place.put("o", b"old bytes")
    old = place.get("raw", mount, "o").headers["ETag"]
    place.put("o", b"new bytes")
    new = place.get("raw", mount, "o").headers["ETag"]
    assert new != old
    assert new[0] == new[-1] == '"'
    date = "Fri, 01 Jan 2100 00:00:00 GMT"
    for status, headers in [
        (206, {"If_Match": f'"a,b", {new}'}),
        (206, {"If_Match": "*"}),
        (412, {"If_Match": old}),
        (412, {"If_Match": f"W/{new}"}),
        (412, {"If_Match": old, "If_None_Match": new}),
        (304, {"If_None_Match": f"{old}, W/{new}"}),
        (304, {"If_None_Match": "*"}),
        (304, {"If_None_Match": new, "Range": "bytes=99-"}),
        (206, {"If_None_Match": old}),
        (206, {"If_Range": new}),
        (200, {"If_Range": old}),
        (200, {"If_Range": old, "Range": "bytes=99-"}),
        (200, {"If_Range": old, "Range": "bytes=0-1,3-4"}),
        (200, {"If_Range": f"W/{new}"}),
        (200, {"If_Range": date}),
        (206, {"If_Modified_Since": date}),
    ]:
        got = place.get("raw", mount, "o", **{"Range": "bytes=0-2"} | headers)
        assert (got.status, got.headers["ETag"]) == (status, new), headers
        assert got.body == {200: b"new bytes", 206: b"new", 304: b""}.get(status, got.body)
    assert place.get("raw", mount, "absent", If_Match="*").status == 404


def test_head_gives_the_length_even_if_the_host_does_not(place, mount, monkeypatch):
    monkeypatch.setattr(place.upstream, "length_on_head", False)
    place.array()
    connection = place.service.connect()  # one for all, which a stray body would derail
    for route, key, size in [("raw", "c/0/0", 324), ("flat", "c/1/1", 4), ("slice", "", 192)]:
        connection.request("HEAD", place.path(route, mount, key), headers={"Range": "bytes=0-1"})
        got = connection.getresponse()
        assert (got.status, got.headers["Content-Length"], got.read()) == (200, str(size), b"")
    connection.close()


def test_a_page_on_another_origin_reads_the_index(place, mount):
    place.array()
    asking = {"Access_Control_Request_Method": "GET", "Access_Control_Request_Headers": "range"}
    preflight = place.get("raw", mount, "c/0/0", "OPTIONS", Origin=ORIGIN, **asking)
    assert preflight.status == 204
    assert "Range" in preflight.headers["Access-Control-Allow-Headers"].split(", ")
    got = place.get("raw", mount, "c/0/0", Origin=ORIGIN, Range="bytes=-260")
    assert (got.status, got.headers["Content-Range"]) == (206, "bytes 64-323/324")
    assert got.body == (place.folder / "c/0/0").read_bytes()[-260:]
    assert "Content-Range" in got.headers["Access-Control-Expose-Headers"]
    errors = [place.get(route, mount, "c/9/9?x", Origin=ORIGIN) for route in ("raw", "slice")]
    assert [error.status for error in errors] == [404, 400]
    for answer in (preflight, got, *errors):
        assert answer.headers["Access-Control-Allow-Origin"] == ORIGIN
    other = place.get("raw", mount, "c/0/0", Origin="https://other.example").headers
    assert (other["Access-Control-Allow-Origin"], other["Vary"]) == (None, "Origin")


@pytest.mark.parametrize(
    "habits",
    [
        {"ignores_range": True},
        {"etags": None},
        {"etags": "weak"},
        {"ignores_range": 1, "chunked": 1},
    ],
)
def test_odd_web_hosts(place, monkeypatch, habits):
    for name, value in habits.items():
        monkeypatch.setattr(place.upstream, name, value)
    place.put("o", DATA)
    for asked, wanted in [("3-5", DATA[3:6]), ("-4", DATA[-4:]), ("5-", DATA[5:]), ("0-", DATA)]:
        got = place.get("raw", "web", "o", Range=f"bytes={asked}")
        sizeless = "chunked" in habits and asked != "-4"  # a suffix is found by reading to the end
        assert (got.status, got.body) == ((200, DATA) if sizeless else (206, wanted))
    if "etags" in habits:  # nothing could hold separate reads to one version
        got = place.get("raw", "web", "o", Range="bytes=0-1,600000-600001")
        assert (got.status, got.body, got.headers["ETag"]) == (200, DATA, None)


@pytest.mark.parametrize("mount", ["s3", "web"])
def test_versions_never_mix(place, mount):
    key, new = f"{place.prefix}/o", DATA[::-1]

    def replace(_):
        place.upstream.put(key, new)

    place.put("o", DATA)
    place.upstream.inject(replace, method="GET", key=key)
    got = place.get("raw", mount, "o", Range="bytes=0-9,-10")
    assert [data for _, data in got.parts()] == [new[:10], new[-10:]]
    assert got.headers["ETag"] == place.upstream.objects[key].etag

    place.put("o", DATA)
    place.upstream.inject("short", method="GET", key=key)
    assert place.get("raw", mount, "o").body == DATA  # taken up where it broke off

    place.put("o", DATA[1:])
    place.upstream.inject("short", method="GET", key=key)
    place.upstream.inject(replace, method="GET", key=key)
    assert place.get("raw", mount, "o").body == new  # nothing had been sent yet

    place.upstream.put(key, streamed := DATA * 25)
    place.upstream.inject("short", method="GET", key=key)
    place.upstream.inject(replace, method="GET", key=key)
    with pytest.raises((OSError, IncompleteRead)) as raised:
        place.get("raw", mount, "o")
    assert streamed.startswith(getattr(raised.value, "partial", b""))


@pytest.mark.parametrize("mount", ["s3", "web"])
def test_ranges_of_an_object_that_keeps_changing_get_all_of_it(place, mount):
    key = f"{place.prefix}/o"

    def replace(_):
        place.upstream.put(key, place.upstream.get(key)[::-1])

    place.put("o", DATA)
    place.upstream.inject(replace, method="GET", key=key, times=None)
    got = place.get("raw", mount, "o", Range="bytes=0-9,20-29")
    stored = place.upstream.objects[key]
    assert (got.status, got.headers["ETag"], got.body) == (200, stored.etag, stored.data)


def test_a_file_replaced_while_it_is_sent(place):
    place.put("o", data := DATA * 40)
    connection = place.service.connect()
    connection.request("GET", place.path("raw", "disk", "o"))
    response = connection.getresponse()
    place.put("o", data[::-1])
    assert response.read() == data
    connection.close()


def test_a_slow_client_holds_the_store_back_and_hanging_up_frees_it(place):
    with socket.create_connection(("127.0.0.1", place.service.port)) as client:
        place.upstream.put(f"{place.prefix}/o", bytes(64 << 20))
        fetched = 'upstream_bytes_total{mount="web"}'
        before, seen = place.service.metric(fetched), [0]
        client.sendall(
            f"GET {place.path('raw', 'web', 'o')} HTTP/1.1\r\nHost: [::1]\r\n\r\n".encode()
        )
        assert client.recv(12) == b"HTTP/1.1 200"
        until(lambda: seen.append(place.service.metric(fetched)) or seen[-5:] == seen[-1:] * 5)
        assert seen[-1] - before < 16 << 20
        assert place.service.metric("requests_in_flight") == 1
    until(lambda: place.service.metric("requests_in_flight") == 0)
    assert place.service.metric(fetched) - before < 32 << 20
    place.upload()


@pytest.mark.parametrize("route", ["raw", "flat", "slice"])
def test_hanging_up_cancels_the_wait_for_the_store(place, route):
    place.array()
    hung_up = f'requests_total{{route="{route}",status="499"}}'
    before = place.service.metric(hung_up)
    place.upstream.inject(600.0, key=f"{place.prefix}/c/0/0", times=None)
    connection = place.service.connect()
    connection.request("GET", place.path(route, "s3", "" if route == "slice" else "c/0/0"))
    until(lambda: any(request.key.endswith("c/0/0") for request in place.requests()))
    connection.close()
    until(lambda: place.service.metric(hung_up) == before + 1, 10)


def test_a_missing_bucket_is_no_missing_chunk(place):
    place.upstream.inject(Answer(404, {}, b"<Error><Code>NoSuchBucket</Code></Error>"), times=None)
    assert place.get("raw", "s3", "o").status == 502


def test_requests_as_proxies_and_old_clients_send_them(place):
    place.put("o", b"data")
    path = place.path("raw", "disk", "o")
    etag = place.service.get(path).headers["ETag"]
    for head in [
        f"GET {place.service.url}{path} HTTP/1.1\r\nHost: [::1]\r\nConnection: close",
        f"GET {path} HTTP/1.0",
        f'GET {path} HTTP/1.0\r\nif-match: "other"\r\nIf-Match: {etag}',
    ]:
        with socket.create_connection(("127.0.0.1", place.service.port)) as client:
            client.sendall(f"{head}\r\n\r\n".encode())
            answer = client.makefile("rb").read()
        assert answer.endswith(b"\r\n\r\ndata"), head
        assert b"\r\nDate: " in answer
        assert b"\r\nConnection: close\r\n" in answer
