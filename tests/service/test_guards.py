import socket
import subprocess
import sys
from urllib.parse import quote

import numpy as np
import pytest
import zarr

from tests.service.running import Running, until


def test_no_path_leaves_a_mount(place, mount):
    for key in [
        *("../x", "%2e%2e/x", "..%2fx", "a/../../x", "./x", "/../x", "a//../../x", "..%5cx"),
        *("x%00", "x%0d%0a", "%ff", "x" * 256, "%C3%A9" * 128, "x/" * 70 + "x"),
    ]:
        for route in ("raw", "flat", "slice", "catalog"):
            assert place.get(route, mount, key).status == 400, (route, key)
    assert not place.requests()


def test_repeated_slashes_count_as_one(place, mount):
    place.put("a/x", b"inside")
    for key in "/a/x", "a///x":
        assert place.get("raw", mount, key).body == b"inside"
    assert place.get("raw", mount, "/etc/passwd").status == 404


def test_a_key_is_only_ever_a_key(place, mount):
    for key in ("a b+é", "what?x=1#y", "%2e%2e/x", "a%2Fb", "user@host:1", "..x/...", "[0]*~"):
        place.put(key, key.encode())
        assert place.get("raw", mount, quote(key)).body == key.encode()
        assert {r.key for r in place.requests()} <= {f"{place.prefix}/{key}"}


def test_no_link_leaves_a_mount(place, tmp_path):
    values = np.arange(1, 9, dtype="u1")
    for folder in (tmp_path / "outside", place.folder / "in", place.folder / "mixed"):
        zarr.create_array(folder, data=values, chunks=(2,), compressors=None)
    (place.folder / "out").symlink_to(tmp_path / "outside")
    (place.folder / "alias").symlink_to("in")
    (place.folder / "mixed/c/1").unlink()
    (place.folder / "mixed/c/1").symlink_to(tmp_path / "outside/c/1")
    for route, keys in {
        "raw": ["out/zarr.json", "out/absent", "mixed/c/1"],
        "flat": ["out/zarr.json", "out/c/0", "mixed/c/1"],
        "slice": ["out", "mixed", "mixed?select=2"],
        "catalog": ["out"],
    }.items():
        assert [place.get(route, "disk", key).status for key in keys] == [403] * len(keys)
    assert place.get("slice", "disk", "alias?format=json").json() == values.tolist()
    assert place.get("catalog", "disk").json()["members"] == ["alias", "in", "mixed"]


def test_only_reading(place):
    for method in ("PUT", "POST", "DELETE", "PATCH"):
        got = place.get("raw", "s3", "o", method)
        assert (got.status, got.headers["Allow"]) == (405, "GET, HEAD, OPTIONS")


def test_without_a_token_a_foreign_name_for_loopback_is_refused(tmp_path):
    (tmp_path / "o").write_bytes(b"data")
    flags = "--cors", "https://data.example", "--trusted-proxy", "127.0.0.1"
    with Running(f"a={tmp_path}", *flags) as service:
        for host in "localhost", "LocalHost.:80", "a.localhost:1", "[::1]:8", "data.example":
            assert service.get("/raw/a/o", Host=host).body == b"data"
        for host in "other.example:8000", "localhost.example", "127.0.0.1.example":
            for path in "/raw/a/o", "/raw/b/o", "/catalog", "/metrics", "/":
                got = service.get(path, Host=host, X_Forwarded_For="127.0.0.1")
                assert got.status == 403 and "--cors" in got.json()["error"]
    with Running(f"a={tmp_path}", env={"SHARDWISE_TOKEN": "sesame"}) as service:
        got = service.get("/raw/a/o", Host="other.example", Authorization="Bearer sesame")
        assert got.body == b"data"


def test_token(tmp_path):
    (tmp_path / "o").write_bytes(b"data")
    env = {"SHARDWISE_TOKEN": "sesame\n", "SHARDWISE_CORS": "*", "SHARDWISE_MAX_AGE": "60"}
    with Running(f"a={tmp_path}", env=env) as service:
        guarded = [
            "/raw/a/o",
            "/flat/a/o",
            "/slice/a",
            "/catalog",
            "/metrics",
            "/openapi.json",
            "/x",
        ]
        for path in [*guarded, "/raw/nothing/o", "/raw/a/o?token=x", "/healthz/../raw/a/o"]:
            for given in (
                "",
                "Bearer",
                "Bearer sesam",
                "Bearer sesame!",
                "Basic sesame",
                "Bearer é",
            ):
                got = service.get(path, Authorization=given)
                assert (got.status, got.headers["Access-Control-Allow-Origin"]) == (401, "*")
                assert got.headers["WWW-Authenticate"].startswith("Bearer")
        got = service.get("/raw/a/o", Authorization="bearer  sesame")
        assert (got.body, got.headers["Cache-Control"]) == (b"data", "private, max-age=60")
        assert [service.get(path).status for path in ("/", "/healthz", "/readyz")] == [200] * 3
        with socket.create_connection(("127.0.0.1", service.port)) as client:
            client.sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer sesame\x01\r\n\r\n")
            assert b" 400 " in client.recv(100)
        preflight = service.get("/raw/a/o", "OPTIONS", Origin="https://any.example")
        assert "Authorization" in preflight.headers["Access-Control-Allow-Headers"]
        until(lambda: service.log() and service.log()[-1]["method"] == "OPTIONS")
        assert "sesam" not in str(service.log()) + service.errors()


def test_defaults_and_names(tmp_path):
    for name in ("my dätä.zarr", "run=1"):
        zarr.create_group(tmp_path / name)
    mounts = tmp_path / "my dätä.zarr/zarr.json", f"{tmp_path}/run=1/", f"x = {tmp_path}"
    with Running(*mounts, env={"SHARDWISE_HOST": ""}) as service:  # it announces 127.0.0.1
        assert service.get("/catalog").json()["members"] == ["my dätä.zarr", "run=1", "x"]
        for method, status in (("GET", 200), ("OPTIONS", 204)):
            got = service.get(
                quote("/raw/my dätä.zarr/zarr.json"), method, Origin="http://a.example"
            )
            assert got.status == status
            assert not [name for name in got.headers if name.startswith("Access-Control")]


@pytest.mark.parametrize(
    ("arguments", "token", "message"),
    [
        (["absent"], "x", "no such folder"),
        (["a=.", "a=."], "x", "a name of its own"),
        ([".", "--cors", "viewer.example"], "x", "is no origin"),
        (["."], " ", "SHARDWISE_TOKEN is empty"),
        (["."], "x", "cannot listen"),
    ],
)
def test_mistakes_get_one_line(tmp_path, monkeypatch, arguments, token, message):
    monkeypatch.setenv("SHARDWISE_TOKEN", token)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-m", "shardwise", "serve", f"--port={taken.getsockname()[1]}"]
        done = subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


def test_an_error_does_not_name_the_zip_that_holds_a_data_set(tmp_path):
    (tmp_path / "private.zip").write_bytes(b"no zip file" * 9)
    with Running(f"d={tmp_path}/private.zip/0") as service:
        answer = service.get("/raw/d/zarr.json")
    assert answer.status == 502
    assert "private" not in answer.json()["error"]
    assert "is no zip file" in answer.json()["error"]
