"""Our own commands in front of a protected service."""

import numpy as np
import pytest

from tests.service import team
from tests.support.objects import Answer


@pytest.fixture
def token(tmp_path):
    (tmp_path / "token").write_bytes("secret of imaging\r\n".encode("utf-8-sig"))
    return "--token-file", tmp_path / "token"


def test_each_command_reaches_the_service(cli, tmp_path, token):
    team.write_config(tmp_path)
    with team.serve(tmp_path) as service:
        url = f"{service.url}/raw/brain/a"
        cli("info", url).refused("401; a service's token goes in --token-file")
        for command in (
            ["info", url],
            ["read", url, "-o", "read.npy"],
            ["convert", url, "copy"],
            ["verify", url],
            ["verify", "copy", "--against", url],
            ["bench", url, "--seconds", 0.5],
        ):
            done = cli(*command, *token)
            assert done.status == 0 and "secret" not in done.out + done.err, done
    assert (np.load("read.npy") == team.VALUES).all()


def test_no_other_host_gets_the_token(cli, tmp_path, token, server):
    team.write_config(tmp_path)
    server.load(tmp_path / "brain/a", "data")
    with team.serve(tmp_path) as service:
        url, other = f"{service.url}/raw/brain/a", server.http()[0]
        assert cli("verify", url, "--against", other, *token).status == 0
        assert {it.signature for it in server.take_log()} == {""}
        server.inject(Answer(307, {"Location": f"{url}/zarr.json"}, b""), times=None)
        cli("info", other, *token).refused("401")


def test_a_token_that_cannot_be_used(cli, tmp_path, token):
    cli("info", tmp_path, *token).refused("goes with an http")
    for content in b"\n", b"one\ntwo", "secret".encode("utf-16"):
        token[1].write_bytes(content)
        cli("info", "http://127.0.0.1:1/a", *token).refused("must hold a token on one line")
