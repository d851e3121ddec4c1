import contextlib
import functools
import gzip
import json
import socket

import psutil
import pytest
import zarr
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families

from tests.service.running import Running, s3_environment, until
from tests.support.objects import Answer


def test_metrics_and_log(place):
    def samples():
        families = text_string_to_metric_families(place.service.get("/metrics").body.decode())
        labels = "route", "mount", "status", "le"
        return {
            (sample.name[10:], *filter(None, map(sample.labels.get, labels))): sample.value
            for family in families
            for sample in family.samples
        }

    place.array()
    before = samples()
    for key in ("c/0/0", "c/0/1?x=%22", "c/9/9"):
        place.get("flat", "s3", key)
    after = samples()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    assert (grown["requests_total", "flat", "200"], grown["requests_total", "flat", "404"]) == (
        2,
        1,
    )
    assert grown["request_duration_seconds_count", "flat"] == 3
    assert grown["request_duration_seconds_bucket", "flat", "+Inf"] == 3
    assert grown["index_cache_hits_total", "s3"] == 1
    assert grown["upstream_requests_total", "s3"] >= 3
    assert after["upstream_limit", "s3"] > 0 == after["upstream_limit", "disk"]
    path = place.path("flat", "s3", "c/0/1?x=%22")
    (line,) = until(lambda: [line for line in place.service.log() if line.get("path") == path])
    assert (line["method"], line["status"], line["bytes"]) == ("GET", 200, 4)


def test_openapi_describes_routes_that_exist(place):
    place.array()
    until(lambda: place.service.get("/readyz").status == 200)
    validate(document := place.service.get("/openapi.json").json())
    for template in document["paths"].keys() - {"/slice/{name}"}:
        path = template.format(name="disk", key=f"{place.name}/c/0/0", path=place.name)
        assert place.service.get(path).status == 200, path


def test_readiness_and_load(server):
    server.put("data/o", b"data")
    server.inject(403, times=None)
    with Running(server.s3()[0], "--max-requests=1", env=s3_environment(server.address)) as service:
        until(lambda: any("403" in line.get("error", "") for line in service.log()))
        assert service.get("/readyz").status == 503
        server.clear_faults()
        until(lambda: service.get("/readyz").status == 200)
        server.inject(600.0, key="data/slow", times=None)
        with contextlib.closing(service.connect()) as slow:
            slow.request("GET", "/raw/data/slow")
            until(lambda: service.metric("requests_in_flight"))
            got = service.get("/raw/data/o")
            assert (got.status, got.headers["Retry-After"]) == (503, "1")
            assert service.get("/healthz").status == 200
        until(lambda: service.get("/raw/data/o").status == 200)


def test_a_mount_that_holds_nothing_is_not_ready(server, tmp_path):
    mounts = f"disk={tmp_path}", f"s3={server.s3()[0]}"
    with Running(*mounts, env=s3_environment(server.address)) as service:
        until(lambda: {line["mount"] for line in service.log()} == {"disk", "s3"})
        assert service.get("/readyz").status == 503
        (tmp_path / "o").write_bytes(b"data")
        server.put("data/o", b"data")
        until(lambda: service.get("/readyz").status == 200)


def test_mounts_that_cannot_be_read_are_not_ready(server):
    server.put("data/zarr.json", b"{}")
    server.inject(600.0, key="stalled/*", times=None)
    server.inject(403, key="denied/*", times=None)
    server.inject(Answer(200, {}, b"<html>"), key="any-path/*", times=None)
    server.inject(lambda request: request.query.get("prefix") == "unlisted/" and 403, times=None)
    mounts = {name: server.http(name)[0] for name in ("typo", "stalled", "denied", "any-path")}
    mounts |= {
        "unlisted": server.s3("unlisted")[0],
        "bucket": server.s3("typo")[0],
        "zip": server.http("typo.zip")[0],
    }
    arguments = [f"{name}={url}" for name, url in mounts.items()]
    with Running(*arguments, "--timeout=1", env=s3_environment(server.address)) as service:
        until(lambda: {line["mount"] for line in service.log()} == {*mounts}, 10)
        assert [service.get(path).status for path in ("/readyz", "/healthz")] == [503, 200]


def test_a_web_host_is_ready_by_metadata_or_by_its_folder(server):
    server.put("array/.zarray", b"{}")
    server.put("indexed/", b"<html>")
    server.inject(403, key="unindexed/", times=None)
    with Running(*(server.http(name)[0] for name in ("array", "indexed", "unindexed"))) as service:
        until(lambda: service.get("/readyz").status == 200)


def test_a_role_that_may_not_list_is_ready(server):
    server.put("data/.zgroup", b'{"zarr_format": 2}')
    server.inject(lambda request: None if request.key in server.objects else 403, times=None)
    with Running(server.s3()[0], env=s3_environment(server.address)) as service:
        until(lambda: service.get("/readyz").status == 200)


@pytest.mark.parametrize(
    ("trusted", "client", "request_id"),
    [
        ([], "127.0.0.1", None),
        (["10.0.0.0/8"], "127.0.0.1", None),
        (["127.0.0.1"], "10.1.1.1", 'a"b'),
        (["127.0.0.1", "10.0.0.0/8"], "203.0.113.7", 'a"b'),
    ],
)
def test_the_log_believes_only_trusted_proxies(tmp_path, trusted, client, request_id):
    (tmp_path / "o").write_bytes(b"data")
    with Running(f"a={tmp_path}", *(f"--trusted-proxy={each}" for each in trusted)) as service:
        until(lambda: service.get("/readyz").status == 200)
        service.get(
            "/raw/a/o", X_Forwarded_For="made up, 203.0.113.7, 10.1.1.1", X_Request_Id='a"b'
        )
        (line,) = until(service.log)  # and none for the probes
        assert (line["path"], line["client"]) == ("/raw/a/o", client)
        assert line.get("request_id") == request_id


@pytest.mark.parametrize("route", ["raw", "flat"])
def test_json_is_compressed(place, mount, route):
    zarr.create_array(place.folder, shape=1, dtype="u1", attributes={"text": "abc" * 2000})
    place.upload()
    plain = place.get(route, mount, "zarr.json")
    packed = place.get(route, mount, "zarr.json", Accept_Encoding="br, gzip")
    assert packed.headers["Content-Encoding"] == "gzip"
    assert "Accept-Encoding" in packed.headers["Vary"]
    assert json.loads(gzip.decompress(packed.body)) == plain.json()
    assert packed.headers["ETag"] != plain.headers["ETag"]
    for etag in packed.headers["ETag"], plain.headers["ETag"]:
        for method, encoding in ("GET", "gzip"), ("GET", "identity"), ("HEAD", "gzip"):
            ask = functools.partial(place.get, route, mount, "zarr.json", method)
            assert ask(Accept_Encoding=encoding, If_Match=etag).status == 200
            assert ask(Accept_Encoding=encoding, If_None_Match=etag).status == 304
    assert place.get(route, mount, "zarr.json", Accept_Encoding="gzip;q=0").body == plain.body
    part = place.get(route, mount, "zarr.json", Accept_Encoding="gzip", Range="bytes=0-9")
    assert part.body == plain.body[:10]


@pytest.mark.slow
def test_clients_that_pause_shut_nobody_out(tmp_path):
    zarr.create_array(tmp_path, shape=(64, 1 << 20), dtype="u1", chunks=(1, 1 << 20), fill_value=7)
    with Running(f"a={tmp_path}") as service, contextlib.ExitStack() as stack:
        for _ in range(6):  # more than there is memory for
            paused = stack.enter_context(contextlib.closing(service.connect()))
            paused.request("GET", "/slice/a?format=raw")
            assert stack.enter_context(paused.getresponse()).status == 200
        for rows in 1, 64:
            assert service.get(f"/slice/a?select=:{rows}&format=raw").body == b"\7" * (rows << 20)


def test_answers_being_sent_do_not_count_against_their_clients_share(tmp_path):
    zarr.create_array(tmp_path, shape=(64, 1 << 20), dtype="u1", chunks=(1, 1 << 20), fill_value=7)
    with Running(f"a={tmp_path}") as service, contextlib.ExitStack() as stack:
        answers = []
        for _ in range(2):
            paused = stack.enter_context(contextlib.closing(service.connect()))
            paused.request("GET", "/slice/a?format=raw")
            answers.append(stack.enter_context(paused.getresponse()))
        assert [len(answer.read()) for answer in answers] == [64 << 20] * 2


def test_a_stalled_bucket_leaves_room_for_other_data_sets(server, tmp_path):
    zarr.create_array(tmp_path, shape=(40, 2 << 20), dtype="u1", chunks=(1, 2 << 20), fill_value=7)
    server.load(tmp_path, "data")
    server.inject(600.0, key="data/c/*", times=None)
    mounts, env = (f"near={tmp_path}", server.s3()[0]), s3_environment(server.address)
    flags = "--trusted-proxy=127.0.0.1", "--timeout=9"
    with Running(*mounts, *flags, env=env) as service, contextlib.ExitStack() as stack:
        for row in range(40):
            waiting = stack.enter_context(contextlib.closing(service.connect()))
            client = {"X-Forwarded-For": f"10.0.0.{row % 4}"}
            waiting.request("GET", f"/slice/data?select={row}&format=raw", headers=client)
        until(lambda: service.metric("requests_in_flight") == 40)
        assert service.get("/slice/near?select=0,:4&format=raw").body == b"\7" * 4
        assert service.metric("requests_in_flight") == 40


def refuses(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_drains(server, workers):
    server.put("data/o", data := bytes(range(256)) * 100_000)
    env = s3_environment(server.address) | {"SHARDWISE_MOUNTS": server.s3()[0]}
    with Running(f"--workers={workers}", env=env) as service:
        busy, idle = service.connect(), service.connect()
        idle.connect()
        busy.request("GET", "/raw/data/o")
        response = busy.getresponse()
        service.process.terminate()
        until(lambda: refuses(service.port))
        assert response.read() == data
        assert service.process.wait(10) == 0


def test_draining_has_an_end(tmp_path):
    (tmp_path / "o").write_bytes(bytes(32 << 20))
    with Running(f"a={tmp_path}", "--drain=0.2") as service:
        stalled = service.connect()
        stalled.request("GET", "/raw/a/o")
        assert stalled.getresponse().status == 200
        service.process.terminate()
        assert service.process.wait(10) == 0


def test_workers_share_metrics_and_are_replaced(tmp_path):
    (tmp_path / "o").write_bytes(b"data")
    with Running(f"a={tmp_path}", "--workers=2") as service:
        supervisor = psutil.Process(service.process.pid)
        until(lambda: len(supervisor.children()) == 2)
        for _ in range(2):
            assert [service.get("/raw/a/o").body for _ in range(10)] == [b"data"] * 10
            workers = supervisor.children()
            for worker in workers:
                worker.kill()
            until(lambda old=workers: len({*supervisor.children()} - {*old}) == 2)
        assert service.metric('requests_total{route="raw",status="200"}') == 20
        supervisor.kill()
        until(lambda: refuses(service.port))
