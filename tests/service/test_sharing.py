"""Links that stand in for the token."""

import json
import time

import numpy as np
import pytest
import zarr

from tests.service.running import Running, until

TOKEN = {"Authorization": "Bearer sesame"}
VALUES = np.arange(12, dtype="u1").reshape(3, 4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    group = zarr.create_group(folder := tmp_path_factory.mktemp("shared"))
    for name in "g/a", "g/ab", "g/é x", "other":
        group.create_array(name, data=VALUES, chunks=(1, 2), shards=(3, 4))
    return folder


def serve(folder, token="sesame"):
    return Running(f"d={folder}", f"e={folder}", env={"SHARDWISE_TOKEN": token})


@pytest.fixture(scope="module")
def service(folder):
    with serve(folder) as service:
        yield service


def share(service, path):
    return service.get(f"/share/{path}", **TOKEN).json()["prefix"]


def test_a_link_opens_its_path_without_the_token(service):
    assert service.get("/share/d/g").status == 401
    for shared, path in (
        ("d", "g/a"),
        ("d/g/", "g/a"),
        ("d/g/a", "g/a"),
        ("d/g/%C3%A9%20x", "g/%C3%A9%20x"),
    ):
        prefix = share(service, shared)
        for route in "raw", "flat":
            array = zarr.open_array(f"{service.url}{prefix}/{route}/d/{path}", mode="r")
            np.testing.assert_array_equal(array[:], VALUES)
        assert service.get(f"{prefix}/slice/d/{path}?format=json").json() == VALUES.tolist()


def test_its_holder_cannot_widen_or_renew_it(service):
    prefix = share(service, "d/g/a")
    expiry, parts, signature = prefix.removeprefix("/s/").split(".")
    own = "/raw/d/g/a/zarr.json"
    assert service.get(prefix + own).status == 200
    for path in [
        *(f"{prefix}/raw/{key}/zarr.json" for key in ("d/g/ab", "d/g", "d/other", "e/g/a")),
        *(f"{prefix}/{route}" for route in ("raw/d/g/", "share/d/g/a", "metrics", "catalog/d")),
        f"/s/{int(expiry) + 1}.{parts}.{signature}{own}",
        f"/s/{expiry}.{int(parts) - 1}.{signature}{own}",
        f"/s/{expiry}.{parts}.{'0' * 32}{own}",
        f"/s/x{own}",
    ]:
        assert service.get(path).status == 403, path
    for up in "..", "%2e%2e":
        assert service.get(f"{prefix}/raw/d/g/a/{up}/ab/zarr.json").status == 400


def test_it_expires(service):
    began, path = time.time(), share(service, "d?expires=1") + "/raw/d/zarr.json"
    until(lambda: service.get(path).status == 403, 10)
    assert time.time() - began >= 1
    assert "expired" in service.get(path).json()["error"]
    for query in "expires=0", "expires=1h", "expires=-1", "expires=99999999", "expiry=5":
        assert service.get(f"/share/d?{query}", **TOKEN).status == 400


def test_it_lasts_as_long_as_the_token(service, folder):
    path = share(service, "d") + "/raw/d/zarr.json"
    with serve(folder) as replica, serve(folder, "changed") as later:
        assert (replica.get(path).status, later.get(path).status) == (200, 403)


def test_it_is_never_logged(service):
    prefix = share(service, "d/g")
    for path in f"{prefix}/raw/d/g/zarr.json", f"{prefix}/raw/e", f"/raw/d{prefix}", f"/?{prefix}":
        service.get(path)
    service.get("/raw/d/last")
    until(lambda: any(line.get("path") == "/raw/d/last" for line in service.log()))
    written = json.dumps(service.log()) + service.get("/metrics", **TOKEN).body.decode()
    assert "/s/-/raw/d/g/zarr.json" in written
    assert prefix.rpartition(".")[2] not in written


def test_without_a_token_there_is_nothing_to_sign(place):
    assert place.get("share", "disk").json() == {"prefix": ""}
