"""The file of mounts and tokens, and reading it again."""

import contextlib
import threading

import psutil
import pytest

from shardwise.errors import InvalidArgumentError
from shardwise.service.configuration import Sources
from tests.service import team
from tests.service.running import Running, until
from tests.service.team import bearer, digest, reload, share

MOUNT, TOKEN = '[mounts.a]\nurl = "."\n', f'[tokens.t]\nsha256 = "{digest("t")}"\n'
BAD_FILES = {
    "": "mounts: there is none",
    "[mounts.a": "is not TOML",
    "mounts = 3": "mounts: must be a table",
    '[mount.a]\nurl = "."': "mount: is no known key",
    '[mounts]\na = "."': "mounts.a: must be a table",
    "[mounts.a]": "mounts.a.url: is missing",
    '[mounts.a]\nurl = " "': "mounts.a.url: is empty",
    '[mounts.a]\nurl = "absent"': "mounts.a.url: .*no such folder",
    '[mounts.a]\nurl = "ftp://host/a"': "mounts.a.url: .*ftp",
    '[mounts."a/b"]\nurl = "."': "a/b.*one part",
    MOUNT + 'public = "false"': "mounts.a.public: must be true or false",
    MOUNT + "max-age = 3": "mounts.a.max-age: is no known key",
    MOUNT + "max_age = true": "mounts.a.max_age: must be a whole number",
    MOUNT + "max_age = -1": "mounts.a.max_age: must be 0 or more",
    '[mounts.a]\nurl = "s3://b"\nstorage_options = {sekret = "s3cr3t"}': "storage_options.*sekret",
    MOUNT + TOKEN: "tokens.t.mounts: is missing",
    MOUNT + TOKEN + 'mounts = "a"': "tokens.t.mounts: must be a list",
    MOUNT + TOKEN + 'mounts = ["b"]': "tokens.t.mounts: there is no mount 'b'",
    MOUNT + '[tokens.t]\nsha256 = "s3cr3t"\nmounts = []': "tokens.t.sha256: must be",
    MOUNT + f'[tokens.t]\nsha256 = "{digest("")}"\nmounts = []': "tokens.t.sha256: .*empty token",
    f"{MOUNT}{TOKEN}mounts = []\n{TOKEN.replace('.t', '.u')}mounts = []": "u.sha256: is also",
    "#" * (5 << 20): "past the limit",
}


def read(file):
    return Sources({}, file, None, lambda _: {}, 0).read()


@pytest.mark.parametrize("text", BAD_FILES, ids=BAD_FILES.values())
def test_a_bad_file_is_refused_with_the_key_at_fault(tmp_path, text):
    (file := tmp_path / "service.toml").write_text(text)
    with pytest.raises(InvalidArgumentError, match=f"service.toml: .*{BAD_FILES[text]}") as raised:
        read(file)
    assert "s3cr3t" not in str(raised.value)


def test_a_file_as_people_save_it(tmp_path):
    echoed = digest("secret of echo\n").upper()
    file = team.write_config(
        tmp_path, more=f'[tokens.echo]\nsha256 = "{echoed}  -"\nmounts = ["*"]'
    )
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    with team.serve(tmp_path) as service:
        assert service.get("/raw/brain/zarr.json", **bearer("echo")).status == 200


def test_each_mount_has_its_own_credentials_and_max_age(tmp_path, server):
    server.put("data/zarr.json", b"{}")
    (url, options), text = server.s3(), ""
    for name, seconds in ("one", 0), ("two", 60):
        pairs = ", ".join(f'{k} = "{v}"' for k, v in (options | {"access_key_id": name}).items())
        text += f'[mounts.{name}]\nurl = "{url}"\npublic = true\nmax_age = {seconds}\n'
        text += f"storage_options = {{ {pairs} }}\n"
    (tmp_path / "service.toml").write_text(text)
    with team.serve(tmp_path) as service:
        until(lambda: service.get("/readyz").status == 200)
        for name, asks_again in ("one", True), ("two", False):
            server.put(f"data/{name}", b"data")
            server.take_log()
            service.get(f"/raw/{name}/{name}")
            assert {f"Credential={name}/" in it.signature for it in server.take_log()} == {True}
            assert service.get(f"/raw/{name}/{name}").body == b"data"
            assert bool(server.take_log()) == asks_again


def test_arguments_go_beside_the_file(tmp_path):
    team.write_config(tmp_path)
    with team.serve(tmp_path, f"more={tmp_path}/ocean") as service:
        got = [service.get("/raw/more/zarr.json", **it) for it in ({}, bearer("admin"))]
        assert [it.status for it in got] == [401, 200]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_reload(tmp_path, workers):
    def statuses(path, **headers):
        return {service.get(path, **headers).status for _ in range(20)}

    team.write_config(tmp_path)
    with team.serve(tmp_path, f"--workers={workers}") as service:
        links = {
            it: share(service, "brain", it) + "/raw/brain/zarr.json" for it in ("imaging", "admin")
        }
        team.write_config(tmp_path, ["brain", "cells"], {"admin": ["*"], "new": ["cells"]})
        assert reload(service)["event"] == "reloaded"
        until(lambda: statuses("/raw/cells/zarr.json", **bearer("new")) == {200})
        (tmp_path / "service.toml").write_text("[mounts.brain]\nurl = 3")
        assert "mounts.brain.url" in reload(service)["error"]
        old = psutil.Process(service.process.pid).children()
        for worker in old:  # those that replace them must not go back to the first file
            worker.kill()
        assert statuses("/raw/cells/zarr.json", **bearer("new")) == {200}
        assert statuses("/raw/brain/zarr.json", **bearer("imaging")) == {401}
        assert statuses("/raw/ocean/zarr.json", **bearer("admin")) == {404}
        assert (statuses(links["imaging"]), statuses(links["admin"])) == ({403}, {200})
        metrics = service.get("/metrics", **bearer("admin")).body
        assert b'mount="cells"' in metrics and b"ocean" not in metrics

        team.write_config(tmp_path, tokens={})
        assert "No token opens brain" in reload(service)["notices"][0]
        until(lambda: statuses(links["admin"]) == {403})
        assert statuses("/raw/brain/zarr.json") == {401}


def test_a_link_ends_with_its_tokens_right_to_the_mount(tmp_path):
    team.write_config(tmp_path)
    with team.serve(tmp_path) as service:
        link = share(service, "brain", "imaging") + "/raw/brain/zarr.json"
        team.write_config(tmp_path, tokens={"imaging": ["ocean"]})
        reload(service)
        assert service.get(link).status == 403


@pytest.mark.parametrize("workers", [1, 2])
def test_reloads_drop_no_request(tmp_path, workers):
    team.write_config(tmp_path)
    (tmp_path / "ocean/large").write_bytes(data := bytes(range(256)) * 100_000)
    done, seen = threading.Event(), []

    def ask():
        with contextlib.closing(service.connect()) as connection:
            while not done.is_set():
                connection.request("GET", "/slice/brain/a?format=raw", headers=bearer("imaging"))
                seen.append(connection.getresponse().read())

    with (
        team.serve(tmp_path, f"--workers={workers}") as service,
        contextlib.closing(service.connect()) as long,
    ):
        long.request("GET", "/raw/ocean/large", headers=bearer("climate"))
        stream, asking = long.getresponse(), threading.Thread(target=ask)
        asking.start()
        for turn in range(6):
            team.write_config(tmp_path, ["brain", f"new{turn}"], {"imaging": ["brain"]})
            reload(service)
        assert asking.is_alive()
        done.set()
        asking.join()
        assert stream.read() == data and {*seen} == {team.VALUES.tobytes()}


def test_a_new_mount_that_does_not_answer_leaves_the_service_ready(tmp_path):
    team.write_config(tmp_path)
    with team.serve(tmp_path) as service:
        until(lambda: service.get("/readyz").status == 200)
        (tmp_path / "empty").mkdir()
        team.write_config(tmp_path, more='[mounts.empty]\nurl = "empty"')
        reload(service)
        until(lambda: any(line.get("mount") == "empty" for line in service.log()))
        assert service.get("/readyz").status == 200


def test_links_need_a_key_to_outlast_a_restart(tmp_path):
    team.write_config(tmp_path)
    for env, status in (team.LINK_KEY, 200), ({}, 403):
        with team.serve(tmp_path, env=env) as first, team.serve(tmp_path, env=env) as replica:
            link = share(first, "brain", "imaging") + "/raw/brain/zarr.json"
            reload(first)
            assert (first.get(link).status, replica.get(link).status) == (200, status)
            assert ("links to share end at a restart" in first.errors()) == (not env)


def test_a_reload_without_a_file_changes_nothing(tmp_path):
    (tmp_path / "o").write_bytes(b"data")
    with Running(f"a={tmp_path}") as service:
        reload(service)
        assert service.get("/raw/a/o").body == b"data"


def test_a_disk_that_is_gone_keeps_no_token_alive(tmp_path):
    team.write_config(tmp_path)
    with team.serve(tmp_path) as service:
        team.write_config(tmp_path, tokens={"admin": ["*"]})
        (tmp_path / "ocean").rename(tmp_path / "gone")
        assert "mounts.ocean stays as it was" in reload(service)["notices"][0]
        assert service.get("/raw/brain/zarr.json", **bearer("imaging")).status == 401
