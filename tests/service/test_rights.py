"""Every route against every kind of token and link."""

import hmac
import json

import pytest

from tests.service import team
from tests.service.running import until
from tests.service.team import bearer, digest, share

ROUTES = "raw/{}/a/zarr.json raw/{}/ flat/{}/a/c/0/0 slice/{}/a catalog/{} catalog/{}/a?select=0"
ROUTES = [*ROUTES.split(), "share/{}"]
ASKED = *team.MOUNTS, "absent"
# The statuses for the mounts brain, ocean and atlas, and for a name that none has.
BY_TOKEN = {
    None: [401, 401, 200, 401],
    "wrong": [401, 401, 200, 401],
    "digest": [401, 401, 200, 401],
    "imaging": [200, 404, 200, 404],
    "climate": [404, 200, 200, 404],
    "admin": [200, 200, 200, 404],
    "environment": [200, 200, 200, 404],
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    team.write_config(folder := tmp_path_factory.mktemp("team"))
    env = team.LINK_KEY | {"SHARDWISE_TOKEN": "secret of environment"}
    with team.serve(folder, "--max-age=60", env=env) as service:
        until(lambda: service.get("/readyz").status == 200)
        yield service


def headers_of(token):
    if token == "digest":
        return {"Authorization": f"Bearer {digest('secret of admin')}"}
    return bearer(token) if token else {}


@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize("token", BY_TOKEN)
def test_a_token_opens_its_own_mounts(service, token, method):
    for route in ROUTES:
        got = [service.get(f"/{route.format(it)}", method, **headers_of(token)) for it in ASKED]
        assert [it.status for it in got] == BY_TOKEN[token], route


@pytest.mark.parametrize("token", [None, "wrong", "imaging"])
def test_the_mount_of_another_looks_like_none(service, token):
    def answer(path):
        got = service.get(path, **headers_of(token))
        headers = {name: value for name, value in got.headers.items() if name != "Date"}
        return got.status, headers, got.body.replace(path.partition("?")[0].encode(), b"")

    for route in [*ROUTES, "slice/{}/a?format=bad", "raw/{}/%2e%2e/x", "share/{}?expires=0"]:
        assert answer(f"/{route.format('ocean')}") == answer(f"/{route.format('other')}"), route


@pytest.mark.parametrize("token", BY_TOKEN)
def test_what_the_service_says_of_itself(service, token):
    own = [name for name, status in zip(ASKED, BY_TOKEN[token]) if status == 200]
    paths = "catalog", "metrics", "openapi.json", "readyz", "healthz", "", "nothing"
    got = {path: service.get(f"/{path}", **headers_of(token)) for path in paths}
    is_valid = len(own) > 1
    statuses = [200, 200, 200] if is_valid else [401, 401, 401] if token else [200, 401, 200]
    assert [it.status for it in got.values()] == [
        *statuses,
        200,
        200,
        200,
        404 if is_valid else 401,
    ]
    if statuses[0] == 200:
        assert got["catalog"].json()["members"] == own
    told = b"".join(it.body for it in got.values()).decode().replace('"ocean_r"', "")
    told = told.replace('"ocean"', "", 2)  # a colour map, in the description of both routes
    assert not [name for name in team.MOUNTS if name not in own and name in told]
    if is_valid:
        assert all(f'mount="{name}"' in told for name in own)
        assert ("shardwise_requests_total" in told) == (len(own) == len(team.MOUNTS))


@pytest.mark.parametrize("token", ["imaging", "admin", "environment"])
@pytest.mark.parametrize("sent", [None, "climate", "admin"])
def test_a_link_opens_one_path_whatever_token_comes_with_it(service, token, sent):
    prefix = share(service, "brain", token)
    for route in [*ROUTES, "metrics", "catalog", "openapi.json"]:
        got = [service.get(f"{prefix}/{route.format(it)}", **headers_of(sent)) for it in ASKED]
        opens = route in ROUTES[:-1]
        assert [it.status for it in got] == [200 if opens else 403, 403, 403, 403], route


def test_a_link_cannot_be_made_from_the_file_or_from_another_link(service):
    end, depth, rest = share(service, "brain", "imaging").removeprefix("/s/").split(".")
    others = share(service, "ocean", "admin").rpartition(".")[2]
    key, text = digest("secret of imaging"), json.dumps([end, ["brain"]]).encode()
    forged = [
        hmac.digest(it, text, "sha256").hex()[:32] for it in (key.encode(), bytes.fromhex(key))
    ]
    for ending in *(rest[:16] + it for it in forged), others[:16] + rest[16:], rest[16:]:
        assert service.get(f"/s/{end}.{depth}.{ending}/raw/brain/zarr.json").status == 403


def test_the_log_names_the_token_and_holds_no_secret(service):
    prefix = share(service, "ocean", "climate")
    service.get("/raw/brain/logged", **bearer("imaging"))
    service.get(f"/raw/ocean{prefix}")
    service.get(f"{prefix}/raw/ocean/logged")
    lines = until(lambda: [it for it in service.log() if it["path"].endswith("ocean/logged")])
    lines += [it for it in service.log() if it["path"].endswith("brain/logged")]
    assert [line["token"] for line in lines] == ["climate", "imaging"]
    written = json.dumps(service.log()) + service.errors()
    assert not [it for it in ("secret of", prefix[-32:], prefix[-48:-32]) if it in written]


def test_only_a_public_mount_may_be_kept_by_shared_caches(service):
    got = [service.get(f"/raw/{it}/zarr.json", **bearer("admin")) for it in ("brain", "atlas")]
    assert [it.headers["Cache-Control"] for it in got] == ["private, max-age=60", "max-age=60"]
    assert ["Authorization" in it.headers["Vary"] for it in got] == [True, False]
    assert service.get("/share/atlas").json() == {"prefix": ""}


def test_a_page_under_a_foreign_name_reads_no_public_mount(service):
    for path in "/raw/atlas/zarr.json", "/catalog":
        got = [service.get(path, Host="rebound.test", **it) for it in ({}, bearer("imaging"))]
        assert [it.status for it in got] == [403, 200]


def test_an_error_names_no_other_mount(tmp_path):
    inner = '[mounts.hidden]\nurl = "brain/a"\n'
    team.write_config(tmp_path, more=inner)
    (tmp_path / "brain/a/c/0/0").write_bytes(b"damaged")
    with team.serve(tmp_path) as service:
        got = service.get("/slice/brain/a", **bearer("imaging"))
        assert got.status == 502 and b"brain/a/c/0/0" in got.body
        assert b"hidden" not in got.body and bytes(tmp_path) not in got.body
